"""The public array operations. Element i equals the scalar call with `index=i`."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from fpsim import limits, rng
from fpsim.array.containers import Array, finish
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import natural_format
from fpsim.array.rounding.block_formats import quantize_blocks
from fpsim.array.rounding.operations import operate
from fpsim.array.rounding.to_format import flush_below, rounder_for
from fpsim.errors import InputError
from fpsim.ieee.arithmetic import as_arithmetic
from fpsim.ieee.blocks import block_format
from fpsim.ieee.formats import BINARY64
from fpsim.ieee.literals import as_literal, round_literal
from fpsim.ieee.numbers import to_float
from fpsim.ieee.operations import check_arity, rounding_stream


def quantize(values: Any, *, arithmetic: Any, seed: int | None = None) -> Array:
    """Round values once into an arithmetic's format, with its rounding mode.

    A block format, such as "mxfp4", takes its blocks along the last axis.

    Returns `values` as an array: float32 if that holds the format of `arithmetic`, else float64. Raises InputError for
    an unknown format, or for stochastic rounding with no `seed`.
    """
    if (blocks := block_format(arithmetic)) is not None:
        return quantize_blocks(as_source(values), blocks)
    resolved = as_arithmetic(arithmetic)
    source = as_source(values)
    fmt = resolved.format
    key = rounding_stream(seed) if resolved.stochastic else None
    if source.literals is not None:
        rounded = [
            to_float(round_literal(as_literal(item), resolved, 0 if key is None else rng.word(key, i)).bits, fmt)
            for i, item in enumerate(source.literals.ravel().tolist())
        ]
        return finish(np.array(rounded).reshape(source.values.shape), fmt)
    given = source.values
    if resolved.flush_subnormals:
        with np.errstate(invalid="ignore"):
            given = flush_below(given, float((source.format or BINARY64).min_normal))
    result = operate("convert", (given,), resolved, key)
    if rounder_for(resolved).narrow and not rounder_for(resolved).native and fmt.nan_bits is not None:
        return result  # The rounder has made a new array, and its NaNs are already canonical.
    result = finish(result, fmt)
    return result.copy() if np.may_share_memory(result, source.values) else result


def broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that operands broadcast to, or an error that shows them."""
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise InputError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together") from None
    limits.check("elements", int(np.prod(shape, dtype=object)), limits.ELEMENTS)
    return shape


def _apply(name: str, operands: tuple[Any, ...], spec: Any, seed: int | None) -> Array:
    check_arity(name, len(operands))
    sources = [as_source(operand) for operand in operands]
    arithmetic = as_arithmetic(natural_format(sources) if spec is None else spec)
    broadcast_shape(*(source.values.shape for source in sources))
    key = rounding_stream(seed) if arithmetic.stochastic else None
    stored = tuple(source.store(arithmetic.format, saturate=arithmetic.saturate) for source in sources)
    return finish(operate(name, stored, arithmetic, key), arithmetic.format)


def _method_or_apply(name: str, operands: tuple[Any, ...], spec: Any, seed: int | None) -> Any:
    """NumPy has no ufunc of this name to hand one of fpsim's array types its own operation, so this does."""
    own_type = len(operands) == 1 and type(operands[0]).__module__.startswith("fpsim.") and hasattr(operands[0], name)
    if own_type and spec is None:
        return getattr(operands[0], name)()
    return _apply(name, operands, spec, seed)


class ArrayOperation(Protocol):
    def __call__(self, *operands: Any, arithmetic: Any = ..., seed: int | None = ...) -> Array: ...


def _public(name: str, summary: str) -> ArrayOperation:
    def operation(*operands: Any, arithmetic: Any = None, seed: int | None = None) -> Array:
        return _apply(name, operands, arithmetic, seed)

    operation.__name__ = operation.__qualname__ = name
    operation.__doc__ = f"""{summary}

    `operands` are arrays or numbers, which broadcast. They are first rounded to nearest-even into the format of
    `arithmetic`, by default their own. Returns a float32 array if that holds the format, else a float64 one. Raises
    InputError for operands that do not fit, or for stochastic rounding with no `seed`.
    """
    return operation


add = _public("add", "a + b.")
sub = _public("sub", "a - b.")
mul = _public("mul", "a x b.")
div = _public("div", "a / b.")
sqrt = _public("sqrt", "The square root.")
fma = _public("fma", "a x b + c with one rounding.")
exp = _public("exp", "e**x, correctly rounded.")
exp2 = _public("exp2", "2**x, correctly rounded.")
expm1 = _public("expm1", "e**x - 1, correctly rounded.")
log = _public("log", "The natural logarithm, correctly rounded.")
log2 = _public("log2", "The logarithm to base 2, correctly rounded.")
log1p = _public("log1p", "log(1 + x), correctly rounded.")
tanh = _public("tanh", "The hyperbolic tangent, correctly rounded.")
sin = _public("sin", "The sine of x radians, correctly rounded.")
cos = _public("cos", "The cosine of x radians, correctly rounded.")
pow = _public("pow", "x**y, correctly rounded.")


def erf(*operands: Any, arithmetic: Any = None, seed: int | None = None) -> Any:
    """The error function, correctly rounded. One of fpsim's own arrays gives another, as with a NumPy function.

    `operands`, `arithmetic` and `seed` are as for `exp`. Returns an array. Raises InputError as `exp` does.
    """
    return _method_or_apply("erf", operands, arithmetic, seed)


def rsqrt(*operands: Any, arithmetic: Any = None, seed: int | None = None) -> Any:
    """1 / sqrt(x), correctly rounded. One of fpsim's own arrays gives another, as with a NumPy function.

    `operands`, `arithmetic` and `seed` are as for `exp`. Returns an array. Raises InputError as `exp` does.
    """
    return _method_or_apply("rsqrt", operands, arithmetic, seed)
