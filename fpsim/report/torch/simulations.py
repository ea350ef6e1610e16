"""The reports of a simulated PyTorch model, and of the tolerance for its port."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from fpsim.report.formatting import elided, first_rows, labelled, listed, paragraph, plural

if TYPE_CHECKING:
    from fpsim.torch.simulation.reports import Nondeterministic, SimulationReport
    from fpsim.torch.simulation.tolerances import PortTolerance

# A model that returns every layer's state has more outputs than anyone reads.
OUTPUTS_SHOWN = 12
MODULES_SHOWN = 4
NAME_WIDTH = 60
_FLOAT32_INSTEAD = "To see float32 instead, turn off PyTorch's tf32 flags, or pass tf32=False to simulate."


def _listed(calls: Counter[str]) -> str:
    return ", ".join(f"{op} ({count:,})" for op, count in sorted(calls.items()))


def _section(title: str, calls: Iterable[tuple[str, str, int]]) -> list[str]:
    """Each heading, with its operations beneath. `calls` has a heading, an operation and a count."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for heading, op, count in calls:
        groups[heading][op] += count
    lines = [f"{title}: {plural(sum(ops.total() for ops in groups.values()), 'call')}"]
    for heading, ops in groups.items():
        lines += paragraph(heading, "  ") + paragraph(_listed(ops), "      ")
    return lines


def _nondeterministic(entries: Sequence[Nondeterministic]) -> list[str]:
    """Each operation that can vary, with its modules and its fix."""
    groups: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for entry in entries:
        where = (elided(entry.module, NAME_WIDTH) or "the top level") + "'s backward pass" * (entry.phase == "backward")
        groups[entry.op, entry.cause, entry.fix][where] += entry.calls
    lines = [f"Non-deterministic on CUDA: {plural(sum(entry.calls for entry in entries), 'call')}"]
    for (op, cause, fix), modules in groups.items():
        shown = [f"{module} ({count:,})" for module, count in modules.items()][:MODULES_SHOWN]
        more = [f"{len(modules) - len(shown):,} more in .nondeterministic"] * (len(modules) > len(shown))
        lines += [f"  {op}", *labelled([("  in", listed(shown + more)), ("  cause", cause), ("  fix", fix)])]
    return lines


def _lead(report: SimulationReport) -> list[str]:
    """How much of the run is exact, and the operations that are not."""
    exact, approximate, plausible = report.faithful.total(), report.approximate, report.plausible
    total = exact + approximate.total() + plausible.total()
    if not total:
        return [f"Simulated {report.setting}: nothing ran on it that rounds or draws"]
    share = f"{exact:,} of {plural(total, 'call')} with rounding or random draws ({100 * exact // total}%)"
    lines = paragraph(f"Simulated {report.setting}: {share} should have a real GPU's very bits", "")
    if approximate:
        has_tables = "tables=" in report.device
        lacking = "instructions that no table covers" if has_tables else "approximate instructions, which need tables="
        lines += paragraph(f"Exact but for {lacking}: {_listed(approximate)}", "")
    if plausible:
        lines += paragraph(f"Only plausible: {_listed(plausible)}", "")
    return lines + ["A real GPU may give other bits for these, and so for all that follows from them."] * (
        exact < total
    )


def simulation_text(report: SimulationReport) -> str:
    """Which operations were simulated, on what evidence, and which were not."""
    lines = [*_lead(report), ""]
    simulated = sorted(report.simulated.items(), key=lambda item: (item[0].format, item[0].method))
    methods = [(f"{e.format}: {e.method} [evidence: {e.evidence}]", e.op, n) for e, n in simulated]
    lines += _section("Simulated", methods)
    lines += _section("Ran natively, with this CPU's results", [(e.reason, e.op, n) for e, n in report.native.items()])
    lines.append(f"Ran natively, with no rounding to simulate: {plural(report.exact.total(), 'call')}")
    lines += _nondeterministic(report.nondeterministic)
    if report.launches:
        lines.append(f"Races in Triton kernels: {'some, as the warnings say' if report.raced else 'none found'}")
    if report.autotuned:
        lines.append("Autotuned kernels, against the first configuration that fits:")
        for kernel, checked in report.autotuned.items():
            lines += paragraph(f"{kernel}: {checked}", "  ")
    if report.overflow:
        lines.append(f"First infinity or NaN from finite half-type inputs: {report.overflow}")
    if report.in_tf32:
        lines += paragraph(f"Ran in tf32: {_listed(report.in_tf32)}. {_FLOAT32_INSTEAD}", "")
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
        lines += first_rows(rows, OUTPUTS_SHOWN, " in .outputs")
    facts = [("basis", f"a simulated {run.device} and CPU runs, on these inputs: an estimate, not a bound")]
    if run.in_tf32:
        facts.append(("in tf32", ", ".join(sorted(run.in_tf32))))
    if run.native:
        facts.append(("not simulated", ", ".join(sorted({entry.op for entry in run.native}))))
    return "\n".join(lines + labelled(facts + [("note", note) for note in tolerance.notes]))
