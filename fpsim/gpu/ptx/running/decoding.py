"""Decode a kernel for the interpreter: every function that it reaches becomes basic blocks of executable steps.

This happens once for a kernel and a device, and is when an unsupported instruction is refused.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

import numpy as np

from fpsim import limits
from fpsim.errors import UnsupportedError
from fpsim.gpu.devices import Device, require_cuda
from fpsim.gpu.machine.raw_memory import WIDEST_ACCESS
from fpsim.gpu.ptx.instructions import async_proxy, control, table  # noqa: F401
from fpsim.gpu.ptx.instructions.base import Decoder, Reader, Scope, Step, decoder_of, source_line
from fpsim.gpu.ptx.instructions.computing import PURE
from fpsim.gpu.ptx.instructions.wgmma_registers import register_checks
from fpsim.gpu.ptx.kernel import Approximation, Kernel
from fpsim.gpu.ptx.parsing import syntax
from fpsim.gpu.ptx.parsing.syntax import WARP_SIZE, Instruction, flattened, registers_in
from fpsim.gpu.ptx.passes.block_order import Latch, running_order
from fpsim.gpu.ptx.passes.folding import foldings
from fpsim.gpu.ptx.passes.volatile_accesses import with_atomics_resolved
from fpsim.gpu.ptx.running import addresses
from fpsim.gpu.ptx.running.marked_steps import MarkedStep, reporting
from fpsim.gpu.ptx.running.register_uses import Uses, read_before_set, temporaries, transfer_uses, uses_of
from fpsim.gpu.ptx.running.statements import Statement, joined
from fpsim.gpu.ptx.running.variables import STACK_BYTES, Variables, frame_layout, packed


@dataclass
class BasicBlock:
    """A basic block: statements, and then perhaps a branch, call, return or barrier, which is its `transfer`.

    Threads take the transfer where `guard` holds. The rest go on to block `following`. `targets` are the blocks of a
    branch's labels. `members` reads the member mask of the first statement, which waits for those lanes. A loop's latch
    has no statements, and `polls` if the loop may be waiting for other threads.
    """

    first: Instruction
    last: Instruction
    statements: list[Statement] = field(default_factory=list)
    members: Reader | None = None
    transfer: control.Transfer | None = None
    guard: Reader | None = None
    targets: tuple[int, ...] = ()
    following: int = 0
    polls: bool = False

    @property
    def successors(self) -> tuple[int, ...]:
        leaves = isinstance(self.transfer, control.Branch | control.Return | control.Trap)
        return self.targets if leaves and self.guard is None else (*self.targets, self.following)


@dataclass(frozen=True)
class DecodedFunction:
    """A function's blocks in running order, and the bytes of stack that one call of it takes."""

    blocks: list[BasicBlock]
    frame_bytes: int


class DecodedKernel:
    """A kernel decoded for a device."""

    def __init__(self, kernel: Kernel, device: Device) -> None:
        _check_target(kernel, device)
        self.module = kernel.module
        self.entry = kernel.function
        self.device = device
        self.variables = Variables(kernel.module)
        self.parameter_offsets, self.parameter_bytes = packed(kernel.function.parameters)
        self.bodies = with_atomics_resolved(kernel.module, kernel.function)
        self.routines: dict[str, DecodedFunction] = {}
        callees: dict[str, list[str]] = {}
        reached = [kernel.function]
        while reached:
            function = reached.pop()
            if function.defined and function.name not in self.routines:
                routine = self.routines[function.name] = _Builder(self, function).build()
                called = [
                    each.transfer.callee for each in routine.blocks if isinstance(each.transfer, control.FunctionCall)
                ]
                callees[function.name] = [callee.name for callee in called]
                reached += called
        self.recursive = _has_cycle(callees)
        code = (each for name in self.routines for each in self.module.functions[name].body)
        self.reads_through_proxy = async_proxy.reads_through_proxy(code)
        transfers = (block.transfer for routine in self.routines.values() for block in routine.blocks)
        self.arrives_without_waiting = any(isinstance(each, control.Barrier) and not each.waits for each in transfers)


@lru_cache(maxsize=32)
def decode(kernel: Kernel, device: Device) -> DecodedKernel:
    """The kernel's program, or an UnsupportedError that names the first instruction that cannot run."""
    return DecodedKernel(kernel, device)


def _has_cycle(graph: dict[str, list[str]]) -> bool:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError:
        return True
    return False


