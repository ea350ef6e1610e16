"""Which registers an instruction reads and writes, and whether a value is read after its basic block."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import pairwise

from fpsim.gpu.ptx.syntax import Address, Arguments, Function, Instruction, Label, Operand, Pair, Register, Vector

_LEAVES_BLOCK = ("bra", "brx", "ret", "exit", "trap")


def _flattened(operands: Iterable[Operand | None]) -> Iterator[Operand]:
    for operand in operands:
        if isinstance(operand, Vector | Arguments):
            yield from _flattened(operand.items)
        elif isinstance(operand, Pair):
            yield from (operand.first, operand.second)
        elif isinstance(operand, Address):
            yield from _flattened([operand.base])
        elif operand is not None:
            yield operand


def _registers(operands: Iterable[Operand]) -> list[str]:
    return [operand.name for operand in _flattened(operands) if isinstance(operand, Register)]


def _results(instruction: Instruction) -> int:
    """1 if the first operand is a result, else 0. Good enough for floats: a barrier's number counts as a result."""
    return int(bool(instruction.operands) and not isinstance(instruction.operands[0], Address))


def writes(instruction: Instruction) -> list[str]:
    return _registers(instruction.operands[: _results(instruction)])


def reads(instruction: Instruction) -> list[str]:
    return _registers(instruction.operands[_results(instruction) :])


def _targets(instruction: Instruction) -> list[str]:
    if instruction.opcode not in _LEAVES_BLOCK:
        return []
    return [operand.name for operand in _flattened(instruction.operands) if isinstance(operand, Label)]


class Flow:
    """A function's basic blocks, as ranges of its body. A label that nothing branches to starts none."""

    def __init__(self, function: Function) -> None:
        body = function.body
        starts = {0, len(body)}
        for index, instruction in enumerate(body):
            if instruction.opcode in _LEAVES_BLOCK:
                starts.update([index + 1], (function.labels[name] for name in _targets(instruction)))
        self.blocks = [range(start, stop) for start, stop in pairwise(sorted(starts))]
        self._successors: dict[int, list[int]] = {len(body): []}
        # For each register, the blocks that read it before they write it, and those that surely write it.
        self._readers: dict[str, set[int]] = {}
        self._writers: dict[str, set[int]] = {}
        for block in self.blocks:
            last = body[block[-1]]
            falls_through = last.opcode not in _LEAVES_BLOCK or last.predicate is not None
            self._successors[block.start] = [function.labels[name] for name in _targets(last)]
            if falls_through:
                self._successors[block.start].append(block.stop)
            for index in block:
                self._note(body[index], block.start)
        self._returned = {result.name for result in function.results}

    def _note(self, instruction: Instruction, start: int) -> None:
        for name in reads(instruction):
            if start not in self._writers.get(name, ()):
                self._readers.setdefault(name, set()).add(start)
        if instruction.predicate is None:
            for name in writes(instruction):
                self._writers.setdefault(name, set()).add(start)

    def is_read_after(self, block: range, register: str) -> bool:
        """Whether some path from the end of `block` reads `register` before writing it."""
        if register in self._returned:
            return True
        readers, writers = self._readers.get(register), self._writers.get(register, set())
        if not readers or len(writers) == 1:
            return bool(readers)
        waiting = list(self._successors[block.start])
        seen = set()
        while waiting:
            start = waiting.pop()
            if start in readers:
                return True
            if start not in seen and start not in writers:
                seen.add(start)
                waiting.extend(self._successors[start])
        return False
