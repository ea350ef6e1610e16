"""How to write an instruction's decoder. It runs once, before the launch, and returns a *step* that executes it:

    @decodes("activemask")
    def active_mask(op: Decoder) -> Step:
        op.expect(1)
        write = op.writer(0, op.type("b32"))
        return lambda threads: write(threads, threads.ballot(threads.active.as_array))

A decoder takes the modifiers that it implements. If any is left over, the instruction is refused by name and line.

A step need not know of undefined values: `running/marked_steps.py` has a safe default. One that knows better says
`op.moves_marks()`, reads marks with `op.marks_reader`, and gives them to its writers.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import Any, NamedTuple, Protocol

import numpy as np

from fpsim.array.containers import Array
from fpsim.errors import UnsupportedError
from fpsim.files import plain_text
from fpsim.gpu.devices import Device
from fpsim.gpu.machine.undefined import filled
from fpsim.gpu.ptx.parsing import syntax
from fpsim.gpu.ptx.parsing.syntax import TYPE_BYTES, Operand
from fpsim.gpu.ptx.passes.folding import Folding
from fpsim.gpu.ptx.running.special_registers import SPECIALS, TIMERS
from fpsim.gpu.ptx.running.threads import Threads

Step = Callable[[Threads], None]
Reader = Callable[[Threads], Array]
MarksReader = Callable[[Threads], Array | None]


class Writer(Protocol):
    def __call__(self, threads: Threads, values: Array, marks: Array | None = None, /) -> None: ...


# How a reader shows each type: predicates as booleans, integers as themselves, and floats and packed types as bits.
DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), np.dtype("u2")),
    **dict.fromkeys(("f16x2", "bf16x2", "u16x2", "s16x2", "tf32", "f32"), np.dtype("u4")),
    **dict.fromkeys(("f64", "f32x2"), np.dtype("u8")),
    "pred": np.dtype(bool),
}

DECODERS: dict[str, Callable[[Decoder], Step]] = {}


def decodes(*opcodes: str) -> Callable[[Callable[[Decoder], Step]], Callable[[Decoder], Step]]:
    """Register a function as the decoder of some opcodes. A longer name, such as "cp.async.bulk", goes first."""

    def register(decoder: Callable[[Decoder], Step]) -> Callable[[Decoder], Step]:
        DECODERS.update(dict.fromkeys(opcodes, decoder))
        return decoder

    return register


def decoder_of(instruction: syntax.Instruction) -> Callable[[Decoder], Step] | None:
    words = (instruction.opcode, *instruction.modifiers[:3])
    names = (".".join(words[:count]) for count in range(len(words), 0, -1))
    return next((DECODERS[name] for name in names if name in DECODERS), None)


def bits_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """How a register holds a type."""
    return dtype if dtype.kind == "b" else np.dtype(f"u{dtype.itemsize}")


@dataclass(frozen=True)
class Scope:
    """What the names in a function mean.

    `symbols` reads the address of each variable. A register among the `temporaries` is set and used within one basic
    block, so what it holds in inactive threads does not matter. No instruction reads one that is `unread`.
    On a device with tables, `foldings` has the approximate instructions that ptxas may work out itself, by `id`.
    """

    module: syntax.Module
    function: syntax.Function
    device: Device
    symbols: Mapping[str, Reader] = field(default_factory=dict)
    temporaries: frozenset[str] = frozenset()
    unread: frozenset[str] = frozenset()
    foldings: Mapping[int, Folding] = field(default_factory=dict)

    def register_bytes(self, name: str) -> int:
        """A predicate has one, and so has a flag that PTX cannot declare."""
        return TYPE_BYTES[self.function.registers.get(name, "pred")]


class Joinable(NamedTuple):
    """`run(threads, all_operands)` does the work of several instructions of one spelling, given each one's `operands`.

    It reads every source before it writes a result.
    """

    run: Callable[[Threads, Sequence[Any]], None]
    operands: Any


class Decoder:
    """One instruction while it is decoded. An operand is given by its position, or as a part of another."""

    def __init__(self, instruction: syntax.Instruction, scope: Scope) -> None:
        self.instruction = instruction
        self.scope = scope
        self.opcode = instruction.opcode
        self.operands = instruction.operands
        # Those not yet taken.
        self.modifiers = list(instruction.modifiers)
        self.approximated: str | None = None
        self.writes_first, self.reads_first = True, False
        # State that is kept among the registers, such as the carry flag.
        self.hidden_sources: tuple[str, ...] = ()
        self.hidden_results: tuple[str, ...] = ()
        # An undefined guard is no error where an instruction `only_computes`. It makes the results undefined.
        self.only_computes = False
        self.uses_addresses = True
        self.marked_step: Callable[[], Step | None] | None = None
        # Set where a row of like instructions is quicker to run as one.
        self.joinable: Joinable | None = None

    def refuse(self, why: str = "") -> UnsupportedError:
        """The error for an instruction that cannot be run."""
        instruction = self.instruction
        where = f"line {instruction.line} of the PTX"
        if instruction.location is not None:
            where = f"{source_line(instruction, self.scope.module)} ({where})"
        return UnsupportedError(f"unsupported instruction {instruction.spelling} at {where}{': ' if why else ''}{why}")

    def approximate(self, name: str | None = None) -> None:
        """Declare that there is no bit-exact model. If the instruction runs, `Launch.approximate` lists it."""
        self.approximated = name or self.instruction.spelling

    def moves_marks(self, build: Callable[[], Step | None] = lambda: None) -> None:
        """Declare that the step sees to its operands' marks, except those in addresses.

        Or else another step does, which runs in its place when a source has marks. `build` makes it when first needed.
        """
        self.marked_step = build

    def in_out(self) -> None:
        """Declare that the first operand is read as well as written."""
        self.reads_first = True

    def no_result(self) -> None:
        """Declare that the first operand is only read."""
        self.writes_first, self.reads_first = False, True

    # Modifiers

    def take(self, *choices: str) -> str | None:
        """Take the first modifier that is one of `choices`, if there is one."""
        found = next((modifier for modifier in self.modifiers if modifier in choices), None)
        if found is not None:
            self.modifiers.remove(found)
        return found

    def flag(self, name: str) -> bool:
        return self.take(name) is not None

    def require(self, *choices: str) -> str:
        found = self.take(*choices)
        if found is None:
            raise self.refuse(f"it needs one of .{', .'.join(choices)}")
        return found

    def type(self, *allowed: str) -> str:
        """Take the next type, which must be one of `allowed`."""
        return self.require(*allowed)

    # Operands

    def expect(self, *counts: int) -> None:
        """Refuse any other number of operands."""
        if len(self.operands) not in counts:
            raise self.refuse(f"it takes {' or '.join(map(str, counts))} operand(s), not {len(self.operands)}")

    def operand(self, which: int | Operand) -> Operand:
        """An operand, without the braces that may surround a single one."""
        if isinstance(which, int):
            if which >= len(self.operands):
                raise self.refuse("it has too few operands")
            which = self.operands[which]
        return which.items[0] if isinstance(which, syntax.Vector) and len(which.items) == 1 else which

    def items(self, which: int | Operand, count: int | None = None) -> tuple[Operand, ...]:
        """The parts of `{a, b}` or `a|b`, or else the operand alone. If `count` is given there must be so many."""
        operand = self.operand(which)
        parts = operand.items if isinstance(operand, syntax.Vector | syntax.Pair) else (operand,)
        if count is not None and len(parts) != count:
            raise self.refuse(f"an operand has {len(parts)} part(s), not {count}")
        return parts

    def constant(self, which: int | Operand) -> int | None:
        """An operand's value if it is an integer constant."""
        operand = self.operand(which)
        return operand.value if isinstance(operand, syntax.Integer) else None

    def reader(self, which: int | Operand, kind: str) -> Reader:
        """Reads an operand as an array of `DTYPES[kind]`. A wider register gives its low bits."""
        operand, dtype = self.operand(which), DTYPES[kind]
        if isinstance(operand, syntax.Register):
            return self._register_reader(operand, dtype)
        if isinstance(operand, syntax.Integer | syntax.Float):
            value = encode_constant(operand, kind).reshape(1, 1)
            return lambda threads: value
        if isinstance(operand, syntax.Special) and operand.name in TIMERS and self.instruction.in_library_wait:
            # It decides how long to sleep between polls, which is worth no note.
            return self.reader(syntax.Integer(0), kind)
        if isinstance(operand, syntax.Special) and operand.name in SPECIALS:
            special, bits = SPECIALS[operand.name], bits_dtype(dtype)
            return lambda threads: np.array(special(threads.group), ndmin=2).astype(bits).view(dtype)
        if isinstance(operand, syntax.Symbol) and operand.name in self.scope.symbols:
            address, offset = self.scope.symbols[operand.name], np.uint64(operand.offset % 2**64)
            return lambda threads: (address(threads) + offset).astype(dtype)
        if isinstance(operand, syntax.Special):
            raise self.refuse(f"fpsim does not model the special register {operand.name}")
        raise self.refuse(f"it cannot read {getattr(operand, 'name', 'such an operand')}")

    def marks_reader(self, which: int | Operand, kind: str) -> MarksReader:
        """Reads the marks of what `reader` reads, as unsigned integers of the type's width, or None for none."""
        operand = self.operand(which)
        if not isinstance(operand, syntax.Register):
            return lambda threads: None
        name, size = operand.name, DTYPES[kind].itemsize
        if self._held_as(operand, DTYPES[kind]).itemsize == size:
            return lambda threads: threads.marks_of(name) if name in threads.marks else None
        return lambda threads: None if (marks := threads.marks_of(name)) is None else marks.astype(f"u{size}")

    def writer(self, which: int | Operand, kind: str) -> Writer:
        """Writes an operand in the active threads. A wider register is extended, by the sign if `kind` has one.

        The array has two axes, and any dtype of the type's width: it is its bits that are written. With no marks
        they are defined.
        """
        operand, dtype = self.operand(which), DTYPES[kind]
        if isinstance(operand, syntax.Sink):
            return lambda threads, values, marks=None: None
        if not isinstance(operand, syntax.Register):
            raise self.refuse("its result must go to a register")
        name, held = operand.name, self._held_as(operand, dtype)
        extended = held.itemsize > dtype.itemsize
        narrow = dtype if dtype.kind == "i" else bits_dtype(dtype)
        unmasked = name in self.scope.temporaries and self.instruction.predicate is None

        def write(threads: Threads, values: Array, marks: Array | None = None) -> None:
            assert (values.ndim, values.itemsize) == (2, dtype.itemsize), self.instruction.spelling
            bits = values.view(narrow).astype(held) if extended else values.view(held)
            if marks is not None:
                assert (marks.ndim, marks.itemsize) == (2, dtype.itemsize), self.instruction.spelling
                marks = extended_marks(marks, held.itemsize, dtype.kind == "i")
            if not unmasked:
                threads.assign(name, bits, marks)
                return
            threads.registers[name] = bits
            if marks is not None or name in threads.marks:
                threads.set_marks(name, marks, keep_others=False)

        return write

    def readers(self, which: int | Operand, kind: str, count: int | None = None) -> list[Reader]:
        return [self.reader(item, kind) for item in self.items(which, count)]

    def marks_readers(self, which: int | Operand, kind: str, count: int | None = None) -> list[MarksReader]:
        return [self.marks_reader(item, kind) for item in self.items(which, count)]

    def writers(self, which: int | Operand, kind: str, count: int | None = None) -> list[Writer]:
        return [self.writer(item, kind) for item in self.items(which, count)]

    def address(self, which: int | Operand) -> Reader:
        """Reads `[base + offset]` as unsigned integers, of 32 bits if the base has no more and otherwise of 64."""
        operand = self.operand(which)
        if not isinstance(operand, syntax.Address):
            raise self.refuse("it needs an address in brackets")
        if operand.coordinates:
            raise self.refuse("its address takes no coordinates")
        base = operand.base or syntax.Integer(0)
        short = isinstance(base, syntax.Register) and TYPE_BYTES[self.scope.function.registers[base.name]] <= 4
        kind = "u32" if short else "u64"
        read = self.reader(base, kind)
        if not operand.offset:
            return read
        offset = encode_constant(syntax.Integer(operand.offset), kind)
        return lambda threads: read(threads) + offset

    def address_marks(self, which: int | Operand) -> MarksReader:
        """Reads the marks of an address, for a step that `uses_addresses` in only some of its threads."""
        names = syntax.registers_in([self.operand(which)])
        return lambda threads: threads.marks_of(names[0]) if names else None

    def computes(self, function: Callable[..., Array], result: str, *sources: str) -> Step:
        """The step `d = function(a, b, ...)`, given the type of each operand."""
        self.expect(1 + len(sources))
        self.only_computes = True
        write = self.writer(0, result)
        reads = [self.reader(position, kind) for position, kind in enumerate(sources, 1)]
        return lambda threads: write(threads, function(*[read(threads) for read in reads]))

    def _held_as(self, register: syntax.Register, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """How a register is held. It must be able to hold a `dtype`."""
        declared = self.scope.function.registers[register.name]
        held = DTYPES.get(declared)
        if held is None or held.itemsize < dtype.itemsize or (held.kind == "b") != (dtype.kind == "b"):
            raise self.refuse(f"{register.name} is a .{declared} register")
        return bits_dtype(held)

    def _register_reader(self, register: syntax.Register, dtype: np.dtype[Any]) -> Reader:
        name, held = register.name, self._held_as(register, dtype)
        unset = np.zeros((1, 1), held)
        if register.negated:
            return lambda threads: ~threads.registers.get(name, unset)
        if held == dtype:
            return lambda threads: threads.registers.get(name, unset)
        if held.itemsize == dtype.itemsize:
            return lambda threads: threads.registers.get(name, unset).view(dtype)
        low = bits_dtype(dtype)
        return lambda threads: threads.registers.get(name, unset).astype(low).view(dtype)


def extended_marks(marks: Array, size: int, signed: bool) -> Array:
    """The marks of an integer that is cut or extended to `size` bytes. Copies of a sign are as defined as it is."""
    resized = marks.astype(f"u{size}", copy=False)
    if not signed or size <= marks.itemsize:
        return resized
    return np.asarray(resized | filled(marks >> 8 * (marks.itemsize - 1), size) << 8 * marks.itemsize)


def encode_constant(constant: syntax.Integer | syntax.Float, kind: str) -> Array:
    """A constant as one element of `DTYPES[kind]`."""
    dtype = DTYPES[kind]
    floating = kind in ("f32", "f64")
    if isinstance(constant, syntax.Float):
        value = np.array([constant.bits], f"u{constant.width // 8}")
        value = value.view(f"f{value.itemsize}") if floating else value
    elif floating or kind == "pred":
        value = np.array([constant.value])
    else:
        value = np.array([constant.value % 2**64], np.uint64)
    with np.errstate(all="ignore"):
        return value.astype(f"f{dtype.itemsize}" if floating else dtype).view(dtype)


def source_line(instruction: syntax.Instruction, module: syntax.Module) -> str:
    """Where an instruction comes from, such as "sum.cu:12", or else its line of the PTX."""
    location = instruction.location or syntax.Location(module.name, instruction.line)
    return f"{_file_name(location.file)}:{location.line}"


@lru_cache(maxsize=256)
def _file_name(path: str) -> str:
    # PTX may come from Windows, but elsewhere a backslash can be part of a name.
    on_windows = PureWindowsPath(path)
    return plain_text(on_windows.name if on_windows.drive else os.path.basename(path))
