"""Two versions of a CUDA dot product, compiled and run with no GPU. It needs the `cuda` extra."""

import warnings

import numpy as np

import fpsim

SOURCE = """
__global__ void dot(const float* a, const float* b, int n, float* out) {
    __shared__ float partial[256];
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    partial[t] = i < n ? a[i] * b[i] : 0.0f;
    __syncthreads();
    for (int stride = blockDim.x / 2; stride > 0; stride /= 2) {
        if (t < stride) partial[t] += partial[t + stride];
        if (stride > LAST_BARRIER) __syncthreads();
    }
    if (t == 0) atomicAdd(out, partial[0]);
}
"""

if __name__ == "__main__":
    a, b = (fpsim.generate("normal", 4096, seed=seed) for seed in (0, 1))
    arguments = a, b, len(a), np.zeros(1, np.float32)

    kernel = fpsim.load_kernel(SOURCE, defines={"LAST_BARRIER": 0})
    runs = fpsim.ensemble(fpsim.launch, kernel, *arguments, grid=16, block=256, seeds=100)
    print(f"{kernel} gives {runs.distinct} distinct results in {len(runs)} runs")
    print("the first is explained by", fpsim.diagnose("dot", a, b, got=runs.first.outputs[-1]).verdict)

    # One warp is left only after the stride of 32, so this drops a barrier that is needed.
    warnings.simplefilter("ignore", fpsim.RaceWarning)
    hasty = fpsim.load_kernel(SOURCE, defines={"LAST_BARRIER": 64})
    print(fpsim.launch(hasty, *arguments, grid=16, block=256).stats.races[0])
