"""`simulate`: run unmodified Triton kernels on CPU tensors."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fpsim import rng
from fpsim.errors import UnsupportedError, first_line, needing_extra, unknown, whole_number
from fpsim.gpu.devices import as_device, require_cuda
from fpsim.gpu.launching import Launch
from fpsim.gpu.machine.engines.selection import ENGINES
from fpsim.gpu.machine.interface import MAX_STEPS

# The releases that the tests have passed on. A newer one is tried, and refused only if it lacks something.
_OLDEST_TRITON = (3, 8)
_SUPPORTED = "fpsim runs Triton 3.8 and 3.9"


@contextmanager
def simulate(
    device: Any = "a100", seed: int = 0, *, engine: str = "auto", max_steps: int = MAX_STEPS
) -> Iterator[list[Launch]]:
    """Inside the block, `kernel[grid](...)` runs on the simulated `device` and changes CPU tensors in place.

    Gives a list, to which each `Launch` is added. As on a GPU, each has a schedule of its own: the first that of
    `seed`, the next that of `seed + 1`. An autotuned kernel takes its first configuration that fits the device.
    Triton's driver is one for the process, so launches from other threads are simulated too.
    """
    if engine not in ENGINES:
        raise unknown("engine", engine, ENGINES)
    gpu = as_device(device)
    require_cuda(gpu, "fpsim.triton.simulate")
    version = _triton_version()
    try:
        from fpsim.triton.hooks import hooked
        from fpsim.triton.runner import Runner
    except ImportError as error:
        raise UnsupportedError(f"Triton {version} is installed, and {_SUPPORTED}: {first_line(error)}") from None
    runner = Runner(gpu, rng.check_seed(seed), engine, whole_number("max_steps", max_steps, 1, 2**32))
    with hooked(runner):
        yield runner.launches


def _triton_version() -> str:
    """That of the installed Triton, unless it is too old."""
    with needing_extra("triton", "Triton"):
        from triton import __version__ as version
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TRITON:
        raise UnsupportedError(
            f"Triton {version} is installed, and {_SUPPORTED}: run pip install '.[triton]' in the clone of fpsim"
        )
    return str(version)
