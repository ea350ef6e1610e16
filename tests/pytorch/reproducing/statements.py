"""The sums and products of the reproducible mode, stated plainly in Python's integers and fractions.

A number is a Fraction, and `bits` is the precision: 24 for float32 and 53 for float64.
"""

import math
from fractions import Fraction

TWO = Fraction(2)
LEAST_EXPONENT = {24: -126, 53: -1022}


def exponent(x):
    """floor(log2 |x|), or something very low for zero."""
    if not x:
        return -(10**6)
    e = abs(x).numerator.bit_length() - abs(x).denominator.bit_length()
    return e - (abs(x) < TWO**e)


def nearest(x, bits):
    """The nearest float, flushed. Python's `round` takes ties to even."""
    unit = TWO ** (max(exponent(Fraction(x)), LEAST_EXPONENT[bits]) - bits + 1)
    rounded = round(x / unit) * unit
    return rounded if abs(rounded) > TWO ** LEAST_EXPONENT[bits] else Fraction(0)


def halving(terms, bits):
    terms = [*terms, *[0] * (2 ** (len(terms) - 1).bit_length() - len(terms))]
    while len(terms) > 1:
        half = len(terms) // 2
        terms = [nearest(a + b, bits) for a, b in zip(terms[:half], terms[half:], strict=True)]
    return terms[0]


def scan(terms, bits):
    step = 1
    while step < len(terms):
        terms = [x if i < step else nearest(x + terms[i - step], bits) for i, x in enumerate(terms)]
        step *= 2
    return terms


def scattered(start, terms, bits):
    """One destination: on a grid 37 bits below the largest term, and in float64 once more for what that missed."""
    total = 0
    for _ in range(1 if bits == 24 else 2):
        unit = TWO ** max(exponent(max(map(abs, terms), default=0)) - 37, LEAST_EXPONENT[bits])
        whole = [round(x / unit) for x in terms]
        total = nearest(total + nearest(sum(whole) * unit, bits), bits)
        terms = [nearest(x - q * unit, bits) for x, q in zip(terms, whole, strict=True)]
    return nearest(start + total, bits)


def top_exponent(row, bits):
    return max(exponent(max(map(abs, row))), LEAST_EXPONENT[bits] + 26)


def unit_by_norm(row, bits):
    scale = TWO ** (6 - top_exponent(row, bits))
    squares = sum(round(nearest((x * scale) ** 2, bits)) for x in row) + 544
    return 1 / scale / TWO ** min((52 - exponent(nearest(squares, bits))) // 2, 19)


def unit_by_sum(row, bits):
    return TWO ** max(exponent(Fraction(halving([abs(x) for x in row], bits))) - 25, LEAST_EXPONENT[bits] + 1)


def slices(row, count, unit_of, bits):
    """Pairs of integers and their unit."""
    found = []
    for _ in range(count):
        unit = unit_of(row, bits)
        found.append(([round(x / unit) for x in row], unit))
        halves = [q * unit / 2 for q in found[-1][0]]
        row = [nearest(nearest(x - half, bits) - half, bits) for x, half in zip(row, halves, strict=True)]
    return found


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def of_slices(left, right, bits):
    total = 0
    for place in reversed(range(len(left))):
        for (a, a_unit), (b, b_unit) in zip(left[: place + 1], reversed(right[: place + 1]), strict=True):
            total = nearest(total + nearest(nearest(dot(a, b), bits) * a_unit * b_unit, bits), bits)
    return total


def coarse_square(q):
    square = math.floor(nearest(q * q / 2**32, 24))
    dropped = max(square.bit_length() - 8, 0)
    return square >> dropped << dropped


def needs_refining(row, column):
    (a, _), (b, _) = (slices(x, 1, unit_by_norm, 24)[0] for x in (row, column))
    has_finer_grids = min(top_exponent(row, 24), top_exponent(column, 24)) > -100
    a, b = ([Fraction(q, 2 if len(row) < 64 else 1) for q in x] for x in (a, b))
    small_terms = dot(map(coarse_square, a), map(coarse_square, b)) < 2**23
    return has_finer_grids and small_terms and abs(nearest(dot(a, b), 24)) < 2**44


def product(row, column, bits):
    """One output. More than 1,024 terms go in equal runs."""
    if len(row) > 1024:
        length = math.ceil(len(row) / math.ceil(len(row) / 1024))
        runs = [slice(start, start + length) for start in range(0, len(row), length)]
        return halving([product(row[run], column[run], bits) for run in runs], bits)
    count = 3 if bits == 53 or needs_refining(row, column) else 1
    return of_slices(slices(row, count, unit_by_norm, bits), slices(column, count, unit_by_norm, bits), bits)


def weighted_sum(weights, values, bits):
    """One query's outputs, from a row of values for each key."""
    count, tops = 2 if bits == 24 else 3, [TWO ** top_exponent(key, bits) for key in values]
    left = slices([nearest(w * top, bits) for w, top in zip(weights, tops, strict=True)], count, unit_by_sum, bits)
    outputs = []
    for column in zip(*values, strict=True):
        rest, right = [x / top / 2 for x, top in zip(column, tops, strict=True)], []
        for unit in (TWO ** (-26 * n) for n in range(1, count + 1)):
            right.append(([round(x / unit) for x in rest], unit))
            rest = [x - q * unit for x, q in zip(rest, right[-1][0], strict=True)]
        outputs.append(2 * of_slices(left, right, bits))
    return outputs