def _check_target(kernel: Kernel, device: Device) -> None:
    require_cuda(device, "PTX")
    if device.warp_size != WARP_SIZE:
        raise UnsupportedError(
            f"PTX runs in warps of {WARP_SIZE} threads, and those of {device} have {device.warp_size}"
        )
    found = re.match(r"sm_(\d{1,4})(a?)", kernel.module.target)
    if found and (device.capability != int(found[1]) if found[2] else device.capability < int(found[1])):
        raise UnsupportedError(
            f"{kernel.name} is compiled for {found[0]}, which {device} cannot run: choose another device, "
            f"or compile for sm_{device.capability}"
        )


def _may_poll(instruction: Instruction) -> bool:
    """Whether an instruction is one with which a loop could watch for another thread's write."""
    if instruction.opcode == "ld":
        return any(order in instruction.modifiers for order in ("relaxed", "acquire"))
    if instruction.opcode == "mbarrier":
        return "try_wait" in instruction.modifiers or "test_wait" in instruction.modifiers
    return instruction.opcode == "atom"


class _Builder:
    """Decodes one function. Until they are put in order, blocks go by the index of their first instruction."""

    def __init__(self, program: DecodedKernel, function: syntax.Function) -> None:
        self.program = program
        self.function = function
        last_line = function.body[-1].line if function.body else function.line
        self.body = (*program.bodies[function.name], Instruction("ret", (), (), line=last_line))
        self.named = list(flattened(operand for each in self.body for operand in each.operands))
        starts = self._block_starts()
        self.spans = {
            start: range(start, end) for start, end in zip(starts, [*starts[1:], len(self.body)], strict=True)
        }
        self.frame_offsets, size = frame_layout(function.variables.values())
        self.frame_bytes = size + -size % WIDEST_ACCESS
        limits.check("bytes of local memory", self.frame_bytes, STACK_BYTES)
        symbols = self._symbols()
        trial = Scope(program.module, function, program.device, symbols)
        self.uses = [uses_of(instruction, trial) for instruction in self.body]
        self.last_uses = temporaries(function, self.body, self.uses, self.spans.values())
        read = {name for _, sources in self.uses for name in sources} | {result.name for result in function.results}
        self.scope = Scope(
            program.module,
            function,
            program.device,
            symbols,
            frozenset(self.last_uses),
            frozenset(function.registers) - read,
            {} if program.device.tables is None else foldings(function, PURE),
        )
        self.checks = register_checks(self.body, self.uses, self.scope)

    def build(self) -> DecodedFunction:
        blocks = {start: self._block(span) for start, span in self.spans.items()}
        successors = {start: block.successors for start, block in blocks.items()}
        order = running_order(successors)
        ordered = self._prologue(successors)
        places = {item: place for place, item in enumerate(order, len(ordered))}
        latches = {item.header: item for item in order if isinstance(item, Latch)}

        def destination(source: int, target: int) -> int:
            goes_back = target in latches and source in latches[target].body
            return places[latches[target]] if goes_back else places.get(target, 0)

        for item in order:
            if isinstance(item, Latch):
                ordered.append(self._latch(item, blocks, places[item.header]))
                continue
            block = blocks[item]
            block.targets = tuple(destination(item, target) for target in block.targets)
            block.following = destination(item, block.following)
            ordered.append(block)
        return DecodedFunction(ordered, self.frame_bytes)

    def _prologue(self, successors: dict[int, tuple[int, ...]]) -> list[BasicBlock]:
        """A block that marks the registers which may be read while unwritten, if there are any."""
        uses = {start: map(self._true_uses, span) for start, span in self.spans.items()}
        given = {parameter.name for parameter in self.function.parameters}
        sizes = {
            name: self.scope.register_bytes(name) for name in read_before_set(uses, successors) if name not in given
        }
        if not sizes:
            return []
        entry = Instruction("entry", (), (), line=self.function.line)
        statement = _plain_statement(Decoder(entry, self.scope), lambda threads: threads.leave_unwritten(sizes))
        return [BasicBlock(entry, entry, [statement], following=1)]

    def _true_uses(self, index: int) -> tuple[Instruction, Uses]:
        instruction = self.body[index]
        transfers = control.is_transfer(instruction)
        return instruction, transfer_uses(instruction, self.function) if transfers else self.uses[index]

    def _block_starts(self) -> list[int]:
        """A block also starts where lanes must converge: at a warp's instruction, unless the last named the same."""
        labels = self.function.labels
        named = (part.name for part in self.named if isinstance(part, syntax.Label))
        starts = {0} | {labels[name] for name in named if name in labels}
        last_members = None
        for index, instruction in enumerate(self.body):
            if index in starts:
                last_members = None
            members = control.members_of(instruction)
            if members is not None and (members != last_members or instruction.predicate is not None):
                starts.add(index)
                last_members = members
            if last_members is not None and last_members in flattened(instruction.operands[:1]):
                last_members = None
            if control.is_transfer(instruction):
                starts.add(index + 1)
        return sorted(starts - {len(self.body)})

    def _symbols(self) -> dict[str, Reader]:
        names = dict.fromkeys(part.name for part in self.named if isinstance(part, syntax.Symbol))
        readers = {name: self._symbol(name) for name in names}
        return {name: reader for name, reader in readers.items() if reader is not None}

    def _symbol(self, name: str) -> Reader | None:
        """Reads a name's address. That of a parameter is generic, and any other is within its state space."""
        function, program = self.function, self.program
        if name in self.frame_offsets:
            is_local = function.variables[name].space == "local"
            start = addresses.STACK if is_local else addresses.generic("local", addresses.STACK)
            offset = start + self.frame_offsets[name]
            return lambda threads: np.full((1, 1), offset + threads.stack_offset, np.uint64)
        if name in function.variables:
            address = program.variables.address(function.variables[name], function.name)
        elif any(parameter.name == name for parameter in function.parameters + function.results):
            if not function.entry:
                return lambda threads: threads.parameters[name]
            address = addresses.generic("const", addresses.PARAMETERS) + program.parameter_offsets[name]
        elif name in program.module.variables:
            address = program.variables.address(program.module.variables[name])
        else:
            return None
        value = np.full((1, 1), address, np.uint64)
        return lambda threads: value

    def _block(self, span: range) -> BasicBlock:
        first, last = self.body[span[0]], self.body[span[-1]]
        block = BasicBlock(first, last, following=span.stop)
        members = control.members_of(first)
        if members is not None and decoder_of(first) is not None:
            block.members = Decoder(first, self.scope).reader(members, "b32")
        for index in span:
            instruction = self.body[index]
            op = Decoder(instruction, self.scope)
            guard = None if instruction.predicate is None else op.reader(instruction.predicate, "pred")
            if control.is_transfer(instruction):
                block.transfer, block.guard = control.TRANSFERS[op.opcode](op), guard
                if guard is not None and instruction.predicate is not None:
                    block.guard = reporting(guard, instruction.predicate.name)
                if op.opcode in ("brx", "bar", "barrier"):
                    operands = registers_in(op.operands[int("red" in instruction.modifiers) :])
                    if operands:
                        block.statements.append(_plain_statement(op, lambda threads: None, guard, operands))
            else:
                if index in self.checks:
                    check = Decoder(instruction, self.scope)
                    check.only_computes, check.uses_addresses = True, False
                    block.statements.append(_plain_statement(check, self.checks[index], guard))
                block.statements.append(self._statement(op, index, guard))
            if op.modifiers:
                raise op.refuse(f"fpsim has no .{op.modifiers[0]} for it")
        block.statements = list(joined(block.statements))
        if isinstance(block.transfer, control.Branch):
            block.targets = tuple(self.function.labels[label] for label in block.transfer.labels)
        return block

    def _statement(self, op: Decoder, index: int, guard: Reader | None) -> Statement:
        decoder = decoder_of(op.instruction)
        if decoder is None:
            raise op.refuse()
        step = decoder(op)
        results, sources = self.uses[index]
        dead = tuple({name for name in results + sources if self.last_uses.get(name) == index})
        approximation = None
        if op.approximated is not None:
            approximation = Approximation(op.approximated, source_line(op.instruction, self.program.module))
        operands = sources if guard is None else sources[:-1]
        return Statement(op.instruction, step, guard, dead, approximation, MarkedStep(op, step, results, operands))

    def _latch(self, latch: Latch, blocks: dict[int, BasicBlock], header: int) -> BasicBlock:
        indices = [index for start in latch.body for index in self.spans[start]]
        # An atomic whose result is dropped tells the loop nothing.
        watching = (self.body[index] for index in indices if not self.scope.unread.issuperset(self.uses[index][0]))
        calls = any(isinstance(blocks[start].transfer, control.FunctionCall) for start in latch.body)
        bodies = self.program.bodies
        callable_code = (each for name, body in bodies.items() if name != self.program.entry.name for each in body)
        polls = any(map(_may_poll, watching)) or (calls and any(map(_may_poll, callable_code)))
        branch = blocks[max(latch.body)].last
        return BasicBlock(branch, branch, following=header, polls=polls)


def _plain_statement(op: Decoder, step: Step, guard: Reader | None = None, operands: Sequence[str] = ()) -> Statement:
    """One that computes nothing, and reports those of its `operands` that are undefined."""
    return Statement(op.instruction, step, guard, (), None, MarkedStep(op, step, (), operands))
