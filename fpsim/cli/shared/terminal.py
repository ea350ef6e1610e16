"""Print a report or its JSON, and show progress. There is no colour, so NO_COLOR has nothing to turn off."""

from __future__ import annotations

import json
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fpsim.printing import printable

_QUIET_SECONDS = 0.5
_BAR = "{desc} [{bar:30}] {percentage:3.0f}%, {remaining} left"


def show(as_json: bool, document: Callable[[], dict[str, Any]], text: Callable[[], str]) -> None:
    """Print one form of a report. Only that one is worked out."""
    # Not click.echo, which would write UTF-8 to a terminal that is set to ASCII.
    print(json.dumps(document(), allow_nan=False) if as_json else printable(text()), flush=True)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], Any] | None]:
    """A callback for the share that is done, or None off a terminal. Its bar appears after a while, and is erased."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    # Its own lock is one for processes, which may start a helper process. Only this one draws.
    tqdm.set_lock(threading.RLock())
    with tqdm(total=1, desc=printable(label)[:40], bar_format=_BAR, delay=_QUIET_SECONDS, leave=False) as bar:
        yield lambda done: bar.update(done - bar.n)
