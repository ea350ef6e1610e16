"""`fpsim capture`."""

from __future__ import annotations

import re
import shlex

import click

from fpsim import files
from fpsim.cli.main import BAD_INPUT
from fpsim.cli.shared import flags, scripts
from fpsim.errors import InputError, quoted
from fpsim.torch.captures import layout
from fpsim.torch.captures.selection import DEFAULT_MAX_BYTES, Selection
from fpsim.torch.extra import needing_torch

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}


def _bytes(size: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?([KMGT]?)B?", size.upper())
    if found is None:
        raise InputError(f"--max-bytes takes a size such as 500MB or 2GB, not {quoted(size)}")
    return int(float(found[1]) * _UNITS[found[2]])


@scripts.command("capture")
@flags.option("-o", "--output", metavar="FILE", default="run.fpsim", help="The capture to write.")
@flags.option("--steps", type=int, metavar="N", help="Keep the first N steps. By default, all.")
@flags.option("--step", "chosen", type=int, multiple=True, metavar="K", help="Keep step K, from 0. Repeatable.")
@flags.repeated("--module", "NAME", "Keep this module or pattern. Repeatable.", "modules")
@flags.option(
    "--max-bytes", "size", metavar="SIZE", help="Stop recording at this size, such as 500MB. By default, 10GB."
)
def command(
    script: scripts.Script,
    output: str,
    steps: int | None,
    chosen: tuple[int, ...],
    modules: tuple[str, ...],
    size: str | None,
) -> int:
    """Run a PyTorch script unchanged, and save each operation for `fpsim audit`.

    Flags go before SCRIPT, and all that follows it is the script's own. So is the exit status. If the script
    crashes, what was captured still opens, and an earlier capture is kept too.

    \b
    Examples:
      fpsim capture -o run.fpsim --steps 1 train.py --epochs 3
      fpsim capture --module "layers.*.attention" --max-bytes 500MB predict.py
    """
    if steps is not None and chosen:
        raise InputError("give --steps or --step, not both")
    selection = Selection(chosen or steps, modules or None, DEFAULT_MAX_BYTES if size is None else _bytes(size))
    script.check_readable()
    files.check_writable(output, layout.KIND, [script.path])
    with needing_torch():
        from fpsim.torch.captures.capturing import recording
        from fpsim.torch.captures.compiling import watching

    with recording(output, None, selection, script=True) as recorder:
        status = script.run(watching(recorder), recorder.note_ending)
    if not recorder.count:
        return status or BAD_INPUT
    click.echo(f"fpsim: saved the capture. Next: fpsim audit {shlex.quote(output)}", err=True)
    return status
