"""`launch`: run a user's kernel on the simulated GPU."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from fpsim import rng
from fpsim.array.containers import Array
from fpsim.errors import InputError, RaceWarning, whole_number
from fpsim.gpu.devices import Device, as_device
from fpsim.gpu.machine.engines.selection import EngineSelector
from fpsim.gpu.machine.finished_run import Run
from fpsim.gpu.machine.geometry import launch_extents
from fpsim.gpu.machine.job import MAX_STEPS, Job
from fpsim.gpu.machine.races.reports import Race
from fpsim.gpu.machine.schedule import Schedule
from fpsim.gpu.machine.stats import Stats
from fpsim.gpu.ptx.kernel import Approximation, Kernel
from fpsim.gpu.python.argument_buffers import PythonKernel
from fpsim.gpu.unwritten import Unwritten
from fpsim.printing import prints_as
from fpsim.strict_json import SCHEMA, nested

if TYPE_CHECKING:
    from fpsim.gpu.ptx.running.arguments import Pointer
    from fpsim.gpu.ptx.running.launch_setup import LoadedKernel
    from fpsim.gpu.ptx.running.pointer_tables import Resolver


@prints_as("launches.launch_text")
@dataclass(frozen=True, eq=False)
class Launch:
    """A finished launch. `outputs` holds the final array for each array argument, in order: the caller's own copies.

    `engine` says which one gave the result. `approximate` has the instructions that ran with no bit-exact model,
    each with its source line; if there are any, a GPU's last bits may differ. `notes` say what else to know of the run.

    The rest are for a loaded kernel. `compiled_for` is its code's architecture, such as "sm_90a", and `printed` is what
    its `printf` wrote. `unwritten` has for each output a mask of the elements that an `Unwritten` array still lacks,
    or None if there are none. `variables` has the `__device__` variables that the kernel uses, by name.
    """

    outputs: tuple[Array, ...]
    engine: str
    device: Device
    _run: Run = field(repr=False)
    _as_launched: tuple[Array, ...] = field(repr=False)
    approximate: tuple[Approximation, ...] = ()
    notes: tuple[str, ...] = ()
    compiled_for: str | None = None
    printed: str = ""
    unwritten: tuple[Array | None, ...] = field(default=(), repr=False)
    variables: Mapping[str, Array] = field(default_factory=dict, repr=False)
    _cluster: tuple[int, ...] = field(default=(1, 1, 1), repr=False)

    @property
    def schedule(self) -> Schedule:
        """When each block and warp ran."""
        return self._run.schedule

    @property
    def races(self) -> tuple[Race, ...]:
        """Those of `stats`, without working out a schedule."""
        return self._run.races

    @property
    def stats(self) -> Stats:
        """Counts, races, and time on the model's clock."""
        return self._run.stats

    def to_dict(self) -> dict[str, Any]:
        """The launch as strict JSON."""
        return {
            "schema": SCHEMA,
            "value": None,
            "bits": None,
            "outputs": [_listed(out) for out in self._as_launched],
            "settings": {"engine": self.engine, "device": str(self.device), "seed": self.schedule.seed},
            "stats": self.stats.to_dict(),
            "approximate": [each._asdict() for each in self.approximate],
            "notes": list(self.notes),
            "compiled_for": self.compiled_for,
            "printed": self.printed,
        }


def _listed(output: Array) -> Any:
    if output.dtype.names:
        return {name: _listed(output[name]) for name in output.dtype.names}
    if output.dtype.kind == "c":
        return {"real": nested(output.real), "imag": nested(output.imag)}
    return output.tolist() if output.dtype.kind in "iub" else nested(output)


