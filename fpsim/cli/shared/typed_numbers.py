"""Numbers typed on the command line where a file could stand, as in `fpsim reduce 1e8 1 -1e8`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from fpsim.errors import InputError, quoted
from fpsim.ieee.literals import match_literal


class TypedNumbers(str):
    """The text of one input. It takes a path's place, and is read as a file with that text would be."""


def _numbers(word: str) -> list[str]:
    """The numbers that a word lists, or none if it has anything else."""
    if re.fullmatch(r"[-+]?\d{1,3}(,\d{3})+(\.\d*)?", word):
        raise InputError(f"{quoted(word)} could be one number or several; drop the commas, or write a list in brackets")
    parts = re.findall(r"[^\s,\[\]]+", word)
    return parts if all(map(match_literal, parts)) else []


def _as_list(numbers: Sequence[str]) -> TypedNumbers:
    return TypedNumbers(f"[{', '.join(numbers)}]")


def gathered(words: Sequence[str]) -> list[str]:
    """A path or TypedNumbers for each input. A file whose name is a number stays a file.

    Lone numbers make one input together. A list in one word, such as 1,2,3 or "[[1, 2], [3, 4]]", is an input itself.
    """
    if all(map(os.path.exists, words)):
        return list(words)
    listed = [_numbers(word) for word in words]
    others = [word for word, numbers in zip(words, listed, strict=True) if len(numbers) != 1]
    if not others and sum(word.count("[") for word in words) < 2:
        return [_as_list([number for (number,) in listed])]
    if others and len(words) - len(others) > 1:
        if not listed[words.index(others[0])] and not os.path.exists(others[0]):
            raise InputError(f"{quoted(others[0])} is neither a number nor a file; put only spaces between numbers")
        raise InputError(f"{quoted(others[0])} is not one number; beside other inputs, write a list as one word: 1,2,3")
    return [
        word if not numbers or os.path.exists(word) else TypedNumbers(word) if "[" in word else _as_list(numbers)
        for word, numbers in zip(words, listed, strict=True)
    ]
