"""Naming the argument that two runs differ in, as the user wrote it: "lr is 0.001 and 0.1"."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fpsim.errors import quoted
from fpsim.torch.audits.loaded_calls import CALL_ERRORS
from fpsim.torch.comparison.fingerprints import Measured
from fpsim.torch.comparison.values import Value
from fpsim.torch.replay.operations import A_TENSOR, run_part

# An optimiser's options that choose its kernels, or only keep books.
_KERNEL_OPTIONS = frozenset(("foreach", "fused", "capturable", "differentiable", "initial_lr", "max_lr", "min_lr"))
# PyTorch's ops number what users name.
_SPELLINGS: Mapping[str, Mapping[Any, str]] = {"reduction": {0: "none", 1: "mean", 2: "sum"}}
# `clip_grad_norm_` works out max_norm / (norm + 1e-6) with these ops, from the last to the first.
_CLIPPING = ("mul", "reciprocal", "add", "linalg_vector_norm")
_MOST_TRIALS = 64
_MOST_NAMED = 4


class Changed(NamedTuple):
    name: str
    first: Any
    second: Any

    def __str__(self) -> str:
        return f"{self.name} is {self._shown(self.first)} and {self._shown(self.second)}"

    def _shown(self, value: Any) -> str:
        if isinstance(value, float):
            digits = 7 if self.relative_change > 1e-5 else 17
            return repr(float(f"{value:.{digits}g}"))
        if isinstance(value, int) and self.name in _SPELLINGS:
            value = _SPELLINGS[self.name].get(value, value)
        if value is A_TENSOR or torch.is_tensor(value):
            return A_TENSOR
        return quoted(tuple(value) if isinstance(value, list) else value, 80)

    @property
    def relative_change(self) -> float:
        """It is infinite unless both are floats."""
        if not (isinstance(self.first, float) and isinstance(self.second, float)):
            return math.inf
        return abs(self.first - self.second) / (max(abs(self.first), abs(self.second)) or 1)


def _is_same(a: Any, b: Any) -> bool:
    """One run may hold a number in a tensor. Only the lack of that argument is a change."""
    if a is A_TENSOR or b is A_TENSOR:
        return a is not None and b is not None
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-13) or (math.isnan(a) and math.isnan(b))
    return bool(a == b)


def changed_setting(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[Changed]:
    """The settings that both have, with other values."""
    shared = (name for name in ours if name in theirs and name not in _KERNEL_OPTIONS)
    return [Changed(name, ours[name], theirs[name]) for name in shared if not _is_same(ours[name], theirs[name])]


def sentence(changes: Sequence[Changed]) -> str:
    return "; ".join(map(str, changes[:_MOST_NAMED])) + "."


def as_written(change: Changed, value: Value) -> Changed:
    """An op's argument under a name that its user would know. No one writes the `other` of `x * 2`."""
    if change.name not in ("x", "other"):
        return change
    line = [value]
    while len(line) < len(_CLIPPING) and (parent := next(line[-1].parents, None)) is not None:
        line.append(parent)
    is_clipping = tuple(each.op for each in line) == _CLIPPING
    return change._replace(name="The max_norm of clipping" if is_clipping else f"The number given to {value.op}")


def _trials(kernel: Value, others: Sequence[Value]) -> Iterator[tuple[str, Any]]:
    """Other values for a kernel's arguments. Plain ops may hold a scale as its root, or divide by its reciprocal."""
    assert kernel.part is not None
    numbers = [x for other in others for x in other.settings.values() if isinstance(x, float | int) and x > 0]
    floats = dict.fromkeys(float(x) ** power for x in numbers if x < 1e30 for power in (1, 2, -1, -0.5))
    arguments = kernel.part.arguments
    yield from ((name, not value) for name, value in arguments.items() if isinstance(value, bool))
    yield from ((name, None) for name, value in arguments.items() if isinstance(value, float) or "mask" in name)
    for name, value in arguments.items():
        if isinstance(value, float) or (value is None and name in ("scale", "eps")):
            yield from ((name, each) for each in floats)


def argument_that_explains(kernel: Value, others: Sequence[Value]) -> Changed | None:
    """The one argument of a fused kernel which, changed, makes it give a result of the other run's plain ops.

    Math attention has no `is_causal` in a capture, but flash attention with that argument flipped gives its result.
    """
    part = kernel.part
    assert part is not None
    wanted = [each for other in others for each in other.fingerprints.values() if each.size == kernel.stored.size]
    for _, (name, value) in zip(range(_MOST_TRIALS if wanted else 0), _trials(kernel, others), strict=False):
        with suppress(*CALL_ERRORS):
            trial = replace(part, arguments=part.arguments | {name: value}, slots=part.slots[:1])
            exact = run_part(trial)[0].reshape(kernel.stored.shape)
            measured = Measured.of(exact, exact)
            found = [measured.fingerprint(layout.of(measured.values)) for layout in kernel.fingerprints]
            if any(a.agrees(b) for a in found for b in wanted):
                own = part.arguments[name]
                return Changed(name, *((value, own) if kernel.run else (own, value)))
    return None
