"""`plot`: pick the picture for a result, and save it. The other files here need Matplotlib, and load on use."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fpsim import files
from fpsim.errors import InputError, UnsupportedError
from fpsim.printing import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KINDS = {
    ".png": files.Kind("a PNG picture", rb"\x89PNG"),
    ".svg": files.Kind("an SVG picture", rb"(?s).*<svg"),
    ".pdf": files.Kind("a PDF file", rb"%PDF"),
}


def check_plot(path: files.StrPath | None) -> None:
    """Refuse a picture that cannot be made, before any time is spent on its data."""
    if path is not None:
        if Path(path).suffix.lower() not in _KINDS:
            raise InputError(f"a plot's file name must end in {', '.join(_KINDS)}, and {path} does not")
        files.check_writable(path, _KINDS[Path(path).suffix.lower()])
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError:
        raise UnsupportedError("plots need Matplotlib (the plot extra): pip install matplotlib") from None


def _draw(figure: Figure, subjects: list[Any]) -> None:
    from fpsim.report.pictures import errors, layer_gaps, number_lines, steps, studies, timelines

    first = subjects[0]
    # By name, since an Audit's class needs PyTorch.
    kind = type(first).__name__
    if any(type(subject) is not type(first) for subject in subjects):
        raise UnsupportedError("the things in one plot must be of one kind")
    if kind == "Result" and first.value.ndim:
        kind = "Array"
    elif kind == "Result" and len(subjects) == 1 and first.schedule is not None:
        kind = "GpuSum"
    several: dict[str, Any] = {
        "Explanation": number_lines.number_lines,
        "Ensemble": errors.histograms,
        "Result": errors.error_paths,
        "Array": errors.error_maps,
        "Steps": steps.sum_steps,
    }
    single: dict[str, Any] = {
        "Launch": lambda figure, run: timelines.timeline(figure, run.schedule),
        "GpuSum": timelines.gpu_sum,
        "Schedule": timelines.timeline,
        "Sweep": studies.growth,
        "Training": studies.divergence,
        "Audit": layer_gaps.growing_gap,
    }
    if kind in several:
        several[kind](figure, subjects)
    elif kind in single and len(subjects) == 1:
        single[kind](figure, first)
    else:
        raise UnsupportedError(f"there is no picture of {'several of ' * (kind in single)}{kind}")


def plot(subject: Any, path: files.StrPath | None = None) -> Figure:
    """A Matplotlib figure of an Explanation, Result, Ensemble, Launch, Schedule, Sweep, Training or Audit.

    The first three may be lists. With `path`, it is also saved as PNG, SVG or PDF.

    `subject` may also be the `steps` of a Result. Returns the Figure, which a notebook shows. Raises InputError for any
    other subject, or without the `plot` extra.
    """
    check_plot(path)
    from matplotlib.text import Text

    from fpsim.report.pictures.figures import Picture, styled

    subjects = list(subject) if isinstance(subject, list | tuple) and subject else [subject]
    with styled():
        figure = Picture(figsize=(8, 4.5), layout="constrained")
        _draw(figure, subjects)
        for label in figure.findobj(Text):
            # A control character has no glyph, and makes an SVG file malformed.
            label.set_text(printable(label.get_text()))
        if path is not None:
            suffix = Path(path).suffix.lower()
            with files.replacing(path, _KINDS[suffix]) as stream:
                figure.savefig(stream, format=suffix[1:], dpi=150)
    return figure
