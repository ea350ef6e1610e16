"""Tell a warp that spins for ever from one that is only slow.

A warp spins when it comes back to a `w.any` with the same variables as last time, and memory has not changed
in between: it will then do the same again until some other warp writes.
"""

from __future__ import annotations

from types import FrameType

from fpsim.gpu.machine.groups import kernel_frame, kernel_frames
from fpsim.gpu.python.divergence import running_state
from fpsim.gpu.python.snapshots import HiddenStateError

# Looking at a warp's variables costs time, so it waits for this many votes with memory unchanged.
_PATIENCE = 4
_LONGEST_CYCLE = 16


def _fingerprint(frame: FrameType) -> int | None:
    """A hash of where the running warp is and all that it holds, or None if some of that cannot be seen."""
    try:
        state = running_state(frame)
    except HiddenStateError:
        return None
    places = tuple(each.f_lasti for each in kernel_frames(frame))
    registers = tuple(register._data.tobytes() for register in state.registers.values())
    # The text is hashed, since Python gives -1 and -2 one hash.
    return hash((places, registers, repr(state.plain)))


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
        state = _fingerprint(kernel_frame())
        if state is None:
            return
        if self._states.get(warp) == state:
            self._spinning.add(warp)
        elif not since:
            self._states[warp] = state
