"""`cp.async`: a copy from global to shared memory, which lands at some time between its start and its wait.

So it counts as a store at both of those times, and a race with either is found. In between its bytes are marked as
undefined, and it is an error to store others over them, since either store could land last.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.machine.memory import Access
from fpsim.gpu.machine.ordering import Phase
from fpsim.gpu.machine.undefined import ADDRESS, filled
from fpsim.gpu.ptx.instructions import async_proxy
from fpsim.gpu.ptx.instructions.base import Decoder, MarksReader, Reader, Step, decodes
from fpsim.gpu.ptx.instructions.memory import take_cache_hints
from fpsim.gpu.ptx.parsing import syntax
from fpsim.gpu.ptx.running.active_threads import Active
from fpsim.gpu.ptx.running.state_spaces import Memory, RegionAccess, picked, picked_marks
from fpsim.gpu.ptx.running.threads import Threads

_WORD = np.dtype("u4")
_BYTE = np.dtype("u1")


@dataclass(frozen=True)
class _Copy:
    """A copy into one variable, which `part.active` have not waited for. It came after `commits` sets in each."""

    part: RegionAccess
    address: Array
    words: list[Array]
    marks: list[Array] | None
    commits: Array
    line: str

    @cached_property
    def items(self) -> Array:
        return picked(self.part, self.words)

    @cached_property
    def reach(self) -> tuple[int, int]:
        return _reach(self.part.access)

    def by(self, memory: Memory, active: Active) -> _Copy:
        """The share of some of its threads."""
        if active is self.part.active:
            return self
        (part,) = memory.parts("shared", active, self.address, _WORD, len(self.words))
        return replace(self, part=part)

    def store(self, memory: Memory, marks: Array | None, completes: Phase | None = None) -> None:
        access = self.part.access
        access.marks, access.completes = marks, completes
        memory.write(self.part, self.items)
        async_proxy.copied(access)

    def require_intact(self, memory: Memory) -> None:
        changed = self.part.access.read() != self.items
        if changed.any():
            where = np.asarray(np.any(memory.registers([(self.part, changed)]), axis=0))
            name = self.part.access.buffer.name
            what = (
                f"missing cp.async wait: {name!r} is overwritten while the copy at {self.line} may still be filling it"
            )
            raise self.part.active.where(where).fault(what)


class _InFlight:
    """The copies that a group has begun, and how many sets of them each thread has committed."""

    def __init__(self) -> None:
        self.copies: list[_Copy] = []
        self.commits: Array = np.zeros((1, 1), np.int64)
        self.watching = False


def _reach(access: Access) -> tuple[int, int]:
    return int(access.index.min()), int(access.index.max()) + access.span


def _check_store(memory: Memory, access: Access) -> None:
    copies = [copy for copy in memory.state(_InFlight).copies if copy.part.access.buffer is access.buffer]
    if copies:
        start, end = _reach(access)
        for copy in copies:
            if copy.reach[0] < end and start < copy.reach[1]:
                copy.require_intact(memory)


@decodes("cp")
def asynchronous_copy(op: Decoder) -> Step:
    op.require("async")
    if op.flag("commit_group"):
        op.expect(0)
        return _commit
    if op.flag("wait_all"):
        op.expect(0)
        return finish_copies
    if op.flag("wait_group"):
        op.expect(1)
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
    target_marks, source_marks = op.address_marks(0), op.address_marks(1)
    source_size, size_marks = _source_size(op, 3 if len(op.operands) == 4 + hints else 2, size)
    op.moves_marks()
    op.uses_addresses = False

    def step(threads: Threads) -> None:
        active, wanted = threads.active, source_size(threads)
        if threads.marks:
            threads.use(target_marks(threads), ADDRESS)
            threads.use(size_marks(threads), "the size of a copy")
            if (marks := source_marks(threads)) is not None:
                threads.use(marks * (wanted != 0), ADDRESS)
        if (excess := active.where(wanted > size)).any:
            raise excess.fault(f"cp.async is asked to read more than the {size} bytes that it copies")
        _start(threads, target(threads), *_fetch(threads, source(threads), wanted, size))

    return step


def _source_size(op: Decoder, position: int, size: int) -> tuple[Reader, MarksReader]:
    """The operand is the number of bytes to read, or a predicate that says to read none."""
    operand = op.operand(position)
    if isinstance(operand, syntax.Register) and op.scope.function.registers[operand.name] == "pred":
        ignore = op.reader(position, "pred")
        return lambda threads: np.where(ignore(threads), 0, size), op.marks_reader(position, "pred")
    return op.reader(position, "u32"), op.marks_reader(position, "u32")


def _fetch(threads: Threads, address: Array, wanted: Array, size: int) -> tuple[list[Array], list[Array] | None]:
    """The first `wanted` of `size` bytes at each thread's address, and zeros after them. Also their marks."""
    memory, active = threads.memory, threads.active
    zeros: list[Array] = [np.zeros((1, 1), _WORD)] * (size // _WORD.itemsize)
    words, marks = list(zeros), None
    whole = active.where(wanted == size)
    if whole.any:
        words, marks = memory.load_marked("global", whole, address, _WORD, len(words))
        if whole is active:
            return words, marks
        words = [word * (wanted == size) for word in words]
    for place in range(size - 1):
        reads = (place < wanted) & (wanted < size)
        if not (some := active.where(reads)).any:
            break
        (byte,), byte_marks = memory.load_marked("global", some, address + np.uint64(place), _BYTE)
        word, within = divmod(place, _WORD.itemsize)
        words[word] = words[word] | (byte * reads).astype(_WORD) << 8 * within
        if byte_marks is not None:
            marks = marks or list(zeros)
            marks[word] = marks[word] | byte_marks[0].astype(_WORD) << 8 * within
    return words, marks


def _start(threads: Threads, address: Array, words: list[Array], marks: list[Array] | None) -> None:
    memory, group = threads.memory, threads.group
    state = memory.state(_InFlight)
    if not state.watching:
        state.watching = True
        memory.on_shared_store.append(partial(_check_store, memory))
    for part in memory.parts("shared", threads.active, address, _WORD, len(words)):
        copy = _Copy(part, address, words, marks, state.commits, group.front_end.location())
        mark = group.mark(f"a missing cp.async wait for the copy into {part.access.buffer.name!r}")
        copy.store(memory, np.broadcast_to(filled(mark, _WORD.itemsize), copy.items.shape))
        state.copies.append(copy)


def _commit(threads: Threads) -> None:
    state = threads.memory.state(_InFlight)
    state.commits = state.commits + (1 if threads.active.mask is None else threads.active.mask)


def _wait(threads: Threads, newest: int, completes: Phase | None = None) -> None:
    """Finish the copies of all but the `newest` committed sets. With -1, also those that are not yet committed."""
    memory = threads.memory
    state = memory.state(_InFlight)
    finishing, unfinished = [], []
    for copy in state.copies:
        active, due = copy.part.active, (copy.commits < state.commits - newest) & threads.active.as_array
        now, later = active.where(due), active.where(~due)
        if now.any:
            finishing.append(copy.by(memory, now))
        if later.any:
            unfinished.append(copy.by(memory, later) if now.any else copy)
    state.copies = unfinished
    for copy in finishing:
        # Another warp's store, or an atomic, is not seen when it happens.
        copy.require_intact(memory)
        copy.store(memory, picked_marks(copy.part, copy.marks), completes)


def finish_copies(threads: Threads, completes: Phase | None = None) -> None:
    """Land all of the active threads' copies. With `completes`, only those who wait for that phase come after them."""
    _wait(threads, -1, completes)
