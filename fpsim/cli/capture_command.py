"""`fpsim capture`."""

from __future__ import annotations

import os
import re
import runpy
import shlex
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import click

from fpsim import files
from fpsim.cli.main import BAD_INPUT
from fpsim.cli.shared import flags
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


@contextmanager
def _as_main_program(script: str, arguments: tuple[str, ...]) -> Iterator[None]:
    """What `python SCRIPT ARGUMENTS` would see."""
    argv, path = sys.argv, list(sys.path)
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    try:
        with warnings.catch_warnings():
            yield
    finally:
        sys.argv, sys.path[:] = argv, path


def _exit_status(error: BaseException, script: str) -> int:
    """Report how a script ended, as Python would. One that could not even start is bad input."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    if frames is None and isinstance(error, SyntaxError):
        raise InputError(f"cannot run {script}: line {error.lineno}: {error.msg}")
    traceback.print_exception(type(error), error, frames)
    return 1


@flags.command("capture", context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@flags.option("-o", "--output", metavar="FILE", default="run.fpsim", help="The capture to write.")
@flags.option("--steps", type=int, metavar="N", help="Keep the first N steps. By default, all.")
@flags.option("--step", "chosen", type=int, multiple=True, metavar="K", help="Keep step K, from 0. Repeatable.")
@flags.repeated("--module", "NAME", "Keep this module or pattern. Repeatable.", "modules")
@flags.option(
    "--max-bytes", "size", metavar="SIZE", help="Stop recording at this size, such as 500MB. By default, 10GB."
)
def command(
    script: str,
    arguments: tuple[str, ...],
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
    if not os.path.isfile(script) or not os.access(script, os.R_OK):
        raise InputError(f"cannot read the script {script}")
    files.check_writable(output, layout.KIND, [script])
    with needing_torch():
        from fpsim.torch.captures.capturing import recording
        from fpsim.torch.captures.compiling import watching

    status = 0
    with recording(output, None, selection, script=True) as recorder:
        try:
            with watching(recorder), _as_main_program(script, arguments):
                runpy.run_path(script, run_name="__main__")
        except (Exception, SystemExit) as error:
            recorder.note_ending(error)
            status = _exit_status(error, script)
    if not recorder.count:
        return status or BAD_INPUT
    click.echo(f"fpsim: saved the capture. Next: fpsim audit {shlex.quote(output)}", err=True)
    return status
