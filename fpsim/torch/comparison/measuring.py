"""`Gauge`: how far apart the two real runs are, and where that gap grew. None of this decides a verdict."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import groupby

from fpsim.torch.comparison.differences import Gap, Growth
from fpsim.torch.comparison.gaps import epsilon
from fpsim.torch.comparison.values import Value

# An op is worth naming if it widens the gap this many times, beyond one rounding.
_NOTABLE_GROWTH = 30


def level(value: Value) -> float:
    """Its gap, or if it has no counterpart to be measured against, the gap that it inherited."""
    return value.inherited if value.gap is None else value.gap


def inherit(value: Value) -> None:
    """Take on the largest gap among a value's parents, and the place where that grew, unless it grows more here."""
    source = max(value.parents, key=level, default=None)
    if source is None:
        return
    value.inherited, value.growth = level(source), source.growth
    least = epsilon(value.stored)
    if not (value.agrees and value.is_computed and least and level(value) < math.inf):
        return
    so_far = 0 if value.growth is None else value.growth.after / max(value.growth.before, least)
    if level(value) / max(value.inherited, least) > max(_NOTABLE_GROWTH, so_far):
        record = value.record
        value.growth = Growth(record.step, record.phase, value.module, record.op, value.inherited, level(value))


class Gauge:
    """`gaps` are in the first run's order. `widest` is the value with the largest, and `last` the last output."""

    def __init__(self) -> None:
        self.gaps: list[Gap] = []
        self.widest: Value | None = None
        self.last: Value | None = None

    def measure(self, values: list[Value]) -> None:
        """Take in the first run's values of one stage."""
        has_outputs = any(each.kind == "output" for each in values)
        measured = [each for each in values if each.varies and each.gap is not None and each.kind != "data"]
        outputs = [each for each in measured if each.kind == "output" and each.stored.is_floating]
        measured = [each for each in measured if each.is_computed and not _is_mask(each)]
        self.gaps += _by_module(measured)
        self.widest = max([*filter(None, [self.widest]), *measured], key=level, default=None)
        last_call = [each for each in outputs if each.record is outputs[-1].record]
        self.last = next(iter(last_call if has_outputs else measured[-1:]), self.last)


def _is_mask(value: Value) -> bool:
    """A mask's lowest value may become -inf in one kernel, and stay finite in a wider one."""
    return value.gap == math.inf and value.record.phase == "forward" and not value.is_plain and value.used


def _by_module(values: list[Value]) -> Iterator[Gap]:
    for (phase, module), group in groupby(values, key=lambda each: (each.record.phase, each.module)):
        own = list(group)
        yield Gap(own[0].index, own[0].record.step, phase, module, max(map(level, own)))
