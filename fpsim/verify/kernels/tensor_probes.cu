// One tensor-core instruction a block, for one dot product: c[block] += a[block] . b[block].
//
// A vector is eight words, which is the depth of every instruction here. Each row of the left tile is a, each
// column of the right tile is b, and each accumulator starts as c. So all of a tile's outputs are the same, and only
// the layout along K matters. A binary16 accumulator fills both halves of its word. Kernels are named
// instruction_storage_accumulator.

#define KERNEL(name) extern "C" __global__ void name(const unsigned* a, const unsigned* b, unsigned* c)
#define NVRTC_VERSION (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)
#define WORDS 8

#define TWO(kind, v) kind(v[0]), kind(v[1])
#define FOUR(kind, v) TWO(kind, v), kind(v[2]), kind(v[3])
#define EIGHT(kind, v) FOUR(kind, v), kind(v[4]), kind(v[5]), kind(v[6]), kind(v[7])

// The accumulator's registers, as binary32 values and as pairs of binary16 values.
struct Total { float wide[8]; unsigned half[4]; };

__device__ Total start(const unsigned* c) {
    Total total;
    for (int i = 0; i < 8; i++) total.wide[i] = __uint_as_float(total.half[i % 4] = c[blockIdx.x]);
    __syncthreads();
    return total;
}
__device__ void finish(unsigned* c, unsigned bits) { if (threadIdx.x == 0) c[blockIdx.x] = bits; }
__device__ void finish(unsigned* c, float value) { finish(c, __float_as_uint(value)); }
__device__ unsigned word(const unsigned* vectors, int index) { return vectors[blockIdx.x * WORDS + index]; }

// The two words of a vector that a thread holds in mma.sync's and wgmma's fragments, each for two rows.
#define ROWS(v) "r"(word(v, threadIdx.x % 4)), "r"(word(v, threadIdx.x % 4)), \
                "r"(word(v, threadIdx.x % 4 + 4)), "r"(word(v, threadIdx.x % 4 + 4))
#define COLUMN(v) "r"(word(v, threadIdx.x % 4)), "r"(word(v, threadIdx.x % 4 + 4))

// For binary16 inputs, wmma is the one form that every generation has. Its fragments are opaque, so they are loaded.
#define WMMA_LOAD(operand, fragment, tile) \
    asm volatile("wmma.load." operand ".m16n16k16.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, [%8], 16;" \
                 : EIGHT("=r", fragment) : "l"(tile) : "memory");
#define WMMA_OPERANDS \
    __shared__ __align__(32) unsigned a_tile[16 * WORDS], b_tile[16 * WORDS]; \
    for (int i = threadIdx.x; i < 16 * WORDS; i += blockDim.x) { \
        a_tile[i] = word(a, i % WORDS); \
        b_tile[i] = word(b, i % WORDS); \
    } \
    Total total = start(c); \
    unsigned left[8], right[8]; \
    WMMA_LOAD("a.sync.aligned.row", left, a_tile) WMMA_LOAD("b.sync.aligned.col", right, b_tile)

KERNEL(mma_binary16_binary32) {
    WMMA_OPERANDS
    asm volatile("wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, "
                 "{%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19,%20,%21,%22,%23}, {%0,%1,%2,%3,%4,%5,%6,%7};"
                 : EIGHT("+f", total.wide) : EIGHT("r", left), EIGHT("r", right));
    finish(c, total.wide[0]);
}
KERNEL(mma_binary16_binary16) {
    WMMA_OPERANDS
    asm volatile("wmma.mma.sync.aligned.row.col.m16n16k16.f16.f16 {%0,%1,%2,%3}, "
                 "{%4,%5,%6,%7,%8,%9,%10,%11}, {%12,%13,%14,%15,%16,%17,%18,%19}, {%0,%1,%2,%3};"
                 : FOUR("+r", total.half) : EIGHT("r", left), EIGHT("r", right));
    finish(c, total.half[0]);
}

#define MMA(storage, shape, type) \
    KERNEL(mma_##storage##_binary32) { \
        Total total = start(c); \
        asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 " \
                     "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
                     : FOUR("+f", total.wide) : ROWS(a), COLUMN(b)); \
        finish(c, total.wide[0]); \
    }
#define MMA_INTO_HALF(storage) \
    KERNEL(mma_##storage##_binary16) { \
        Total total = start(c); \
        asm volatile("mma.sync.aligned.m16n8k32.row.col.f16." #storage "." #storage ".f16 " \
                     "{%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};" : TWO("+r", total.half) : ROWS(a), COLUMN(b)); \
        finish(c, total.half[0]); \
    }
#if __CUDA_ARCH__ >= 800
MMA(bfloat16, "m16n8k16", "bf16")
MMA(tf32, "m16n8k8", "tf32")
#endif
#if __CUDA_ARCH__ >= 890 && NVRTC_VERSION >= 1204
MMA(e4m3, "m16n8k32", "e4m3")
MMA(e5m2, "m16n8k32", "e5m2")
#endif
#if __CUDA_ARCH__ >= 890 && NVRTC_VERSION >= 1208
MMA_INTO_HALF(e4m3)
MMA_INTO_HALF(e5m2)
#endif

// The native 8-bit instructions need a target such as sm_90a, and 128 threads.
#ifdef NATIVE
// They read shared memory in pieces of 8 rows of 16 bytes. Two pieces lie along K, and then come the next 8 rows.
#define PIECE_BYTES 128ull

