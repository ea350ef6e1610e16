"""What `fpsim list` shows: everything that has a name."""

from __future__ import annotations

from typing import Any

from fpsim.data.generators import GENERATORS
from fpsim.gpu.devices import DEVICES
from fpsim.gpu.scheduler_presets import SCHEDULERS
from fpsim.ieee.arithmetic import ROUNDINGS
from fpsim.ieee.blocks import BLOCK_FORMATS
from fpsim.ieee.formats import ALIASES, FORMATS
from fpsim.orders.registry import ORDERS, options_of
from fpsim.report.block_formats import block_entry, block_table
from fpsim.report.formatting import labelled, number, table

Entries = list[dict[str, Any]]


def catalogue() -> dict[str, Entries]:
    """Every section, as JSON."""
    return {
        "formats": [
            {
                "name": name,
                **{key: getattr(fmt, key) for key in ("exponent_bits", "fraction_bits", "bias", "specials")},
                **{key: float(getattr(fmt, key)) for key in ("max_finite", "min_normal", "min_subnormal", "epsilon")},
                "aliases": list(ALIASES[name]),
            }
            for name, fmt in FORMATS.items()
        ],
        "blocks": [block_entry(fmt) for fmt in BLOCK_FORMATS.values()],
        "roundings": [{"name": name, "summary": summary} for name, summary in ROUNDINGS.items()],
        "orders": [
            {
                "name": name,
                "family": cls.family,
                "summary": cls.__doc__.splitlines()[0] if cls.__doc__ else "",
                "options": {
                    key: option.default or (None if option.default is not False else False)
                    for key, option in options_of(cls).items()
                },
                "from_zero": cls.from_zero,
            }
            for name, cls in ORDERS.items()
        ],
        "devices": [device.to_dict() for device in DEVICES.values()],
        "schedulers": [{"name": name, "summary": each.summary} for name, each in SCHEDULERS.items()],
        "generators": [
            {"name": name, "parameter": g.parameter, "summary": g.summary, "options": dict(g.options)}
            for name, g in GENERATORS.items()
        ],
    }


def _formats(entries: Entries) -> list[str]:
    rows = [["name", "exponent", "fraction", "largest", "least normal", "ULP at 1", "specials", "also"]]
    for e in entries:
        sizes = (number(e[key]) for key in ("max_finite", "min_normal", "epsilon"))
        specials = {"ieee": "inf, NaN", "nan": "NaN", "none": "none", "fnuz": "NaN, no -0"}[e["specials"]]
        widths = str(e["exponent_bits"]), str(e["fraction_bits"])
        rows.append([e["name"], *widths, *sizes, specials, ", ".join(e["aliases"][:2])])
    return [
        *table(rows, "lrrrrr"),
        "  Any other eXmY is IEEE-style, with X exponent bits and Y fraction bits.",
        f"  Block formats (`fpsim list blocks`): {', '.join(BLOCK_FORMATS)}.",
    ]


def _orders(entries: Entries) -> list[str]:
    rows = []
    for e in entries:
        fields = options_of(ORDERS[e["name"]])
        options = ", ".join(
            f"{key}={fields[key].metadata['unset'] if value is None else str(value).lower()}"
            for key, value in e["options"].items()
        )
        rows += [(e["name"], e["summary"])] + [("", f"[{options}]")] * bool(options)
    return [*labelled(rows), "  Write options as name:key=value,key=value. A saved tree (tree.json) is an order too."]


def _devices(entries: Entries) -> list[str]:
    rows = [["name", "SMs", "warps/SM", "blocks/SM", "TFLOP/s", "GB/s", "tensor-core inputs"]]
    for e in entries:
        limits = (str(e[key]) for key in ("sms", "warps_per_sm", "blocks_per_sm"))
        cores = ", ".join(core["storage"] for core in e["tensor_cores"])
        rates = number(e["peak_flops"] / 1e12), number(e["bandwidth"] / 1e9)
        rows.append([e["name"], *limits, *rates, cores])
    return [*table(rows, "lrrrrr"), "  Write changes as name:key=value, such as a100:sms=4."]


def _spelling(entry: dict[str, Any]) -> str:
    """A name, with the defaults of what may follow its colon."""
    options = ",".join(f"{key}={value}" for key, value in entry.get("options", {}).items())
    after = entry.get("parameter") or options
    return f"{entry['name']}:{after}" if after else str(entry["name"])


def _summaries(entries: Entries) -> list[str]:
    return labelled((_spelling(e), e["summary"]) for e in entries)


def catalogue_text(sections: dict[str, Entries]) -> str:
    layouts = {"formats": _formats, "blocks": block_table, "orders": _orders, "devices": _devices}
    return "\n\n".join("\n".join([name, *layouts.get(name, _summaries)(entries)]) for name, entries in sections.items())
