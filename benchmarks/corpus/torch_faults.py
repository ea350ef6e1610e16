"""Faults planted in PyTorch's kernels. Each takes an operation's call, and gives a wrong result or None."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# Where the two factors are among a product's arguments.
FACTORS = {
    aten.mm.default: (0, 1),
    aten.bmm.default: (0, 1),
    aten.addmm.default: (1, 2),
    aten.convolution.default: (0, 1),
}
NORMS = (aten.native_layer_norm.default, aten.native_batch_norm.default)
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
TF32_DROPPED_BITS = 13

Fault = Callable[[Any, list[Any], dict[str, Any]], Any]


def epsilon(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A norm uses another well-known model's epsilon."""
    if op not in NORMS:
        return None
    return op(*args[:-1], 1e-12 if args[-1] == 1e-5 else 1e-5)


def tanh_gelu(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return op(*args, approximate="tanh") if op is aten.gelu.default else None


def mask_element(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """In attention, the last query does not see the key before it."""
    if op is not ATTENTION:
        return None
    query, key, value, *more = args
    mask = torch.zeros(query.shape[-2], key.shape[-2], dtype=query.dtype)
    if any(more[1:]):
        mask = torch.full_like(mask, -math.inf).triu(1)
    mask[-1, -2] = -math.inf
    given = kwargs.get("attn_mask")
    return op(query, key, value, **{**kwargs, "attn_mask": mask if given is None else mask + given})


def _normalised(op: Any, args: list[Any], variance_of: Callable[[torch.Tensor, list[int]], torch.Tensor]) -> Any:
    """A norm with another way to find the variance. Its other outputs are right."""
    x = args[0].float()
    if op is aten.native_layer_norm.default:
        axes, shape, (weight, bias) = [-1], [-1], args[2:4]
    elif op is aten.native_batch_norm.default and args[5]:
        axes, shape, (weight, bias) = [0, 2, 3], [-1, 1, 1], args[1:3]
    else:
        return None
    centred = x - x.mean(axes, keepdim=True)
    y = centred * (variance_of(centred, axes) + args[-1]).rsqrt() * weight.view(shape) + bias.view(shape)
    return y.to(args[0].dtype), *op(*args)[1:]


def variance_divisor(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A norm divides by n - 1."""
    return _normalised(op, args, lambda x, axes: x.var(axes, keepdim=True)) if op in NORMS else None


def overflow(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A norm keeps its sum of squares in float16, which large activations overflow."""

    def variance_of(x: torch.Tensor, axes: list[int]) -> torch.Tensor:
        squares = x.square().sum(axes, keepdim=True)
        return torch.where(squares.half().isinf(), math.inf, squares) * squares.numel() / x.numel()

    if op not in NORMS or args[0].dtype != torch.float16:
        return None
    wrong = _normalised(op, args, variance_of)
    plain = _normalised(op, args, lambda x, axes: x.square().mean(axes, keepdim=True))
    return None if wrong is None or torch.allclose(wrong[0], plain[0], 0.01, 0.01) else wrong


def dropped_term(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Every sum of a product leaves out its last term."""
    if op not in FACTORS:
        return None
    second = FACTORS[op][1]
    args[second] = args[second].clone()
    last = (slice(None), -1, -1, -1) if op is aten.convolution.default else (..., -1, slice(None))
    args[second][last] = 0
    return op(*args, **kwargs)


def _with_factors(op: Any, args: list[Any], rounded: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if op not in FACTORS or args[0].dtype != torch.float32:
        return None
    return op(*(rounded(x) if i in FACTORS[op] else x for i, x in enumerate(args)))


def secret_tf32(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    def rounded(x: torch.Tensor) -> torch.Tensor:
        step = 1 << TF32_DROPPED_BITS
        return ((x.view(torch.int32) + step // 2) & -step).view(torch.float32)

    return _with_factors(op, args, rounded)


def secret_bfloat16(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return _with_factors(op, args, lambda x: x.bfloat16().float())


FAULTS = (epsilon, tanh_gelu, mask_element, variance_divisor, dropped_term, secret_tf32, secret_bfloat16, overflow)


class Planted(TorchDispatchMode):
    """Plants a fault whenever `armed()` is true. Enter it before a capture, which then records the wrong results.

    `changed` counts the calls whose bits it changes. If `harmless`, it only counts them.
    """

    def __init__(self, fault: Fault, armed: Callable[[], bool] = lambda: True, *, harmless: bool = False) -> None:
        super().__init__()
        self.fault = fault
        self.armed = armed
        self.harmless = harmless
        self.changed = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Batch norm updates its running statistics, which must happen only once.
        copies = [x.clone() if op is aten.native_batch_norm.default and torch.is_tensor(x) else x for x in args]
        wrong = self.fault(op, copies, kwargs) if self.armed() else None
        right = op(*args, **kwargs)
        if wrong is None:
            return right
        first_right, first_wrong = (x if torch.is_tensor(x) else x[0] for x in (right, wrong))
        self.changed += not torch.equal(first_right, first_wrong)
        if not self.harmless:
            first_right.copy_(first_wrong)
        return right


@contextmanager
def inside(module: torch.nn.Module) -> Iterator[Callable[[], bool]]:
    """A function that says whether this module's forward is running."""
    running: list[None] = []
    with (
        module.register_forward_pre_hook(lambda *_: running.append(None)),
        module.register_forward_hook(lambda *_: running.pop()),
    ):
        yield lambda: bool(running)
