"""Binary floating-point formats as data: a few fields, and everything else derived from them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

from fpsim.errors import InputError, quoted, unknown, whole_number
from fpsim.options import parse_options

# The values besides finite numbers and +0 that each kind of format has.
_SPECIAL_VALUES = {"ieee": {"inf", "nan", "-0"}, "nan": {"nan", "-0"}, "none": {"-0"}, "fnuz": {"nan"}}
SPECIALS = tuple(_SPECIAL_VALUES)


@dataclass(frozen=True, init=False)
class Format:
    """A sign bit, `exponent_bits` and `fraction_bits`, with subnormals.

    `specials` says what the top exponent holds: "ieee" (infinities and NaNs), "nan" (numbers, except
    that all ones is NaN, as in OCP e4m3) or "none" (numbers only). With "fnuz" it holds only numbers too, but
    there is no negative zero: that pattern is the one NaN. The name takes no part in equality.
    """

    exponent_bits: int
    fraction_bits: int
    bias: int
    specials: str
    name: str = field(compare=False)

    def __init__(
        self,
        exponent_bits: int,
        fraction_bits: int,
        *,
        bias: int | None = None,
        specials: str = "ieee",
        name: str | None = None,
    ) -> None:
        exponent_bits = whole_number("exponent_bits", exponent_bits, 2, 15)
        fraction_bits = whole_number("fraction_bits", fraction_bits, 1, 240)
        usual_bias = 2 ** (exponent_bits - 1) - 1
        bias = usual_bias if bias is None else whole_number("bias", bias, -(2**15), 2**15)
        if specials not in SPECIALS:
            raise unknown("specials", specials, SPECIALS)
        layout = (exponent_bits, fraction_bits, bias, specials)
        vars(self).update(
            exponent_bits=exponent_bits,
            fraction_bits=fraction_bits,
            bias=bias,
            specials=specials,
            name=name or _spell(layout),
        )

    def __str__(self) -> str:
        return self.name

    @property
    def spelling(self) -> str:
        """The text that names this format wherever a format name is accepted."""
        return _spell((self.exponent_bits, self.fraction_bits, self.bias, self.specials))

    @cached_property
    def width(self) -> int:
        """Bits in a pattern."""
        return 1 + self.exponent_bits + self.fraction_bits

    @cached_property
    def precision(self) -> int:
        """Significant bits, counting the hidden one."""
        return self.fraction_bits + 1

    @cached_property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal number."""
        return 1 - self.bias

    @cached_property
    def max_exponent(self) -> int:
        """The exponent of the largest finite number."""
        return (self.max_finite_bits >> self.fraction_bits) - self.bias

    @cached_property
    def sign_bit(self) -> int:
        """The pattern with only the sign set."""
        return 1 << (self.width - 1)

    @cached_property
    def negative_zero_bits(self) -> int | None:
        """The pattern of -0, if the format has one."""
        return self.sign_bit if "-0" in _SPECIAL_VALUES[self.specials] else None

    @cached_property
    def max_finite_bits(self) -> int:
        """The pattern of the largest finite number."""
        reserved = {"ieee": 1 << self.fraction_bits, "nan": 1, "none": 0, "fnuz": 0}[self.specials]
        return self.sign_bit - 1 - reserved

    @cached_property
    def infinity_bits(self) -> int | None:
        """The pattern of +infinity, if the format has one."""
        return self.max_finite_bits + 1 if self.specials == "ieee" else None

    @cached_property
    def nan_bits(self) -> int | None:
        """The positive quiet NaN with no payload, or the only NaN, if the format has one."""
        if self.infinity_bits is not None:
            return self.infinity_bits | 1 << (self.fraction_bits - 1)
        return {"nan": self.sign_bit - 1, "fnuz": self.sign_bit}.get(self.specials)

    @cached_property
    def max_finite(self) -> Fraction:
        """The largest finite number."""
        return Fraction(self.decode(self.max_finite_bits))

    @cached_property
    def min_normal(self) -> Fraction:
        """The smallest positive number with full precision."""
        return Fraction(2) ** self.min_exponent

    @cached_property
    def min_subnormal(self) -> Fraction:
        """The smallest positive number."""
        return Fraction(2) ** (self.min_exponent - self.fraction_bits)

    @cached_property
    def epsilon(self) -> Fraction:
        """The spacing at 1: twice the unit roundoff of rounding to nearest."""
        return Fraction(1, 1 << self.fraction_bits)

    def fields(self, bits: int) -> tuple[int, int, int]:
        """The sign, the biased exponent and the fraction of a pattern."""
        magnitude = bits & (self.sign_bit - 1)
        return bits >> (self.width - 1), *divmod(magnitude, 1 << self.fraction_bits)

    def classify(self, bits: int) -> str:
        """One of zero, subnormal, normal, infinite and nan."""
        if bits == self.nan_bits:
            return "nan"
        magnitude = bits & (self.sign_bit - 1)
        if magnitude > self.max_finite_bits:
            return "infinite" if magnitude == self.infinity_bits else "nan"
        if magnitude >> self.fraction_bits:
            return "normal"
        return "subnormal" if magnitude else "zero"

    def decode(self, bits: int) -> Fraction | float:
        """The exact value of a pattern: a Fraction, or a float infinity or NaN."""
        sign, biased, fraction = self.fields(check_bits(bits, self))
        kind = self.classify(bits)
        if kind in ("nan", "infinite"):
            return math.nan if kind == "nan" else (-math.inf if sign else math.inf)
        significand = fraction | (1 << self.fraction_bits if biased else 0)
        value = significand * Fraction(2) ** (max(biased, 1) - self.bias - self.fraction_bits)
        return -value if sign else value

    def ulp(self, value: Fraction | float) -> Fraction:
        """The spacing of the binade that holds a finite `value`."""
        exponent = max(binade(Fraction(value)), self.min_exponent) if value else self.min_exponent
        return Fraction(2) ** (exponent - self.fraction_bits)

    def next_up(self, bits: int) -> int | None:
        """The pattern of the next value toward +infinity, or None where there is none."""
        if self.classify(check_bits(bits, self)) == "nan":
            return None
        if bits == self.sign_bit + 1:
            return self.negative_zero_bits or 0
        if bits & self.sign_bit:
            return 1 if bits == self.sign_bit else bits - 1
        return bits + 1 if bits < (self.infinity_bits or self.max_finite_bits) else None

    def next_down(self, bits: int) -> int | None:
        """The pattern of the next value toward -infinity, or None where there is none."""
        mirrored = self.next_up(negated_bits(check_bits(bits, self), self))
        return None if mirrored is None else negated_bits(mirrored, self)

    def holds(self, other: Format) -> bool:
        """Whether every value of `other` is also a value of this format."""
        return self == other or (
            self.fraction_bits >= other.fraction_bits
            and self.min_subnormal <= other.min_subnormal
            and self.max_finite >= other.max_finite
            and _SPECIAL_VALUES[self.specials] >= _SPECIAL_VALUES[other.specials]
        )

    def hex(self, bits: int) -> str:
        """A pattern as "0x..." at the format's full width."""
        return f"0x{bits:0{(self.width + 3) // 4}x}"


