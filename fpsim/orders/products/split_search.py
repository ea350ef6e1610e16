"""Find how cuBLAS split K, given its result. The diagnosis and `fpsim verify` use this.

`kernels` lists the candidates. `reproducing` tries them all on one output, and those that match on more and more.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.rounding.operations import operate
from fpsim.gpu.devices import Device
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32, Format
from fpsim.matrix_units.split_k import MERGES, Split, merged, slice_totals
from fpsim.matrix_units.tensor_core import TensorCore
from fpsim.orders.products.cublas import CUTLASS_GRAIN, split_of

TILE_DEPTHS = (32, 64, 128)
# Some CUTLASS kernels for unaligned shapes use Turing's instruction, with this many products, on later GPUs too.
SHORT_INSTRUCTION = 8
MOST_SPLITS_SEARCHED = 64
# The search starts with one output, and each round takes this many times more, as far as memory allows. It stops once
# it has simulated so many products in all.
ROUND_GROWTH = 4
ROUND_PRODUCTS = 4_000_000
SEARCH_PRODUCTS = 60_000_000


class Kernel(NamedTuple):
    """One way to compute a product: the `devices` that have this core, and the `options` of the order."""

    devices: tuple[Device, ...]
    core: TensorCore
    split: Split
    options: str
    merge: str

    @property
    def order(self) -> str:
        return "tensor-core:" + self.options.format(merge=self.merge)

    @property
    def is_one_chain(self) -> bool:
        """Whether it is what `tensor-core` gives with no options."""
        return self.split.chain_length >= self.split.depth and not self.split.tile_depth


def _cores(devices: Iterable[Device], storage: Format) -> dict[TensorCore, list[Device]]:
    """NVIDIA's different cores for these inputs, and the devices that have each."""
    found: dict[TensorCore, list[Device]] = {}
    for device in devices:
        for core in device.tensor_cores:
            if type(core) is TensorCore and core.storage == storage:
                arithmetic = replace(core, evidence="model", recorded_depth=None, recorded_half=True, half_floor=0)
                found.setdefault(arithmetic, []).append(device)
    return found


def _different_splits(core: TensorCore, depth: int, tile_depths: Iterable[int]) -> Iterator[tuple[Split, str]]:
    """Each way to cut up K once, under the least count and tile depth that give it."""
    seen = set()
    for tile_depth in tile_depths:
        for splits in range(1, MOST_SPLITS_SEARCHED + 1):
            split = split_of(core, depth, splits, tile_depth)
            # A residue matters only if it ends in a short block. A full slice and the last one show them all.
            length = min(split.slice_length, depth)
            residues = (size % (tile_depth or 1) for size in (length, depth % length))
            key = (length, *(residue if residue % core.k else 0 for residue in residues))
            if key not in seen:
                seen.add(key)
                merge = ",merge={merge}" if length < depth else ""
                yield split, f"splits={splits}{merge}" + (f",tile_depth={tile_depth}" if tile_depth else "")


def kernels(devices: Iterable[Device], storage: Format, output: Format, depth: int) -> list[Kernel]:
    """The kernels that are worth telling apart, for `depth` products into `output`."""
    merges = MERGES[:1] if output.holds(BINARY32) else MERGES
    found = []
    for core, owners in _cores(devices, storage).items():
        halves = storage.width == 16
        ways = [(core, *each) for each in _different_splits(core, depth, (0, *TILE_DEPTHS) if halves else (0,))]
        if halves and depth % CUTLASS_GRAIN and core.k > SHORT_INSTRUCTION:
            short = replace(core, k=SHORT_INSTRUCTION)
            ways += [(short, cut, f"{text},k={short.k}") for cut, text in _different_splits(short, depth, TILE_DEPTHS)]
        for unit, split, options in ways:
            for merge in merges if split.slice_length < depth else merges[:1]:
                found.append(Kernel(tuple(owners), unit, split, options, merge))
    return found


def _results(tried: list[Kernel], a: Array, b: Array, c: Array | None, output: Format) -> Iterator[Array]:
    """What each kernel gives. Those of one core run together, and those of one split share their chains."""
    values: dict[tuple[TensorCore, Split, str], Array] = {}
    for core in dict.fromkeys(kernel.core for kernel in tried):
        own = [kernel for kernel in tried if kernel.core == core]
        splits = list(dict.fromkeys(kernel.split for kernel in own))
        partials = slice_totals(core, a, b, splits)
        for merge in {kernel.merge for kernel in own}:
            rounded = operate("convert", (merged(partials, merge, output, c),), Arithmetic(output))
            values |= {(core, split, merge): row for split, row in zip(splits, rounded, strict=True)}
    return (values[kernel.core, kernel.split, kernel.merge] for kernel in tried)


def reproducing(
    tried: list[Kernel],
    output: Format,
    ranked: Array,
    inputs: Callable[[Array], tuple[Array, Array, Array | None]],
    agrees: Callable[[Array, Array], Array],
) -> tuple[list[Kernel], Array]:
    """The kernels that give a result bit for bit, and the outputs that they were compared on.

    `ranked` lists the outputs, the most telling first. `inputs(at)` gives a, b and c for some of them, with K first,
    and `agrees(at, values)` says where the result has those values.
    """
    done = spent = 0
    wanted = 1
    while tried and done < len(ranked) and spent < SEARCH_PRODUCTS:
        per_output = sum(split.depth for _, split in {(kernel.core, kernel.split) for kernel in tried})
        at = ranked[done : done + min(wanted, max(ROUND_PRODUCTS // per_output, 1))]
        results = _results(tried, *inputs(at), output)
        tried = [kernel for kernel, values in zip(tried, results, strict=True) if np.all(agrees(at, values))]
        done += len(at)
        spent += len(at) * per_output
        wanted = len(at) * ROUND_GROWTH
    return tried, ranked[:done]
