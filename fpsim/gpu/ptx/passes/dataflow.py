"""Def-use chains for `contraction.py`: a function's basic blocks, and the instructions that read each result."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict

from fpsim.gpu.ptx.parsing.syntax import Address, Function, Instruction, Label, Register, flattened, registers_in

_LEAVES_BLOCK = ("bra", "brx", "ret", "exit", "trap")
# How many blocks are searched for a read. Past that a value counts as read, which keeps hostile files quick.
_MOST_SEARCHED = 64


def _targets(instruction: Instruction) -> list[str]:
    if instruction.opcode not in _LEAVES_BLOCK:
        return []
    return [operand.name for operand in flattened(instruction.operands) if isinstance(operand, Label)]


def _following(indices: list[int], index: int, otherwise: int) -> int:
    """The first of sorted `indices` that is past `index`."""
    position = bisect_right(indices, index)
    return indices[position] if position < len(indices) else otherwise


class Flow:
    """Who writes and who reads each register of a function. Instructions are known by their index in the body.

    A label that nothing branches to starts no block.

    A first operand that is not an address is taken for a result, which is true wherever it is a float.
    """

    def __init__(self, function: Function) -> None:
        self._function = function
        self._reads: dict[str, list[int]] = defaultdict(list)
        self._writes: dict[str, list[int]] = defaultdict(list)
        starts = {0, len(function.body)}
        for index, instruction in enumerate(function.body):
            results = 0 if instruction.operands and isinstance(instruction.operands[0], Address) else 1
            for name in registers_in(instruction.operands[:results]):
                self._writes[name].append(index)
            for name in registers_in(instruction.operands[results:]):
                self._reads[name].append(index)
            if instruction.opcode in _LEAVES_BLOCK:
                starts.update([index + 1], (function.labels[name] for name in _targets(instruction)))
        self.starts = sorted(starts)
        self._passed = {parameter.name for parameter in (*function.parameters, *function.results)}

    def only_write(self, register: Register) -> int | None:
        """The instruction that gives a register its value, if there is just one. Compilers write most that way."""
        writes = self._writes[register.name]
        return writes[0] if len(writes) == 1 and register.name not in self._passed else None

    def uses(self, register: Register, index: int) -> list[int] | None:
        """Who reads what `index` writes to `register`, once for each operand. None if it may mix with other values."""
        reads = self._reads[register.name]
        if self.only_write(register) is not None:
            return reads
        end = _following(self.starts, index, 0)
        overwrite = _following(self._writes[register.name], index, end)
        if overwrite < end:
            mixes = self._function.body[overwrite].predicate is not None
        else:
            mixes = register.name in self._passed or self._is_read_after(end, register.name)
        return None if mixes else reads[bisect_right(reads, index) : bisect_right(reads, min(overwrite, end - 1))]

    def _successors(self, end: int) -> list[int]:
        """The starts of the blocks that can follow the one that ends before `end`."""
        last = self._function.body[end - 1]
        targets = [self._function.labels[name] for name in _targets(last)]
        return targets if last.opcode in _LEAVES_BLOCK and last.predicate is None else [*targets, end]

    def _is_read_after(self, end: int, name: str) -> bool:
        """Whether some path from the block that ends before `end` reads a register before overwriting it."""
        body = self._function.body
        waiting, seen = self._successors(end), {len(body)}
        while waiting and len(seen) <= _MOST_SEARCHED:
            start = waiting.pop()
            if start in seen:
                continue
            seen.add(start)
            stop = _following(self.starts, start, 0)
            read = _following(self._reads[name], start - 1, stop)
            write = _following(self._writes[name], start - 1, stop)
            if read >= stop and write >= stop:
                waiting.extend(self._successors(stop))
            elif read <= write or body[write].predicate:
                return True
        return bool(waiting)