def binade(value: Fraction) -> int:
    """floor(log2 |value|) of a nonzero value."""
    numerator, denominator = abs(value.numerator), value.denominator
    guess = numerator.bit_length() - denominator.bit_length()
    return guess - (numerator << max(-guess, 0) < denominator << max(guess, 0))


def negated_bits(bits: int, fmt: Format) -> int:
    """The pattern of -x. The NaN that operations give stays as it is, and so does a zero that has no sign."""
    unsigned = bits == fmt.nan_bits or (bits == 0 and fmt.negative_zero_bits is None)
    return bits if unsigned else bits ^ fmt.sign_bit


def check_bits(bits: Any, fmt: Format) -> int:
    """`bits` as an int that is a pattern of `fmt`."""
    if type(bits) is int and 0 <= bits < 2 * fmt.sign_bit:
        return bits
    return whole_number(f"a {fmt} bit pattern", bits, 0, 2 * fmt.sign_bit - 1)


_Layout = tuple[int, int, int, str]
_NAMED: dict[str, _Layout] = {
    "binary16": (5, 10, 15, "ieee"),
    "bfloat16": (8, 7, 127, "ieee"),
    "tf32": (8, 10, 127, "ieee"),
    "binary32": (8, 23, 127, "ieee"),
    "binary64": (11, 52, 1023, "ieee"),
    "e4m3": (4, 3, 7, "nan"),
    "e5m2": (5, 2, 15, "ieee"),
    "e4m3fnuz": (4, 3, 8, "fnuz"),
    "e5m2fnuz": (5, 2, 16, "fnuz"),
    "e3m2": (3, 2, 3, "none"),
    "e2m3": (2, 3, 1, "none"),
    "e2m1": (2, 1, 1, "none"),
}
ALIASES = {
    "binary16": ("fp16", "f16", "float16", "half"),
    "bfloat16": ("bf16",),
    "tf32": ("tensorfloat32", "tfloat32"),
    "binary32": ("fp32", "f32", "float32", "single", "float"),
    "binary64": ("fp64", "f64", "float64", "double"),
    "e4m3": ("float8_e4m3fn", "fp8_e4m3", "e4m3fn"),
    "e5m2": ("float8_e5m2", "fp8_e5m2"),
    "e4m3fnuz": ("float8_e4m3fnuz",),
    "e5m2fnuz": ("float8_e5m2fnuz",),
    "e3m2": ("float6_e3m2fn", "fp6_e3m2"),
    "e2m3": ("float6_e2m3fn", "fp6_e2m3"),
    "e2m1": ("float4_e2m1fn", "fp4_e2m1", "fp4"),
}
# How the names in blocks.py start.
BLOCK_PREFIXES = ("mxfp", "mxint", "nvfp")
_CUSTOM = re.compile(r"e([0-9]{1,4})m([0-9]{1,4})(?::(.*))?")


