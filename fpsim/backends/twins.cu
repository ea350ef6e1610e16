// CUDA twins of fpsim's simulated kernels (orders/kernels.py and orders/matrix.py).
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

// One tensor-core instruction a block, on one warp: c += a x transpose(b). A row of a or b is eight words.
#if __CUDA_ARCH__ >= 700
#define EIGHT(kind, v) kind(v[0]), kind(v[1]), kind(v[2]), kind(v[3]), kind(v[4]), kind(v[5]), kind(v[6]), kind(v[7])
// wmma is the one form that every generation has. Its tiles are 16 x 16.
KERNEL mma_binary16(const unsigned* a, const unsigned* b, float* c) {
    unsigned left[8], right[8];
    float total[8];
    a += blockIdx.x * 128, b += blockIdx.x * 128, c += blockIdx.x * 256;
    asm volatile("wmma.load.a.sync.aligned.row.m16n16k16.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, [%8], 16;"
                 : EIGHT("=r", left) : "l"(a) : "memory");
    asm volatile("wmma.load.b.sync.aligned.col.m16n16k16.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, [%8], 16;"
                 : EIGHT("=r", right) : "l"(b) : "memory");
    asm volatile("wmma.load.c.sync.aligned.row.m16n16k16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, [%8], 16;"
                 : EIGHT("=f", total) : "l"(c) : "memory");
    asm volatile("wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, "
                 "{%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19,%20,%21,%22,%23}, {%0,%1,%2,%3,%4,%5,%6,%7};"
                 : EIGHT("+f", total) : EIGHT("r", left), EIGHT("r", right));
    asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.f32 [%8], {%0,%1,%2,%3,%4,%5,%6,%7}, 16;"
                 : : EIGHT("f", total), "l"(c) : "memory");
}
#endif

// mma.sync has 16 x 8 tiles. Counted in words, its fragments are laid out alike for every input format.
#define MMA(name, shape_and_types) \
    KERNEL name(const unsigned* a, const unsigned* b, float* c) { \
        int group = threadIdx.x / 4, member = threadIdx.x % 4; \
        a += blockIdx.x * 128 + group * 8 + member; \
        b += blockIdx.x * 64 + group * 8 + member; \
        c += blockIdx.x * 128 + group * 8 + 2 * member; \
        asm volatile("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[64]), "+f"(c[65]) \
                     : "r"(a[0]), "r"(a[64]), "r"(a[4]), "r"(a[68]), "r"(b[0]), "r"(b[4])); \
    }
#if __CUDA_ARCH__ >= 800
MMA(mma_bfloat16, "m16n8k16.row.col.f32.bf16.bf16.f32")
MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32.f32")
#endif
#if __CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
MMA(mma_e4m3, "m16n8k32.row.col.f32.e4m3.e4m3.f32")
MMA(mma_e5m2, "m16n8k32.row.col.f32.e5m2.e5m2.f32")
#endif
