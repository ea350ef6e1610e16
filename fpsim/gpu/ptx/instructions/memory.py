"""Loads, stores, address conversions and fences."""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.machine import atomic_ops
from fpsim.gpu.machine.raw_memory import WIDEST_ACCESS
from fpsim.gpu.ptx.instructions.base import DTYPES, Decoder, Reader, Step, bits_dtype, decodes
from fpsim.gpu.ptx.parsing import syntax
from fpsim.gpu.ptx.running import addresses
from fpsim.gpu.ptx.running.state_spaces import RegionAccess, picked
from fpsim.gpu.ptx.running.threads import Threads

SCOPES = ("cta", "cluster", "gpu", "sys")
_STATE_SPACES = ("global", "shared", "shared::cta", "const", "local", "param", "param::entry", "param::func")
_VECTORS = ("v2", "v4", "v8")
_TYPES = tuple(kind for kind in DTYPES if kind in syntax.TYPE_BYTES and kind != "pred")
# These choose how caches behave, which changes no value.
_CACHE_OPERATORS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc")
_CACHE_LEVELS = ("L1::", "L2::")


def take_state_space(op: Decoder) -> str | None:
    """The instruction's state space, or None if its addresses are generic, as those of parameters are here."""
    space = (op.take(*_STATE_SPACES) or "param").partition("::")[0]
    return None if space == "param" else space


def take_vector(op: Decoder) -> int:
    return int((op.take(*_VECTORS) or "v1")[1:])


def take_cache_hints(op: Decoder) -> int:
    """Drop the hints, and say how many operands they add."""
    operands = int(op.flag("L2::cache_hint"))
    op.modifiers[:] = [
        name for name in op.modifiers if name not in _CACHE_OPERATORS and not name.startswith(_CACHE_LEVELS)
    ]
    return operands


def address_in(op: Decoder, position: int, space: str | None) -> Reader:
    """Reads an address. A variable that is named in a generic access stands for its generic address."""
    read, operand = op.address(position), op.operand(position)
    base = operand.base if isinstance(operand, syntax.Address) else None
    if space is not None or not isinstance(base, syntax.Symbol):
        return read
    variable = op.scope.function.variables.get(base.name) or op.scope.module.variables.get(base.name)
    window = np.uint64(addresses.WINDOWS.get(variable.space, 0) if variable else 0)
    return (lambda threads: read(threads) + window) if window else read


def _take_synchronising(op: Decoder) -> tuple[str, ...]:
    """The state spaces in which the access is one that warps may signal with, and so counts as an atomic.

    Volatile shared memory is mostly a warp's own scratch space, where a race with another warp is a mistake.
    """
    op.take(*SCOPES)
    op.take("mmio")
    order = op.take("weak", "volatile", "relaxed", "acquire", "release")
    if order in (None, "weak"):
        return ()
    return ("global",) if order == "volatile" else ("global", "shared")


def _take_shape(op: Decoder) -> tuple[str, np.dtype[Any], int]:
    count, kind = take_vector(op), op.type(*_TYPES)
    if count * DTYPES[kind].itemsize > WIDEST_ACCESS:
        raise op.refuse(f"no access is wider than {WIDEST_ACCESS} bytes")
    op.expect(2 + take_cache_hints(op))
    return kind, bits_dtype(DTYPES[kind]), count


def from_lane_order(part: RegionAccess, values: Array) -> Array:
    """What `atomic_update` returns, as picked values."""
    shape, count = part.active.lanes.picked_shape, part.access.count
    return values.reshape(shape) if count == 1 else values.reshape(-1, count).T.reshape(count, *shape)


@decodes("ld", "ldu")
def load(op: Decoder) -> Step:
    space, synchronising = take_state_space(op), _take_synchronising(op)
    kind, dtype, count = _take_shape(op)
    writes, address = op.writers(0, kind, count), address_in(op, 1, space)
    name = op.instruction.spelling

    def read(threads: Threads, part: RegionAccess) -> Array:
        if part.space in synchronising:
            return from_lane_order(part, threads.group.atomic_load(name, part.access))
        return threads.memory.read(part)

    def step(threads: Threads) -> None:
        parts = threads.memory.parts(space, threads.active, address(threads), dtype, count)
        registers = threads.memory.registers([(part, read(threads, part)) for part in parts])
        for write, register in zip(writes, registers, strict=True):
            write(threads, register)

    return step


@decodes("st")
def store(op: Decoder) -> Step:
    space, synchronising = take_state_space(op), _take_synchronising(op)
    kind, dtype, count = _take_shape(op)
    address, reads = address_in(op, 0, space), op.readers(1, kind, count)

    def step(threads: Threads) -> None:
        registers = [read(threads).view(dtype) for read in reads]
        for part in threads.memory.parts(space, threads.active, address(threads), dtype, count):
            if part.space in synchronising:
                threads.group.reduce(part.access, atomic_ops.EXCHANGE, picked(part, registers))
            else:
                threads.memory.write(part, picked(part, registers))

    return step


@decodes("cvta")
def convert_address(op: Decoder) -> Step:
    from_generic = op.flag("to")
    if not any(name in _STATE_SPACES for name in op.modifiers):
        raise op.refuse("it needs a state space")
    window = addresses.WINDOWS.get(take_state_space(op) or "", 0)
    op.type("u64")
    if not window:
        return op.computes(lambda address: address, "u64", "u64")
    if from_generic:
        return op.computes(lambda address: address - np.uint64(window), "u64", "u64")
    # A function's parameter has a generic address here, and compilers convert it as if it were a local one.
    return op.computes(lambda address: address.astype(np.uint32).astype(np.uint64) + np.uint64(window), "u64", "u64")


@decodes("isspacep")
def is_in_state_space(op: Decoder) -> Step:
    space = op.require("global", "shared", "shared::cta", "const", "local").partition("::")[0]
    wanted = list(addresses.WINDOWS.values()) if space == "global" else [addresses.WINDOWS[space]]
    shift = np.uint64(addresses.GLOBAL_SHIFT)
    return op.computes(lambda address: np.isin(address >> shift << shift, wanted) != (space == "global"), "pred", "u64")


@decodes("membar", "fence", "prefetch", "prefetchu", "nanosleep")
def no_effect(op: Decoder) -> Step:
    """Memory is sequentially consistent here, so a fence has nothing to do. The others change only timing."""
    op.modifiers.clear()
    return lambda threads: None


@decodes("createpolicy")
def cache_policy(op: Decoder) -> Step:
    op.modifiers.clear()
    write = op.writer(0, "b64")
    return lambda threads: write(threads, np.zeros((1, 1), np.uint64))
