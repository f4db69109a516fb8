// Kernels built on CUB and on cooperative groups.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda_fp16.h>

namespace cg = cooperative_groups;

template <typename T, int THREADS> __global__ void cub_rms_norm(const T* x, T* y, int width) {
  using Reduce = cub::BlockReduce<float, THREADS>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ float gain;
  x += blockIdx.x * width, y += blockIdx.x * width;
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += THREADS) squares += float(x[i]) * float(x[i]);
  squares = Reduce(storage).Sum(squares);
  if (threadIdx.x == 0) gain = rsqrtf(squares / width + 1e-6f);
  if (!FAULTY) __syncthreads();
  for (int i = threadIdx.x; i < width; i += THREADS) y[i] = T(float(x[i]) * gain);
}

__global__ void cub_scan(int* x) {
  using Scan = cub::BlockScan<int, 64>;
  __shared__ Scan::TempStorage storage;
  int items[4];
  for (int i = 0; i < 4; ++i) items[i] = x[4 * threadIdx.x + i];
  Scan(storage).InclusiveSum(items, items);
  for (int i = 0; i < 4; ++i) x[4 * threadIdx.x + i] = items[i];
}

__global__ void groups_sum(const float4* x, float* sum, int n) {
  extern __shared__ float per_warp[];
  const auto block = cg::this_thread_block();
  const auto warp = cg::tiled_partition<32>(block);
  float own = 0;
  for (int i = blockIdx.x * block.size() + block.thread_rank(); i < n; i += gridDim.x * block.size())
    own += x[i].x + x[i].y + x[i].z + x[i].w;
  own = cg::reduce(warp, own, cg::plus<float>());
  if (warp.thread_rank() == 0) per_warp[warp.meta_group_rank()] = own;
  block.sync();
  if (block.thread_rank() < warp.meta_group_size()) atomicAdd(sum, per_warp[block.thread_rank()]);
}
