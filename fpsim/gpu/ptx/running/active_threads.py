"""The mask of the threads that run an instruction. A branch or a predicate narrows it, and joining paths widens it."""

from __future__ import annotations

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.machine.interface import Group
from fpsim.gpu.machine.memory import Lanes


class Active:
    """Some of a group's threads. `mask` broadcasts against the group, or is None for all of them.

    `any` is false if there are none. They are `alone` while all the group's other threads have finished.
    """

    __slots__ = ("_group", "_lanes", "alone", "any", "mask")

    def __init__(self, group: Group, mask: Array | None) -> None:
        self._group = group
        self._lanes: Lanes | None = None
        self.mask = mask
        self.any = mask is None or bool(mask.any())
        self.alone = False

    @property
    def lanes(self) -> Lanes:
        if self._lanes is None:
            self._lanes = self._group.lanes(self.mask)
        return self._lanes

    @property
    def as_array(self) -> Array:
        return np.ones((1, 1), bool) if self.mask is None else self.mask

    @property
    def first(self) -> tuple[int, int]:
        """The row and column of the first thread."""
        return self._group.first_thread(self.as_array)

    def fault(self, what: str) -> Exception:
        """An error in the first of these threads."""
        return self._group.fault(what, *self.first)

    def where(self, condition: Array) -> Active:
        """Those in which a predicate holds."""
        if condition.all():
            return self
        return Active(self._group, condition if self.mask is None else self.mask & condition)

    def union(self, other: Active) -> Active:
        mask = self.as_array | other.as_array
        return Active(self._group, None if mask.all() else mask)
