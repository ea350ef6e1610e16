// Sums and a scan, in the styles that CUDA programmers use. Blocks have a power of two of threads, from 32 up.

__device__ float warp_total(float value) {
    for (int offset = 16; offset > 0; offset /= 2) value += __shfl_down_sync(0xffffffffu, value, offset);
    return value;
}

// A loop across the grid, shuffles within each warp, and shuffles again over the warps' totals.
extern "C" __global__ void shuffle_sum(const float* x, int n, float* partials) {
    __shared__ float of_warp[32];
    float total = 0.0f;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) total += x[i];
    total = warp_total(total);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = total;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    total = warp_total(threadIdx.x < blockDim.x / 32 ? of_warp[threadIdx.x] : 0.0f);
    if (threadIdx.x == 0) partials[blockIdx.x] = total;
}

// A halving tree in dynamic shared memory: a float for each thread.
__device__ float block_total(const float* x, int n) {
    extern __shared__ float partial[];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    partial[threadIdx.x] = i < n ? x[i] : 0.0f;
    __syncthreads();
    for (int stride = blockDim.x / 2; stride > 0; stride /= 2) {
        if (threadIdx.x < stride) partial[threadIdx.x] += partial[threadIdx.x + stride];
        __syncthreads();
    }
    return threadIdx.x == 0 ? partial[0] : 0.0f;
}

extern "C" __global__ void shared_sum(const float* x, int n, float* partials) {
    float total = block_total(x, n);
    if (threadIdx.x == 0) partials[blockIdx.x] = total;
}

// The same tree, and then one atomic for each block, in whatever order the blocks finish.
extern "C" __global__ void atomic_sum(const float* x, int n, float* out) {
    float total = block_total(x, n);
    if (threadIdx.x == 0) atomicAdd(out, total);
}

// The running sums within each block, by doubling the distance. It needs two floats of shared memory a thread.
extern "C" __global__ void block_scan(const float* x, int n, float* sums) {
    extern __shared__ float partial[];
    float *from = partial, *to = partial + blockDim.x;
    int thread = threadIdx.x, i = blockIdx.x * blockDim.x + thread;
    from[thread] = i < n ? x[i] : 0.0f;
    __syncthreads();
    for (int distance = 1; distance < blockDim.x; distance *= 2) {
        to[thread] = thread >= distance ? from[thread - distance] + from[thread] : from[thread];
        __syncthreads();
        float* written = to;
        to = from;
        from = written;
    }
    if (i < n) sums[i] = from[thread];
}

// Each thread adds ITEMS neighbours, and a butterfly gives every lane its warp's total.
template <class T, int ITEMS>
__global__ void butterfly_sum(const T* x, int n, T* partials) {
    int thread = blockIdx.x * blockDim.x + threadIdx.x;
    T total = 0;
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        if (thread * ITEMS + k < n) total += x[thread * ITEMS + k];
    }
    for (int mask = 16; mask > 0; mask /= 2) total += __shfl_xor_sync(0xffffffffu, total, mask);
    if (thread % 32 == 0) partials[thread / 32] = total;
}
template __global__ void butterfly_sum<double, 4>(const double*, int, double*);
