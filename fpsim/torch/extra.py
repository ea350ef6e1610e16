"""The one line that a missing PyTorch gets."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fpsim.errors import InputError

MISSING = "this needs PyTorch: run pip install '.[torch]' in the clone of fpsim"


@contextmanager
def needing_torch() -> Iterator[None]:
    """Surround imports that lead to `torch`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "torch":
            raise
        raise InputError(MISSING) from None
