"""Turn each `--arg [NAME=][TYPE:]VALUE` of `fpsim launch` into a number or an array for a kernel's parameter."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from fpsim import limits
from fpsim.array.containers import Array, from_bits, to_bits
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Layout, Source
from fpsim.cli.shared import inputs
from fpsim.data.generators import GENERATORS, Generated
from fpsim.data.read_options import Loaded
from fpsim.errors import InputError, UnsupportedError, quoted, unknown
from fpsim.gpu.ptx.kernel import Argument, Kernel
from fpsim.ieee.formats import ALIASES, BINARY64, as_format, format_of_dtype
from fpsim.ieee.literals import match_literal
from fpsim.report.formatting import extents

_NATIVE_FLOATS = ("float16", "float32", "float64")
_FLOATS = {as_format(name): name for name in (*_NATIVE_FLOATS, "bfloat16", "float8_e4m3fn", "float8_e5m2")}
_INTEGERS = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
# Every spelling of a type, and the name that NumPy or ml_dtypes has for it.
TYPES = {
    **{spelling: name for fmt, name in _FLOATS.items() for spelling in (fmt.name, *ALIASES[fmt.name])},
    **{name: name for name in _INTEGERS},
    "int": "int32",
}
ZEROS = "zeros"
NULL = "null"
# NumPy 1 has no more axes than this.
_MOST_AXES = 32


@dataclass(frozen=True)
class KernelArgument:
    """What a parameter is given: a number, an array, or None for a null pointer. `origin` says where it came from.

    `dtype` is named as in NumPy and ml_dtypes. An array of a format that NumPy lacks holds its bit patterns.
    `blank` marks an array of zeros, which is there to be written.
    """

    name: str
    dtype: str | None
    origin: str
    value: Any
    blank: bool = False

    @property
    def is_array(self) -> bool:
        return isinstance(self.value, np.ndarray)

    def __str__(self) -> str:
        return " ".join(filter(None, (extents(self.value.shape) if self.is_array else None, self.dtype, self.origin)))

    def numbers(self, contents: Array) -> Array:
        """The values that an array of this argument's type stands for."""
        fmt = format_of_dtype(self.dtype)
        return from_bits(contents, fmt) if fmt is not None and contents.dtype.kind == "u" else contents

    def source(self, contents: Array) -> Source:
        """The same, as an input or a result of an operation."""
        numbers = self.numbers(contents)
        values = numbers.astype(np.promote_types(numbers.dtype, np.float32))
        return Source(values, format_of_dtype(self.dtype), Layout.of(values), private=True)


class _Spec(NamedTuple):
    """One --arg, taken apart."""

    name: str | None
    dtype: str | None
    text: str

    @property
    def is_scalar(self) -> bool:
        return self.text == NULL or match_literal(self.text) is not None

    @property
    def is_file(self) -> bool:
        return not self.is_scalar and (os.path.exists(self.text) or "@" not in self.text)

    @property
    def is_generated(self) -> bool:
        return not (self.is_scalar or self.is_file or self.text.startswith(f"{ZEROS}@"))


def _spec(given: str) -> _Spec:
    name, equals, text = given.partition("=")
    named = bool(equals) and name.isidentifier() and not os.path.exists(given)
    text = text if named else given
    prefix, colon, rest = text.partition(":")
    typed = bool(colon) and prefix.lower() in TYPES and not os.path.exists(text)
    spec = _Spec(name if named else None, TYPES[prefix.lower()] if typed else None, rest if typed else text)
    if not spec.text:
        raise InputError(f"--arg {quoted(given)} has no value")
    if spec.is_file and spec.text.partition(":")[0] in (ZEROS, *GENERATORS) and not os.path.exists(spec.text):
        raise InputError(f"--arg {quoted(given)} needs a shape, as in {spec.text}@1000 or {spec.text}@64x768")
    return spec


