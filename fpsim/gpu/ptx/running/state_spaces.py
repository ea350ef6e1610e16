"""Loads and stores in PTX's state spaces: global, shared, constant and local memory.

Global and shared memory belong to the machine, where each access moves the clock and is checked for races. Constant
and local memory are no other warp's concern, so they are plain arrays.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.machine.interface import Group, state_in
from fpsim.gpu.machine.memory import Access, Buffer
from fpsim.gpu.machine.raw_memory import RawAccess, RawBuffer
from fpsim.gpu.machine.undefined import UNWRITTEN
from fpsim.gpu.ptx.kernel import Approximation
from fpsim.gpu.ptx.parsing.syntax import WARP_SIZE
from fpsim.gpu.ptx.running import addresses
from fpsim.gpu.ptx.running.active_threads import Active
from fpsim.gpu.ptx.running.special_registers import own_rank

_STACK = addresses.generic("local", addresses.STACK)
# Cooperative groups count on CUDA to clear this part of shared memory.
_RESERVED = addresses.generic("shared", addresses.RESERVED_SHARED)
# Triton's name for its one array of shared memory, in which it lets every thread that holds a value store it.
_TRITON_SHARED = "global_smem"
_UNEQUAL_COPIES = "st.shared of several lanes' unequal copies"

# The state space in which an address may name another block of the cluster.
CLUSTER = "shared::cluster"
_WINDOWS = {CLUSTER: addresses.WINDOWS["shared"], **addresses.WINDOWS}

T = TypeVar("T")
# The marks of some registers, or None if none has any.
Marks = Sequence[Array | None] | None


class RegionAccess(NamedTuple):
    """An instruction's access to one array or variable, by those of its threads that point into it.

    `rank` is that of the block whose shared memory it is, or None for the threads' own.
    """

    space: str
    active: Active
    access: Access
    rank: int | None = None


class Memory:
    """One group's view of memory. Where a method takes a state space, None means that addresses are generic.

    `buffers` has the memory that all blocks see, and `shared` each shared region's name and size, both by generic
    address. Each of `on_shared_store` is called after an ordinary store to shared memory, and each of `at_exit` once
    the group's threads have all finished.
    """

    def __init__(self, group: Group, buffers: Mapping[int, Buffer], shared: Mapping[int, tuple[str, int]]) -> None:
        self.group = group
        self.buffers = buffers
        self.shared = shared
        self._shared_starts = {addresses.nearest_region(start)[0]: start for start in shared}
        self.on_shared_store: list[Callable[[Access], None]] = []
        # Says what the last mbarrier at which a wait failed still lacks.
        self.awaited: Callable[[], str] | None = None
        self.at_exit: list[Callable[[], None]] = []
        # The threads' stacks, one after another. Its size is that of one.
        self.stack = RawBuffer("local memory", np.zeros(0, np.uint8), None)
        self._states: dict[type, Any] = {}

    def state(self, kind: type[T]) -> T:
        """What a family of instructions keeps for this group, such as its work in flight. It starts as `kind()`."""
        return state_in(self._states, kind)

    def grow_stack(self, size: int) -> None:
        """Give each thread at least `size` bytes of local memory."""
        if size <= self.stack.size:
            return
        stacks = self.stack.data.reshape(math.prod(self.group.shape), -1)
        marks = stacks if self.stack.marks is None else self.stack.marks.reshape(stacks.shape)
        room = stacks.shape[1]
        if size > room:
            more = [(0, 0), (0, max(size - room, room))]
            stacks, marks = np.pad(stacks, more), np.pad(marks, more, constant_values=UNWRITTEN)
        self.stack = RawBuffer(self.stack.name, stacks.ravel(), None, (size,))
        self.stack.marks = marks.ravel()
        # No launch starts again from this memory, so it need not be copied when first written.
        self.stack.initial = self.stack.data[:0]

    def open_frame(self, active: Active, start: int, end: int) -> None:
        """Give some threads the bytes of local memory from `start` to `end` for a call, all unwritten."""
        self.grow_stack(end)
        if self.stack.marks is not None:
            frames = self.stack.marks.reshape(*self.group.shape, -1)[..., start:end]
            np.copyto(frames, UNWRITTEN, where=active.as_array[..., None])

    def load_marked(
        self, space: str | None, active: Active, address: Array, dtype: np.dtype[Any], count: int = 1
    ) -> tuple[list[Array], list[Array] | None]:
        """`count` consecutive values from each thread's address, as so many registers, and the marks of each."""
        parts = self.parts(space, active, address, dtype, count)
        return self.registers([(part, self.read(part)) for part in parts]), self.marks_of(parts)

    def store(
        self, space: str | None, active: Active, address: Array, registers: Sequence[Array], marks: Marks = None
    ) -> None:
        """Write some registers of one type to consecutive places from each thread's address."""
        for part in self.parts(space, active, address, registers[0].dtype, len(registers)):
            part.access.marks = picked_marks(part, marks)
            self.write(part, picked(part, registers))

    def read(self, part: RegionAccess) -> Array:
        """The picked values. Their marks are left in `part.access.marks`."""
        if part.space in ("const", "local"):
            part.access.marks = self.group.read_marks(part.access)
            return part.access.read()
        return self.group.load(part.access)

    def write(self, part: RegionAccess, items: Array) -> None:
        """Store picked values, with the marks in `part.access.marks`."""
        if part.space == "const":
            raise part.active.fault(f"a store to {part.access.buffer.name!r}, which is read-only")
        if part.space == "local":
            part.access.write(items)
            part.access.write_marks(part.access.marks)
        elif part.space == "shared" and part.access.buffer.name == _TRITON_SHARED:
            self._write_redundantly(part.access, items)
        else:
            self.group.store(part.access, items)
        self.after_store(part)

    def after_store(self, part: RegionAccess) -> None:
        if part.space == "shared":
            for observe in self.on_shared_store:
                observe(part.access)

    def _write_redundantly(self, access: Access, items: Array) -> None:
        """Lanes' copies of a sum can differ in the last bit, and PTX does not say whose a shared cell then keeps."""
        access.redundant = True
        self.group.store(access, items)
        if access.overwritten(items).any():
            self.group.counters.noted.add(Approximation(_UNEQUAL_COPIES, self.group.front_end.location()))

    def registers(self, results: Sequence[tuple[RegionAccess, Array]]) -> list[Array]:
        """The values that each part has read, put together."""
        whole: Any = None
        for part, values in results:
            spread = _spread(part, values)
            whole = spread if whole is None else np.where(part.active.mask, spread, whole)  # type: ignore[arg-type]
        return [whole] if whole.ndim == 2 else list(whole)

    def marks_of(self, parts: Sequence[RegionAccess]) -> list[Array] | None:
        """The marks of what each part has read, put together."""
        found = [part.access.marks for part in parts if part.access.marks is not None]
        if not found:
            return None
        whole = np.zeros((1, 1), found[0].dtype)
        for part in parts:
            if part.access.marks is not None:
                spread = _spread(part, part.access.marks)
                whole = spread if part.active.mask is None else np.where(part.active.mask, spread, whole)
        return [whole] if whole.ndim == 2 else list(whole)

    def parts(
        self, space: str | None, active: Active, address: Array, dtype: np.dtype[Any], count: int = 1
    ) -> list[RegionAccess]:
        """An instruction's access to each region that its threads point into, which is nearly always one."""
        window = _WINDOWS.get(space or "", 0)
        if window and address.itemsize == 8:
            address = address.astype(np.uint32)
        address = address.astype(np.uint64, copy=False)
        parts = []
        for region, some in self._split(active, address, window):
            found, buffer, start, rank = self._find(space, region)
            if buffer is None:
                raise self._stray(space, some, address, rank)
            offset = address - np.uint64((start - window) % 2**64)
            access = self.group.raw_access(buffer, some.lanes, offset, dtype, count)
            if start == _STACK:
                own_stack = self._stack_starts()
                access = RawAccess(buffer, some.lanes, access.index + some.lanes.pick(own_stack), dtype, count)
            parts.append(RegionAccess(found, some, access, rank))
        return parts

    def region(self, space: str | None, address: int, rank: int | None = None) -> tuple[Buffer, int]:
        """The array or variable that one address is meant for, and the offset in it, which may be out of bounds.

        A shared address may have only its low 18 bits. With a `rank`, it means that block of the cluster.
        """
        window = _WINDOWS.get(space or "", 0)
        meant = window + address % 2**32 if window else address
        if window == addresses.WINDOWS["shared"] and meant - window < addresses.SHARED_PLACES:
            below = (start for start in self.shared if start % addresses.SHARED_PLACES <= meant - window)
            start = max(below, key=lambda start: start % addresses.SHARED_PLACES)
            meant += start - window - start % addresses.SHARED_PLACES
        if rank is not None:
            meant, space = addresses.mapped(meant, rank), CLUSTER
        _, buffer, start, rank = self._find(space, addresses.nearest_region(meant)[0])
        if buffer is None:
            raise self.group.fault(f"out-of-bounds access: it reaches {self._nowhere(space, address, rank)}")
        return buffer, meant - start

    def _stack_starts(self) -> Array:
        end = len(self.stack.data)
        return np.arange(0, end, end // math.prod(self.group.shape)).reshape(self.group.shape)

    def _find(self, space: str | None, region: int) -> tuple[str, Buffer | None, int, int | None]:
        """A region's state space, its memory if `space` reaches that, where that starts, and any other block's rank."""
        found = addresses.state_space_of(region)
        if found != "shared":
            buffer = self.stack if region == _STACK else self.buffers.get(region)
            return found, buffer if space in (None, found) else None, region, None
        own, rank = addresses.unmapped(region)
        start = self._shared_starts.get(own)
        if rank is not None and rank == own_rank(self.group):
            rank = None
        reaches = space in (None, CLUSTER) or (space, rank) == ("shared", None)
        if start is None:
            return found, None, region, None
        if not reaches or (rank or 0) >= self.group.job.cluster.size:
            return found, None, region, rank
        if rank is None:
            buffer = self.group.raw_shared(*self.shared[start], zeroed=start == _RESERVED)
        else:
            buffer = self.group.cluster_shared(rank, *self.shared[start])
        if isinstance(buffer, RawBuffer):
            buffer.element_bytes = self.group.job.kernel.program.variables.shared_element_bytes.get(buffer.name)
        return found, buffer, start + region - own, rank

    def _split(self, active: Active, address: Array, window: int) -> Iterator[tuple[int, Active]]:
        """The start of each region that is pointed into, lowest first, and the threads that point there."""
        while True:
            used = active.lanes.pick(address)
            start, reach = addresses.nearest_region(int(used.min()) + window)
            if int(used.max()) + window < start + reach:
                yield start, active
                return
            near = address - np.uint64((start - window - reach) % 2**64) < 2 * reach
            yield start, active.where(near)
            active = active.where(~near)

    def _stray(self, space: str | None, active: Active, address: Array, rank: int | None) -> Exception:
        row, column = active.first
        where = self._nowhere(space, int(np.broadcast_to(address, self.group.shape)[row, column]), rank)
        return active.fault(f"out-of-bounds access: lane {column % WARP_SIZE} reaches {where}")

    def _nowhere(self, space: str | None, address: int, rank: int | None) -> str:
        blocks = self.group.job.cluster.size
        if rank is not None and rank < blocks and space == "shared":
            return f"the shared memory of block rank {rank}, which needs .shared::cluster"
        if rank is not None and rank >= blocks:
            return f"block rank {rank}, in a cluster of {blocks}"
        if space in (None, "global") and addresses.nearest_region(address)[0] == 0:
            return "through a null pointer"
        return f"at {address:#x}, where there is no {space or 'such'} memory"


def picked(part: RegionAccess, registers: Sequence[Array]) -> Array:
    """Registers as the machine takes a vector: the part's lanes of each, along a first axis if there are several."""
    values = [part.active.lanes.pick(register) for register in registers]
    if len(values) == 1:
        return values[0]
    return np.array(values if len({each.shape for each in values}) == 1 else np.broadcast_arrays(*values))


def picked_marks(part: RegionAccess, marks: Marks) -> Array | None:
    """As `picked`, for the marks of registers. It is None if the part's lanes have none."""
    found = [each for each in marks or () if each is not None]
    if not found:
        return None
    none = np.zeros((1, 1), found[0].dtype)
    chosen = picked(part, [none if each is None else each for each in marks or ()])
    return chosen if chosen.any() else None


def _spread(part: RegionAccess, values: Array) -> Array:
    """Picked values as whole registers. Those that all blocks share stay one row."""
    lanes = part.active.lanes
    if lanes.mask is None or (lanes.uniform and values.shape[-1] == 1):
        return values
    if not lanes.uniform:
        return lanes.spread(values, lambda shape: np.zeros(shape, values.dtype))
    whole = np.zeros((*values.shape[:-1], lanes.shape[1]), values.dtype)
    whole[..., lanes.columns] = values
    return whole
