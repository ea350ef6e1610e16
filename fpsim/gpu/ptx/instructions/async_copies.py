"""`cp.async`: a copy from global to shared memory, which lands at some time between its start and its wait.

So it counts as a store at both of those times, and a race with either is found. In between, its bytes are marked as
in flight, and reading one is an error.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.ptx.instructions.base import Decoder, Reader, Step, decodes, source_line
from fpsim.gpu.ptx.instructions.memory import take_cache_hints
from fpsim.gpu.ptx.parsing import syntax
from fpsim.gpu.ptx.running.active_threads import Active
from fpsim.gpu.ptx.running.state_spaces import picked
from fpsim.gpu.ptx.running.threads import Threads

_WORD = np.dtype("u4")
_BYTE = np.dtype("u1")
# A byte in flight is marked with the number of its copy's source line, counted from 1.
_MOST_LINES = 255


@dataclass
class Copy:
    """A copy that `active` threads have not waited for. In each, it came after `commits` sets had been committed."""

    active: Active
    address: Array
    words: list[Array]
    commits: Array


@decodes("cp")
def asynchronous_copy(op: Decoder) -> Step:
    op.require("async")
    if op.flag("commit_group"):
        return _commit
    if op.flag("wait_all"):
        return _wait_for_all
    if op.flag("wait_group"):
        newest = op.constant(0)
        if newest is None or not 0 <= newest < 2**32:
            raise op.refuse("it needs a constant count")
        return lambda threads: _wait(threads, newest)
    if "bulk" in op.modifiers or "mbarrier" in op.modifiers:
        raise op.refuse()
    return _starting(op)


def _starting(op: Decoder) -> Step:
    op.require("shared", "shared::cta")
    op.require("global")
    hints = take_cache_hints(op)
    op.expect(3 + hints, 4 + hints)
    size = op.constant(2)
    if size is None or size not in (4, 8, 16):
        raise op.refuse("it copies 4, 8 or 16 bytes")
    target, source = op.address(0), op.address(1)
    source_size = _source_size(op, size) if len(op.operands) == 4 + hints else op.reader(2, "u32")
    lines, line = op.scope.copy_lines, source_line(op.instruction, op.scope.module)
    if line not in lines and len(lines) < _MOST_LINES:
        lines.append(line)
    mark = lines.index(line) + 1 if line in lines else _MOST_LINES

    def step(threads: Threads) -> None:
        words = _fetch(threads, source(threads), source_size(threads), size)
        copy = Copy(threads.active, target(threads), words, threads.memory.commits)
        _land(threads, copy, threads.active, mark)
        threads.memory.copies.append(copy)

    return step


def _source_size(op: Decoder, size: int) -> Reader:
    """The fourth operand is the number of bytes to read, or a predicate that says to read none."""
    operand = op.operand(3)
    if isinstance(operand, syntax.Register) and op.scope.function.registers[operand.name] == "pred":
        ignore = op.reader(3, "pred")
        return lambda threads: np.where(ignore(threads), 0, size)
    return op.reader(3, "u32")


def _fetch(threads: Threads, address: Array, wanted: Array, size: int) -> list[Array]:
    """The first `wanted` of `size` bytes at each thread's address, and zeros after them."""
    memory, active = threads.memory, threads.active
    if (excess := active.where(wanted > size)).any:
        raise excess.fault(f"cp.async is asked to read more than the {size} bytes that it copies")
    words: list[Array] = [np.zeros((1, 1), _WORD)] * (size // _WORD.itemsize)
    whole = active.where(wanted == size)
    if whole.any:
        words = memory.load("global", whole, address, _WORD, len(words))
        if whole is active:
            return words
        words = [np.where(wanted == size, word, _WORD.type(0)) for word in words]
    for place in range(size - 1):
        reads = (place < wanted) & (wanted < size)
        if not (partial := active.where(reads)).any:
            break
        byte = memory.load("global", partial, address + np.uint64(place), _BYTE)[0]
        word, within = divmod(place, _WORD.itemsize)
        words[word] = words[word] | np.where(reads, byte, _BYTE.type(0)).astype(_WORD) << _WORD.type(8 * within)
    return words


def _land(threads: Threads, copy: Copy, active: Active, mark: int) -> None:
    memory = threads.memory
    marks = [np.full((1, 1), mark * 0x01010101, _WORD)] * len(copy.words)
    for part in memory.parts("shared", active, copy.address, _WORD, len(copy.words)):
        memory.write(part, picked(part, copy.words))
        memory.in_flight(part.access).write(picked(part, marks))


def _commit(threads: Threads) -> None:
    threads.memory.commits = threads.memory.commits + (1 if threads.active.mask is None else threads.active.mask)


def _wait(threads: Threads, newest: int) -> None:
    """Finish the copies of all but the `newest` committed sets."""
    memory, unfinished = threads.memory, []
    for copy in memory.copies:
        due = copy.commits < memory.commits - newest
        if threads.active.mask is not None:
            due = due & threads.active.mask
        if (finishing := copy.active.where(due)).any:
            _land(threads, copy, finishing, 0)
            copy.active = copy.active.where(~due)
        if copy.active.any:
            unfinished.append(copy)
    memory.copies = unfinished


def _wait_for_all(threads: Threads) -> None:
    _commit(threads)
    _wait(threads, 0)
