"""`fpsim audit`."""

from __future__ import annotations

import click

from fpsim.cli.shared import flags
from fpsim.cli.shared.terminal import progress_bar, show
from fpsim.errors import InputError
from fpsim.report.pictures import plotting
from fpsim.report.torch.audits import audit_text
from fpsim.torch.extra import needing_torch


@flags.command("audit")
@click.argument("path", metavar="CAPTURE")
@flags.option("--against", metavar="CAPTURE", help="Another run of the model: find where the two diverge, and why.")
@flags.option(
    "--whole/--sample",
    default=True,
    is_flag=True,
    help="Judge every result, or only a sample of a large operation, which can never pass.  [default: whole]",
)
@flags.plot
@flags.json
def command(path: str, against: str | None, whole: bool, plot: str | None, as_json: bool) -> int:
    """Find the first operation of a PyTorch run that is not rounding, or where two runs diverge.

    CAPTURE is a file from `fpsim capture`. No GPU is needed. Each operation is judged from its own inputs, as
    `fpsim diagnose` would. With --against, both runs are replayed without rounding, and must then agree. The
    exit status is 0 only if everything was judged, and is rounding. --plot draws the two runs' gap, layer by layer.

    \b
    Examples:
      fpsim audit run.fpsim
      fpsim audit mac.fpsim --against nvidia.fpsim --plot gap.png
      fpsim audit run.fpsim --sample --json
    """
    if plot is not None and against is None:
        raise InputError("--plot draws the gap between two runs, so it needs --against")
    # Importing PyTorch takes seconds, which --help should not.
    with needing_torch():
        from fpsim.torch.audits.whole_capture import examine

    with progress_bar("audit") as progress:
        audit = examine(path, against=against, whole=whole, progress=progress)
    if plot is not None:
        plotting.plot(audit, plot)
    show(as_json, audit.to_dict, lambda: audit_text(audit))
    return int(audit.verdict != "rounding")
