"""Print a report or its JSON, and show progress. There is no colour, so NO_COLOR has nothing to turn off."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from fpsim.printing import printable

_BAR = 30
_QUIET_SECONDS = 0.5


def show(as_json: bool, document: Callable[[], dict[str, Any]], text: Callable[[], str]) -> None:
    """Print one form of a report. Only that one is worked out."""
    # Not click.echo, which would write UTF-8 to a terminal that is set to ASCII.
    print(json.dumps(document(), allow_nan=False) if as_json else printable(text()), flush=True)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None] | None]:
    """A callback that draws a bar on a terminal once a run has taken a while, and erases it afterwards."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    started = time.monotonic()
    shown = ""

    def update(done: float) -> None:
        nonlocal shown
        line = f"{printable(label)[:40]} [{'#' * int(done * _BAR):<{_BAR}}] {done:4.0%}"
        if line != shown and time.monotonic() - started > _QUIET_SECONDS:
            shown = line
            click.echo(f"\r{line}", err=True, nl=False)

    try:
        yield update
    finally:
        if shown:
            click.echo(f"\r{' ' * len(shown)}\r", err=True, nl=False)
