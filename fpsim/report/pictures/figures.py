"""The figure that `plot` returns, and the style that it is built and drawn in."""

from __future__ import annotations

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_STYLE: Any = {
    # A label may come from a user's file, and must never be read as TeX.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
# Matplotlib's settings are global, so a thread that finished would take the style from one still drawing.
_drawing = threading.RLock()


@contextmanager
def styled() -> Iterator[None]:
    with _drawing, matplotlib.rc_context(_STYLE):
        yield


class Picture(Figure):
    """A figure that a notebook shows. It shows a plain one only once pyplot has been used."""

    def savefig(self, *args: Any, **options: Any) -> None:
        """Ticks are made as the figure is saved, so that needs the style too."""
        with styled():
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        stream = io.BytesIO()
        self.savefig(stream, format="png")
        return stream.getvalue()
