"""Tell a warp that spins for ever from one that is only slow. The stepped engine reports a deadlock if all spin.

A warp spins when it comes back to a loop's test with the same registers as last time, and memory has not changed in
between: it will then do the same again until some other warp writes. Only memory that some warp has read counts.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

# Looking at a warp's registers costs time, so it waits for this many polls with memory unchanged.
_PATIENCE = 4
_LONGEST_CYCLE = 16


class SpinWatch:
    """Which warps are known to spin, as of the last change to memory."""

    def __init__(self) -> None:
        self._polls: dict[tuple[int, str], int] = {}
        self._states: dict[tuple[int, str], tuple[Hashable, int]] = {}
        self.spinning: set[int] = set()
        # Whether one of them passes a barrier as it spins, and so lets the other warps of its block go on.
        self.through_barriers = False

    def memory_changed(self) -> None:
        self._polls.clear()
        self._states.clear()
        self.spinning.clear()
        self.through_barriers = False

    def observe(self, warp: int, series: str, barriers: int, fingerprint: Callable[[], Hashable | None]) -> None:
        """Note the running warp's state at a loop's test. It is compared only with others of the same `series`.

        `barriers` counts those that the warp has passed.
        """
        key = warp, series
        polls = self._polls[key] = self._polls.get(key, 0) + 1
        # The state is kept at each power of two (Brent's method), and compared for a few polls after it.
        last_power = 1 << (polls.bit_length() - 1)
        since = polls - last_power
        if polls < _PATIENCE or since > _LONGEST_CYCLE or warp in self.spinning:
            return
        state = fingerprint()
        if state is None:
            return
        earlier, barriers_then = self._states.get(key, (None, 0))
        if earlier == state:
            self.spinning.add(warp)
            self.through_barriers |= barriers != barriers_then
        elif not since:
            self._states[key] = state, barriers
