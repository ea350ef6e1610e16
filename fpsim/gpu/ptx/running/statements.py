"""The statements of a basic block: what one is, how several are joined into one, and how they run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, cast

from fpsim.array.containers import Array
from fpsim.gpu.ptx.instructions.base import Joinable, Reader, Step
from fpsim.gpu.ptx.kernel import Approximation
from fpsim.gpu.ptx.parsing.syntax import Instruction
from fpsim.gpu.ptx.running.active_threads import Active
from fpsim.gpu.ptx.running.marked_steps import MarkedStep
from fpsim.gpu.ptx.running.threads import Threads

# Joining more than this many would take memory and save little.
_MOST_JOINED = 16


class Statement(NamedTuple):
    """A decoded instruction. `dead` are the registers that nothing needs after it."""

    instruction: Instruction
    step: Step
    guard: Reader | None
    dead: tuple[str, ...]
    approximation: Approximation | None
    marked: MarkedStep | _OneByOne


class _OneByOne:
    """The slow path of joined statements. Each runs alone, so that a message can name its line."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self._statements = statements
        self.watched: tuple[str, ...] = tuple(name for each in statements for name in each.marked.watched)

    def run(self, threads: Threads, unguarded: Active) -> None:
        run_statements(cast(Position, threads.group.front_end), self._statements, threads, unguarded)


def joined(statements: Sequence[Statement]) -> Iterator[Statement]:
    """The statements, with one in place of each row of `Joinable` ones that need none of each other's results."""
    row: list[Statement] = []
    parts: list[Joinable] = []
    written: set[str] = set()
    for statement in statements:
        marked = statement.marked
        assert isinstance(marked, MarkedStep)
        joinable = marked.op.joinable if statement.guard is None else None
        alike = joinable and row and statement.instruction.spelling == row[0].instruction.spelling
        if row and not (alike and len(row) < _MOST_JOINED and written.isdisjoint(marked.watched)):
            yield _as_one(row, parts)
            row, parts, written = [], [], set()
        if joinable is None:
            yield statement
        else:
            row.append(statement)
            parts.append(joinable)
            written.update(marked.results)
    if row:
        yield _as_one(row, parts)


def _as_one(row: list[Statement], parts: list[Joinable]) -> Statement:
    run, operands = parts[0].run, [part.operands for part in parts]
    dead = tuple(name for each in row for name in each.dead)
    return row[0]._replace(step=lambda threads: run(threads, operands), dead=dead, marked=_OneByOne(row))


class Position(Protocol):
    """Whatever keeps the running instruction, for messages."""

    instruction: Instruction


def run_statements(position: Position, statements: Sequence[Statement], threads: Threads, active: Active) -> None:
    registers, marks, noted = threads.registers, threads.marks, threads.group.counters.noted
    unmarked = marks.keys().isdisjoint
    # Compilers guard runs of instructions with one predicate, whose lanes are worked out once.
    guarded: tuple[Array | None, Active] = (None, active)
    for position.instruction, step, guard, dead, approximation, marked in statements:
        threads.active = active
        if guard is not None:
            holds = guard(threads)
            if holds is not guarded[0]:
                guarded = holds, active.where(holds)
            threads.active = guarded[1]
        if approximation is not None and threads.active.any:
            noted.add(approximation)
        if marks and not unmarked(marked.watched):
            marked.run(threads, active)
        elif threads.active.any:
            step(threads)
        for name in dead:
            registers.pop(name, None)
            if marks:
                marks.pop(name, None)
