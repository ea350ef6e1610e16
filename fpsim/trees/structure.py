"""What chains and drawings read of a tree. `Tree` is built on them, so they name this in its place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from fpsim.ieee.formats import Format


class Structure(Protocol):
    """The read-only fields of a `Tree`, which defines each of them."""

    @property
    def n(self) -> int: ...

    @property
    def nodes(self) -> tuple[tuple[int, ...], ...]: ...

    @property
    def root(self) -> int: ...

    @property
    def wide(self) -> Mapping[int, Format]: ...

    @property
    def flushing(self) -> frozenset[int]: ...

    @property
    def fused(self) -> frozenset[int]: ...

    @property
    def op(self) -> str: ...

    @property
    def source(self) -> str: ...
