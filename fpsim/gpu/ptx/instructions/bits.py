"""Logic, shifts, bit fields and byte permutations. A NumPy shift by the whole width or more shifts everything out."""

from __future__ import annotations

import numpy as np

from fpsim.array.containers import Array
from fpsim.gpu.machine.raw_memory import unsigned
from fpsim.gpu.ptx.instructions.forms import BITS, INTEGERS, Computation, Spelling, form, pack, select, unpack, width_of

LOGIC: dict[str, np.ufunc] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_BYTE_COUNTS = np.array([byte.bit_count() for byte in range(256)], np.uint32)
_BYTES_REVERSED = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
# Each mode of prmt is four selectors of the general form, chosen by the two low bits of the last operand.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@form("and or xor not", "", f"pred|{BITS}")
def _logic(spelling: Spelling) -> Computation:
    ufunc = LOGIC.get(spelling.opcode, np.invert)
    return Computation(ufunc, spelling.type, spelling.types * ufunc.nin)


@form("cnot", "", BITS)
def _logical_not(spelling: Spelling) -> Computation:
    return Computation(lambda a: (a == 0).astype(a.dtype), spelling.type, spelling.types)


@form("lop3", "", "b32")
def _truth_table(spelling: Spelling) -> Computation:
    def compute(a: Array, b: Array, c: Array, table: Array) -> Array:
        result: Array = np.zeros(1, np.uint32)
        for row in range(8):
            wanted = (table >> row) & 1
            if wanted.any():
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) & -wanted
        return result

    return Computation(compute, "b32", ("b32",) * 4)


def _amount(count: Array, like: Array) -> Array:
    """A shift count, clamped to the width of `like` and in its type."""
    return np.asarray(np.minimum(count, 8 * like.itemsize), like.dtype)


def _ones(count: Array, like: Array) -> Array:
    """Masks of the `count` lowest bits, in the type of `like`."""
    return ~(~np.zeros(1, like.dtype) << _amount(count, like))


def _limited(count: Array, spelling: Spelling) -> Array:
    return np.minimum(count, 32) if "clamp" in spelling else count & 31


@form("shl", "", BITS)
@form("shr", "", f"{BITS}|{INTEGERS}")
def _shift(spelling: Spelling) -> Computation:
    shift = np.left_shift if spelling.opcode == "shl" else np.right_shift
    return Computation(lambda a, count: shift(a, _amount(count, a)), spelling.type, (spelling.type, "u32"))


@form("shf", "l|r clamp|wrap", "b32")
def _funnel_shift(spelling: Spelling) -> Computation:
    def compute(low: Array, high: Array, count: Array) -> Array:
        count = _limited(count, spelling)
        right = 32 - count if "l" in spelling else count
        return np.asarray((low >> right) | (high << (32 - right)))

    return Computation(compute, "b32", ("b32", "b32", "u32"))


def _extend(field: Array, length: Array) -> Array:
    """The `length` low bits, extended as the type says. No bits give zero."""
    spare = 8 * field.itemsize - _amount(length, field)
    return np.asarray((field << spare) >> spare)


@form("bfe", "", "u32|u64|s32|s64")
def _extract(spelling: Spelling) -> Computation:
    def compute(a: Array, start: Array, length: Array) -> Array:
        return _extend(a >> _amount(start & 0xFF, a), length & 0xFF)

    return Computation(compute, spelling.type, (spelling.type, "u32", "u32"))


@form("szext", "clamp|wrap", "u32|s32")
def _extend_low_bits(spelling: Spelling) -> Computation:
    return Computation(lambda a, length: _extend(a, _limited(length, spelling)), spelling.type, (spelling.type, "u32"))


@form("bfi", "", "b32|b64")
def _insert(spelling: Spelling) -> Computation:
    def compute(field: Array, base: Array, start: Array, length: Array) -> Array:
        start = _amount(start & 0xFF, base)
        mask = _ones(length & 0xFF, base) << start
        return np.asarray((base & ~mask) | ((field << start) & mask))

    return Computation(compute, spelling.type, (spelling.type, spelling.type, "u32", "u32"))


