// Just enough of CUDA to run twins.cu on a CPU, as a stand-in. Threads are coroutines, and blocks run in order.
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
