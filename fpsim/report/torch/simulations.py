"""The reports of a simulated PyTorch model, and of the tolerance for its port."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from fpsim.report.formatting import elided, labelled, paragraph, plural, table

if TYPE_CHECKING:
    from fpsim.torch.simulation.reports import SimulationReport
    from fpsim.torch.simulation.tolerances import PortTolerance

# A model that returns every layer's state has more outputs than anyone reads.
OUTPUTS_SHOWN = 12
NAME_WIDTH = 60


def _listed(calls: Counter[str]) -> str:
    return ", ".join(f"{op} ({count:,})" for op, count in sorted(calls.items()))


def _grouped(groups: dict[str, Counter[str]]) -> list[str]:
    """Each heading, with its operations beneath."""
    lines = []
    for heading, calls in groups.items():
        lines += paragraph(heading, "  ") + paragraph(_listed(calls), "      ")
    return lines


def _simulated_lines(report: SimulationReport) -> list[str]:
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for entry, calls in sorted(report.simulated.items(), key=lambda item: (item[0].format, item[0].method)):
        groups[f"{entry.format}: {entry.method} [evidence: {entry.evidence}]"][entry.op] += calls
    return [f"Simulated: {plural(report.simulated.total(), 'call')}", *_grouped(groups)]


def _native_lines(report: SimulationReport) -> list[str]:
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for entry, calls in report.native.items():
        groups[entry.reason][entry.op] += calls
    return [f"Ran natively, with this CPU's results: {plural(report.native.total(), 'call')}", *_grouped(groups)]


def simulation_text(report: SimulationReport) -> str:
    """Which operations were simulated, on what evidence, and which were not."""
    lines = [f"Simulated {report.setting}: one plausible run, not a real GPU's bits", ""]
    lines += _simulated_lines(report) + _native_lines(report)
    lines.append(f"Ran natively, with no rounding to simulate: {plural(report.exact.total(), 'call')}")
    if report.overflow:
        lines.append(f"First infinity or NaN from finite half-type inputs: {report.overflow}")
    if report.in_tf32:
        lines += paragraph(f"Ran in tf32: {_listed(report.in_tf32)}. To see float32 instead, pass tf32=False.", "")
    return "\n".join(lines)


def port_tolerance_text(tolerance: PortTolerance) -> str:
    """The tolerance, that of each output if there are several, and what limits them."""
    run = tolerance.simulation
    lines = [
        f"Tolerance for {tolerance.format} against the float32 model: rtol={tolerance.rtol:g}, atol={tolerance.atol:g}"
    ]
    if len(tolerance.outputs) > 1:
        rows = [
            (elided(name, NAME_WIDTH), f"rtol={rtol:g}", f"atol={atol:g}")
            for name, (rtol, atol) in tolerance.outputs.items()
        ]
        lines += table(rows[:OUTPUTS_SHOWN])
        if len(rows) > OUTPUTS_SHOWN:
            lines.append(f"  and {len(rows) - OUTPUTS_SHOWN:,} more in .outputs")
    facts = [("basis", f"a simulated {run.device} and CPU runs, on these inputs: an estimate, not a bound")]
    if run.in_tf32:
        facts.append(("in tf32", ", ".join(sorted(run.in_tf32))))
    if run.native:
        facts.append(("not simulated", ", ".join(sorted({entry.op for entry in run.native}))))
    return "\n".join(lines + labelled(facts + [("note", note) for note in tolerance.notes]))
