"""`fpsim audit`."""

from __future__ import annotations

import click

from fpsim.cli import flags
from fpsim.cli.terminal import progress_bar, show
from fpsim.report.audits import audit_text
from fpsim.torch.extra import needing_torch


@click.command("audit")
@click.argument("path", metavar="CAPTURE")
@flags.option("--whole", is_flag=True, help="Judge every result of a large operation, not a sample. Slower.")
@flags.json
def command(path: str, whole: bool, as_json: bool) -> int:
    """Judge each operation of a captured PyTorch run, and name the first that is not rounding.

    CAPTURE is a file from `fpsim capture`. No GPU is needed. Each operation is judged from its own inputs, as
    `fpsim diagnose` would. The exit status is 0 only if every one was judged, and is rounding.

    \b
    Examples:
      fpsim audit run.fpsim
      fpsim audit run.fpsim --whole --json
    """
    # Importing PyTorch takes seconds, which --help should not.
    with needing_torch():
        from fpsim.torch.auditing import examine

    with progress_bar("audit") as progress:
        audit = examine(path, whole=whole, progress=progress)
    show(as_json, audit.to_dict, lambda: audit_text(audit))
    return int(audit.verdict != "rounding")
