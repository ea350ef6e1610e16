"""One launch of a compiled Triton kernel, from Python's arguments to the changed tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.errors import InputError, UnsupportedError, quoted
from fpsim.gpu.devices import Device
from fpsim.gpu.launching import Launch, LaunchPlan
from fpsim.gpu.machine.geometry import launch_extents
from fpsim.gpu.ptx.running.arguments import Pointer
from fpsim.triton.arguments import FlatArgument, flattened, host_tensor, pointer_to, scalar_bytes, values_of
from fpsim.triton.compiling import Compiler


class Runner:
    """Runs a simulation's launches, each under the seed after the last one's."""

    def __init__(self, device: Device, seed: int, engine: str, max_steps: int) -> None:
        self.compiler = Compiler(device)
        self.launches: list[Launch] = []
        self._options: dict[str, Any] = {"device": device, "engine": engine, "max_steps": max_steps}
        self._seed = seed
        self._notes: list[str] = []

    @contextmanager
    def noting(self, note: str) -> Iterator[None]:
        """Add a note to the launches that are made inside."""
        self._notes.append(note)
        try:
            yield
        finally:
            self._notes.pop()

    def launch(self, compiled: Any, grid: Any, args: Sequence[Any]) -> None:
        """`args` has every argument of the Python function, in order, constants among them."""
        if not isinstance(grid, Sequence):
            raise InputError(f"a Triton kernel's grid is a tuple, such as (4,), not {quoted(grid)}")
        self.compiler.check_fit(compiled)
        if any(extent == 0 for extent in grid):
            return
        parameters = flattened(compiled, args)
        tensors = [host_tensor(p.name, p.value) if p.is_tensor else None for p in parameters]
        launch = self._run(compiled, tuple(grid), parameters, tensors)
        outputs = tuple(values_of(tensor) for tensor in tensors if tensor is not None)
        notes = (self.compiler.evidence(compiled), *self._notes, *launch.notes)
        self.launches.append(replace(launch, outputs=outputs, _as_launched=outputs, notes=notes))

    def _run(self, compiled: Any, grid: tuple[int, ...], parameters: list[FlatArgument], tensors: list[Any]) -> Launch:
        """Run on copies of the tensors' memory, and copy back once the launch has succeeded."""
        arguments = [
            scalar_bytes(parameter) if tensor is None else pointer_to(parameter.name, tensor)
            for parameter, tensor in zip(parameters, tensors, strict=True)
        ]
        pointers = [argument for argument in arguments if isinstance(argument, Pointer)]
        metadata = compiled.metadata
        if metadata.num_ctas > 1:
            raise UnsupportedError(f"{compiled.name} has num_ctas={metadata.num_ctas}, and fpsim has no clusters")
        shape = {"grid": grid, "block": metadata.num_warps * metadata.warp_size}
        launch_extents(**shape)
        kernel = self.compiler.runnable(compiled)
        arguments += _scratch(metadata, math.prod(grid))
        launch = LaunchPlan(kernel, *arguments, shared=metadata.shared, **shape, **self._options).run(self._seed)
        self._seed = (self._seed + 1) % 2**64
        for pointer, final in zip(pointers, launch.outputs, strict=False):
            # Memory that the kernel left alone is not written, since it may be read-only.
            if not np.array_equal(final, pointer.memory):
                pointer.memory[:] = final
        return launch


def _scratch(metadata: Any, programs: int) -> list[Pointer | None]:
    """Triton's last two parameters: memory for the kernel's own use, and for a profiler's. Most need neither."""
    sizes = metadata.global_scratch_size, metadata.profile_scratch_size
    return [Pointer(np.zeros(size * programs, np.uint8), name="Triton's scratch") if size else None for size in sizes]
