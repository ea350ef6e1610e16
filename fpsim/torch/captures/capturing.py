"""`fpsim.torch.capture`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fpsim.errors import InputError
from fpsim.files import StrPath, reserved
from fpsim.torch.captures.recorder import Recorder
from fpsim.torch.captures.selection import DEFAULT_MAX_BYTES, select


@contextmanager
def capture(
    path: StrPath,
    model: Any = None,
    *,
    steps: int | Iterable[int] | None = None,
    modules: str | Iterable[str] | None = None,
    max_bytes: int = DEFAULT_MAX_BYTES,
) -> Iterator[None]:
    """Save each PyTorch operation that the block runs, with its inputs, outputs and module, for `audit`.

    Modules are named as in `model.named_modules()`, and by default the model is the first one called. `steps` is how
    many steps to keep, or which ones, from 0. `modules` keeps those that match a name or a pattern such as
    `"layers.*.attention"`, with all that is inside them. Recording stops at `max_bytes`. The file says what was left
    out, and opens even if the block fails or the process is killed.
    """
    if model is not None and not isinstance(model, torch.nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    selection = select(steps, modules, max_bytes)
    with reserved(path):
        recorder = Recorder(path, model, selection)
        try:
            with recorder.places.following(), recorder:
                yield
        except BaseException as error:
            recorder.close(_how_it_stopped(error))
            raise
        recorder.close()


def _how_it_stopped(error: BaseException) -> str:
    """Only the class of an error is kept, since its message may hold paths or data."""
    if not isinstance(error, SystemExit):
        return f"the run raised {type(error).__name__}"
    return "the run exited with a failure" if error.code else ""
