"""A stand-in for CuPy. It is no GPU, and proves nothing about one.

Its arrays and sums are NumPy's, and its RawKernel runs kernels.cu compiled for the CPU. That tests the plumbing,
and that the CUDA kernels index and add as the simulated kernels do.
"""

import ctypes
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from fpsim.verify import worker_process

NAME = "stand-in (no GPU)"


def compile_for_host(folder):
    header, source = (
        Path(__file__).with_name("host_cuda.h"),
        Path(__file__).parents[2] / "fpsim/verify/kernels/kernels.cu",
    )
    flags = ["-shared", "-fPIC", "-O1", "-frounding-math", "-ffp-contract=off", "-include", header, "-x", "c++"]
    subprocess.run(["g++", *flags, source, "-o", folder / "cuda_kernels.so"], check=True)
    return ctypes.CDLL(str(folder / "cuda_kernels.so"))


def stand_in_cupy(library=None, capability=61):
    def raw_kernel(code, name):
        def call(grid, block, args):
            assert name in code or name.startswith(("arithmetic_", "atomic_", "approximate_"))
            assert all(isinstance(arg, np.ndarray | np.int32) for arg in args)
            words = [arg.ctypes.data if isinstance(arg, np.ndarray) else int(arg) for arg in args]
            launch = library.launch_without_barriers if name.startswith("approximate_") else library.launch
            launch(getattr(library, name), *grid, *block, (ctypes.c_long * 10)(*words))

        return call

    properties = {"name": NAME.encode(), "multiProcessorCount": 132, "maxThreadsPerMultiProcessor": 2048}
    runtime = SimpleNamespace(
        getDeviceProperties=lambda _: properties, driverGetVersion=int, runtimeGetVersion=int, deviceSynchronize=int
    )
    accelerators = {f"{verb}_{kind}_accelerators": list for verb in ("get", "set") for kind in ("routine", "reduction")}
    return SimpleNamespace(
        __version__="14.0.0",
        cuda=SimpleNamespace(runtime=runtime, Device=lambda: SimpleNamespace(id=0, compute_capability=str(capability))),
        _core=SimpleNamespace(**accelerators),
        RawKernel=raw_kernel,
        asarray=np.array,
        asnumpy=np.asarray,
        **{name: getattr(np, name) for name in ("zeros", "sum", "mean", "dot", "matmul")},
    )


class InProcessWorker:
    """A worker with no process of its own, so that it sees what a test has patched."""

    def __init__(self, name, meanwhile):
        self.backend, self.reply = worker_process.load(name)

    def started(self):
        return self.reply

    def observe(self, check, case, room):
        return worker_process.observe(self.backend, check, case, room)

    def stop(self):
        pass


def titles(verification, status):
    return {outcome.check for outcome in verification.outcomes if outcome.status == status}
