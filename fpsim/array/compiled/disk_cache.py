"""Numba's cache of compiled loops, made safe to lose. It only saves time, so no fault in it may cost a result.

Numba trusts its files: one that is cut short raises, and damaged machine code is run as it is. A failed write raises
too, after the loop has been compiled.
"""

from __future__ import annotations

import hashlib
import pickle
from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.serialize import dumps


class _CheckedFiles:
    """Numba's index and data files. Each entry holds its own key and a checksum, and is used only if both are right."""

    def __init__(self, files: Any) -> None:
        self._files = files
        self.flush = files.flush

    def save(self, key: Any, data: Any) -> None:
        entry = dumps((key, data))
        self._files.save(key, (hashlib.sha256(entry).digest(), entry))

    def load(self, key: Any) -> Any:
        checksum, entry = self._files.load(key) or (None, b"")
        if checksum != hashlib.sha256(entry).digest():
            return None
        saved_key, data = pickle.loads(entry)
        return data if saved_key == key else None


class DiskCache(FunctionCache):  # type: ignore[misc]
    """A loop that cannot be loaded is compiled again, and then replaces the damaged files."""

    def __init__(self, loop: Any) -> None:
        super().__init__(loop)
        self._cache_file: Any = _CheckedFiles(self._cache_file)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # A damaged pickle can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # Saving reads the index too.
            super().save_overload(signature, compiled)
