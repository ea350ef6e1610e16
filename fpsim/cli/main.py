"""The `fpsim` command: find the subcommand, and turn every failure into one line and an exit status."""

from __future__ import annotations

import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import click

from fpsim import __version__
from fpsim.errors import FpsimError, NoFixedOrderError, unknown
from fpsim.printing import printable

# The commands, as --help groups them. A command's module loads only when it runs, which keeps NumPy out of `explain`.
_BY_PURPOSE = {
    "See how results come to differ": {
        "explain": "Show what a number or an expression becomes, and why.",
        "reduce": "Sum values in a CPU, GPU or library order.",
        "matmul": "Multiply matrices, as a loop, a GPU kernel or a tensor core does.",
        "evaluate": "Simulate softmax, layer norm, attention or your own function.",
    },
    "Debug a result or a PyTorch model": {
        "diagnose": "Say whether a result that disagrees is a bug or rounding.",
        "capture": "Run a PyTorch script, and save each operation.",
        "audit": "Find the layer that is wrong, or where two captures diverge.",
        "run": "Run a PyTorch script, with the same bits on every machine if asked.",
    },
    "Check a kernel": {
        "launch": "Run a CUDA or PTX kernel: its bits, races and accuracy.",
        "reveal": "Recover the order of additions inside any function.",
    },
    "Study rounding error": {
        "sweep": "Measure how error grows with size, format and order.",
        "train": "Watch two training runs diverge from one rounding.",
    },
    "About the simulator": {
        "list": "List formats, rounding modes, orders, devices and generators.",
        "verify": "Check the simulator against mpmath, NumPy and any GPU.",
    },
}
COMMANDS = [name for commands in _BY_PURPOSE.values() for name in commands]
BAD_INPUT = 2
INTERRUPTED = 130
PIPE_CLOSED = 141


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            raise unknown("command", cmd_name, COMMANDS)
        command: click.Command = importlib.import_module(f"fpsim.cli.{cmd_name}_command").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for purpose, commands in _BY_PURPOSE.items():
            with formatter.section(purpose):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in commands.items()])


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    epilog="`fpsim COMMAND --help` has its flags and examples. Triton kernels run from Python: fpsim.triton.simulate.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="fpsim", message="%(prog)s %(version)s")
@click.pass_context
def fpsim(context: click.Context) -> None:
    """Predict, explain and fix floating-point differences between CPUs and GPUs, with no GPU.

    \b
    Examples:
      fpsim explain 0.1
      fpsim reduce --order random --seed 3
      fpsim diagnose sum x.npy --got 63.11888 --got 63.11896
      fpsim audit mac.fpsim --against nvidia.fpsim
      fpsim launch sum.cu --grid 40 --block 256 --arg x.npy --arg 10000 --arg zeros@1
      fpsim sweep --order sequential --order pairwise
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def _complain(message: str, status: int) -> int:
    with suppress(OSError, AttributeError):
        sys.stderr.write(f"fpsim: {printable(' '.join(message.split()))}\n")
    return status


def _discard_output() -> None:
    """Python flushes standard output as it exits, and would report the same failure again."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    if list(arguments[:1]) == ["help"]:
        arguments = [*arguments[1:2], "--help"]
    try:
        with fpsim.make_context("fpsim", list(arguments)) as context:
            return int(fpsim.invoke(context) or 0)
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.MissingParameter as error:
        return _complain(f"{error.format_message()} `fpsim {arguments[0]} --help` has examples.", BAD_INPUT)
    except click.ClickException as error:
        return _complain(error.format_message(), BAD_INPUT)
    except FpsimError as error:
        return _complain(str(error), 1 if isinstance(error, NoFixedOrderError) else BAD_INPUT)
    except MemoryError:
        return _complain("there is not enough memory for an input of this size", BAD_INPUT)
    except KeyboardInterrupt:
        return _complain("interrupted", INTERRUPTED)
    except BrokenPipeError:
        _discard_output()
        return PIPE_CLOSED
    except OSError as error:
        _discard_output()
        action = f"use {error.filename}" if error.filename else "write the output"
        return _complain(f"cannot {action}: {error.strerror or error}", BAD_INPUT)


def main() -> NoReturn:
    """The entry point."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}", 0)  # type: ignore[assignment]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(run(sys.argv[1:]))
