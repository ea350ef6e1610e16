"""The capture that a new one is about to replace. It is kept until the new one has proved to be as good."""

from __future__ import annotations

import os
from pathlib import Path

from fpsim.torch.captures import layout


def _is_finished(path: Path) -> bool:
    with path.open("rb") as stream:
        start = stream.read(layout.PREAMBLE.size)
    return len(start) == layout.PREAMBLE.size and bool(layout.PREAMBLE.unpack(start)[-1])


def remove_if_superseded(earlier: Path, new: Path) -> bool:
    """Remove the earlier capture if the new one is finished, or if neither is and the new one got as far."""
    if not _is_finished(new) and (_is_finished(earlier) or new.stat().st_size < earlier.stat().st_size):
        return False
    with new.open("r+b") as stream:
        os.fsync(stream.fileno())
    earlier.unlink()
    return True
