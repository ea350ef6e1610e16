"""How a statement runs when a register that it reads may be undefined. With none, its step runs alone.

Registers in an address are always reported. Unless the decoder moves marks itself, a step with no result reports its
other operands too, and a step with results gives them the worst mark of its sources.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property, reduce

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.machine.undefined import ADDRESS, BRANCH, filled, merged, worst
from fpsim.gpu.ptx.instructions.base import Decoder, Reader, Step
from fpsim.gpu.ptx.parsing.syntax import Address, registers_in
from fpsim.gpu.ptx.running.active_threads import Active
from fpsim.gpu.ptx.running.threads import Threads


def _worst_of(threads: Threads, names: Iterable[str]) -> Array | None:
    found = [worst(marks) for name in names if (marks := threads.marks_of(name)) is not None]
    return reduce(np.maximum, found) if found else None


def _mark_all(threads: Threads, sizes: dict[str, int], marks: Array) -> None:
    """Add one-byte marks to every byte of some registers, in the active threads."""
    for name, size in sizes.items():
        threads.set_marks(name, merged(threads.marks.get(name), filled(marks, size)))


def reporting(read: Reader, name: str) -> Reader:
    """A reader of the predicate that decides a branch."""

    def read_and_report(threads: Threads) -> Array:
        if name in threads.marks:
            threads.use(threads.marks_of(name), BRANCH)
        return read(threads)

    return read_and_report


class MarkedStep:
    """A statement's slow path, which is taken when one of the `watched` registers has marks."""

    def __init__(self, op: Decoder, step: Step, results: Sequence[str], sources: Sequence[str]) -> None:
        self.op = op
        self._step = step
        self.results = (*results, *op.hidden_results)
        self._sources = (*sources, *op.hidden_sources)
        self._guard = op.instruction.predicate
        self.watched = self._sources if self._guard is None else (*self._sources, self._guard.name)

    def run(self, threads: Threads, unguarded: Active) -> None:
        """`threads.active` are those of `unguarded` in which the guard holds, and may be none."""
        guarded, doubt = threads.active, None
        if self._guard is not None:
            threads.active = unguarded
            doubt = threads.marks_of(self._guard.name)
            if not self.op.only_computes:
                threads.use(doubt, BRANCH)
                doubt = None
            threads.active = guarded
        if guarded.any:
            threads.use(_worst_of(threads, self._addresses), ADDRESS)
            self._moving_marks(threads)
        if doubt is not None:
            threads.active = unguarded
            _mark_all(threads, self._result_sizes, doubt)

    @cached_property
    def _addresses(self) -> list[str]:
        if not self.op.uses_addresses:
            return []
        return registers_in(operand for operand in self.op.operands if isinstance(operand, Address))

    @cached_property
    def _result_sizes(self) -> dict[str, int]:
        return {name: self.op.scope.register_bytes(name) for name in self.results}

    @cached_property
    def _moving_marks(self) -> Step:
        build = self.op.marked_step
        return self._by_default if build is None else build() or self._step

    @cached_property
    def _values(self) -> list[str]:
        plain = registers_in(operand for operand in self.op.operands if not isinstance(operand, Address))
        return [name for name in self._sources if name in plain or name in self.op.hidden_sources]

    def _by_default(self, threads: Threads) -> None:
        marks = _worst_of(threads, self._values)
        if not self.results and not self.op.only_computes:
            threads.use(marks, BRANCH if self.op.opcode == "brx" else f"an operand of {self.op.instruction.spelling}")
        self._step(threads)
        if marks is not None:
            _mark_all(threads, self._result_sizes, marks)
