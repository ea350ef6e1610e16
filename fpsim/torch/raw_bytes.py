"""The memory of a CPU tensor or storage as bytes. Going through `numpy()` would forbid resizing it for good."""

from __future__ import annotations

import ctypes
from functools import lru_cache
from typing import Any


@lru_cache(2**8)
def _buffer_type(count: int) -> Any:
    return ctypes.c_char * count


def bytes_at(owner: Any, count: int) -> memoryview:
    """So many bytes from the start of a tensor or a storage, which they keep alive."""
    buffer = _buffer_type(count).from_address(owner.data_ptr())
    buffer.owner = owner
    return memoryview(buffer).cast("B")
