// Just enough of CUDA to run kernels.cu on a CPU, as a stand-in. Threads are coroutines, and blocks run in order.
#include <cfenv>
#include <cmath>
#include <cstring>
#include <ucontext.h>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define PLAIN_ARITHMETIC

struct Index { int x; };
static Index threadIdx, blockIdx, blockDim, gridDim;
static ucontext_t scheduler, threads[1024];
static bool done[1024];
static long arguments[10];
static void (*running)(long, long, long, long, long, long, long, long, long, long);

static void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }

static float __shfl_down_sync(unsigned, float value, int offset) {
    static float lanes[1024];
    lanes[threadIdx.x] = value;
    __syncthreads();
    float got = threadIdx.x % 32 + offset < 32 ? lanes[threadIdx.x + offset] : value;
    __syncthreads();
    return got;
}

static float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; }
static void atomicAdd(float* cell, float value) { *cell = flushed(flushed(*cell) + flushed(value)); }
static int atomicAdd(int* cell, int value) { return (*cell += value) - value; }

enum { rn = FE_TONEAREST, rz = FE_TOWARDZERO, rp = FE_UPWARD, rm = FE_DOWNWARD };
#define ROUNDED(mode, name, expression) \
    static float name##_##mode(volatile float a, volatile float b = 0, volatile float c = 0) { \
        std::fesetround(mode); volatile float result = expression; std::fesetround(rn); return result; }
#define OPERATIONS(mode) \
    ROUNDED(mode, add, a + b) ROUNDED(mode, sub, a - b) ROUNDED(mode, mul, a * b) ROUNDED(mode, div, a / b) \
    ROUNDED(mode, sqrt, sqrtf(a)) ROUNDED(mode, fma, fmaf(a, b, c))

// Atomics on single cells, as the PTX manual gives them. A float holds any sum of two 16-bit values closely enough
// that rounding it again is harmless.
static float added(float a, float b, const char* space, const char*) {
    return std::strcmp(space, "shared") ? flushed(flushed(a) + flushed(b)) : a + b;
}
template <class To, class From> static To as(From from) { To to; std::memcpy(&to, &from, sizeof to); return to; }
static unsigned short added(unsigned short a, unsigned short b, const char*, const char* ptx) {
    if (!std::strcmp(ptx, "noftz.f16"))
        return as<unsigned short>(_Float16(float(as<_Float16>(a)) + float(as<_Float16>(b))));
    float sum = as<float>(unsigned(a) << 16) + as<float>(unsigned(b) << 16);
    unsigned bits = as<unsigned>(sum);
    return sum != sum ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
#define ATOMIC_ADD(name, space, type, ptx, constraint) \
    static void name(type* cell, type value) { *cell = added(*cell, value, #space, ptx); }

// The "approximate" instructions are the host's own functions, so their tables are no GPU's.
static float host_rcp(float x) { return 1 / x; }
static float host_rsqrt(float x) { return 1 / sqrtf(x); }
static float approximated(const char* ptx, float x) {
    static const struct { const char* name; float (*function)(float); } functions[] = {
        {"rcp", host_rcp}, {"ex2", exp2f}, {"rsq", host_rsqrt}, {"sqr", sqrtf},
        {"lg2", log2f}, {"sin", sinf}, {"cos", cosf}, {"tan", tanhf}};
    for (auto& row : functions) if (!std::strncmp(ptx, row.name, 3)) return row.function(x);
    return NAN;
}
#define UNARY(name, ptx) static float name(float x) { return approximated(ptx, x); }

static long long ticks;
static long long sm_id() { return blockIdx.x % 132; }
static long long sm_cycles() { return ++ticks; }
static long long nanoseconds() { return ticks / 2; }

// A kernel that has no barrier needs no coroutines, which would take minutes over a whole table.
extern "C" void launch_without_barriers(void* kernel, int grid, int block, long* a) {
    running = reinterpret_cast<decltype(running)>(kernel);
    gridDim.x = grid, blockDim.x = block;
    for (blockIdx.x = 0; blockIdx.x < grid; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < block; threadIdx.x++)
            running(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
}

static void thread_body() {
    long* a = arguments;
    running(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
    done[threadIdx.x] = true;
}

extern "C" void launch(void* kernel, int grid, int block, long* given) {
    static std::vector<char> stacks(1024 << 15);
    std::memcpy(arguments, given, sizeof arguments);
    running = reinterpret_cast<decltype(running)>(kernel);
    gridDim.x = grid, blockDim.x = block;
    for (blockIdx.x = 0; blockIdx.x < grid; blockIdx.x++) {
        for (int t = 0; t < block; t++) {
            getcontext(&threads[t]);
            threads[t].uc_stack.ss_sp = &stacks[t << 15], threads[t].uc_stack.ss_size = 1 << 15;
            threads[t].uc_link = &scheduler, done[t] = false;
            makecontext(&threads[t], thread_body, 0);
        }
        for (bool busy = true; busy;) {
            busy = false;
            for (threadIdx.x = 0; threadIdx.x < block; threadIdx.x++)
                if (!done[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]), busy = true;
        }
    }
}
