"""cumsum (ScanUtils.cuh). Unlike the other kernels, it rounds every addition to the tensor's own type."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fpsim.array.adders.base import Adder
from fpsim.array.containers import Array
from fpsim.orders.addition_patterns import adjacent_tree_prefixes
from fpsim.orders.libraries.aten.context import KernelContext, refusal

# A block has 2**9 threads, of which at least 2**4 share a row.
LOG_BLOCK = 9
LOG_NARROWEST = 4


def chunk_length(n: int, rows: int) -> int:
    """Two items for each thread of a row. The block is shaped like the tensor, as far as it can be."""
    twice_log_width = LOG_BLOCK + (n - 1).bit_length() - (rows - 1).bit_length()
    if twice_log_width < 0:
        return 2 << LOG_BLOCK  # ATen works this out unsigned, so it wraps round to the widest.
    return 2 << min(max(twice_log_width // 2, LOG_NARROWEST), LOG_BLOCK)


def _scan_rows(adder: Adder, items: Array) -> Array:
    sums = np.array(items, order="C")
    length = chunk_length(*items.shape)
    carry = adder.zeros(items.shape[1:])
    for first in range(0, len(sums), length):
        chunk = sums[first : first + length]
        chunk[0] = adder.add(chunk[0], carry)
        chunk[...] = adjacent_tree_prefixes(adder, chunk)
        carry = chunk[-1]
    return sums


def cumsum(launch: KernelContext, x: Array, axis: int = -1) -> Array:
    calculator = launch.calculator.within(launch.call.arithmetic)
    launch = replace(launch, calculator=calculator)
    if not x.size:
        return launch.store(launch.load(x))
    if not x.ndim or x.size == x.shape[axis]:
        raise refusal("the cumsum of a single row", "PyTorch gives it to CUB's scan, whose order varies between runs")
    moved = np.moveaxis(launch.load(x), axis, 0)
    items = moved.reshape(len(moved), -1)
    if axis % x.ndim == x.ndim - 1:
        sums = _scan_rows(calculator, items)
    else:
        sums = calculator.scan(items, calculator.zeros(items.shape[1:]))
    return launch.store(np.moveaxis(sums.reshape(moved.shape), 0, axis))
