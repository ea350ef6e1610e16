"""One launch of a compiled Triton kernel, from Python's arguments to the changed tensors."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fpsim.array.containers import Array
from fpsim.errors import InputError, KernelError, RaceWarning, quoted
from fpsim.gpu.launching import Launch, LaunchPlan
from fpsim.gpu.machine.geometry import launch_extents
from fpsim.gpu.ptx.running.arguments import Pointer
from fpsim.triton.arguments import Parameter, parameters_of, pointer_to, tensor_parameter
from fpsim.triton.compiling import Compiler
from fpsim.triton.finished import Finished
from fpsim.triton.releases import Release
from fpsim.triton.simulation import Settings
from fpsim.triton.tensors import LiveTensors, elements_in, memory_of, unobserved, values_in
from fpsim.triton.unwritten import note_launch

_SCRATCH = "Triton's scratch"


class Result(NamedTuple):
    """The bytes that a launch leaves in a tensor's storage, and a mask of those that are still unwritten."""

    name: str
    tensor: Any
    memory: Array
    unwritten: Array | None

    def write_back(self) -> None:
        memory = memory_of(self.tensor)
        # Memory that the kernel left alone is not written, since it may be read-only.
        if not np.array_equal(self.memory, memory):
            memory[:] = self.memory
        note_launch(self.tensor, self.unwritten)


class Outcome(NamedTuple):
    """A launch that has run on copies of its tensors, and has changed none of them yet."""

    finished: Finished
    results: list[Result]


@dataclass
class Trial:
    """Holds back the outcomes of one autotuned configuration. `setting` names it in messages."""

    setting: str
    outcomes: list[Outcome] = field(default_factory=list)


_TRIAL: ContextVar[Trial | None] = ContextVar("trial", default=None)


@contextmanager
def trying(setting: str) -> Iterator[list[Outcome]]:
    """Give the outcomes of the launches inside, which take no effect until they are passed to `Runner.finish`."""
    trial = Trial(setting)
    token = _TRIAL.set(trial)
    try:
        yield trial.outcomes
    finally:
        _TRIAL.reset(token)


class Runner:
    """Runs a simulation's launches, each under the seed after the last one's."""

    def __init__(self, settings: Settings, release: Release, report: Callable[[Finished], None]) -> None:
        self.settings, self.release = settings, release
        self.compiler = Compiler(settings.device, settings.torch_device)
        self._report = report
        self._seed = settings.seed

    def launch(self, compiled: Any, grid: Any, args: Sequence[Any]) -> None:
        """`args` has every argument of the Python function, in order, constants among them."""
        if not isinstance(grid, Sequence):
            raise InputError(f"a Triton kernel's grid is a tuple, such as (4,), not {quoted(grid)}")
        self.compiler.check_fit(compiled)
        if any(extent == 0 for extent in grid):
            return
        shape = self._shape(compiled, tuple(grid))
        blocks = math.prod(shape["grid"])
        scratch = self._scratch(compiled, blocks)
        with unobserved():
            parameters = parameters_of(compiled, args, self.release)
            hidden = [Parameter(_SCRATCH, None) if scratch is None else tensor_parameter(_SCRATCH, scratch)]
            for size in self.release.profiler_scratch(compiled.metadata):
                hidden.append(Parameter(_SCRATCH, Pointer(np.zeros(size * blocks, np.uint8)) if size else None))
            outcome = self._run(compiled, shape, parameters, hidden)
        self.finish(outcome)

    def finish(self, outcome: Outcome) -> None:
        """Let a launch take effect."""
        if (trial := _TRIAL.get()) is not None:
            trial.outcomes.append(outcome)
            return
        with unobserved():
            for result in outcome.results:
                result.write_back()
        self._seed = (self._seed + 1) % 2**64
        if printed := outcome.finished.launch.printed:
            sys.stdout.write(printed)
        self._report(outcome.finished)

    def _shape(self, compiled: Any, programs: tuple[int, ...]) -> dict[str, Any]:
        """A program is one block, or with `num_ctas` a cluster of them."""
        metadata = compiled.metadata
        block = metadata.num_warps * metadata.target.warp_size
        launch_extents(programs, block)
        shape = {"grid": programs, "block": block, "shared": metadata.shared}
        if metadata.num_ctas > 1:
            cluster = self.release.cluster(metadata)
            shape |= {"grid": tuple(map(math.prod, zip((*programs, 1, 1), cluster, strict=False))), "cluster": cluster}
        return shape | {"cooperative": metadata.launch_cooperative_grid}

    def _scratch(self, compiled: Any, blocks: int) -> Any:
        """Memory for the kernel's own use, such as for the descriptors that it makes. Most need none."""
        if not compiled.metadata.global_scratch_size:
            return None
        if (allocate := self.release.allocator()) is None:
            raise InputError(
                f"{compiled.name} needs scratch memory on {self.settings.device}: call triton.set_allocator first"
            )
        return allocate(compiled.metadata.global_scratch_size * blocks, compiled.metadata.global_scratch_align, 0)

    def _run(
        self, compiled: Any, shape: dict[str, Any], parameters: list[Parameter], hidden: list[Parameter]
    ) -> Outcome:
        """`hidden` are the parameters that Triton adds."""
        live = LiveTensors()

        def reachable(address: int) -> Pointer | None:
            tensor = live.containing(address)
            return None if tensor is None else pointer_to(None, tensor)

        settings = self.settings
        plan = LaunchPlan(
            self.compiler.runnable(compiled),
            *(each.value for each in parameters + hidden),
            **shape,
            device=settings.device,
            engine=settings.engine,
            max_steps=settings.max_steps,
            reachable=reachable,
        )
        launch = _checked_run(plan, self._seed)
        finals = list(zip(launch.outputs, launch.unwritten, strict=True))
        given = [each for each in parameters if each.tensor is not None]
        results = [Result(each.name, each.tensor, *final) for each, final in zip(given, finals, strict=False)]
        outputs = tuple(values_in(each.memory, each.tensor) for each in results)
        unwritten = tuple(None if mask is None else elements_in(mask, tensor) for _, tensor, _, mask in results)
        for pointer, final in zip(plan.reached, finals[len(finals) - len(plan.reached) :], strict=True):
            results.append(Result(str(pointer.name), live.containing(pointer.address), *final))
        notes = (self.compiler.evidence(compiled), *launch.notes)
        launch = replace(launch, outputs=outputs, _as_launched=outputs, unwritten=unwritten, notes=notes)
        return Outcome(Finished(compiled.name, launch, not self.compiler.is_substitute(compiled)), results)


def _checked_run(plan: LaunchPlan, seed: int) -> Launch:
    """A race or a fault names the autotuned configuration that it came from."""
    trial = _TRIAL.get()
    setting = "" if trial is None else f" (autotuned with {trial.setting})"
    try:
        launch = plan.run(seed, warns=False)
    except KernelError as error:
        error.args = (f"{error}{setting}",)
        raise
    for race in launch.races:
        warnings.warn(f"{race}{setting}", RaceWarning, stacklevel=1)
    return launch
