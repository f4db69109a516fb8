// Right kernels that between them use much of the language.
#include <cstdint>
#include <cstdio>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

__global__ void transpose(const float* x, float* y, int rows, int columns) {
  __shared__ float tile[8][9];
  const int plane = blockIdx.z * rows * columns;
  int row = blockIdx.y * 8 + threadIdx.y, column = blockIdx.x * 8 + threadIdx.x;
  if (row < rows && column < columns) tile[threadIdx.y][threadIdx.x] = x[plane + row * columns + column];
  __syncthreads();
  row = blockIdx.y * 8 + threadIdx.x, column = blockIdx.x * 8 + threadIdx.y;
  if (row < rows && column < columns) y[plane + column * rows + row] = tile[threadIdx.x][threadIdx.y];
}

__global__ void strided_copy(const float* x, float* y, int64_t row_stride, int column_stride) {
  y[threadIdx.z * blockDim.x + threadIdx.x] = x[threadIdx.z * row_stride + threadIdx.x * column_stride];
}

struct Job {
  const float* x;
  float* y;
  int n;
  float scale;
  long long shift;
  __device__ __noinline__ float at(int i) const { return x[i] * scale + shift; }
};

__global__ void affine(Job job, double more, signed char less) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < job.n) job.y[i] = job.at(i) + (float)(more + less);
}

__device__ __noinline__ void insert(int* sorted, int count, int value) {
  for (; count && sorted[count - 1] > value; --count) sorted[count] = sorted[count - 1];
  sorted[count] = value;
}

__global__ void sort_rows(int* x, int n) {
  int sorted[16];
  for (int i = 0; i < n; ++i) insert(sorted, i, x[threadIdx.x * n + i]);
  for (int i = 0; i < n; ++i) x[threadIdx.x * n + i] = sorted[i];
}

__global__ void histogram(const int* x, int* counts, int n) {
  __shared__ int own[16];
  if (threadIdx.x < 16) own[threadIdx.x] = 0;
  __syncthreads();
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    atomicAdd(&own[x[i]], 1);
  __syncthreads();
  if (threadIdx.x < 16) atomicAdd(&counts[threadIdx.x], own[threadIdx.x]);
}

__global__ void largest(const float* x, float* top) {
  const float value = x[blockIdx.x * blockDim.x + threadIdx.x];
  int* bits = reinterpret_cast<int*>(top);
  for (int seen = *bits, before; __int_as_float(seen) < value;) {
    seen = atomicCAS(bits, before = seen, __float_as_int(value));
    if (seen == before) break;
  }
}

__global__ void compact(const int* x, int* odd, int* count) {
  const int value = x[threadIdx.x];
  unsigned below;
  asm("mov.u32 %0, %%lanemask_lt;" : "=r"(below));
  const unsigned votes = __ballot_sync(0xffffffffu, value & 1);
  if (value & 1) odd[threadIdx.x / 32 * 32 + __popc(votes & below)] = value;
  const int total = __syncthreads_count(value & 1);
  if (threadIdx.x == 0) *count = total;
}

__constant__ float SCALES[2] = {1024.0f, 2.5f};

__global__ void library_math(const float* x, float* y) {
  const float v = x[threadIdx.x];
  y += 8 * threadIdx.x;
  y[0] = sinf(v * SCALES[0]), y[1] = cosf(v), y[2] = tanhf(v), y[3] = atanf(v), y[4] = expf(v);
  y[5] = log1pf(fabsf(v)), y[6] = powf(fabsf(v), SCALES[1]), y[7] = exp((double)v) * sin((double)v);
}

__global__ void half_pairs(__half2* h, __nv_bfloat162* b, __half least) {
  h[threadIdx.x] = __hmax2(h[threadIdx.x] * h[threadIdx.x], __half2half2(least));
  b[threadIdx.x] = b[threadIdx.x] + b[threadIdx.x];
}

__global__ void quantize(const float* x, __nv_fp8_e4m3* codes, float* scales) {
  const int at = blockIdx.x * 32 + threadIdx.x;
  float top = fabsf(x[at]);
  for (int gap = 16; gap; gap /= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffffu, top, gap));
  codes[at] = __nv_fp8_e4m3(x[at] / (top / 448));
  if (threadIdx.x == 0) scales[blockIdx.x] = top / 448;
}

// Four 8 x 8 matrices are loaded transposed, and stored as they are.
__global__ void transpose_matrices(const short* x, short* y) {
  __shared__ alignas(16) short from[32][8], to[32][8];
  for (int i = 0; i < 8; ++i) from[threadIdx.x][i] = x[8 * threadIdx.x + i];
  __syncwarp();
  unsigned a, b, c, d;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
               : "r"((unsigned)__cvta_generic_to_shared(from[threadIdx.x])) : "memory");
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
               :: "r"(a), "r"(b), "r"(c), "r"(d),
                  "r"((unsigned)__cvta_generic_to_shared(to[threadIdx.x])) : "memory");
  __syncwarp();
  for (int i = 0; i < 8; ++i) y[8 * threadIdx.x + i] = to[threadIdx.x][i];
}
