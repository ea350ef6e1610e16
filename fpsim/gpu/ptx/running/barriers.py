"""Where threads wait for each other: at `__syncthreads` and its kin, and at a shuffle or vote with a member mask."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.machine.interface import Group, NeedsStepping
from fpsim.gpu.ptx.instructions import control
from fpsim.gpu.ptx.instructions.base import Reader, source_line
from fpsim.gpu.ptx.parsing import syntax
from fpsim.gpu.ptx.parsing.syntax import WARP_SIZE
from fpsim.gpu.ptx.running.active_threads import Active
from fpsim.gpu.ptx.running.decoding import DecodedKernel
from fpsim.gpu.ptx.running.divergent_paths import DivergentPath

_BARRIERS = 16

# Lanes of a warp


def lacking_members(path: DivergentPath, elsewhere: Sequence[DivergentPath]) -> Array:
    """The threads whose next instruction names a lane that is in another path."""
    threads, members = path.frame.threads, path.block.members
    assert members is not None
    if not elsewhere:
        return np.zeros((1, 1), bool)
    absent = reduce(Active.union, (other.active for other in elsewhere))
    return np.asarray(members(threads) & threads.ballot(absent.as_array) != 0)


def at_same_instruction(one: DivergentPath, other: DivergentPath) -> bool:
    """Whether two waiting paths are at the same instruction, as any two `__syncwarp`s count as being."""
    return one is other or (control.is_warp_barrier(one.block.first) and control.is_warp_barrier(other.block.first))


def warp_deadlock(path: DivergentPath, others: Sequence[DivergentPath], module: syntax.Module) -> Exception:
    other = next(each for each in others if path.active.where(lacking_members(path, [each])).any)
    there = f"{other.block.first.spelling} at {source_line(other.block.first, module)}"
    what = f"deadlock: {path.block.first.spelling} names lanes that wait at another instruction, the {there}"
    return path.active.where(lacking_members(path, [other])).fault(what)


# Warps of a block


class Arrival(NamedTuple):
    """A path at a barrier. Those of one `identity` wait for each other: so many `threads`, or with None all."""

    path: DivergentPath
    barrier: control.Barrier
    identity: Hashable
    threads: int | None
    line: str


def arrive(path: DivergentPath, barrier: control.Barrier, line: str) -> Arrival:
    number = _uniform(path, barrier.number)
    if number >= _BARRIERS:
        raise path.active.fault(f"a block has barriers 0 to {_BARRIERS - 1}, and no barrier {number}")
    threads = None if barrier.threads is None else _uniform(path, barrier.threads)
    if threads is not None and (threads % WARP_SIZE or not threads):
        raise path.active.fault(f"a barrier counts whole warps, so it cannot wait for {threads} threads")
    # CUDA requires all of a block's threads to reach the same `__syncthreads`.
    identity = (number, line) if barrier.aligned and threads is None else number
    return Arrival(path, barrier, identity, threads, line)


def pass_barrier(group: Group, arrivals: Sequence[Arrival], program: DecodedKernel) -> None:
    """Wait for the other warps. Every thread of the group has by now either arrived or finished."""
    first = arrivals[0]
    _require_one_barrier(group, arrivals)
    everyone = reduce(Active.union, (arrival.path.active for arrival in arrivals))
    votes = sum((_votes(group, arrival) for arrival in arrivals), np.zeros((1, 1), np.int64))
    whole = (None,) if program.arrives_without_waiting else (None, group.job.warps * WARP_SIZE)
    if any(arrival.threads not in whole for arrival in arrivals):
        warps = (first.threads or 0) // WARP_SIZE
        totals = group.partial_barrier(first.identity, warps, first.barrier.waits, votes)
    else:
        totals = group.summing_barrier(everyone.lanes, first.identity, votes)
    for path, barrier, *_ in arrivals:
        if barrier.result is not None:
            path.frame.threads.active = path.active
            path.active.alone = False
            results = {"popc": totals.astype(np.uint32), "or": totals > 0, "and": totals == 0}
            barrier.result(path.frame.threads, results[str(barrier.reduction)])


def _votes(group: Group, arrival: Arrival) -> Array:
    """How many threads of each block vote true, or for an `and` how many vote false."""
    path, barrier = arrival.path, arrival.barrier
    if barrier.vote is None:
        return np.zeros((1, 1), np.int64)
    counted = (barrier.vote(path.frame.threads) != (barrier.reduction == "and")) & path.active.as_array
    return np.asarray(np.broadcast_to(counted, group.shape).sum(axis=1, keepdims=True))


def _require_one_barrier(group: Group, arrivals: Sequence[Arrival]) -> None:
    """Different blocks may be at different barriers, but one block's warps need the stepped engine for that."""
    for position, arrival in enumerate(arrivals):
        for other in arrivals[:position]:
            if (other.identity, other.threads) == (arrival.identity, arrival.threads):
                continue
            here, there = (each.path.active.as_array.any(axis=1) for each in (arrival, other))
            if (here & there).any():
                raise _disagreement(other.path, f"a barrier is never reached by lanes that wait at {arrival.line}")


def _uniform(path: DivergentPath, read: Reader) -> int:
    values = path.active.lanes.pick(read(path.frame.threads))
    if values.min() != values.max():
        raise _disagreement(path, "the lanes of a warp give a barrier different operands")
    return int(values.min())


def _disagreement(path: DivergentPath, what: str) -> BaseException:
    """An error if it is within a warp, which only the stepped engine can tell."""
    return path.active.fault(what) if path.frame.threads.group.interleaved else NeedsStepping()