class LaunchPlan:
    """A launch with everything fixed but the seed. `launch` runs one once, and an ensemble once for each seed.

    The arguments are checked and copied once. Where lockstep serves, the kernel too runs only once.
    `reachable` may also be a function that gives the live allocation at a host address. A `cooperative` launch is
    refused unless all of its blocks fit on the device at once.
    """

    def __init__(
        self,
        kernel: Callable[..., object] | Kernel,
        *args: Any,
        grid: int | tuple[int, ...],
        block: int | tuple[int, ...],
        shared: int = 0,
        cluster: int | tuple[int, ...] | None = None,
        cooperative: bool = False,
        variables: Mapping[str, Any] | None = None,
        reachable: Sequence[Any] | Resolver | None = None,
        arithmetic: Any = None,
        device: Any = "h100",
        engine: str = "auto",
        max_steps: int = MAX_STEPS,
    ) -> None:
        self._engine, self._engines = engine, EngineSelector(engine)
        self.device = as_device(device)
        extents = launch_extents(grid, block)
        self._new_job = partial(
            Job,
            grid=extents[0].size,
            block=extents[1].size,
            extents=extents,
            device=self.device,
            checked=True,
            max_steps=whole_number("max_steps", max_steps, 1, 2**32),
        )
        self._kernel: PythonKernel | LoadedKernel
        if isinstance(kernel, Kernel):
            # The instruction set takes a while to import, and Python kernels do not need it.
            from fpsim.gpu.ptx.running import launch_setup

            if arithmetic is not None:
                raise InputError("a loaded kernel's instructions fix its arithmetic, so it takes no arithmetic=")
            options = launch_setup.Options(shared, cluster, cooperative, variables, reachable)
            self._kernel = launch_setup.LoadedKernel(kernel, args, extents, self.device, options)
            return
        if whole_number("shared", shared, 0, 2**32):
            raise InputError("shared= is for a loaded kernel; a Python kernel asks for its own with w.shared")
        unwritten = next((arg for arg in args if isinstance(arg, Unwritten)), None)
        given = {"cluster=": cluster, "variables=": variables, "reachable=": reachable, "Unwritten": unwritten}
        for name, value in given.items():
            if value is not None:
                raise InputError(f"{name} is for a loaded kernel, and not for a Python one")
        self._kernel = PythonKernel(kernel, args, arithmetic)

    @property
    def reached(self) -> list[Pointer]:
        """The allocations that `reachable` has given. Each has an output, after those of the arguments."""
        return [] if isinstance(self._kernel, PythonKernel) else self._kernel.reached

    def run(self, seed: int, *, warns: bool = True) -> Launch:
        seed = rng.check_seed(seed)
        kernel = self._kernel
        if isinstance(kernel, PythonKernel):
            run = self._engines.run(lambda: kernel.job(self._new_job, seed), seed)
            launch = self._finished(run, kernel.outputs(run))
        else:
            left = kernel.run(self._new_job, self._engine, seed)
            launch = replace(
                self._finished(left.run, left.outputs, kernel.notes),
                compiled_for=kernel.kernel.compiled_for,
                printed=left.printed,
                unwritten=tuple(left.unwritten),
                variables=left.variables,
                _cluster=tuple(kernel.cluster),
            )
        for race in launch.races if warns else ():
            warnings.warn(str(race), RaceWarning, stacklevel=3)
        return launch

    def _finished(self, run: Run, outputs: Sequence[Array], notes: Sequence[str] = ()) -> Launch:
        noted = run.counters.noted
        return Launch(
            tuple(out.copy() for out in outputs),
            run.engine,
            self.device,
            run,
            tuple(outputs),
            approximate=tuple(sorted((each for each in noted if isinstance(each, Approximation)), key=_by_line)),
            notes=(*notes, *sorted(each for each in noted if isinstance(each, str))),
            unwritten=(None,) * len(outputs),
        )


def _by_line(approximation: Approximation) -> tuple[str, int, str]:
    file, _, line = approximation.line.rpartition(":")
    return file, int(line), approximation.instruction


def launch(
    kernel: Callable[..., object] | Kernel,
    *args: Any,
    grid: int | tuple[int, ...],
    block: int | tuple[int, ...],
    shared: int = 0,
    cluster: int | tuple[int, ...] | None = None,
    variables: Mapping[str, Any] | None = None,
    reachable: Sequence[Any] | None = None,
    arithmetic: Any = None,
    device: Any = "h100",
    seed: int = 0,
    engine: str = "auto",
    max_steps: int = MAX_STEPS,
) -> Launch:
    """Run `kernel(w, *args)` on `grid` blocks of `block` threads, under the schedule that `seed` picks.

    `grid` and `block` may be tuples of up to three extents, with x first. Arrays and lists become buffers in global
    memory, and the caller's are untouched. Views that overlap are one memory. Other arguments pass through. A data race
    is a RaceWarning, and shows in the result. `max_steps` bounds a warp's instructions.

    A kernel from `load_kernel` takes an array for each pointer, and `shared` bytes of dynamic shared memory. `cluster`
    groups its blocks, and `variables` fills its `__constant__` and `__device__` variables by name. `reachable` lists
    the arrays that it knows only by their addresses, such as `a.ctypes.data`; they come last in `outputs`.

    `device` is the simulated GPU. A Python kernel rounds in `arithmetic`, by default the format of its widest array.
    `engine` is "auto", "lockstep" or "stepped".

    Returns a Launch, with the final arrays in `outputs`. Raises KernelError if the kernel faults, and InputError for
    arguments that do not fit it.
    """
    plan = LaunchPlan(
        kernel,
        *args,
        grid=grid,
        block=block,
        shared=shared,
        cluster=cluster,
        variables=variables,
        reachable=reachable,
        arithmetic=arithmetic,
        device=device,
        engine=engine,
        max_steps=max_steps,
    )
    return plan.run(seed)
