"""What a simulation is told of each launch, and how the results of autotuned configurations differ."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.launching import Launch
from fpsim.strict_json import nested


class Difference(NamedTuple):
    """`elements` of a tensor's `size` differ, by at most `largest`. The first result's largest magnitude is `scale`.

    `largest` is infinite where only one of two values is a NaN, or was never written.
    """

    tensor: str
    elements: int
    size: int
    largest: float
    scale: float

    def __str__(self) -> str:
        share = f"{self.elements:,} of {self.size:,} elements of {self.tensor}"
        return f"{share}, by up to {self.largest:.3g} in values up to {self.scale:.3g}"

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {"largest": nested(np.array(self.largest))}


@dataclass(frozen=True, eq=False, repr=False)
class TunedLaunch(Launch):
    """A launch under one `triton.Config`. `differences` are from the results of the first configuration that fits."""

    config: Any = None
    differences: tuple[Difference, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        differences = [each.to_dict() for each in self.differences]
        return super().to_dict() | {"config": described(self.config), "differences": differences}


class Finished(NamedTuple):
    """A launch whose results the program has, and those of the `others` of its configurations that were checked.

    `is_own_code` says whether it is surely the code that the GPU would run.
    """

    kernel: str
    launch: Launch
    is_own_code: bool
    others: tuple[TunedLaunch, ...] = ()


@dataclass
class CheckedConfigurations:
    """The other configurations of one kernel, over all its launches.

    `worst` has the largest difference in each tensor, with the configuration that gave it.
    """

    tried: set[str] = field(default_factory=set)
    racing: set[str] = field(default_factory=set)
    worst: dict[str, tuple[Difference, str]] = field(default_factory=dict)

    def add(self, launches: Iterable[TunedLaunch]) -> None:
        for launch in launches:
            config = described(launch.config)
            self.tried.add(config)
            if launch.races:
                self.racing.add(config)
            for each in launch.differences:
                if each.tensor not in self.worst or each.largest > self.worst[each.tensor][0].largest:
                    self.worst[each.tensor] = each, config

    def to_dict(self) -> dict[str, Any]:
        worst = [each.to_dict() | {"config": config} for each, config in self.worst.values()]
        return {"tried": sorted(self.tried), "racing": sorted(self.racing), "worst": worst}

    def __str__(self) -> str:
        count = len(self.tried)
        differences = "; ".join(f"{each} ({config})" for each, config in self.worst.values())
        results = f"differing at worst in {differences}" if differences else "with the same results"
        races = f". There are races with {'; '.join(sorted(self.racing))}" if self.racing else ""
        return f"{count:,} more configuration{'s' * (count != 1)} ran, {results}{races}"


def described(config: Any) -> str:
    """A `triton.Config` in a few words."""
    return ", ".join(f"{name}={value}" for name, value in config.all_kwargs().items())


def difference(tensor: str, first: Array, other: Array) -> Difference | None:
    """How two results differ, if they do. All NaNs count as equal, and so do the two zeros."""
    differs = (first != other) & ((first == first) | (other == other))
    if not differs.any():
        return None
    wide = np.result_type(first, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(first[differs].astype(wide) - other[differs].astype(wide))
    largest = np.where(np.isnan(gaps), np.inf, gaps).max()
    scale = np.abs(first[np.isfinite(first)].astype(wide)).max(initial=0)
    return Difference(tensor, int(differs.sum()), first.size, float(largest), float(scale))
