"""Keep `while w.any(...)` honest in lockstep.

Lockstep repeats the loop until every warp of the group is done, so a warp that finishes early idles through
turns that it would not really run. That is harmless if it touches no memory and no variable that is used
afterwards changes in its lanes. Anything else goes to the stepped driver.
"""

from __future__ import annotations

import linecache
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from fpsim.array.calculator import values_of
from fpsim.array.containers import Array, same_bits
from fpsim.gpu.devices import WARP
from fpsim.gpu.groups import NeedsStepping, kernel_frame, kernel_frames
from fpsim.gpu.memory import Buffer
from fpsim.gpu.registers import Register
from fpsim.gpu.warp import Warp


class _Stale(Register):
    """A register that changed in idle lanes. Using it ends lockstep."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name == "_data":
            raise NeedsStepping
        return super().__getattribute__(name)


@dataclass
class _Loop:
    idle: Array
    variables: dict[str, Any]
    changed: set[str] = field(default_factory=set)


def holds_state(value: Any) -> bool:
    """Whether an object's attributes count among a kernel's variables."""
    return hasattr(value, "__dict__") and not (callable(value) or isinstance(value, Warp | Buffer | ModuleType))


def _variables(frame: FrameType) -> dict[str, Any]:
    """Everything that the kernel's frames hold, with containers and objects opened, by the path to it."""
    found: dict[str, Any] = {}
    opened: set[int] = set()
    pending = [(f"{id(each)} {name}", value) for each in kernel_frames(frame) for name, value in each.f_locals.items()]
    while pending:
        path, value = pending.pop()
        if isinstance(value, list | tuple | dict):
            parts = value.items() if isinstance(value, dict) else enumerate(value)
        elif holds_state(value):
            parts = vars(value).items()
        else:
            found[path] = value
            continue
        if id(value) not in opened:
            opened.add(id(value))
            pending += [(f"{path} {key!r}", part) for key, part in parts]
    return found


def _differs(before: Any, after: Any, lanes: Array) -> bool:
    if not (type(before) is Register and type(after) is Register and before._floating == after._floating):
        return True
    old, new = before._data, after._data
    same = same_bits(values_of(old), values_of(new)) if after._floating else old == new
    if new.dtype.names:
        same = same & (old["tag"] == new["tag"])
    return bool((lanes & ~same).any())


class Idlers:
    """The warps of a group that have left each loop in progress."""

    def __init__(self) -> None:
        self.loops: dict[tuple[int, int], _Loop] = {}

    @property
    def masks(self) -> list[Array]:
        return [loop.idle for loop in self.loops.values()]

    def require_awake(self, active: Array | None) -> None:
        """The marked warps, or all of them, are about to do something that shows."""
        for loop in self.loops.values():
            if active is None or (loop.idle & active).any():
                raise NeedsStepping

    def vote(self, votes: Array) -> bool:
        """Whether any warp goes on."""
        if not self.loops and (votes.all() or not votes.any()):
            return bool(votes.any())
        self.require_awake(votes)
        frame = kernel_frame()
        site, variables = (id(frame), frame.f_lineno), _variables(frame)
        loop = self.loops.get(site)
        if loop is not None:
            lanes = np.repeat(loop.idle, WARP, axis=1)
            for name, value in variables.items():
                before = loop.variables.get(name, loop)
                if before is not value and name not in loop.changed and _differs(before, value, lanes):
                    loop.changed.add(name)
            loop.idle, loop.variables = ~votes, variables
        if votes.any():
            outside = np.logical_or.reduce([votes, *self.masks])
            if loop is None and not outside.all():
                line = linecache.getline(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
                if not line.lstrip().startswith(("while ", "while(")):
                    raise NeedsStepping
                self.loops[site] = _Loop(~votes, variables)
            return True
        if loop is not None:
            del self.loops[site]
            for name in loop.changed & variables.keys():
                if not isinstance(variables[name], Register):
                    raise NeedsStepping
                variables[name].__class__ = _Stale
        return False
