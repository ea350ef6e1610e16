"""From a Triton function to PTX that fpsim can run."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from triton import knobs
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.errors import PTXASError

from fpsim.errors import FpsimError, InputError, UnsupportedError, first_line
from fpsim.files import plain_text
from fpsim.gpu.devices import Device
from fpsim.gpu.ptx.kernel import Kernel
from fpsim.gpu.ptx.loading import load_kernel
from fpsim.gpu.ptx.parsing.locations import with_files_renamed
from fpsim.gpu.ptx.running.decoding import decode
from fpsim.triton.driver import Driver

# Targets whose products use `mma.sync`, for a device whose own code cannot run. Only the second has e4m3.
_OLDER_TARGETS = (80, 89)


class DoesNotFit(InputError):
    """A failure for which autotuning passes over a configuration."""


def encoded_path(path: str) -> str:
    """A source's path as Triton may write it into PTX, where ptxas refuses a quote, a newline or an accent."""
    return quote(os.fsencode(path))


@lru_cache(maxsize=64)
def _loaded(ptx: str) -> Kernel:
    return load_kernel(with_files_renamed(ptx, lambda path: os.fsdecode(unquote_to_bytes(path))))


class Compiler:
    """Compiles for a device. `substitutes` says, by a compiled kernel's hash, why it is for an older target."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.driver = Driver(device)
        self.substitutes: dict[str, str] = {}
        self._cached: list[tuple[Any, str]] = []

    def compile(self, function: Any, build: Callable[[], Any]) -> Any:
        """What `build` compiles for the device itself, or failing that for an older target."""
        compiled = self._build(function, build, self.device.capability)
        if compiled is None:  # One of the user's cache hooks has cancelled it.
            return None
        try:
            self.runnable(compiled)
        except UnsupportedError as unsupported:
            return self._substitute(function, build, unsupported)
        return compiled

    def runnable(self, compiled: Any) -> Kernel:
        """The loaded kernel, or an UnsupportedError that names an instruction."""
        kernel = _loaded(compiled.asm["ptx"])
        decode(kernel, self.device)
        return kernel

    def evidence(self, compiled: Any) -> str:
        """Whose code a compiled kernel is."""
        own = f"compiled by Triton {compiled.metadata.triton_version} for sm_{compiled.metadata.target.arch}"
        if compiled.hash not in self.substitutes:
            return own
        reason = f"for sm_{self.device.capability}, {self.substitutes[compiled.hash]}"
        return f"{own}, so the device's own code may give other bits; {reason}"

    def load(self, compiled: Any) -> None:
        """What loading onto a GPU would tell: launchers read `n_regs` to choose a grid."""
        self.check_fit(compiled)
        with tempfile.TemporaryDirectory() as folder:
            binary = Path(folder, "kernel.cubin")
            binary.write_bytes(compiled.asm["cubin"])
            command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(binary)]
            usage = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stdout
        if found := re.search(r"REG:(\d+) STACK:(\d+)", usage):
            compiled.n_regs, compiled.n_spills = int(found[1]), int(found[2]) // 4

    def check_fit(self, compiled: Any) -> None:
        needed, limit = compiled.metadata.shared, self.device.shared_memory
        if needed > limit:
            raise DoesNotFit(
                f"{compiled.name} needs {needed:,} bytes of shared memory, and a block of {self.device} has "
                f"{limit:,}: use smaller tiles or fewer stages"
            )

    def forget(self) -> None:
        """Take the simulated targets out of Triton's caches in memory."""
        for function, key in self._cached:
            function.device_caches.pop(key, None)

    def _substitute(self, function: Any, build: Callable[[], Any], unsupported: UnsupportedError) -> Any:
        for capability in _OLDER_TARGETS:
            if capability >= self.device.capability:
                break
            try:
                compiled = self._build(function, build, capability)
                self.runnable(compiled)
            except InputError:
                continue
            self.substitutes[compiled.hash] = str(unsupported)
            return compiled
        raise unsupported

    def _build(self, function: Any, build: Callable[[], Any], capability: int) -> Any:
        self.driver.capability = capability
        key = self.driver.get_current_device()
        if key not in function.device_caches:
            self._cached.append((function, key))
        try:
            return build()
        except FpsimError:
            raise
        except Exception as error:
            raise _refusal(function, error) from None
        finally:
            self.driver.capability = self.device.capability


def _refusal(function: Any, error: Exception) -> InputError:
    """Triton's error, which may be a chain through the functions that the kernel calls, as one line."""
    place = ""
    if isinstance(error, CompilationError) and hasattr(error.node, "lineno"):
        line = function.def_file_line_number + error.node.lineno - 1
        place = f" at {plain_text(Path(function.file_name).name)}:{line}"
    while isinstance(error, CompilationError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    cause = Exception(error.error_message or type(error).__name__) if isinstance(error, CompilationError) else error
    kind = DoesNotFit if isinstance(error, CompileTimeAssertionFailure | PTXASError) else InputError
    return kind(f"Triton cannot compile {function.__name__}{place}: {first_line(cause)}")
