// Products that the assembler may fuse into additions. Inline PTX keeps the C++ compiler from deciding first.

#define BINARY(name, ptx) \
    __device__ float name(float a, float b) { float r; asm(ptx " %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; }
BINARY(mul, "mul.f32")
BINARY(add, "add.f32")
BINARY(sub, "sub.f32")
BINARY(mul_rn, "mul.rn.f32")
BINARY(add_rn, "add.rn.f32")

// One block. Each row of `out` has operands of its own, a plane each of a, b, c and d, so that no product is shared.
extern "C" __global__ void contractions(const float* a, const float* b, const float* c, const float* d, float* out) {
    int i = threadIdx.x, n = blockDim.x;
    // Fused: into a sum, and into either side of a difference.
    out[i] = add(mul(a[i], b[i]), c[i]);
    i += n;
    out[i] = sub(mul(a[i], b[i]), c[i]);
    i += n;
    out[i] = sub(c[i], mul(a[i], b[i]));
    // Of two products, only the first is fused.
    i += n;
    out[i] = add(mul(a[i], b[i]), mul(c[i], d[i]));
    // Not fused: a stated rounding on either instruction.
    i += n;
    out[i] = add(mul_rn(a[i], b[i]), c[i]);
    i += n;
    out[i] = add_rn(mul(a[i], b[i]), c[i]);
    // Not fused: the product is also stored, in the last row.
    i += n;
    float product = mul(a[i], b[i]);
    out[i] = add(product, c[i]);
    out[i + n] = product;
}
