"""Compile a plain-Python loop with Numba, once there has been enough work to repay it.

    if (loop := compiled(my_loop, saving=count * SECONDS_SAVED_EACH)) is not None:
        loop(...)

A loop may call other plain functions by their bare names, from any file or from a closure, and they are compiled
into it. It allocates nothing, so its caller passes every array. It releases the GIL. Nothing is reassociated or
contracted: a fused multiply-add happens only where `intrinsics.fma` is called.
"""

from __future__ import annotations

import hashlib
import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, cast

from fpsim.array.compiled import intrinsics

Loop = Callable[..., Any]

# What it takes to import Numba and read a first loop from its cache, and then to read each further one.
FIRST_LOAD_SECONDS = 0.5
NEXT_LOAD_SECONDS = 0.02
# Counting references to arrays, and checking divisors for zero, would take most of a tight loop's time.
_OPTIONS = {"_nrt": False, "forceinline": True, "error_model": "numpy"}

_lock = threading.Lock()
_loaded: dict[Loop, Loop | None] = {}
# The seconds that each loop not yet loaded would have saved this process so far.
_missed: defaultdict[Loop, float] = defaultdict(float)
_forced: list[bool] = []


def compiled(loop: Loop, saving: float) -> Loop | None:
    """`loop` compiled, or None if Numba is absent or not yet worth loading. This job would save `saving` seconds.

    Savings that were passed up add up, so many medium jobs lose at most the time that loading takes.
    """
    if _forced and not _forced[-1]:
        return None
    with _lock:
        if loop not in _loaded:
            _missed[loop] += saving
            if not (_forced or _repays(loop)):
                return None
            _loaded[loop] = _compile(loop)
        return _loaded[loop]


@contextmanager
def forced(compiling: bool) -> Iterator[None]:
    """Compile every loop, or none, whatever the size of the job. This is for tests and benchmarks."""
    _forced.append(compiling)
    try:
        yield
    finally:
        _forced.pop()


def _repays(loop: Loop) -> bool:
    if _missed[loop] < NEXT_LOAD_SECONDS:
        return False
    return bool(_loaded) or sum(_missed.values()) >= FIRST_LOAD_SECONDS


@cache
def _numba() -> Any:
    """Numba, taught the intrinsics, or None if it is absent or switched off."""
    try:
        import numba.extending
    except ImportError:
        return None
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined, unused-ignore]
        return None
    intrinsics.teach(numba)
    return numba


def _compile(loop: Any) -> Loop | None:
    if (numba := _numba()) is None:
        return None
    functions, constants = _reached_from(loop)
    for function in functions[1:]:
        if function.__module__ != intrinsics.__name__:
            _allow_calls_to(function)
    # Numba's cache notices a change only in the loop's own file. It files a loop by name, so the name covers the rest.
    named = FunctionType(loop.__code__, loop.__globals__, loop.__name__, loop.__defaults__, loop.__closure__)
    result: Any = numba.njit(**_OPTIONS, nogil=True)(named)
    # The source may not be in files, no folder may hold the cache, or this Numba may keep its cache in another way.
    with suppress(OSError, RuntimeError, ImportError, AttributeError):
        from fpsim.array.compiled.disk_cache import DiskCache

        named.__qualname__ = f"{loop.__name__}_{_fingerprint(functions, constants)}"
        result._cache = DiskCache(named)
    return cast(Loop, result)


@cache
def _allow_calls_to(function: Loop) -> None:
    _numba().extending.register_jitable(**_OPTIONS)(function)


def _reached_from(loop: Loop) -> tuple[list[Loop], list[Any]]:
    """The loop and the plain functions that it calls at any depth, and the constants that they read."""
    functions = [loop]
    constants = []
    for function in functions:
        if function.__module__ == intrinsics.__name__:
            continue
        names = inspect.getclosurevars(function)
        for _, value in sorted({**names.globals, **names.nonlocals}.items()):
            if isinstance(value, FunctionType):
                if value not in functions:
                    functions.append(value)
            elif not inspect.ismodule(value):
                constants.append(value)
    return functions, constants


def _fingerprint(functions: list[Loop], constants: list[Any]) -> str:
    digest = hashlib.sha256(repr(([function.__qualname__ for function in functions], constants, _OPTIONS)).encode())
    for file in sorted({function.__code__.co_filename for function in functions}):
        digest.update(Path(file).read_bytes())
    return digest.hexdigest()[:16]
