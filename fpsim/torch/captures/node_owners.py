"""Which module made each autograd node, so that an op of the backward pass can be placed.

Each thread numbers its nodes in order, from 0, so only the numbers at which the module changes are kept. Reentrant
checkpointing makes nodes during the backward pass, which on a GPU has a thread of its own. Those numbers clash with the
forward pass's, so they are kept apart, on the checkpoint's node.
"""

from __future__ import annotations

import threading
from array import array
from bisect import bisect_right
from typing import Any

import torch

from fpsim.torch.captures.frames import running_frames
from fpsim.torch.captures.names import Scope

# Enough for one backward pass through 30,000 calls of modules, in 2 MB at most.
_BOUNDARIES_REMEMBERED = 2**16
_FUNCTION_CALLS = [
    method.__code__ for name, method in vars(torch.autograd.function.BackwardCFunction).items() if "apply" in name
]


class _Boundaries:
    def __init__(self) -> None:
        self._starts = array("q")
        self._scopes: list[Scope | None] = []

    def begin(self, scope: Scope | None) -> None:
        start = torch.autograd._get_sequence_nr()
        if self._starts and self._starts[-1] == start:
            self._scopes[-1] = scope
            return
        if len(self._starts) == 2 * _BOUNDARIES_REMEMBERED:
            del self._starts[:_BOUNDARIES_REMEMBERED]
            del self._scopes[:_BOUNDARIES_REMEMBERED]
        self._starts.append(start)
        self._scopes.append(scope)

    def find(self, node: Any) -> Scope | None:
        after = bisect_right(self._starts, node._sequence_nr())
        return self._scopes[after - 1] if after else None


def _running_functions() -> list[Any]:
    """The nodes of the `autograd.Function`s whose backward this thread is inside, outermost first."""
    return [frame.f_locals["self"] for frame in running_frames() if frame.f_code in _FUNCTION_CALLS][::-1]


class NodeOwners:
    """Is told where modules begin and end, and finds the module of a node that is running."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._forward = _Boundaries()

    def begin(self, scope: Scope | None) -> None:
        """The nodes that this thread makes from here on are those of `scope`. With None, they are no module's."""
        self.current().begin(scope)

    def current(self) -> _Boundaries:
        """Where the nodes that this thread is making are looked up. Some are never run, or have no place."""
        if torch._C._current_autograd_node() is None:
            return self._forward if threading.get_ident() == self._thread else _Boundaries()
        functions = _running_functions()
        return functions[-1].metadata.setdefault(self, _Boundaries()) if functions else _Boundaries()

    def resume(self, boundaries: _Boundaries) -> None:
        """The running Function is about to run a backward pass through nodes that were made earlier."""
        _running_functions()[-1].metadata[self] = boundaries

    def find(self, node: Any) -> Scope:
        """A node that no module made, inside a checkpoint, belongs to the module that made the checkpoint."""
        scope, boundaries = Scope(), self._forward
        for function in _running_functions():
            if function is not node:
                scope = boundaries.find(function) or scope
                boundaries = function.metadata.get(self) or _Boundaries()
        return boundaries.find(node) or scope