def _spell(layout: _Layout) -> str:
    for name, named in _NAMED.items():
        if named == layout:
            return name
    exponent_bits, fraction_bits, bias, specials = layout
    name = f"e{exponent_bits}m{fraction_bits}"
    options = [f"bias={bias}"] if bias != 2 ** (exponent_bits - 1) - 1 else []
    if specials != "ieee" or name in _NAMED:
        options.append(f"specials={specials}")
    return f"{name}:{','.join(options)}" if options else name


FORMATS = {name: Format(e, m, bias=bias, specials=s) for name, (e, m, bias, s) in _NAMED.items()}
BINARY16, BFLOAT16, TF32 = FORMATS["binary16"], FORMATS["bfloat16"], FORMATS["tf32"]
BINARY32, BINARY64 = FORMATS["binary32"], FORMATS["binary64"]
_BY_NAME = {
    **FORMATS,
    **{alias: FORMATS[name] for name, aliases in ALIASES.items() for alias in aliases},
    # ml_dtypes' IEEE-style 8-bit types. Its float8_e4m3 is not OCP's e4m3, which it calls float8_e4m3fn.
    "float8_e4m3": Format(4, 3),
    "float8_e3m4": Format(3, 4),
}


def format_of_dtype(dtype: Any) -> Format | None:
    """The format behind a NumPy, ml_dtypes, JAX or PyTorch dtype, found by name alone."""
    if dtype is float:
        return BINARY64
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype)
    return _BY_NAME.get(str(name).removeprefix("torch."))


def _custom_format(text: str) -> Format | None:
    """The format that `eXmY` or `eXmY:bias=B,specials=S` spells, or None if the text is not of that form."""
    if (custom := _CUSTOM.fullmatch(text)) is None:
        return None
    owner = f"format e{custom[1]}m{custom[2]}"
    # A colon also separates options, for a format that is itself an option's value.
    listed = "" if custom[3] is None else ":" + custom[3].replace(":", ",")
    options: dict[str, Any] = parse_options(listed, owner, ("bias", "specials"))
    if re.fullmatch(r"-?[0-9]{1,6}", options.get("bias", "")):
        options["bias"] = int(options["bias"])
    try:
        return Format(int(custom[1]), int(custom[2]), **options)
    except InputError as error:
        raise InputError(f"{owner}: {error}") from None


def as_format(spec: Any) -> Format:
    """The format that a Format, a name in any case or a dtype stands for."""
    if isinstance(spec, Format):
        return spec
    if isinstance(spec, str):
        found = _BY_NAME.get(spec.strip().lower()) or _custom_format(spec.strip().lower())
    else:
        found = format_of_dtype(spec)
    if found is None and str(spec).strip().lower().startswith(BLOCK_PREFIXES):
        raise InputError(
            f"{quoted(str(spec))} names a block format, which only quantize and the storage of dot, matmul and "
            "linear can take"
        )
    if found is None:
        raise unknown("format", spec, [*FORMATS, "eXmY"])
    return found
