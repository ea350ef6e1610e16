"""Which of two ways a device takes to a product, a quotient and a root. Both give the same bits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Way:
    """With `float64`, the device's own division is used, and roots go through float64. Without, integers do both.

    With `float64_products`, an exact product is one float64 matmul. Without, it is nine float32 matmuls of digits.
    """

    float64: bool
    float64_products: bool


WITH_FLOAT64 = Way(float64=True, float64_products=True)
WITHOUT_FLOAT64 = Way(float64=False, float64_products=False)
# The devices that have passed their self-test in the running block. Autograd's threads read it too.
WAYS: dict[torch.device, Way] = {}


def way_of(device: torch.device) -> Way:
    return WAYS.get(device, WITHOUT_FLOAT64)


def piece_size(device: torch.device) -> int:
    """How many elements to work on at a time: what a CPU's cache holds, or what keeps a GPU busy.

    No bit depends on it.
    """
    return 1 << 18 if device.type == "cpu" else 1 << 23


def for_sorting(x: Any) -> Any:
    """x where `sort`, `topk` and `unique` can be trusted. Apple's lose the low or the high bits of an int64."""
    return x if way_of(x.device).float64 else x.cpu()
