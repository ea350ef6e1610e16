"""numpy.einsum, as sums and batched matrix products taken from left to right."""

from __future__ import annotations

import math
import string
from typing import Any

import numpy as np

from fpsim.errors import InputError, quoted


def einsum(subscripts: str, *operands: Any) -> Any:
    """Each operand is multiplied into the product of those before it. An axis is summed as soon as it can be."""
    inputs, output = _labels(subscripts, [operand.ndim for operand in operands])
    total, labels = _diagonals(operands[0], inputs[0])
    for i in range(1, len(operands)):
        needed = output + "".join(inputs[i + 1 :])
        total, labels = _contract(total, labels, *_diagonals(operands[i], inputs[i]), needed)
    total, labels = _summed(total, labels, output)
    return _ordered(total, labels, output)


def _labels(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """A letter for each axis of each operand and of the result, with spare letters in place of `...`."""
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    inputs = left.split(",")
    problem = InputError(f"einsum: {quoted(subscripts)} does not fit operands with {ranks} axes")
    if len(inputs) != len(ranks):
        raise problem
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    hidden = [rank - len(text) + len("...") if "..." in text else 0 for text, rank in zip(inputs, ranks, strict=True)]
    batch = spare[: max(hidden)]
    inputs = [text.replace("...", batch[len(batch) - count :]) for text, count in zip(inputs, hidden, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    output = output.replace("...", batch)
    if [len(text) for text in inputs] != ranks or len(set(output) & set("".join(inputs))) != len(output):
        raise problem
    return inputs, output


def _diagonals(x: Any, labels: str) -> tuple[Any, str]:
    """An operand in which no letter stands twice."""
    for letter in dict.fromkeys(labels):
        while labels.count(letter) > 1:
            first = labels.index(letter)
            x = np.diagonal(x, 0, first, labels.index(letter, first + 1))
            labels = labels.replace(letter, "", 2) + letter
    return x, labels


def _summed(x: Any, labels: str, needed: str) -> tuple[Any, str]:
    axes = tuple(axis for axis, letter in enumerate(labels) if letter not in needed)
    return x.sum(axes) if axes else x, "".join(letter for letter in labels if letter in needed)


def _ordered(x: Any, labels: str, wanted: str) -> Any:
    return x.transpose([labels.index(letter) for letter in wanted])


def _contract(a: Any, left: str, b: Any, right: str, needed: str) -> tuple[Any, str]:
    """The product of two operands, summed over the letters that are not needed later."""
    a, left = _summed(a, left, needed + right)
    b, right = _summed(b, right, needed + left)
    batch = "".join(letter for letter in left if letter in right and letter in needed)
    inner = "".join(letter for letter in left if letter in right and letter not in needed)
    rows = "".join(letter for letter in left if letter not in right)
    columns = "".join(letter for letter in right if letter not in left)
    a = _ordered(a, left, batch + rows + inner)
    b = _ordered(b, right, batch + inner + columns)
    row_shape = a.shape[len(batch) : len(batch + rows)]
    inner_shape = a.shape[len(batch + rows) :]
    column_shape = b.shape[len(batch + inner) :]
    if inner_shape != b.shape[len(batch) : len(batch + inner)]:
        raise InputError(f"einsum: the operands differ in the length of {inner}")
    a = a.reshape((*a.shape[: len(batch)], math.prod(row_shape), math.prod(inner_shape)))
    b = b.reshape((*b.shape[: len(batch)], math.prod(inner_shape), math.prod(column_shape)))
    product = a @ b if inner else a * b
    return product.reshape(product.shape[:-2] + row_shape + column_shape), batch + rows + columns
