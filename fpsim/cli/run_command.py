"""`fpsim run`."""

from __future__ import annotations

import click

from fpsim.cli.shared import scripts
from fpsim.torch.extra import needing_torch


@scripts.command("run")
def command(script: scripts.Script) -> int:
    """Run a PyTorch script unchanged, and print a digest of its weights after each step.

    With --reproducible, the digests are the same on every machine. With --device, it runs on a simulated GPU, and a
    report says how much of that is exact. One more line has a digest of what its modules returned outside training.
    Flags go before SCRIPT, and all that follows it is the script's own. So is the exit status, unless a kernel races.

    \b
    Examples:
      fpsim run --reproducible train.py --epochs 3
      fpsim run --device h100 train.py
      fpsim run train.py
    """
    script.check_readable()
    with needing_torch():
        from fpsim.torch.run_digests import RunDigests

    digests = RunDigests(lambda line: click.echo(f"fpsim: {line}", err=True))
    status = script.run(digests.following())
    if not status:
        digests.conclude(expected=script.reproducible or script.device is None)
    return status