@form("bmsk", "clamp|wrap", "b32")
def _mask(spelling: Spelling) -> Computation:
    def compute(start: Array, length: Array) -> Array:
        return _ones(_limited(length, spelling), start) << _limited(start, spelling)

    return Computation(compute, "b32", ("u32", "u32"))


def _population(a: Array) -> Array:
    return np.asarray(sum(_BYTE_COUNTS[byte] for byte in unpack(a, a.itemsize)))


def _bit_length(a: Array) -> Array:
    if a.itemsize == 8:
        low, high = unpack(a, 2)
        return select(high != 0, _bit_length(high) + 32, _bit_length(low))
    return np.asarray(np.frexp(a.astype(np.float64))[1], np.uint32)


@form("popc", "", "b32|b64")
def _count_ones(spelling: Spelling) -> Computation:
    return Computation(_population, "u32", spelling.types)


@form("clz", "", "b32|b64")
def _count_leading_zeros(spelling: Spelling) -> Computation:
    width = width_of(spelling.type)
    return Computation(lambda a: width - _bit_length(a), "u32", spelling.types)


@form("bfind", "shiftamt?", "u32|u64|s32|s64")
def _find_highest(spelling: Spelling) -> Computation:
    """The place of the highest bit that is not a sign bit, or all ones if there is none."""
    width = width_of(spelling.type)

    def compute(a: Array) -> Array:
        length = _bit_length(unsigned(np.maximum(a, ~a)) if a.dtype.kind == "i" else a)
        return select(length == 0, length - 1, width - length) if "shiftamt" in spelling else length - 1

    return Computation(compute, "u32", spelling.types)


@form("fns", "", "b32")
def _find_nth(spelling: Spelling) -> Computation:
    """The place of the nth set bit, counted from `base` upward, or for a negative n downward. All ones for none."""

    def compute(mask: Array, base: Array, n: Array) -> Array:
        base = base & 31
        wanted = np.maximum(unsigned(np.abs(n)), 1)
        found = np.full(1, -1, np.int32)
        seen = np.zeros(1, np.int32)
        for distance in range(32):
            place = base + np.sign(n) * distance
            is_set = mask >> unsigned(place) & 1 != 0
            seen = seen + is_set
            found = select(is_set & (seen == wanted), place, found)
        return found

    return Computation(compute, "s32", ("b32", "s32", "s32"))


@form("brev", "", "b32|b64")
def _reverse(spelling: Spelling) -> Computation:
    def compute(a: Array) -> Array:
        return pack(*(_BYTES_REVERSED[byte] for byte in reversed(unpack(a, a.itemsize))))

    return Computation(compute, spelling.type, spelling.types)


def _pick_byte(source: Array, selector: Array) -> Array:
    """The byte that a selector's three low bits name. Its fourth bit asks for copies of that byte's sign."""
    byte = (source >> ((selector & 7) * 8)).astype(np.int8)
    return byte >> ((selector >> 3 & 1) * 7).astype(np.int8)


def _permute_alike(a: Array, b: Array, selectors: int) -> Array:
    """The usual case, in which all threads have the same selectors."""
    result: Array = np.zeros(1, np.uint32)
    for place in range(4):
        selector = selectors >> 4 * place
        at_top = (b if selector & 4 else a) << 8 * (3 - selector % 4)
        byte = (at_top >> 31) * 0xFF if selector & 8 else at_top >> 24
        result = result | byte << 8 * place
    return result


@form("prmt", f"{'|'.join(_PERMUTATIONS)}?", "b32")
def _permute(spelling: Spelling) -> Computation:
    mode = spelling.choice(_PERMUTATIONS)

    def compute(a: Array, b: Array, selectors: Array) -> Array:
        if mode:
            selectors = np.array(mode, np.uint32)[selectors & 3]
        if selectors.size == 1:
            return _permute_alike(a, b, selectors.item())
        source = pack(a, b)
        return pack(*(_pick_byte(source, selectors >> (4 * place)) for place in range(4)))

    return Computation(compute, "b32", ("b32",) * 3)
