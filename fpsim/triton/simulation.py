"""`simulate`: run unmodified Triton kernels on CPU tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fpsim import rng
from fpsim.errors import first_line, needing_extra, unknown, whole_number
from fpsim.gpu.devices import Device, as_device, require_cuda
from fpsim.gpu.launching import Launch
from fpsim.gpu.machine.engines.selection import ENGINES
from fpsim.gpu.machine.job import MAX_STEPS
from fpsim.triton.finished import Finished
from fpsim.triton.releases import Release

AUTOTUNE = ("first", "all")


@dataclass(frozen=True)
class Settings:
    """How a simulation runs its launches. `torch_device` is where a script should make its tensors."""

    device: Device
    seed: int
    autotune: str = "first"
    engine: str = "auto"
    max_steps: int = MAX_STEPS
    torch_device: Any = "cpu"


def check_autotune(autotune: str) -> str:
    if autotune not in AUTOTUNE:
        raise unknown("autotune", autotune, AUTOTUNE)
    return autotune


@contextmanager
def intercepting(settings: Settings, report: Callable[[Finished], None]) -> Iterator[None]:
    """Run Triton's launches, and `report` each. Raises InputError if the installed Triton cannot be driven."""
    release = Release()
    try:
        with needing_extra("torch", "PyTorch"):
            from fpsim.triton.hooks import hooked
            from fpsim.triton.runner import Runner
    except (ImportError, AttributeError) as error:
        raise release.refusal(first_line(error)) from None
    with hooked(Runner(settings, release, report)):
        yield


@contextmanager
def simulate(
    device: Any = "a100", seed: int = 0, *, autotune: str = "first", engine: str = "auto", max_steps: int = MAX_STEPS
) -> Iterator[list[Launch]]:
    """Inside the block, `kernel[grid](...)` runs on the simulated `device` and changes CPU tensors in place.

    Gives a list, to which each `Launch` is added. As on a GPU, each has a schedule of its own: the first that of
    `seed`, the next that of `seed + 1`. A kernel sees memory from `torch.empty` in the block as unwritten.

    An autotuned kernel takes its first configuration that fits the device. With `autotune="all"` the others run too,
    from the same inputs and seed. Each adds a `Launch` with its `config` and its `differences` from the first, and the
    tensors get the first one's results.

    Triton's driver is one for the process, so launches from other threads are simulated too.

    `engine` and `max_steps` are as for `fpsim.launch`. Returns a context manager. Raises InputError for a device that
    does not run CUDA, and a launch raises KernelError if it faults.
    """
    if engine not in ENGINES:
        raise unknown("engine", engine, ENGINES)
    gpu = as_device(device)
    require_cuda(gpu, "fpsim.triton.simulate")
    max_steps = whole_number("max_steps", max_steps, 1, 2**32)
    settings = Settings(gpu, rng.check_seed(seed), check_autotune(autotune), engine, max_steps)
    launches: list[Launch] = []
    with intercepting(settings, lambda finished: launches.extend([finished.launch, *finished.others])):
        from fpsim.triton.unwritten import noting_empty_tensors

        with noting_empty_tensors():
            yield launches
