"""Telling whether a matrix product is part of `nn.RNN`, `nn.GRU` or `nn.LSTM`, forward or backward.

On CUDA a whole network is one call of cuDNN, with a tf32 flag of its own. On the CPU, PyTorch takes it apart into
plain products before any dispatch mode sees it. So the network is caught earlier, where autograd meets it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from fpsim.torch.schemas import NETWORK_OVERLOADS, tensors_in

_MARK = "fpsim.network"
_in_forward = ContextVar("in_forward", default=False)


@dataclass
class _Backward:
    """The mark on a network's autograd nodes.

    A checkpoint may run other layers again from inside such a node. It turns gradients on, which tells them apart.
    """

    grad_enabled: bool = False

    def begin(self, gradients: Any) -> None:
        self.grad_enabled = torch.is_grad_enabled()


def _mark(outputs: Any, first: int, end: int) -> None:
    """Mark the nodes behind the outputs that autograd numbered from `first` up to `end`."""
    mark = _Backward()
    nodes = [x.grad_fn for x in tensors_in(outputs)]
    while nodes:
        node = nodes.pop()
        if node is not None and first <= node._sequence_nr() < end and _MARK not in node.metadata:
            node.metadata[_MARK] = mark
            node.register_prehook(mark.begin)
            nodes += [earlier for earlier, _ in node.next_functions]


def run_network(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Take a network apart, as PyTorch would."""
    first, token = torch.autograd._get_sequence_nr(), _in_forward.set(True)
    try:
        outputs = op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    finally:
        _in_forward.reset(token)
    _mark(outputs, first, torch.autograd._get_sequence_nr())
    return outputs


def inside_network() -> bool:
    """Whether the op that is running is a step of a network, or of its backward pass."""
    if _in_forward.get():
        return True
    node = torch._C._current_autograd_node()
    mark = None if node is None else node.metadata.get(_MARK)
    return mark is not None and bool(mark.grad_enabled == torch.is_grad_enabled())


def network_kernels() -> dict[str, Callable[..., Any]]:
    """By op, a kernel for the CPU's autograd that sends a network through `run_network`."""
    return {name: partial(run_network, attrgetter(name)(torch.ops.aten)) for name in NETWORK_OVERLOADS}
