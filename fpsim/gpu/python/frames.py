"""Find a running kernel's frames on the Python stack."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import FrameType

# Frames in `fpsim/gpu` belong to the simulator, and any others to the kernel.
_OWN_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep


def kernel_frame() -> FrameType:
    """The innermost frame of the user's kernel."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame = frame.f_back
    return frame


def kernel_frames(innermost: FrameType) -> Iterator[FrameType]:
    """The kernel's frames, from one of them out to the engine."""
    frame: FrameType | None = innermost
    while frame is not None and not frame.f_code.co_filename.startswith(_OWN_FILES):
        yield frame
        frame = frame.f_back


def kernel_line() -> str:
    """Where the kernel is, as file:line."""
    frame = kernel_frame()
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
