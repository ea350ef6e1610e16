"""The text of `--why`: a sum's error, traced to single additions."""

from __future__ import annotations

from fpsim.compute.attribution import Addition, Attribution
from fpsim.report.formatting import labelled, number, plural, table


def _addition_row(item: Addition, note: str) -> list[str]:
    return [note, f"{number(item.left, 8)} + {number(item.right, 8)}", item.terms]


def _direction(why: Attribution) -> str:
    counts = f"{why.rounded_up:,} rounded up and {why.rounded_down:,} down"
    if why.one_sided:
        return f"{counts}; one-sided: the errors pile up"
    if why.mostly_cancel:
        return f"{counts}; not one-sided: the errors mostly cancel"
    if why.rounded_up and why.rounded_down:
        return f"{counts}; not clearly one-sided, but the largest errors do not cancel"
    return counts if why.rounded_up or why.rounded_down else "no addition rounded"


def why_lines(why: Attribution, label: str) -> list[str]:
    """Where a sum's error came from."""
    rows = []
    if (overflow := why.overflow) is not None:
        rows.append(("overflow", f"first at {overflow.terms}: {number(overflow.left)} + {number(overflow.right)}"))
    if why.total is not None:
        others = {"converting the inputs": why.reading, "the last rounding": why.finishing}
        parts = {"the additions": why.adding} | {name: part for name, part in others.items() if part}
        shown = ", ".join(f"{number(part, 6, True)} from {name}" for name, part in parts.items())
        rows.append(("total", f"{number(why.total, 6, True)}, which is exactly {shown}"))
    rows.append(("direction", _direction(why)))
    first = ", ".join(f"x{i}" for i in why.absorbed[:4].tolist()) + (", ..." if len(why.absorbed) > 4 else "")
    count = plural(len(why.absorbed), "input")
    absorbed = f"{count} lost whole, too small to change a sum, and worth {number(why.absorbed_sum)}: {first}"
    rows.append(
        ("absorbed", absorbed if len(why.absorbed) else "no input was too small to change the sum that it joined")
    )
    lines = ["", f"Why ({label})", *labelled(rows)]
    if why.worst:
        worst = [_addition_row(a, number(a.error, signed=True)) for a in why.worst]
        lines += [
            "  worst additions: the error, the two values, and the inputs that each had summed",
            *table(worst, "r", "    "),
        ]
    if why.cancellations:
        cancellations = [_addition_row(a, f"{a.cancelled_bits} bits") for a in why.cancellations]
        lines += [
            "  deepest cancellations: the leading bits lost, which magnifies earlier errors",
            *table(cancellations, "r", "    "),
        ]
    return lines
