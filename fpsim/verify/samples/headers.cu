// Kernels that use the toolkit's headers: cooperative groups, CUB and the half types.

#include <cooperative_groups.h>
#include <cub/block/block_reduce.cuh>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace cg = cooperative_groups;

// Each tile of 16 threads adds its elements with shuffles.
extern "C" __global__ void group_sum(const float* x, int n, float* partials) {
    cg::thread_block block = cg::this_thread_block();
    cg::thread_block_tile<16> tile = cg::tiled_partition<16>(block);
    int i = block.group_index().x * block.size() + block.thread_rank();
    float total = i < n ? x[i] : 0.0f;
    for (int offset = tile.size() / 2; offset > 0; offset /= 2) total += tile.shfl_down(total, offset);
    if (tile.thread_rank() == 0) partials[i / tile.size()] = total;
}

// Blocks of 128 threads, with four neighbours for each thread.
extern "C" __global__ void cub_sum(const float* x, int n, float* partials) {
    using BlockReduce = cub::BlockReduce<float, 128>;
    __shared__ BlockReduce::TempStorage storage;
    int first = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
    float items[4];
    for (int k = 0; k < 4; k++) items[k] = first + k < n ? x[first + k] : 0.0f;
    float total = BlockReduce(storage).Sum(items);
    if (threadIdx.x == 0) partials[blockIdx.x] = total;
}

// a b + a in binary16, two elements at a time, and then the sum of each pair, rounded to bfloat16.
extern "C" __global__ void half_pairs(const __half2* a, const __half2* b, int pairs, float* out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= pairs) return;
    float2 both = __half22float2(__hfma2(a[i], b[i], a[i]));
    out[i] = __bfloat162float(__float2bfloat16(both.x + both.y));
}
