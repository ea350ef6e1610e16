"""The one way into a PyTorch script, for `run` and `capture`: its flags, its modes, and the report of how it ended."""

from __future__ import annotations

import ast
import atexit
import os
import random
import re
import runpy
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from multiprocessing import spawn
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np

import fpsim.torch
from fpsim import rng
from fpsim.cli.shared import flags
from fpsim.errors import FpsimError, InputError, KernelError, NotReproducibleError
from fpsim.gpu.devices import Device, as_device, require_cuda
from fpsim.torch.extra import needing_torch
from fpsim.triton.simulation import check_autotune


@dataclass(frozen=True)
class Script:
    """A script, its own arguments, and the flags that say how its operations are computed."""

    path: str
    arguments: tuple[str, ...]
    reproducible: bool
    device: Device | None
    seed: int
    autotune: str = "first"

    def check_readable(self) -> None:
        if not os.path.isfile(self.path) or not os.access(self.path, os.R_OK):
            raise InputError(f"cannot read the script {self.path}")

    def run(
        self, watcher: AbstractContextManager[Any], on_error: Callable[[BaseException], None] = lambda error: None
    ) -> int:
        """Run it as `python SCRIPT ARGUMENTS` would, within `watcher`. Return its status, or 1 if a kernel raced."""
        report, status = None, 0
        try:
            with watcher, self.modes() as report, self._as_main_program():
                runpy.run_path(self.path, run_name="__main__")
        except (Exception, SystemExit) as error:
            on_error(error)
            status = self._exit_status(error)
        if report is not None and not status:
            sys.stdout.flush()
            # The reproducible mode has its own arithmetic, so how well the GPU's is known says nothing about its bits.
            is_its_own = self.reproducible and not report.launches
            brief = f"fpsim: this ran on a simulated {report.device}, and not on a real GPU"
            click.echo(brief if is_its_own else f"\n{report}", err=True)
            return int(report.raced)
        return status

    @contextmanager
    def modes(self) -> Iterator[Any]:
        """What the flags ask for, in this process and in any Python that it spawns. It gives a simulation's report."""
        report = None
        with ExitStack() as stack:
            if self.device is not None:
                report = stack.enter_context(fpsim.torch.simulate(self.device, seed=self.seed, autotune=self.autotune))
                if self._names_cuda():
                    from fpsim.torch.cuda.placement import begin_use

                    begin_use()
            if self.reproducible:
                _seed_everything()
                stack.enter_context(fpsim.torch.reproducible())
            if self.reproducible or self.device is not None:
                stack.enter_context(_inherited(self))
            yield report

    def _names_cuda(self) -> bool:
        """Whether it has `"cuda"` or `.cuda()`. If so, its CPU tensors are a CPU's from its first line."""
        for node in ast.walk(ast.parse(Path(self.path).read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(r"cuda:?0?", node.value):
                return True
            if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "cuda":
                return True
        return False

    @contextmanager
    def _as_main_program(self) -> Iterator[None]:
        argv, path = sys.argv, list(sys.path)
        sys.argv = [self.path, *self.arguments]
        sys.path.insert(0, os.path.dirname(os.path.realpath(self.path)))
        try:
            with warnings.catch_warnings():
                yield
        finally:
            sys.argv, sys.path[:] = argv, path

    def _exit_status(self, error: BaseException) -> int:
        """Report how the script ended, as Python would. A refusal or a kernel's fault gets one line instead."""
        if isinstance(error, SystemExit):
            if error.code is None or isinstance(error.code, int):
                return error.code or 0
            print(error.code, file=sys.stderr)
            return 1
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != self.path:
            frames = frames.tb_next
        refusal: type[FpsimError] = NotReproducibleError if self.device is None else InputError
        if isinstance(error, KernelError) and self.device is not None:
            refusal = KernelError
        if isinstance(error, refusal):
            lines = [line for frame, line in traceback.walk_tb(frames) if frame.f_code.co_filename == self.path]
            # A data loader raises a worker's error again, with the worker's traceback before the message.
            cause = str(error).rpartition(f"{NotReproducibleError.__name__}: ")[2]
            raise refusal(f"{self.path}, line {lines[-1]}: {cause}" if lines else cause)
        if frames is None and isinstance(error, SyntaxError):
            raise InputError(f"cannot run {self.path}: line {error.lineno}: {error.msg}")
        traceback.print_exception(type(error), error, frames)
        return 1


def _seed_everything() -> None:
    """A script that sets no seed then repeats too."""
    with needing_torch():
        import torch

    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def _enter_until_exit(script: Script) -> None:
    stack = ExitStack()
    stack.enter_context(script.modes())
    atexit.register(stack.close)


def _inherited(script: Script) -> AbstractContextManager[Any]:
    """A spawned process, such as a data loader on a Mac, runs the script's top level again before its own work.

    That must see the same modes and seeds. So they go in the preparation data, which the process unpickles first.
    """
    preparation_data = spawn.get_preparation_data

    class Modes:
        def __reduce__(self) -> tuple[Any, ...]:
            return _enter_until_exit, (script,)

    return mock.patch.object(spawn, "get_preparation_data", lambda name: preparation_data(name) | {"fpsim": Modes()})


def command(name: str) -> Callable[[Callable[..., int]], flags.Command]:
    """A command that runs a script. Its function takes a `Script`, and then the command's own flags."""

    def decorate(function: Callable[..., int]) -> flags.Command:
        @flags.command(name, context_settings={"allow_interspersed_args": False})
        @click.argument("script")
        @click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
        @flags.switch("--reproducible", help="Give the same bits on every device. Unset seeds are 0.")
        @flags.option("--device", metavar="GPU", help='Simulate this GPU, such as h100. The script sees it as "cuda".')
        @flags.option("--seed", type=int, metavar="N", help="With --device, the seed for the order of atomics.")
        @flags.option("--autotune", metavar="first|all", help="With --device, which Triton configurations to run.")
        @wraps(function)
        def with_script(
            script: str,
            arguments: tuple[str, ...],
            reproducible: bool,
            device: str | None,
            seed: int | None,
            autotune: str | None,
            **own: Any,
        ) -> int:
            if "--reproducible" in arguments and not reproducible:
                warnings.warn(
                    "this run is native: after the script's name, --reproducible is the script's", stacklevel=1
                )
            if seed is not None and device is None:
                raise InputError("--seed orders a simulated GPU's atomics, so it needs --device")
            if autotune is not None and device is None:
                raise InputError("--autotune picks a simulated GPU's kernels, so it needs --device")
            gpu = None if device is None else as_device(device)
            if gpu is not None:
                require_cuda(gpu, "--device")
            settings = rng.check_seed(seed or 0), check_autotune("first" if autotune is None else autotune)
            return function(Script(script, arguments, reproducible, gpu, *settings), **own)

        return with_script

    return decorate
