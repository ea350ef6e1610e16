"""List the registers, labels and constants inside an instruction's operands, such as `{a, b}` or `[a + 4]`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fpsim.gpu.ptx.parsing.syntax import Address, Arguments, Operand, Pair, Register, Vector


def flattened(operands: Iterable[Operand | None]) -> Iterator[Operand]:
    """The names and constants in some operands."""
    for operand in operands:
        if isinstance(operand, Vector | Arguments):
            yield from flattened(operand.items)
        elif isinstance(operand, Pair):
            yield from flattened([operand.first, operand.second])
        elif isinstance(operand, Address):
            yield from flattened([operand.base])
        elif operand is not None:
            yield operand


def registers_in(operands: Iterable[Operand | None]) -> list[str]:
    return [operand.name for operand in flattened(operands) if isinstance(operand, Register)]
