"""Contraction: the multiplications and additions that ptxas joins into one fused multiply-add.

PTX leaves this open wherever `mul`, `add` and `sub` state no rounding, and the choice changes the bits. The rule
here is the one that ptxas's machine code shows:

- A product fuses when every use of it is an addition or subtraction in its own basic block, of the same type and with
  the same `.ftz`. Copies and negations in between do not matter.
- Where both operands are such products, the first fuses. A product added to itself does not.
- `div.full` and `div.approx` end in a multiplication by a reciprocal, which fuses like any other.

So `mul.f32 p, a, b; sub.f32 d, c, p;` becomes `neg.f32 t, a; fma.rn.f32 d, t, b, c;`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate

from fpsim.gpu.ptx.dataflow import Flow, reads, writes
from fpsim.gpu.ptx.syntax import TYPE_BYTES, Function, Instruction, Operand, Register

_FLOAT_TYPES = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f64")
_APPROXIMATE = ("full", "approx")


@dataclass(eq=False)
class _Product:
    """The result of the instruction at `index`. `copies` are the moves and negations of it."""

    index: int
    fusable: bool = True
    copies: list[int] = field(default_factory=list)
    additions: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class _Term:
    """A product as a register holds it."""

    product: _Product
    negated: bool = False


@dataclass(frozen=True)
class Fusion:
    """An addition's operand `side`, 1 or 2, is the product made at index `product`, perhaps `negated`."""

    product: int
    side: int
    negated: bool


def contract(function: Function) -> Function:
    """`function` with ptxas's fused multiply-adds written out."""
    fusions, unused = find_fusions(function)
    return _Rewriter(function).rewritten(fusions, unused) if fusions else function


def find_fusions(function: Function) -> tuple[dict[int, Fusion], set[int]]:
    """The additions that fuse, by index, and the instructions whose results are then no longer needed."""
    fusions: dict[int, Fusion] = {}
    unused: set[int] = set()
    if not any(map(_multiplies, function.body)):
        return fusions, unused
    flow = Flow(function)
    for block in flow.blocks:
        products, terms = _follow_products(function.body, block, flow)
        for (index, side), term in terms.items():
            if term.product.fusable and index not in fusions:
                fusions[index] = Fusion(term.product.index, side, term.negated)
        for product in products:
            if product.additions and all(
                i in fusions and fusions[i].product == product.index for i in product.additions
            ):
                unused.update([product.index, *product.copies] if product.fusable else [])
    return fusions, unused


def _follow_products(
    body: tuple[Instruction, ...], block: range, flow: Flow
) -> tuple[list[_Product], dict[tuple[int, int], _Term]]:
    """The products made in a block, and each that is an operand of an addition, by that one's index and side."""
    products = []
    terms: dict[tuple[int, int], _Term] = {}
    held: dict[str, _Term] = {}
    for index in block:
        instruction = body[index]
        operands = [held.get(x.name) if isinstance(x, Register) else None for x in instruction.operands]
        result = None
        if _copies(instruction) and (term := operands[1]):
            term.product.copies.append(index)
            result = _Term(term.product, term.negated != (instruction.opcode == "neg"))
        elif _adds(instruction):
            used = {side: term for side in (1, 2) if (term := operands[side])}
            doubled = len(used) == 2 and used[1].product is used[2].product
            for side, term in used.items():
                term.product.additions.append(index)
                term.product.fusable &= not doubled and _kind(body[term.product.index]) == _kind(instruction)
                terms[index, side] = term
        else:
            for name in held.keys() & reads(instruction):
                held[name].product.fusable = False
        if _multiplies(instruction):
            products.append(_Product(index))
            result = _Term(products[-1])
        for name in writes(instruction):
            earlier = held.pop(name, None)
            if earlier and instruction.predicate:  # The threads that skip the instruction keep the product.
                earlier.product.fusable = False
            if result:
                held[name] = result
    for name, term in held.items():
        if term.product.fusable and term.product.additions and flow.is_read_after(block, name):
            term.product.fusable = False
    return products, terms


