// Kernels with many products and sums, written to check the contraction rule after it was settled.

#include <cuda_fp16.h>

#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)

template <class T> __global__ void gravity(const T* p, T* force, int n, T softening) {
    int i = INDEX;
    T fx = 0, fy = 0, fz = 0;
    for (int j = 0; j < n; j++) {
        T dx = p[3 * j] - p[3 * i], dy = p[3 * j + 1] - p[3 * i + 1], dz = p[3 * j + 2] - p[3 * i + 2];
        T r = rsqrt(dx * dx + dy * dy + dz * dz + softening * softening);
        fx -= dx * r * r * r, fy -= dy * r * r * r, fz -= dz * r * r * r;
    }
    force[3 * i] = fx, force[3 * i + 1] = fy, force[3 * i + 2] = fz;
}

template <class T> __global__ void butterfly(T* re, T* im, const T* angle, int half) {
    int i = INDEX, j = i + half;
    T c = cos(angle[i]), s = sin(angle[i]);
    T tr = c * re[j] - s * im[j], ti = c * im[j] + s * re[j];
    re[j] = re[i] - tr, im[j] = im[i] - ti;
    re[i] += tr, im[i] += ti;
}

template <class T> __global__ void inverse3(const T* in, T* out) {
    const T* m = in + 9 * INDEX;
    T cofactor[9];
    for (int r = 0; r < 3; r++)
        for (int c = 0; c < 3; c++) {
            int r1 = (r + 1) % 3 * 3, r2 = (r + 2) % 3 * 3, c1 = (c + 1) % 3, c2 = (c + 2) % 3;
            cofactor[3 * c + r] = m[r1 + c1] * m[r2 + c2] - m[r1 + c2] * m[r2 + c1];
        }
    T determinant = m[0] * cofactor[0] + m[1] * cofactor[3] + m[2] * cofactor[6];
    for (int k = 0; k < 9; k++) out[9 * INDEX + k] = cofactor[k] / determinant;
}

template <class T> __global__ void option_price(const T* spot, const T* years, T* call, T* put, T rate, T sigma) {
    int i = INDEX;
    T root = sqrt(years[i]);
    T d1 = (log(spot[i] / 100) + (rate + sigma * sigma / 2) * years[i]) / (sigma * root), d2 = d1 - sigma * root;
    T strike = 100 * exp(-rate * years[i]);
    call[i] = spot[i] * normcdf(d1) - strike * normcdf(d2);
    put[i] = strike * normcdf(-d2) - spot[i] * normcdf(-d1);
}

template <class T> __global__ void lorenz(T* state, int steps, T dt) {
    T *s = state + 3 * INDEX, x = s[0], y = s[1], z = s[2];
    for (int k = 0; k < steps; k++) {
        T mx = x + dt / 2 * 10 * (y - x), my = y + dt / 2 * (x * (28 - z) - y), mz = z + dt / 2 * (x * y - 2.6f * z);
        x += dt * 10 * (my - mx), y += dt * (mx * (28 - mz) - my), z += dt * (mx * my - 2.6f * mz);
    }
    s[0] = x, s[1] = y, s[2] = z;
}

template <class T> __global__ void adam(T* w, T* m, T* v, const T* g, T rate, T b1, T b2, T decay, int step) {
    int i = INDEX;
    m[i] = b1 * m[i] + (1 - b1) * g[i];
    v[i] = b2 * v[i] + (1 - b2) * g[i] * g[i];
    T update = m[i] / (1 - pow(b1, T(step))) / (sqrt(v[i] / (1 - pow(b2, T(step)))) + T(1e-8));
    w[i] -= rate * (update + decay * w[i]);
}

template <class T> __global__ void ray_sphere(const T* ray, const T* balls, int n, T* shade) {
    const T* d = ray + 3 * INDEX;
    T nearest = 1e9, a = d[0] * d[0] + d[1] * d[1] + d[2] * d[2];
    for (const T* s = balls; s < balls + 4 * n; s += 4) {
        T b = d[0] * s[0] + d[1] * s[1] + d[2] * s[2];
        T discriminant = b * b - a * (s[0] * s[0] + s[1] * s[1] + s[2] * s[2] - s[3] * s[3]);
        T t = discriminant > 0 ? (b - sqrt(discriminant)) / a : nearest;
        if (t < nearest) nearest = t, shade[INDEX] = (t * d[2] - s[2]) / s[3] - T(0.1) * t;
    }
}

template <class T> __global__ void heat(const T* u, T* next, int width, T alpha) {
    int i = INDEX, column = i % width;
    T total = -4 * alpha * u[i];
    if (column > 0) total += alpha * u[i - 1];
    if (column < width - 1) total += alpha * u[i + 1];
    next[i] = u[i] + total + alpha * (u[i - width] + u[i + width]) - u[i] * u[i] * u[i];
}

template <class T> __global__ void norm_gradient(const T* x, const T* dy, T* dx, int width, T mean, T scale) {
    T first = 0, second = 0;
    for (int k = threadIdx.x; k < width; k += 32) first += dy[k], second += dy[k] * (x[k] - mean) * scale;
    for (int lane = 16; lane; lane /= 2) {
        first += __shfl_xor_sync(~0u, first, lane);
        second += __shfl_xor_sync(~0u, second, lane);
    }
    for (int k = threadIdx.x; k < width; k += 32)
        dx[k] = (dy[k] - first / width - (x[k] - mean) * scale * second / width) * scale;
}

template <class T> __global__ void mandelbrot(const T* c, int* count) {
    T x = 0, y = 0;
    int k = 0;
    for (; k < 100 && x * x + y * y < 4; k++) {
        T next = x * x - y * y + c[2 * INDEX];
        y = 2 * x * y + c[2 * INDEX + 1], x = next;
    }
    count[INDEX] = k;
}

template <class H> __global__ void rotary(H* x, H* y, const H* cosine, const H* sine, H gain) {
    int i = INDEX;
    H a = x[i] * gain, b = y[i] * gain;
    x[i] = a * cosine[i] - b * sine[i];
    y[i] = b * cosine[i] + a * sine[i] + a;
}

#define BOTH(kernel) (void*)kernel<float>, (void*)kernel<double>
__device__ void* instances[] = {
    BOTH(gravity), BOTH(butterfly), BOTH(inverse3), BOTH(option_price), BOTH(lorenz), BOTH(adam), BOTH(ray_sphere),
    BOTH(heat), BOTH(norm_gradient), BOTH(mandelbrot), (void*)rotary<__half>, (void*)rotary<__half2>,
};
