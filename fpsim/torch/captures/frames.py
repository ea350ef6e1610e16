"""The Python calls that the running thread is inside. They tell what PyTorch's hooks do not."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType


def running_frames() -> Iterator[FrameType]:
    """The caller's frame, and then each one further out."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