def _is_plain(instruction: Instruction, sources: int, *allowed: str) -> bool:
    """Whether it is on floats, writes one register from `sources` operands, and has only `allowed` modifiers."""
    *modifiers, kind = instruction.modifiers or ("",)
    shaped = len(instruction.operands) == sources + 1 and isinstance(instruction.operands[0], Register)
    return shaped and kind in _FLOAT_TYPES and set(modifiers) <= set(allowed)


def _multiplies(instruction: Instruction) -> bool:
    if instruction.predicate:
        return False
    if instruction.opcode == "div":
        return any(way in instruction.modifiers and _is_plain(instruction, 2, way, "ftz") for way in _APPROXIMATE)
    return instruction.opcode == "mul" and _is_plain(instruction, 2, "ftz")


def _adds(instruction: Instruction) -> bool:
    return instruction.opcode in ("add", "sub") and _is_plain(instruction, 2, "ftz", "sat")


def _copies(instruction: Instruction) -> bool:
    if instruction.predicate:
        return False
    if instruction.opcode == "mov":
        return len(instruction.operands) == 2 and isinstance(instruction.operands[0], Register)
    return instruction.opcode == "neg" and _is_plain(instruction, 1, "ftz")


def _kind(instruction: Instruction) -> tuple[str, bool]:
    return instruction.modifiers[-1], "ftz" in instruction.modifiers


class _Rewriter:
    """Writes a function's fusions with ordinary instructions and new registers."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._registers = dict(function.registers)
        self._factors: dict[int, list[Operand]] = {}
        self._last_write = {name: index for index, item in enumerate(function.body) for name in writes(item)}

    def rewritten(self, fusions: dict[int, Fusion], unused: set[int]) -> Function:
        fused_products = {fusion.product for fusion in fusions.values()}
        groups = []
        for index, instruction in enumerate(self._function.body):
            group = list(self._keep_factors(index, instruction)) if index in fused_products else []
            if index in fusions:
                group.extend(self._fused(instruction, fusions[index]))
            elif index not in unused:
                group.append(instruction)
            groups.append(group)
        starts = [0, *accumulate(map(len, groups))]
        labels = {name: starts[index] for name, index in self._function.labels.items()}
        body = tuple(instruction for group in groups for instruction in group)
        return replace(self._function, body=body, labels=labels, registers=self._registers)

    def _new_register(self, kind: str) -> Register:
        name = f"%fused#{len(self._registers)}"
        self._registers[name] = f"b{8 * TYPE_BYTES[kind]}"
        return Register(name)

    def _keep_factors(self, index: int, product: Instruction) -> Iterator[Instruction]:
        """Put a product's two factors where its additions will still find them."""
        kind = product.modifiers[-1]
        factors = self._factors[index] = list(product.operands[1:])
        for side, factor in enumerate(product.operands[1:]):
            if product.opcode == "div":
                factors[side] = self._new_register(kind)
                modifiers = (("dividend", "reciprocal")[side], *product.modifiers)
                yield replace(product, modifiers=modifiers, operands=(factors[side], *product.operands[1:]))
            elif isinstance(factor, Register) and self._last_write.get(factor.name, -1) >= index:
                factors[side] = copy = self._new_register(kind)
                yield replace(product, opcode="mov", modifiers=(self._registers[copy.name],), operands=(copy, factor))

    def _fused(self, addition: Instruction, fusion: Fusion) -> Iterator[Instruction]:
        kind = addition.modifiers[-1]
        subtracts = addition.opcode == "sub"
        sources = [*self._factors[fusion.product], addition.operands[3 - fusion.side]]
        negate_product = fusion.negated != (subtracts and fusion.side == 2)
        negate_addend = subtracts and fusion.side == 1
        for position, negate in ((0, negate_product), (2, negate_addend)):
            if negate:
                negative = self._new_register(kind)
                yield replace(addition, opcode="neg", modifiers=(kind,), operands=(negative, sources[position]))
                sources[position] = negative
        operands = (addition.operands[0], *sources)
        yield replace(addition, opcode="fma", modifiers=("rn", *addition.modifiers), operands=operands)
