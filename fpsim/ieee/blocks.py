"""Block formats as data: short runs of narrow elements, each run with one scale that its elements share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from fpsim.errors import unknown
from fpsim.ieee.formats import BLOCK_PREFIXES, FORMATS, Format, binade
from fpsim.options import parse_options

# How an MX format takes its scale from the largest magnitude in a block. The first is the OCP standard's.
SCALE_RULES = ("floor", "ceil", "even", "rceil")
# An MX scale is a power of two whose exponent is at most this far from 0.
MX_EXPONENT_LIMIT = 127


@dataclass(frozen=True)
class BlockFormat:
    """Blocks of `size` elements. A value is its element times its block's scale.

    An MX format has a `rule`, and its scales are powers of two. Otherwise they are values of `scale_format`, and
    the whole tensor shares one more scale, in binary32. With `integers`, elements are two's complement: they have
    the spacing of `element`'s lowest binade, lie in [-2, 2) and lack -0.
    """

    name: str
    element: Format
    size: int = 32
    rule: str | None = SCALE_RULES[0]
    scale_format: Format | None = None
    integers: bool = False

    def __str__(self) -> str:
        return self.spelling

    @property
    def spelling(self) -> str:
        """The text that names this format."""
        return self.name if self.rule in (None, SCALE_RULES[0]) else f"{self.name}:scale={self.rule}"

    @property
    def element_name(self) -> str:
        return f"int{self.element_bits}" if self.integers else self.element.name

    @property
    def element_bits(self) -> int:
        return self.element.precision + 1 if self.integers else self.element.width

    @property
    def largest(self) -> float:
        """The largest element."""
        return float(2 - self.element.epsilon if self.integers else self.element.max_finite)

    @property
    def lowest(self) -> float:
        """The most negative element."""
        return -2.0 if self.integers else -self.largest

    @property
    def max_exponent(self) -> int:
        """The exponent of the largest element."""
        return 0 if self.integers else binade(self.element.max_finite)

    def under_each_rule(self) -> list[BlockFormat]:
        """This format with every rule that it can have."""
        return [self] if self.rule is None else [replace(self, rule=rule) for rule in SCALE_RULES]


BLOCK_FORMATS = {
    fmt.name: fmt
    for fmt in (
        BlockFormat("mxfp8", FORMATS["e4m3"]),
        BlockFormat("mxfp8-e5m2", FORMATS["e5m2"]),
        BlockFormat("mxfp6", FORMATS["e3m2"]),
        BlockFormat("mxfp6-e2m3", FORMATS["e2m3"]),
        BlockFormat("mxfp4", FORMATS["e2m1"]),
        BlockFormat("mxint8", Format(2, 6, specials="none"), integers=True),
        BlockFormat("nvfp4", FORMATS["e2m1"], size=16, rule=None, scale_format=FORMATS["e4m3"]),
    )
}
# A default element may be spelled out too.
_ALIASES = {"mxfp8-e4m3": "mxfp8", "mxfp6-e3m2": "mxfp6", "mxfp4-e2m1": "mxfp4"}


def block_format(spec: Any) -> BlockFormat | None:
    """The block format that `name` or `name:scale=rule` stands for, or None if `spec` is not meant as one."""
    if isinstance(spec, BlockFormat):
        return spec
    if not isinstance(spec, str) or not spec.strip().lower().startswith(BLOCK_PREFIXES):
        return None
    name = spec.strip().lower().replace("_", "-").partition(":")[0]
    fmt = BLOCK_FORMATS.get(_ALIASES.get(name, name))
    if fmt is None:
        raise unknown("block format", name, BLOCK_FORMATS)
    rule = parse_options(spec.lower(), f"format {fmt}", ["scale"] if fmt.rule else []).get("scale", fmt.rule)
    if rule is not None and rule not in SCALE_RULES:
        raise unknown("scale", rule, SCALE_RULES)
    return replace(fmt, rule=rule)
