"""Run `while w.any(...)` in lockstep when some warps leave the loop before others.

Lockstep repeats the loop until every warp of the group is done, so a warp that exits early is carried through
iterations that it would not really run. That is harmless if it touches no memory, the iterations change nothing but
registers, and no register that is used afterwards changes in its lanes. Anything else goes to the stepped
engine, and so does any state that cannot be inspected.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import linecache
from dataclasses import dataclass, field
from functools import lru_cache
from types import FrameType
from typing import Any

import numpy as np

from fpsim.array.adders.calculator import values_of
from fpsim.array.containers import Array, same_bits
from fpsim.gpu.machine.interface import NeedsStepping
from fpsim.gpu.python.frames import kernel_frame, kernel_frames
from fpsim.gpu.python.registers import Register
from fpsim.gpu.python.snapshots import HiddenStateError, Snapshot, globals_of

# The first and last line, and the first and last column, of an expression.
Span = tuple[int | None, ...]
_BYTES_PER_INSTRUCTION = 2


class _Stale(Register):
    """A register that changed in warps that had left the loop. Using it ends lockstep."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name == "_data":
            raise NeedsStepping
        return super().__getattribute__(name)


@dataclass
class _Loop:
    """A loop that some warps have left: which, the state at its last test, and the registers changed since."""

    exited: Array
    state: Snapshot
    changed: set[tuple[Any, ...]] = field(default_factory=set)


def running_state(innermost: FrameType) -> Snapshot:
    """Everything that the kernel's frames can reach. Raises HiddenStateError."""
    variables: dict[tuple[int, str], Any] = {}
    for depth, frame in enumerate(kernel_frames(innermost)):
        visible = globals_of(frame.f_code, frame.f_globals) | dict(frame.f_locals)
        variables |= {(depth, name): value for name, value in visible.items()}
    return Snapshot(variables)


@lru_cache(maxsize=32)
def _plain_loop_tests(source: str) -> frozenset[Span]:
    """Where a file has `while test:` with a body that ends only when that test fails."""
    try:
        loops = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.While)]
    except SyntaxError:
        return frozenset()
    exits = (ast.Break, ast.Return)
    tests = [loop.test for loop in loops if not any(isinstance(node, exits) for node in ast.walk(loop))]
    return frozenset((test.lineno, test.end_lineno, test.col_offset, test.end_col_offset) for test in tests)


def _running_span(frame: FrameType) -> Span:
    return next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // _BYTES_PER_INSTRUCTION, None))


def _tests_a_plain_loop(frame: FrameType) -> bool:
    """Whether the running call is the whole test of a `while`, which no other code interrupts."""
    if frame.f_code.co_flags & inspect.CO_GENERATOR:
        return False
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return _running_span(frame) in _plain_loop_tests(source)


def _differs(before: Register | None, after: Register, lanes: Array) -> bool:
    if not (type(before) is Register and type(after) is Register and before._floating == after._floating):
        return True
    if before._undefined or after._undefined:
        return True
    old, new = before._data, after._data
    same = same_bits(values_of(old), values_of(new)) if after._floating else old == new
    if new.dtype.names:
        same = same & (old["tag"] == new["tag"])
    return old.dtype != new.dtype or bool((lanes & ~same).any())


def _inspect(frame: FrameType) -> Snapshot:
    try:
        return running_state(frame)
    except HiddenStateError:
        raise NeedsStepping from None


class Divergence:
    """The warps of a group that have left each loop in progress. A group of one warp never has any."""

    def __init__(self, warp_size: int) -> None:
        self.warp_size = warp_size
        self.loops: dict[tuple[FrameType, Span], _Loop] = {}

    def active_warps(self) -> Array | None:
        """The warps that are still in every loop, or None for all."""
        if not self.loops:
            return None
        return np.asarray(~np.logical_or.reduce([loop.exited for loop in self.loops.values()]))

    def require_active(self, warps: Array | None) -> None:
        """The marked warps, or all of them, are about to do something that shows."""
        for loop in self.loops.values():
            if warps is None or (loop.exited & warps).any():
                raise NeedsStepping

    def vote(self, votes: Array) -> bool:
        """Whether any warp goes on, given each warp's own answer to `w.any`."""
        anyone = bool(votes.any())
        if not self.loops and (not anyone or votes.size == 1 or votes.all()):
            return anyone
        self.require_active(votes)
        frame = kernel_frame()
        site = frame, _running_span(frame)
        if site in self.loops:
            self._finish_iteration(self.loops[site], _inspect(frame), votes)
            if not anyone:
                loop = self.loops.pop(site)
                for path in loop.changed:
                    loop.state.registers[path].__class__ = _Stale
        elif anyone and not self._unanimous(votes):
            if not _tests_a_plain_loop(frame):
                raise NeedsStepping
            self.loops[site] = _Loop(~votes, _inspect(frame))
        return anyone

    def _unanimous(self, votes: Array) -> bool:
        active = self.active_warps()
        return bool(votes.all() if active is None else votes[active].all())

    def _finish_iteration(self, loop: _Loop, state: Snapshot, votes: Array) -> None:
        """Compare the state after an iteration with the state before it."""
        if state.plain != loop.state.plain or not state.registers.keys() >= loop.state.registers.keys():
            raise NeedsStepping
        lanes = np.repeat(loop.exited, self.warp_size, axis=1)
        for path, register in state.registers.items():
            before = loop.state.registers.get(path)
            if before is not register and path not in loop.changed and _differs(before, register, lanes):
                loop.changed.add(path)
        loop.exited = ~votes
        loop.state = state
