"""Tell a warp that spins for ever from one that is only slow.

A warp spins when it comes back to a `w.any` with the same variables as last time, and memory has not changed
in between: it will then do the same again until some other warp writes.
"""

from __future__ import annotations

from typing import Any

from fpsim.gpu.groups import kernel_frame, kernel_frames
from fpsim.gpu.idling import holds_state
from fpsim.gpu.registers import Register

# Looking at a warp's variables costs time, so it waits for this many votes with memory unchanged.
_PATIENCE = 4
_LONGEST_CYCLE = 16


def _fingerprint(value: Any, depth: int = 6) -> Any:
    if isinstance(value, Register):
        return value._data.tobytes()
    if isinstance(value, list | tuple | dict) and depth:
        return tuple(_fingerprint(part, depth - 1) for part in (value.values() if isinstance(value, dict) else value))
    if holds_state(value) and depth:
        return _fingerprint(vars(value), depth - 1)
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

    def observe(self, warp: int) -> None:
        """Note the running warp's state at a vote."""
        votes = self._votes[warp] = self._votes.get(warp, 0) + 1
        # The state is kept at each power of two (Brent's method), and compared for a few votes after it.
        since = votes - (1 << votes.bit_length() - 1)
        if votes < _PATIENCE or since > _LONGEST_CYCLE or warp in self._spinning:
            return
        state = hash(tuple((f.f_lasti, _fingerprint(dict(f.f_locals))) for f in kernel_frames(kernel_frame())))
        if self._states.get(warp) == state:
            self._spinning.add(warp)
        elif not since:
            self._states[warp] = state