def _in_order(kernel: Kernel, specs: list[_Spec]) -> list[_Spec]:
    """A spec for each parameter. Those with a parameter's name go to it, and the others fill the rest in turn."""
    names = [parameter.name for parameter in kernel.arguments]
    if len(specs) != len(names):
        listed = ", ".join(f"{p.declaration} {p.name}" for p in kernel.arguments)
        raise InputError(
            f"{kernel.name}({listed}) takes {len(names)} argument(s), and --arg gives {len(specs)}; "
            "each is a number, a file, normal@SHAPE or zeros@SHAPE"
        )
    given = [spec.name for spec in specs if spec.name is not None]
    for name in given:
        if given.count(name) > 1:
            raise InputError(f"--arg gives {name} twice")
        if name not in names and _has_names(kernel):
            raise unknown("parameter", name, names)
    rest = iter(spec for spec in specs if spec.name not in names)
    by_name = {spec.name: spec for spec in specs}
    return [by_name.get(name) or next(rest) for name in names]


def _has_names(kernel: Kernel) -> bool:
    """Whether the parameters are named as the author wrote them. A compiler's PTX only numbers them."""
    return not all(re.fullmatch(r"param_\d+", parameter.name) for parameter in kernel.arguments)


def _check_kinds(kernel: Kernel, specs: list[_Spec]) -> None:
    """Numbers go to scalars and arrays to pointers. This comes before any file is read."""
    for spec, parameter, in_ptx in zip(specs, kernel.arguments, kernel.function.parameters, strict=True):
        subject = f"argument {spec.name or parameter.name} of {kernel.name}"
        is_number = spec.is_scalar and spec.text != NULL
        if in_ptx.count > 1 and (spec.dtype or parameter.dtype) is None:
            raise UnsupportedError(f"{subject} is a struct passed by value, which only fpsim.launch can give")
        if parameter.pointer and is_number:
            raise InputError(f"{subject} is a pointer, so give a file, zeros@SHAPE or the like, not {spec.text}")
        if parameter.pointer is False and not is_number:
            raise InputError(f"{subject} is declared {parameter.declaration}, so give a number, not {spec.text}")


def _dtype(spec: _Spec, parameter: Argument) -> str | None:
    if spec.dtype is not None and parameter.dtype not in (None, spec.dtype):
        raise InputError(f"it is declared {parameter.declaration}, which is not {spec.dtype}")
    return spec.dtype or parameter.dtype


def _limits(dtype: str) -> tuple[int, int]:
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _whole(number: Any, dtype: str) -> int:
    """One exact number, as an integer of the type."""
    low, high = _limits(dtype)
    literal = match_literal(str(number))
    value = None if literal is None else literal.value
    if not isinstance(value, Fraction) or value.denominator != 1 or not low <= value <= high:
        raise InputError(f"{dtype} holds whole numbers from {low:,} to {high:,}, and not {number}")
    return int(value)


def _integers(source: Source, dtype: str) -> Array:
    if source.literals is not None:
        return np.array([_whole(x, dtype) for x in source.literals.flat], dtype).reshape(source.values.shape)
    low, high = _limits(dtype)
    values = source.values.astype(np.float64)
    # One more than the highest is a power of two, which float64 holds where it may not hold the highest.
    fits = (values == np.floor(values)) & (values >= low) & (values < float(high + 1))
    if not fits.all():
        _whole(float(values[~fits][0]), dtype)
    return values.astype(dtype)


def _stored(source: Source, dtype: str) -> Array:
    """The numbers as they lie in a GPU's memory, row by row. Floats are rounded once, to nearest."""
    fmt = format_of_dtype(dtype)
    if fmt is None:
        return np.ascontiguousarray(_integers(source, dtype))
    values = source.store(fmt)
    return np.ascontiguousarray(values.astype(dtype) if dtype in _NATIVE_FLOATS else to_bits(values, fmt))


