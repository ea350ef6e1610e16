"""The text about block formats, such as mxfp4: their table in `fpsim list`, and `fpsim explain` of a few numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.containers import to_bits
from fpsim.array.intake.sources import from_literals
from fpsim.array.rounding.block_formats import decode, encode, values_to_encode
from fpsim.ieee.blocks import SCALE_RULES, BlockFormat
from fpsim.ieee.formats import BINARY32
from fpsim.orders.products.block_scaled import devices_with
from fpsim.report.formatting import elided, number, paragraph, plural, table
from fpsim.strict_json import SCHEMA, nested

# Every scale, a power of two or an e4m3 value, takes a byte.
_SCALE_BITS = 8
# Each number takes a line, and an encoding of its own.
_MOST_NUMBERS = 1024


def block_entry(fmt: BlockFormat) -> dict[str, Any]:
    """A format's entry in `fpsim list`."""
    return {
        "name": fmt.name,
        "element": fmt.element_name,
        "size": fmt.size,
        "scale": "e8m0" if fmt.scale_format is None else fmt.scale_format.name,
        "bits_per_value": fmt.element_bits + _SCALE_BITS / fmt.size,
        "options": {} if fmt.rule is None else {"scale": fmt.rule},
        "devices": devices_with(fmt),
    }


def block_table(entries: list[dict[str, Any]]) -> list[str]:
    rows = [["name", "element", "block", "scale", "bits a value", "tensor cores"]]
    for e in entries:
        devices = ", ".join(e["devices"]) or "none"
        rows.append([e["name"], e["element"], str(e["size"]), e["scale"], f"{e['bits_per_value']:g}", devices])
    rules = "|".join(SCALE_RULES)
    return [*table(rows, "llrlr"), f"  For quantize and a product's storage. An MX format takes :scale={rules}."]


def _relative_error(held: float, given: float) -> str:
    if not math.isfinite(held - given):
        return "-"
    return "0" if held == given else f"{number(100 * (held - given) / given, 2, signed=True)}%"


class BlockExplanation:
    """Numbers, given as text, in a block format. `alone` is what each would be if it shared its scale with none."""

    def __init__(self, texts: list[str], fmt: BlockFormat) -> None:
        limits.check("numbers to explain", len(texts), _MOST_NUMBERS)
        source = from_literals(np.array(texts, dtype=object))
        values = values_to_encode(source, fmt)
        self.texts = texts
        self.format = fmt
        self.given = source.values
        self.blocks = encode(values, fmt)
        self.held = decode(self.blocks, fmt)
        peak = float(np.abs(values).max())
        self.alone = decode(encode(values[:, None], fmt, peak), fmt)[:, 0]

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "value": nested(self.held),
            "bits": nested(to_bits(self.held, BINARY32), BINARY32.hex),
            "settings": {"format": self.format.spelling},
            "elements": nested(self.blocks.elements),
            "scales": nested(self.blocks.scales),
            "tensor_scale": nested(np.float32(self.blocks.tensor_scale)),
            "alone": nested(self.alone),
        }

    def _scale_text(self, scale: float, largest: float) -> str:
        if math.isnan(scale) or not math.isfinite(self.blocks.tensor_scale):
            return "NaN, since a value is not finite, and so every value is lost"
        if self.format.scale_format is None:
            text = f"2^{math.frexp(scale)[1] - 1} = {number(scale, 6)}"
        else:
            text = f"{number(scale, 6)} x the tensor's {number(self.blocks.tensor_scale, 6)}"
        return f"{text}, set by the largest magnitude, {number(largest, 6)}"

    def _block_lines(self, index: int) -> list[str]:
        fmt = self.format
        part = slice(index * fmt.size, (index + 1) * fmt.size)
        given, held, alone = (x[part].tolist() for x in (self.given, self.held, self.alone))
        elements = self.blocks.elements[part].tolist()
        own_scale = float(self.blocks.scales[index])
        scale = own_scale * self.blocks.tensor_scale
        rows = [["number", "/ scale", "element", "stored", "error", "error alone", ""]]
        for text, x, element, stored, single in zip(self.texts[part], given, elements, held, alone, strict=True):
            scaled = x / scale if scale else 0.0
            # The scale of nvfp4 is rounded, so its largest value is usually a hair past the largest element.
            clipped = not fmt.lowest <= float(f"{scaled:.4g}") <= fmt.largest and not math.isnan(scaled)
            note = "lost" if x and not stored else "clipped" if clipped else ""
            errors = _relative_error(stored, x), _relative_error(single, x)
            shown = "-" if math.isnan(stored) else number(element, 7)
            rows.append([elided(text, 24), number(scaled, 4), shown, number(stored, 7), *errors, note])
        label = f"block {index}: scale" if len(self.blocks.scales) > 1 else "scale"
        largest = float(np.abs(self.given[part]).max())
        lines = [f"  {label} {self._scale_text(own_scale, largest)}", *table(rows, "rrrrrr")]
        if any(row[-1] == "lost" for row in rows):
            vanishes = number(scale * float(fmt.element.min_subnormal) / 2)
            lines += paragraph(f"At this scale, magnitudes up to {vanishes} become 0.", "  ")
        return lines

    def __str__(self) -> str:
        fmt = self.format
        title = (
            f"{plural(len(self.texts), 'number')} in {fmt}: up to {fmt.size} {fmt.element_name} elements share a scale"
        )
        lines = [title]
        for index in range(len(self.blocks.scales)):
            lines += ["", *self._block_lines(index)]
        return "\n".join([*lines, '  "Error alone" is what a number would lose in a block of its own.'])
