// Each kernel has one fault if FAULTY is 1, and none otherwise.
constexpr unsigned ALL = 0xffffffffu;

template <typename T, typename Combine> __device__ T across_warp(T value, Combine combine) {
  for (int gap = 16; gap; gap /= 2) value = combine(value, __shfl_xor_sync(ALL, value, gap));
  return value;
}
__device__ int warp_sum(int value) { return across_warp(value, [](int a, int b) { return a + b; }); }

__global__ void tree_sum(const int* x, int* sums) {
  __shared__ int partial[128];
  const int t = threadIdx.x;
  partial[t] = x[blockIdx.x * 128 + t];
  __syncthreads();
  for (int half = blockDim.x / 2; half; half /= 2) {
    if (t < half) partial[t] += partial[t + half];
    if (!FAULTY) __syncthreads();
  }
  if (t == 0) sums[blockIdx.x] = partial[0];
}

__global__ void warp_tail(const int* x, int* sum) {
  __shared__ volatile int partial[64];
  const int t = threadIdx.x;
  partial[t] = x[t];
  __syncthreads();
  if (t >= 32) return;
  for (int half = 32; half; half /= 2) {
    if (t < half) partial[t] = partial[t] + partial[t + half];
    if (!FAULTY) __syncwarp();
  }
  if (t == 0) *sum = partial[0];
}

__global__ void scratch_reused(const float* x, float* y) {
  __shared__ float scratch[4];
  const int at = blockIdx.x * 128 + threadIdx.x, lane = threadIdx.x % 32;
  auto across_block = [&](float value, float none, auto combine) {
    value = across_warp(value, combine);
    if (lane == 0) scratch[threadIdx.x / 32] = value;
    __syncthreads();
    return across_warp(lane < 4 ? scratch[lane] : none, combine);
  };
  const float top = across_block(x[at], -INFINITY, [](float a, float b) { return fmaxf(a, b); });
  const float power = expf(x[at] - top);
  if (!FAULTY) __syncthreads();
  y[at] = power / across_block(power, 0.0f, [](float a, float b) { return a + b; });
}

__global__ void partial_warp(const int* x, int* sums) {
  __shared__ int per_warp[32];
  const int t = threadIdx.x, present = min(32, (int)blockDim.x - t / 32 * 32);
  const int sum = __reduce_add_sync(ALL >> (32 - present), x[blockIdx.x * blockDim.x + t]);
  if (t % 32 == 0) per_warp[t / 32] = sum;
  __syncthreads();
  const int warps = (blockDim.x + (FAULTY ? 0 : 31)) / 32;
  if (t >= 32) return;
  const int total = warp_sum(t < warps ? per_warp[t] : 0);
  if (t == 0) sums[blockIdx.x] = total;
}

__global__ void sum_over_blocks(const int* x, int* sum) {
  if (threadIdx.x) return;
  if (FAULTY) *sum += x[blockIdx.x];
  else atomicAdd(sum, x[blockIdx.x]);
}

__global__ void last_block_sums(const int* x, volatile int* partial, unsigned* done, int* sum) {
  __shared__ bool is_last;
  const int own = warp_sum(x[blockIdx.x * 32 + threadIdx.x]);
  if (threadIdx.x == 0) {
    partial[blockIdx.x] = own;
    if (!FAULTY) __threadfence();
    is_last = atomicInc(done, gridDim.x) == gridDim.x - 1;
  }
  __syncthreads();
  if (!is_last) return;
  const int total = warp_sum(threadIdx.x < gridDim.x ? partial[threadIdx.x] : 0);
  if (threadIdx.x == 0) *sum = total;
}

__global__ void spin_lock(const int* x, int* lock, volatile int* sum) {
  if (threadIdx.x) return;
  while (atomicCAS(lock, 0, 1)) {}
  if (!FAULTY) __threadfence();
  *sum = *sum + x[blockIdx.x];
  if (!FAULTY) __threadfence();
  atomicExch(lock, 0);
}

__global__ void ragged_end(const float* x, float* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n + FAULTY) y[i] = 2 * x[i];
}

__global__ void shared_overrun(const int* x, int* y) {
  extern __shared__ int staged[];
  staged[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = staged[blockDim.x - threadIdx.x - !FAULTY];
}

__global__ void vector_load(const float* x, float* sums, int skip) {
  const float4 v = reinterpret_cast<const float4*>(x + (FAULTY ? skip : 4 * skip))[threadIdx.x];
  sums[threadIdx.x] = v.x + v.y + v.z + v.w;
}

__global__ void unwritten_slots(const int* x, int* sum) {
  __shared__ int per_warp[32];
  const int t = threadIdx.x, own = warp_sum(x[t]);
  if (t % 32 == 0) per_warp[t / 32] = own;
  __syncthreads();
  if (t >= 32) return;
  const int total = warp_sum(FAULTY || t < blockDim.x / 32 ? per_warp[t] : 0);
  if (t == 0) *sum = total;
}

__global__ void half_warp_mask(const int* x, int* y) {
  int value = x[threadIdx.x];
  if (threadIdx.x < 16) value = __shfl_xor_sync(FAULTY ? 0xfffe : 0xffff, value, 1);
  y[threadIdx.x] = value;
}

__global__ void barrier_in_branch(const int* x, int* y) {
  const int value = x[threadIdx.x];
  if (!FAULTY || threadIdx.x < 16) __syncthreads();
  y[threadIdx.x] = value + 1;
}

__global__ void early_return(const int* x, int* y, int n) {
  __shared__ int staged[64];
  const int t = threadIdx.x;
  if (t >= n) {
    y[t] = -1;
    return;
  }
  staged[t] = x[t];
  __syncthreads();
  y[t] = staged[n - 1 - t];
}

// The second warp produces for the first. The third takes no part.
__global__ void named_barrier(const int* x, int* y) {
  __shared__ int staged[32];
  const int lane = threadIdx.x % 32;
  if (threadIdx.x / 32 == 1) {
    if (FAULTY) asm volatile("bar.arrive 1, 64;" ::: "memory");
    staged[lane] = x[lane];
    if (!FAULTY) asm volatile("bar.arrive 1, 64;" ::: "memory");
  } else if (threadIdx.x < 32) {
    asm volatile("bar.sync 1, 64;" ::: "memory");
    y[lane] = staged[31 - lane];
  }
}
