"""Tell a warp that spins for ever from one that is only slow.

A warp spins when it comes back to a `w.any` with the same variables as last time, and memory has not changed
in between: it will then do the same again until some other warp writes.
"""

from __future__ import annotations

import os
from types import FrameType
from typing import Any

from fpsim.gpu.registers import Register

# Looking at a warp's variables costs time, so it waits for this many votes with memory unchanged.
_PATIENCE = 4
_DRIVER_FOLDER = os.path.dirname(__file__) + os.sep


def _fingerprint(value: Any) -> Any:
    if isinstance(value, Register):
        return value._data.tobytes()
    if isinstance(value, list | tuple | dict):
        return tuple(map(_fingerprint, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, int | float | str) else id(value)


class SpinWatch:
    """Which warps are known to spin, as of the last change to memory."""

    def __init__(self) -> None:
        self._votes: dict[int, int] = {}
        self._states: dict[int, int] = {}
        self._spinning: set[int] = set()

    @property
    def count(self) -> int:
        return len(self._spinning)

    def spinning(self, warp: int) -> bool:
        return warp in self._spinning

    def memory_changed(self) -> None:
        self._votes.clear()
        self._states.clear()
        self._spinning.clear()

    def observe(self, warp: int, frame: FrameType | None) -> None:
        """Note a warp's state at a vote."""
        votes = self._votes[warp] = self._votes.get(warp, 0) + 1
        if votes < _PATIENCE or warp in self._spinning:
            return
        frames = []
        while frame is not None and not frame.f_code.co_filename.startswith(_DRIVER_FOLDER):
            frames.append((frame.f_lasti, _fingerprint(dict(frame.f_locals))))
            frame = frame.f_back
        state = hash(tuple(frames))
        if self._states.get(warp) == state:
            self._spinning.add(warp)
        elif not votes & (votes - 1):
            # Keeping the state at each power of two (Brent's method) finds a cycle of any length.
            self._states[warp] = state
