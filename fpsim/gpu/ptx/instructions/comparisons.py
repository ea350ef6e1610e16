"""Comparison, classification and selection."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.ptx.instructions.base import DTYPES
from fpsim.gpu.ptx.instructions.bits import LOGIC
from fpsim.gpu.ptx.instructions.float_types import F32, float_type
from fpsim.gpu.ptx.instructions.forms import (
    BITS,
    INTEGERS,
    SIGNED,
    Builder,
    Computation,
    Spelling,
    form,
    pack,
    select,
    unpack,
)

Test = Callable[..., Array]

_SIGNED: dict[str, Test] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED = _SIGNED | {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
# With a NaN the ordered comparisons are false, "ne" among them, and those that end in "u" are true.
_FLOATING: dict[str, Test] = _SIGNED | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_ANY_FLOATING = "|".join(_FLOATING)
# The comparisons that each group of source types has.
_COMPARABLE = {
    BITS: "eq|ne",
    SIGNED: "|".join(_SIGNED),
    "u16|u32|u64": "|".join(_UNSIGNED),
    "f32|f16|f16x2": f"{_ANY_FLOATING} ftz?",
    "f64|bf16|bf16x2": _ANY_FLOATING,
}
_SELECTABLE = f"{BITS}|{INTEGERS}|f32|f64"
# What `set` writes for true: 1.0 in a floating-point type, and otherwise all ones.
_ONE = {"f32": 0x3F80_0000, "f16": 0x3C00, "bf16": 0x3F80}
_CLASSES: dict[str, Callable[[Array, float], Any]] = {
    "finite": lambda x, _: np.isfinite(x),
    "infinite": lambda x, _: np.isinf(x),
    "number": lambda x, _: ~np.isnan(x),
    "notanumber": lambda x, _: np.isnan(x),
    # The ISA counts the zeros as normal.
    "normal": lambda x, min_normal: np.isfinite(x) & ((np.abs(x) >= min_normal) | (x == 0)),
    "subnormal": lambda x, min_normal: (np.abs(x) < min_normal) & (x != 0),
}


def _comparing(opcode: str, result: str = "") -> Callable[[Builder], Builder]:
    """Register an opcode for every type that can be compared."""

    def register(build: Builder) -> Builder:
        for types, modifiers in _COMPARABLE.items():
            form(opcode, f"{modifiers} and|or|xor?", f"{result} {types}")(build)
        return build

    return register


def _comparison(spelling: Spelling) -> Test:
    """The comparison of two sources, or of one half of each."""
    source = spelling.types[-1]
    if "f" not in source:
        on_integers: Test = spelling.choice(_UNSIGNED)
        return on_integers
    kind = float_type(source)
    test = spelling.choice(_FLOATING)
    ftz = "ftz" in spelling
    return lambda a, b: test(kind.operand(a, ftz), kind.operand(b, ftz))


def _sources(spelling: Spelling) -> tuple[str, ...]:
    return spelling.types[-1:] * 2 + (("pred",) if spelling.choice(LOGIC) else ())


@_comparing("setp")
def _set_predicate(spelling: Spelling) -> Computation:
    """The second predicate is the opposite comparison, or for an x2 type that of the high halves."""
    test = _comparison(spelling)
    combine = spelling.choice(LOGIC)
    packed = spelling.type.endswith("x2")

    def combined(holds: Test) -> Test:
        return (lambda a, b, other: combine(holds(a, b), other)) if combine else holds

    def on_half(half: int) -> Test:
        return lambda a, b: test(unpack(a, 2)[half], unpack(b, 2)[half])

    first, second = (on_half(0), on_half(1)) if packed else (test, lambda a, b: ~test(a, b))
    return Computation(combined(first), "pred", _sources(spelling), second=combined(second))


@_comparing("set", "u16|s16|u32|s32|f32|f16|bf16|f16x2|bf16x2")
def _set(spelling: Spelling) -> Computation | None:
    result, source = spelling.types
    packed = source.endswith("x2")
    if result not in (source, "u32", "s32") if packed else result.endswith("x2"):
        return None
    test = _comparison(spelling)
    combine = spelling.choice(LOGIC)
    word = np.dtype(np.uint16) if packed else np.dtype(f"u{DTYPES[result].itemsize}")
    true = np.array([_ONE.get(result.removesuffix("x2"), np.iinfo(word).max)], word)

    def one(a: Array, b: Array, *other: Array) -> Array:
        holds = test(a, b)
        return np.asarray(true * (combine(holds, *other) if combine else holds))

    def both(a: Array, b: Array, *other: Array) -> Array:
        return pack(*(one(x, y, *other) for x, y in zip(unpack(a, 2), unpack(b, 2), strict=True)))

    return Computation(both if packed else one, result, _sources(spelling))


@form("selp", "", _SELECTABLE)
def _select(spelling: Spelling) -> Computation:
    def compute(a: Array, b: Array, condition: Array) -> Array:
        if condition.size == 1:
            return a if condition.item() else b
        return select(condition, a, b)

    return Computation(compute, spelling.type, (spelling.type, spelling.type, "pred"))


@form("slct", "", f"{_SELECTABLE} s32")
@form("slct", "ftz?", f"{_SELECTABLE} f32")
def _select_by_sign(spelling: Spelling) -> Computation:
    result, tested = spelling.types

    def compute(a: Array, b: Array, c: Array) -> Array:
        value = F32.operand(c, "ftz" in spelling) if tested == "f32" else c
        return select(value >= 0, a, b)

    return Computation(compute, result, (result, result, tested))


@form("testp", "|".join(_CLASSES), "f32|f64")
def _classify(spelling: Spelling) -> Computation:
    kind = float_type(spelling.type)
    test = spelling.choice(_CLASSES)
    min_normal = float(kind.format.min_normal)
    return Computation(lambda a: test(kind.values(a), min_normal), "pred", spelling.types)
