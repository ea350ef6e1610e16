// One instruction of an AMD matrix core for each dot product. A block is one wave, and takes 8 words of a and of b.
// Every row of A is a and every column of B is b, so every element of the result is the same dot product.

#ifndef __HIPCC_RTC__
#include <hip/hip_runtime.h>
#endif

template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));

template <class T> __device__ T read_words(const unsigned* words) {
    T value;
    __builtin_memcpy(&value, words, sizeof value);
    return value;
}

#define KERNEL(storage) \
    extern "C" __global__ void matrix_##storage(const unsigned* a, const unsigned* b, float* total)

// A 16 x 16 MFMA spreads the depth over the wave's quarters: lanes 0 to 15 hold the first products, and so on.
// An instruction whose lanes hold one word takes half of the 8, and so runs twice.
#define MFMA(storage, instruction, ...) \
    KERNEL(storage) { \
        using Factors = __VA_ARGS__; \
        const int words = sizeof(Factors) / 4; \
        Vector<float, 4> c = total[blockIdx.x]; \
        for (int first = 0; first < 8; first += 4 * words) { \
            const int at = 8 * blockIdx.x + first + threadIdx.x / 16 * words; \
            c = __builtin_amdgcn_##instruction(read_words<Factors>(a + at), read_words<Factors>(b + at), c, 0, 0, 0); \
        } \
        if (threadIdx.x == 0) total[blockIdx.x] = c[0]; \
    }

// In a WMMA, every lane holds the whole depth.
#define WMMA(storage, instruction, ...) \
    KERNEL(storage) { \
        using Factors = __VA_ARGS__; \
        const int at = 8 * blockIdx.x; \
        Vector<float, 8> c = total[blockIdx.x]; \
        c = __builtin_amdgcn_##instruction(read_words<Factors>(a + at), read_words<Factors>(b + at), c); \
        if (threadIdx.x == 0) total[blockIdx.x] = c[0]; \
    }

#if defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx942__)
MFMA(binary16, mfma_f32_16x16x16f16, Vector<_Float16, 4>)
#endif

#if defined(__gfx908__)
MFMA(bfloat16, mfma_f32_16x16x8bf16, Vector<short, 2>)
#elif defined(__gfx90a__) || defined(__gfx942__)
MFMA(bfloat16, mfma_f32_16x16x16bf16_1k, Vector<short, 4>)
#endif

#if defined(__gfx942__)
MFMA(tf32, mfma_f32_16x16x8_xf32, Vector<float, 2>)
MFMA(e4m3fnuz, mfma_f32_16x16x32_fp8_fp8, long)
MFMA(e5m2fnuz, mfma_f32_16x16x32_bf8_bf8, long)
#endif

#if defined(__gfx1100__) || defined(__gfx1101__) || defined(__gfx1102__)
WMMA(binary16, wmma_f32_16x16x16_f16_w32, Vector<_Float16, 16>)
WMMA(bfloat16, wmma_f32_16x16x16_bf16_w32, Vector<short, 16>)
#endif
