"""Instructions by which the lanes of a warp exchange values: shuffles, votes, matches and reductions.

A lane's *members* are the active lanes that its member mask names. The ISA leaves open what a shuffle reads from an
inactive lane. Here it is zero, which reductions in wide use count on.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.machine.memory import ballots
from fpsim.gpu.ptx.instructions.base import DTYPES, Decoder, Reader, Step, Writer, decodes
from fpsim.gpu.ptx.instructions.bits import LOGIC
from fpsim.gpu.ptx.instructions.forms import select
from fpsim.gpu.ptx.parsing.syntax import WARP_SIZE
from fpsim.gpu.ptx.running.threads import Threads

_LANE_FIELD = WARP_SIZE - 1
_WHOLE_WARP = np.full((1, 1), 0xFFFF_FFFF, np.uint32)
_VOTES: dict[str, Callable[[Array, Array], Array]] = {
    "ballot": lambda ayes, members: ayes,
    "all": lambda ayes, members: ayes == members,
    "any": lambda ayes, members: ayes != 0,
    "uni": lambda ayes, members: (ayes == members) | (ayes == 0),
}
_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum, **LOGIC}


def _active_mask(threads: Threads) -> Array:
    mask = threads.active.lanes.mask
    return _WHOLE_WARP if mask is None else threads.ballot(mask)


def _members(op: Decoder, position: int) -> Reader:
    """Takes `.sync`, and reads the members. The member mask is the last operand, at `position`."""
    op.require("sync")
    op.expect(position + 1)
    named = op.reader(position, "b32")
    return lambda threads: named(threads) & _active_mask(threads)


def _word_and_predicate(op: Decoder) -> tuple[Writer, Writer | None]:
    """The writers of a destination `d` or `d|p`."""
    if len(op.items(0)) == 1:
        return op.writer(0, "b32"), None
    word, predicate = op.items(0, 2)
    return op.writer(word, "b32"), op.writer(predicate, "pred")


def _source_lane(mode: str, lane: Array, operand: Array, control: Array) -> tuple[Array, Array]:
    """The lane that each lane reads, and whether that is in range. If it is not, a lane reads itself.

    Bits 8 to 12 of `control` say which bits of a lane number name its segment of the warp. Bits 0 to 4 give the last
    lane of a segment, or for "up" the first.
    """
    operand = operand & _LANE_FIELD
    segment = control >> 8 & _LANE_FIELD
    first = lane & segment
    limit = first | (control & _LANE_FIELD & ~segment)
    if mode == "up":
        source = lane - operand
    elif mode == "down":
        source = lane + operand
    elif mode == "bfly":
        source = lane ^ operand
    else:
        source = first | (operand & ~segment)
    in_range = source >= limit if mode == "up" else source <= limit
    return np.where(in_range, source, lane), in_range


@decodes("shfl")
def shuffle(op: Decoder) -> Step:
    op.require("sync")
    mode = op.require("up", "down", "bfly", "idx")
    op.type("b32")
    op.expect(5)
    write, write_in_range = _word_and_predicate(op)
    read_value, read_operand, read_control = op.reader(1, "b32"), op.reader(2, "s32"), op.reader(3, "s32")
    op.reader(4, "b32")  # The member mask does not change which lane is read.

    def step(threads: Threads) -> None:
        lane = threads.lane_id
        source, in_range = _source_lane(mode, lane, read_operand(threads), read_control(threads))
        values = read_value(threads)
        if threads.active.lanes.mask is not None:
            values = values * threads.active.lanes.mask
        if values.shape[1] > 1:
            columns = np.arange(lane.size) - lane + source
            values = values.take(columns[0], axis=1) if len(columns) == 1 else np.take_along_axis(values, columns, 1)
        write(threads, values)
        if write_in_range:
            write_in_range(threads, in_range)

    return step


@decodes("activemask")
def active_mask(op: Decoder) -> Step:
    op.expect(1)
    write = op.writer(0, op.type("b32"))
    return lambda threads: write(threads, _active_mask(threads))


@decodes("vote")
def vote(op: Decoder) -> Step:
    mode = op.require(*_VOTES)
    write = op.writer(0, op.type("b32" if mode == "ballot" else "pred"))
    read, read_members = op.reader(1, "pred"), _members(op, 2)

    def step(threads: Threads) -> None:
        members = read_members(threads)
        write(threads, _VOTES[mode](threads.ballot(read(threads)) & members, members))

    return step


@decodes("match")
def match(op: Decoder) -> Step:
    """`any` gives the members that hold the lane's own value. `all` gives the members if all do, and otherwise 0."""
    mode = op.require("any", "all")
    read, read_members = op.reader(1, op.type("b32", "b64")), _members(op, 2)
    write, write_agreed = _word_and_predicate(op) if mode == "all" else (op.writer(0, "b32"), None)

    def step(threads: Threads) -> None:
        values, members = threads.by_warp(read(threads)), read_members(threads)
        equal = ballots(values[..., :, None] == values[..., None, :], WARP_SIZE)
        peers = threads.from_warps(equal[..., 0]) & members
        agreed = peers == members
        write(threads, peers if mode == "any" else peers * agreed)
        if write_agreed:
            write_agreed(threads, agreed)

    return step


@decodes("redux")
def reduce_members(op: Decoder) -> Step:
    name = op.require(*_REDUCTIONS)
    kind = op.type("u32", "s32") if name in ("add", "min", "max") else op.type("b32")
    write, read, read_members = op.writer(0, kind), op.reader(1, kind), _members(op, 2)
    operation, dtype = _REDUCTIONS[name], DTYPES[kind]
    limits = np.iinfo(dtype)
    identity = np.full((1, 1), {"min": limits.max, "and": limits.max, "max": limits.min}.get(name, 0), dtype)

    def step(threads: Threads) -> None:
        values, members = read(threads), read_members(threads)
        if (members == _WHOLE_WARP).all():
            total = threads.from_warps(operation.reduce(threads.by_warp(values), -1, dtype, keepdims=True))
        else:
            total = identity
            for lane in range(WARP_SIZE):
                member = members >> lane & 1 != 0
                held = threads.from_warps(threads.by_warp(values)[..., lane : lane + 1])
                total = operation(total, select(member, held, identity))
        write(threads, total)

    return step
