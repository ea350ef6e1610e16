"""Time Triton kernels on the simulated GPU against Triton's own interpreter.

    python -m benchmarks.kernels_triton

It needs the `triton` extra. The targets are that softmax on 1823 x 781 and layer norm on 1024 x 768 are at least 5
times faster than with TRITON_INTERPRET=1, and that a 256 x 256 x 256 `tl.dot` is 3 times faster. Every check is on.
The exit status is 1 if one is missed. Each figure is the lesser CPU time of two launches. An earlier launch, which also
compiles the kernel or finds it in Triton's cache, is shown apart.
"""

import contextlib
import json
import os
import subprocess
import sys
import time

import torch

import fpsim.triton
from tests.ptx import triton_kernels as kernels

REPEATS = 5


def softmax():
    x = torch.randn(1823, 781)
    out = torch.empty_like(x)
    return lambda: kernels.softmax[(1823,)](out, x, 781, 781, TILE=1024), out, torch.softmax(x, 1)


def layer_norm():
    x, gain, bias = torch.randn(1024, 768), torch.randn(768), torch.randn(768)
    out = torch.empty_like(x)
    expected = torch.nn.functional.layer_norm(x, (768,), gain, bias)
    return lambda: kernels.layer_norm[(1024,)](out, x, gain, bias, 768, 1e-5, TILE=1024), out, expected


def matmul():
    a, b, out = torch.randn(256, 256).half(), torch.randn(256, 256).half(), torch.empty(256, 256)
    return lambda: kernels.matmul[(4, 4)](out, a, b, 256, 256, 256, TILE=64, DEPTH=32), out, a.float() @ b.float()


# How many times faster than the interpreter each must be.
TARGETS = {softmax: 5, layer_norm: 5, matmul: 3}


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def measured(surrounding):
    """For each case, the time of its first launch and the least of the others."""
    times = []
    for case in TARGETS:
        torch.manual_seed(0)
        launch, out, expected = case()
        with surrounding():
            times.append((seconds(launch), min(seconds(launch) for _ in range(REPEATS))))
        torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)
    return times


def main():
    # Triton chooses its interpreter when a kernel is defined, so that needs a process of its own.
    if os.environ.get("TRITON_INTERPRET") == "1":
        print(json.dumps(measured(contextlib.nullcontext)))
        return 0
    command = [sys.executable, "-m", "benchmarks.kernels_triton"]
    interpreted = json.loads(subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "1"}))
    missed = False
    print(f"{'':12}{'first launch':>14}{'fpsim':>10}{'interpreter':>13}{'speed-up':>10}{'target':>8}")
    for case, (first, ours), (_, theirs) in zip(TARGETS, measured(fpsim.triton.simulate), interpreted, strict=True):
        print(f"{case.__name__:12}{first:12.2f} s{ours:8.3f} s{theirs:11.3f} s{theirs / ours:10.1f}{TARGETS[case]:8}")
        missed |= theirs / ours < TARGETS[case]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
