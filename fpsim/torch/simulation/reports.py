"""`SimulationReport`: how `simulate` computed each op, and which ops it left to the CPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from fpsim.printing import prints_as
from fpsim.strict_json import SCHEMA
from fpsim.triton.finished import CheckedConfigurations, Finished

# With evidence of these kinds, a call gives the GPU's own bits from the GPU's inputs.
_KNOWN = ("hardware", "compiled-code", "source")
APPROXIMATE = "approximate"
# Why a Triton kernel can vary, and the fix.
_RACES = "it has a data race", "mend the race that the warning names"
_ATOMICS = (
    "its atomics meet at one address, in an order that changes. Only integer sums and maxima are safe from that",
    "store each program's part, and add the parts in a second launch",
)


class Simulated(NamedTuple):
    """An operation on tensors of one format, how it was computed, and how well that is known to be the GPU's way."""

    op: str
    format: str
    method: str
    evidence: str


class Native(NamedTuple):
    """An operation that rounds or draws, but that the CPU computed, and why."""

    op: str
    reason: str


@dataclass(frozen=True)
class Nondeterministic:
    """An operation whose results can vary from run to run on CUDA. `fix` is its deterministic replacement.

    `module` is as in `named_modules`, and empty for the model itself or outside any module.
    """

    op: str
    module: str
    phase: str
    cause: str
    fix: str
    calls: int


@prints_as("torch.simulations.simulation_text")
@dataclass
class SimulationReport:
    """Counts of calls, which grow as the model runs.

    Each call that rounds or draws is in one of `faithful`, `approximate` and `plausible`.
    `tf32` is the option as it was given, and `in_tf32` counts the calls that ran so.
    `exact` has the operations that do not round, so that the CPU gives what any device does. `overflow` names the
    first simulated operation on a half type that made an infinity or a NaN from finite inputs. `nondeterministic` has
    the operations that can vary on a real GPU, whether or not they do here. With `autotune="all"`, `autotuned` says for
    each Triton kernel what its other configurations gave.
    """

    device: str
    tf32: bool | None
    seed: int
    simulated: Counter[Simulated] = field(default_factory=Counter)
    native: Counter[Native] = field(default_factory=Counter)
    exact: Counter[str] = field(default_factory=Counter)
    overflow: str | None = None
    nondeterministic: list[Nondeterministic] = field(default_factory=list)
    autotuned: dict[str, CheckedConfigurations] = field(default_factory=dict)

    def _calls(self, wanted: Callable[[Simulated], bool]) -> Counter[str]:
        calls: Counter[str] = Counter()
        for entry, count in self.simulated.items():
            if wanted(entry):
                calls[entry.op] += count
        return calls

    @property
    def faithful(self) -> Counter[str]:
        """The operations that give the GPU's own bits, if their inputs are the GPU's."""
        return self._calls(lambda entry: entry.evidence in _KNOWN)

    @property
    def approximate(self) -> Counter[str]:
        """Those that would, but for an approximate instruction that the device has no table for."""
        return self._calls(lambda entry: entry.evidence == APPROXIMATE)

    @property
    def plausible(self) -> Counter[str]:
        """Those whose kernel is not known, or that ran natively. Their errors have the right size."""
        calls = self._calls(lambda entry: entry.evidence not in (*_KNOWN, APPROXIMATE))
        for entry, count in self.native.items():
            calls[entry.op] += count
        return calls

    @property
    def in_tf32(self) -> Counter[str]:
        """The operations whose products ran on tf32 tensor cores."""
        return self._calls(lambda entry: "tf32 tensor cores" in entry.method)

    @property
    def launches(self) -> int:
        """How many Triton kernels ran."""
        return self._calls(lambda entry: entry.format == "Triton").total()

    @property
    def raced(self) -> bool:
        """Whether a Triton kernel had a race, in any configuration that ran."""
        in_others = any(checked.racing for checked in self.autotuned.values())
        return in_others or any((entry.cause, entry.fix) == _RACES for entry in self.nondeterministic)

    @property
    def setting(self) -> str:
        """The device and the options, in words."""
        tf32 = {True: ", tf32", False: ", no tf32", None: ""}[self.tf32]
        return f"{self.device}{tf32}, seed {self.seed}"

    def count_launch(self, finished: Finished) -> None:
        """A Triton kernel has run. Atomics and races leave its result to the schedule."""
        kernel, launch, is_own_code, others = finished
        if others:
            self.autotuned.setdefault(kernel, CheckedConfigurations()).add(others)
        is_settled = is_own_code and not launch.stats.atomics and not launch.stats.races
        evidence = "model" if not is_settled else APPROXIMATE if launch.approximate else "compiled-code"
        self.simulated[Simulated(kernel, "Triton", "; ".join(launch.notes), evidence)] += 1
        if launch.races or launch.stats.atomic_contention > 1:
            self._count_varying(Nondeterministic(kernel, "", "forward", *(_RACES if launch.races else _ATOMICS), 1))

    def _count_varying(self, entry: Nondeterministic) -> None:
        for position, known in enumerate(self.nondeterministic):
            if replace(known, calls=1) == entry:
                self.nondeterministic[position] = replace(known, calls=known.calls + 1)
                return
        self.nondeterministic.append(entry)

    def clear(self) -> None:
        for calls in (self.simulated, self.native, self.exact, self.autotuned):
            calls.clear()
        self.overflow = None

    def to_dict(self) -> dict[str, Any]:
        """The report as strict JSON."""
        return {
            "schema": SCHEMA,
            **vars(self),
            "simulated": [{**entry._asdict(), "calls": calls} for entry, calls in self.simulated.items()],
            "native": [{**entry._asdict(), "calls": calls} for entry, calls in self.native.items()],
            "exact": dict(self.exact),
            "nondeterministic": [asdict(entry) for entry in self.nondeterministic],
            "autotuned": {kernel: checked.to_dict() for kernel, checked in self.autotuned.items()},
            **{name: dict(getattr(self, name)) for name in ("faithful", "approximate", "plausible", "in_tf32")},
        }