def _scalar(spec: _Spec, parameter: Argument, name: str) -> KernelArgument:
    if spec.text == NULL:
        return KernelArgument(name, None, NULL, None)
    dtype = _dtype(spec, parameter)
    if dtype is None:
        try:
            whole = _whole(spec.text, "int64" if spec.text.startswith("-") else "uint64")
        except InputError:
            hint = f"state its type, as in float32:{spec.text}"
            raise InputError(f"it is declared {parameter.declaration}, and {spec.text} is no integer; {hint}") from None
        return KernelArgument(name, None, str(whole), whole)
    fmt = format_of_dtype(dtype)
    if fmt is None:
        whole = _whole(spec.text, dtype)
        return KernelArgument(name, dtype, str(whole), np.dtype(dtype).type(whole))
    source = as_source([spec.text])
    # A parameter with no type of its own takes the bits.
    value = _stored(source, dtype)[0] if parameter.dtype is None else float(source.store(fmt)[0])
    return KernelArgument(name, dtype, spec.text, value)


def _own_dtype(source: Source) -> str:
    """A file's type, for a parameter that states none."""
    if source.format in _FLOATS:
        return _FLOATS[source.format]
    if np.array_equal(source.values, np.floor(source.values)):
        raise InputError("its type is unknown, and the file holds whole numbers; put int32: or float32: before it")
    return "float32"


def _from_file(spec: _Spec, dtype: str | None, name: str, loaded: Loaded) -> KernelArgument:
    source = loaded.source
    dtype = dtype or _own_dtype(source)
    origin = f"from {inputs.describe(spec.text, loaded)}"
    fmt = format_of_dtype(dtype)
    if fmt is not None and source.format is not None and not fmt.holds(source.format):
        origin += f", rounded from {_FLOATS.get(source.format, source.format)}"
    return KernelArgument(name, dtype, origin, _stored(source, dtype))


def _generated(spec: _Spec, dtype: str, name: str, seed: int) -> KernelArgument:
    """Zeros or generated data. Integers are the generator's values, rounded down."""
    kind, _, sizes = spec.text.rpartition("@")
    shape = inputs.parse_shape("a size after @", sizes)
    limits.check("axes", len(shape), _MOST_AXES)
    limits.check("elements", math.prod(shape), limits.ELEMENTS)
    if kind == ZEROS:
        return KernelArgument(name, dtype, ZEROS, np.zeros(shape, _stored(as_source([0.0]), dtype).dtype), blank=True)
    if kind.partition(":")[0].lower().replace("_", "-") not in GENERATORS:
        raise unknown("file, type or generator", kind.partition(":")[0], (ZEROS, *GENERATORS))
    fmt = format_of_dtype(dtype)
    source = as_source(Generated(kind, shape, fmt or BINARY64, seed))
    if fmt is None:
        source = as_source(np.floor(source.values))
    return KernelArgument(name, dtype, f"generated as {kind} (data seed {seed})", _stored(source, dtype))


def argument_files(given: Sequence[str]) -> list[str]:
    """The paths of the files that some --arg reads."""
    return ["/dev/stdin" if spec.text == "-" else spec.text for spec in map(_spec, given) if spec.is_file]


def kernel_arguments(kernel: Kernel, texts: Sequence[str], given: inputs.OptionValues) -> list[KernelArgument]:
    """An argument for each parameter. Generated arrays take consecutive data seeds, in the parameters' order."""
    typed = [_spec(text) for text in texts]
    specs = _in_order(kernel, typed)
    _check_kinds(kernel, specs)
    in_files = [spec for spec in typed if spec.is_file]
    if not in_files:
        inputs.refuse_reading_flags(given)
    if not any(spec.is_generated for spec in specs):
        inputs.refuse_unused(given, ("data_seed",), "is for generated data, and no --arg generates any")
    read = inputs.read_files([spec.text for spec in in_files], given)
    loaded = {id(spec): contents for spec, contents in zip(in_files, read, strict=True)}
    seed = given["data_seed"] or 0
    arguments = []
    for spec, parameter in zip(specs, kernel.arguments, strict=True):
        name = spec.name or parameter.name
        try:
            if spec.is_scalar:
                arguments.append(_scalar(spec, parameter, name))
            elif spec.is_file:
                arguments.append(_from_file(spec, _dtype(spec, parameter), name, loaded[id(spec)]))
            else:
                arguments.append(_generated(spec, _dtype(spec, parameter) or "float32", name, seed))
        except InputError as error:
            raise InputError(f"argument {name} of {kernel.name}: {error}") from None
        seed += spec.is_generated
    return arguments