__device__ unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Fill a tile with copies of a vector, and return its descriptor: the address and both strides, in units of 16 bytes.
__device__ unsigned long long shared_tile(unsigned* tile, int rows, const unsigned* vectors) {
    for (int i = threadIdx.x; i < rows * WORDS; i += blockDim.x) tile[i] = word(vectors, i / 32 % 2 * 4 + i % 4);
    asm volatile("fence.proxy.async;" : : : "memory");
    return (shared_address(tile) & 0x3FFFF) / 16 | PIECE_BYTES / 16 << 16 | 2 * PIECE_BYTES / 16 << 32;
}

#if __CUDA_ARCH__ == 900
#define WGMMA(storage, output, type, field, registers, operands, ...) \
    KERNEL(native_##storage##_##output) { \
        __shared__ __align__(128) unsigned a_tile[64 * WORDS], b_tile[8 * WORDS]; \
        unsigned long long left = shared_tile(a_tile, 64, a), right = shared_tile(b_tile, 8, b); \
        Total total = start(c); \
        asm volatile("{ .reg .pred keep; setp.eq.u32 keep, 0, 0; wgmma.fence.sync.aligned; " \
                     "wgmma.mma_async.sync.aligned.m64n8k32." type "." #storage "." #storage " " \
                     registers ", " operands ", keep, 1, 1; " \
                     "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }" \
                     : __VA_ARGS__ : "l"(left), "l"(right) : "memory"); \
        finish(c, total.field[0]); \
    }
#define NATIVE_KERNELS(storage, code) \
    WGMMA(storage, binary32, "f32", wide, "{%0,%1,%2,%3}", "%4, %5", FOUR("+f", total.wide)) \
    WGMMA(storage, binary16, "f16", half, "{%0,%1}", "%2, %3", TWO("+r", total.half))

#else
// tcgen05 accumulates in tensor memory: a row a thread, and a word a column even for binary16.
#define TILE_ROWS 128
#define TILE_COLUMNS 16
#define DESCRIPTOR_VERSION (1ull << 46)
// The wait is bounded, so that an instruction that never reports back gives a wrong output.
#define MOST_WAITS 100000

__device__ void meet() {
    asm volatile("tcgen05.fence::before_thread_sync;" : : : "memory");
    __syncthreads();
    asm volatile("tcgen05.fence::after_thread_sync;" : : : "memory");
}

__device__ void tcgen05(const unsigned* a, const unsigned* b, unsigned* c, unsigned storage, unsigned wide) {
    __shared__ __align__(128) unsigned a_tile[TILE_ROWS * WORDS], b_tile[TILE_COLUMNS * WORDS];
    __shared__ unsigned long long done;
    __shared__ unsigned memory;
    unsigned long long left = shared_tile(a_tile, TILE_ROWS, a) | DESCRIPTOR_VERSION;
    unsigned long long right = shared_tile(b_tile, TILE_COLUMNS, b) | DESCRIPTOR_VERSION;
    unsigned instruction = wide << 4 | storage << 7 | storage << 10 | TILE_COLUMNS / 8 << 17 | TILE_ROWS / 16 << 24;
    unsigned barrier = shared_address(&done), total = wide ? c[blockIdx.x] : c[blockIdx.x] & 0xFFFF, ready = 0;
    bool first_warp = threadIdx.x < 32;
    if (threadIdx.x == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" : : "r"(barrier) : "memory");
    __syncwarp();
    if (first_warp)
        asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 32; "
                     "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
                     : : "r"(shared_address(&memory)) : "memory");
    meet();
    // Only the first warp's rows of the first column are set and read.
    if (first_warp)
        asm volatile("tcgen05.st.sync.aligned.32x32b.x1.b32 [%0], {%1}; tcgen05.wait::st.sync.aligned;"
                     : : "r"(memory), "r"(total) : "memory");
    meet();
    if (threadIdx.x == 0)
        asm volatile("{ .reg .pred keep; setp.eq.u32 keep, 0, 0; "
                     "tcgen05.mma.cta_group::1.kind::f8f6f4 [%0], %1, %2, %3, keep; "
                     "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%4]; }"
                     : : "r"(memory), "l"(left), "l"(right), "r"(instruction), "r"(barrier) : "memory");
    for (int wait = 0; wait < MOST_WAITS && !ready; wait++)
        asm volatile("{ .reg .pred over; mbarrier.try_wait.parity.shared::cta.b64 over, [%1], 0; "
                     "selp.u32 %0, 1, 0, over; }" : "=r"(ready) : "r"(barrier) : "memory");
    meet();
    if (first_warp)
        asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1]; tcgen05.wait::ld.sync.aligned;"
                     : "=r"(total) : "r"(memory) : "memory");
    meet();
    if (first_warp) asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 32;" : : "r"(memory) : "memory");
    finish(c, total);
}
#define NATIVE_KERNELS(storage, code) \
    KERNEL(native_##storage##_binary32) { tcgen05(a, b, c, code, 1); } \
    KERNEL(native_##storage##_binary16) { tcgen05(a, b, c, code, 0); }
#endif

// The code is the format's number in tcgen05's instruction descriptor.
NATIVE_KERNELS(e4m3, 0)
NATIVE_KERNELS(e5m2, 1)
#endif
