// CUDA versions of fpsim's simulated kernels (orders/gpu_kernels.py and orders/products/tiled.py).
//
// CuPy compiles with -ftz=true, and nvcc contracts a*b + c into an FMA. Both would change the bits, so all
// floating-point arithmetic here is inline PTX with an explicit rounding and no .ftz, which neither touches.

#define KERNEL extern "C" __global__ void

#ifndef PLAIN_ARITHMETIC
#define UNARY(name, ptx) \
    __device__ float name(float a) { float r; asm(ptx " %0, %1;" : "=f"(r) : "f"(a)); return r; }
#define BINARY(name, ptx) \
    __device__ float name(float a, float b) { float r; asm(ptx " %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; }
#define TERNARY(name, ptx) \
    __device__ float name(float a, float b, float c) { \
        float r; asm(ptx " %0, %1, %2, %3;" : "=f"(r) : "f"(a), "f"(b), "f"(c)); return r; }
// The generic address is converted, so that the instruction names its memory.
#define ATOMIC_ADD(name, space, type, ptx, constraint) \
    __device__ void name(type* cell, type value) { \
        asm volatile("{ .reg .u64 p; cvta.to." #space ".u64 p, %0; red." #space ".add." ptx " [p], %1; }" \
                     : : "l"(cell), constraint(value) : "memory"); }
#define SPECIAL(name, type, ptx) \
    __device__ type name() { type r; asm volatile(ptx : "=l"(r) : : "memory"); return r; }
SPECIAL(sm_id, long long, "{ .reg .u32 id; mov.u32 id, %%smid; cvt.u64.u32 %0, id; }")
SPECIAL(sm_cycles, long long, "mov.u64 %0, %%clock64;")
SPECIAL(nanoseconds, long long, "mov.u64 %0, %%globaltimer;")
#define OPERATIONS(mode) \
    BINARY(add_##mode, "add." #mode ".f32") BINARY(sub_##mode, "sub." #mode ".f32") \
    BINARY(mul_##mode, "mul." #mode ".f32") BINARY(div_##mode, "div." #mode ".f32") \
    UNARY(sqrt_##mode, "sqrt." #mode ".f32") TERNARY(fma_##mode, "fma." #mode ".f32")
#endif

__device__ int global_id() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Row k of `out` is operation k, in the order add, sub, mul, div, sqrt, fma.
#define ARITHMETIC(mode) \
    OPERATIONS(mode) \
    KERNEL arithmetic_##mode(const float* a, const float* b, const float* c, int n, float* out) { \
        int i = global_id(); \
        if (i >= n) return; \
        out[i] = add_##mode(a[i], b[i]); \
        out[n + i] = sub_##mode(a[i], b[i]); \
        out[2 * n + i] = mul_##mode(a[i], b[i]); \
        out[3 * n + i] = div_##mode(a[i], b[i]); \
        out[4 * n + i] = sqrt_##mode(a[i]); \
        out[5 * n + i] = fma_##mode(a[i], b[i], c[i]); \
    }
ARITHMETIC(rn)
ARITHMETIC(rz)
ARITHMETIC(rp)
ARITHMETIC(rm)

__device__ float own_element(const float* x, int n) { return global_id() < n ? x[global_id()] : 0.0f; }

__device__ float warp_total(float value) {
    for (int offset = 16; offset > 0; offset /= 2) value = add_rn(value, __shfl_down_sync(0xffffffffu, value, offset));
    return value;
}

__device__ float block_total(float value) {
    __shared__ float partial[1024];
    int thread = threadIdx.x, block = blockDim.x, stride = 1;
    partial[thread] = value;
    __syncthreads();
    while (2 * stride < block) stride *= 2;
    for (; stride > 0; stride /= 2) {
        if (thread < stride && thread + stride < block) partial[thread] = add_rn(partial[thread], partial[thread + stride]);
        __syncthreads();
    }
    return partial[0];
}

// random
KERNEL warp_sum(const float* x, int n, float* out) {
    float total = warp_total(own_element(x, n));
    if (threadIdx.x % 32 == 0 && global_id() < n) atomicAdd(out, total);
}

// warp. Waiting for a turn could deadlock a real GPU, so a second launch makes the atomics in launch order.
KERNEL warp_partials(const float* x, int n, float* partials) {
    float total = warp_total(own_element(x, n));
    if (threadIdx.x % 32 == 0 && global_id() < n) partials[global_id() / 32] = total;
}
KERNEL atomics_in_order(const float* partials, int n, float* out) {
    for (int i = 0; i < n; i++) atomicAdd(out, partials[i]);
}

// atomic
KERNEL atomic_sum(const float* x, int n, float* out) {
    if (global_id() < n) atomicAdd(out, x[global_id()]);
}

// block. finished[0] counts the blocks, and finished[1 + k] is the block that finished kth.
KERNEL block_sum(const float* x, int n, float* out, int* finished) {
    float total = block_total(own_element(x, n));
    if (threadIdx.x == 0) {
        atomicAdd(out, total);
        finished[1 + atomicAdd(finished, 1)] = blockIdx.x;
    }
}

// The same, noting a row for each block: its SM, then that SM's cycles and the GPU's time at its start and its end.
KERNEL timed_block_sum(const float* x, int n, float* out, int* finished, long long* rows) {
    long long first_cycle = sm_cycles(), started = nanoseconds();
    float total = block_total(own_element(x, n));
    if (threadIdx.x == 0) {
        atomicAdd(out, total);
        finished[1 + atomicAdd(finished, 1)] = blockIdx.x;
        long long last_cycle = sm_cycles(), ended = nanoseconds(), *row = rows + 5 * blockIdx.x;
        row[0] = sm_id(), row[1] = first_cycle, row[2] = last_cycle, row[3] = started, row[4] = ended;
    }
}

// One atomic addition to each cell, where it lies or in a copy in shared memory. 16-bit values travel as patterns.
#define ATOMICS(format, type, ptx, constraint) \
    ATOMIC_ADD(add_global_##format, global, type, ptx, constraint) \
    ATOMIC_ADD(add_shared_##format, shared, type, ptx, constraint) \
    KERNEL atomic_global_##format(type* cells, const type* addends) { \
        add_global_##format(cells + global_id(), addends[global_id()]); \
    } \
    KERNEL atomic_shared_##format(type* cells, const type* addends) { \
        __shared__ type own[1024]; \
        own[threadIdx.x] = cells[global_id()]; \
        __syncthreads(); \
        add_shared_##format(own + threadIdx.x, addends[global_id()]); \
        __syncthreads(); \
        cells[global_id()] = own[threadIdx.x]; \
    }
ATOMICS(binary32, float, "f32", "f")
#if __CUDA_ARCH__ >= 700 || defined(PLAIN_ARITHMETIC)
ATOMICS(binary16, unsigned short, "noftz.f16", "h")
#endif
#if __CUDA_ARCH__ >= 900 || defined(PLAIN_ARITHMETIC)
ATOMICS(bfloat16, unsigned short, "noftz.bf16", "h")
#endif

// An approximate instruction on each element.
#define APPROXIMATE(op) \
    UNARY(op##_approx, #op ".approx.f32") \
    KERNEL approximate_##op(const float* x, int n, float* out) { \
        if (global_id() < n) out[global_id()] = op##_approx(x[global_id()]); \
    }
APPROXIMATE(rcp) APPROXIMATE(ex2) APPROXIMATE(rsqrt) APPROXIMATE(sqrt)
APPROXIMATE(lg2) APPROXIMATE(sin) APPROXIMATE(cos)
#if __CUDA_ARCH__ >= 750 || defined(PLAIN_ARITHMETIC)
APPROXIMATE(tanh)
#endif

// two-pass
KERNEL block_partials(const float* x, int n, float* partials) {
    float total = block_total(own_element(x, n));
    if (threadIdx.x == 0) partials[blockIdx.x] = total;
}
KERNEL final_sum(const float* partials, int n, float* out) {
    float total = own_element(partials, n);
    for (int first = blockDim.x; first < n; first += blockDim.x) {
        int index = threadIdx.x + first;
        total = add_rn(total, index < n ? partials[index] : 0.0f);
    }
    total = block_total(total);
    if (threadIdx.x == 0) out[0] = total;
}

// grid-stride
__device__ float grid_stride_total(const float* x, int n) {
    __shared__ float partial[32];
    int thread = threadIdx.x, warps = blockDim.x / 32;
    float total = 0.0f;
    for (int i = global_id(); i < n; i += gridDim.x * blockDim.x) total = add_rn(total, x[i]);
    total = warp_total(total);
    if (thread % 32 == 0) partial[thread / 32] = total;
    __syncthreads();
    return warp_total(thread < warps ? partial[thread] : 0.0f);
}
KERNEL grid_stride_sum(const float* x, int n, float* out) {
    float total = grid_stride_total(x, n);
    if (threadIdx.x == 0) atomicAdd(out, total);
}
KERNEL grid_stride_partials(const float* x, int n, float* partials) {
    float total = grid_stride_total(x, n);
    if (threadIdx.x == 0) partials[blockIdx.x] = total;
}

// tiled and split-k. Each slice of K is added to `out` by an atomic, or stored in its own plane of it.
KERNEL tile_product(const float* a, const float* b, float* out, int rows, int depth, int columns, int tile,
                    int splits, int fused, int atomic) {
    __shared__ float a_tile[1024], b_tile[1024];
    int across = (columns + tile - 1) / tile, tiles = gridDim.x / splits, span = (depth + splits - 1) / splits;
    int y = threadIdx.x / tile, x = threadIdx.x % tile, part = blockIdx.x / tiles;
    int row = blockIdx.x % tiles / across * tile + y, column = blockIdx.x % across * tile + x;
    int end = (part + 1) * span < depth ? (part + 1) * span : depth;
    float total = 0.0f;
    for (int offset = 0; offset < span; offset += tile) {
        int k = part * span + offset;
        a_tile[threadIdx.x] = row < rows && k + x < end ? a[row * depth + k + x] : 0.0f;
        b_tile[threadIdx.x] = column < columns && k + y < end ? b[(k + y) * columns + column] : 0.0f;
        __syncthreads();
        for (int i = 0; i < tile && i < span - offset; i++) {
            float left = a_tile[y * tile + i], right = b_tile[i * tile + x];
            total = fused ? fma_rn(left, right, total) : add_rn(total, mul_rn(left, right));
        }
        __syncthreads();
    }
    if (row >= rows || column >= columns) return;
    if (atomic) atomicAdd(out + row * columns + column, total);
    else out[(part * rows + row) * columns + column] = total;
}
KERNEL add_planes(const float* workspace, int n, int splits, float* out) {
    if (global_id() >= n) return;
    float total = out[global_id()];
    for (int part = 0; part < splits; part++) total = add_rn(total, workspace[part * n + global_id()]);
    out[global_id()] = total;
}
