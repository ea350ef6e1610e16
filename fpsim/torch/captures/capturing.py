"""`fpsim.torch.capture`: starting and ending a recording, without losing an earlier capture of that name."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fpsim.errors import InputError
from fpsim.files import StrPath, is_special, reserved, set_aside
from fpsim.torch.captures import layout
from fpsim.torch.captures.compiling import watching
from fpsim.torch.captures.recorder import Recorder
from fpsim.torch.captures.selection import DEFAULT_MAX_BYTES, Selection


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

    An earlier capture at `path` stays if nothing is captured, and is kept under a numbered name if this run breaks off.

    Returns a context manager. Raises InputError at once if `path` is another kind of file, and when the block ends if
    the capture could not be written.
    """
    if model is not None and not isinstance(model, torch.nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    selection = Selection(steps, modules, max_bytes)
    with recording(path, model, selection) as recorder, watching(recorder):
        yield


@contextmanager
def recording(path: StrPath, model: Any, selection: Selection, *, script: bool = False) -> Iterator[Recorder]:
    """A recorder that writes to `path`, and is closed when the block ends. With `script`, it sees a whole program."""
    if is_special(path):
        raise InputError(f"cannot write {path}: a capture must be an ordinary file")
    # The block may change the working directory.
    target, process = Path(path).resolve(), os.getpid()
    with reserved(path, layout.KIND):
        earlier = set_aside(target)
        try:
            recorder = Recorder(target, model, selection, script)
        except BaseException:
            if earlier is not None:
                earlier.replace(target)
            raise
        try:
            yield recorder
        except BaseException as error:
            recorder.note_ending(error)
            raise
        finally:
            if os.getpid() == process:
                recorder.close()
                _conclude(path, recorder, _settle(target, earlier, recorder))


def _settle(target: Path, earlier: Path | None, recorder: Recorder) -> Path | None:
    """Remove the earlier capture only if the new one is finished or got as far. Return where it is, if it is kept."""
    if earlier is None:
        if not recorder.count and (recorder.stopped or recorder.failure):
            target.unlink(missing_ok=True)
        return None
    if not recorder.count:
        return earlier.replace(target)
    is_smaller = target.stat().st_size < earlier.stat().st_size
    if recorder.script and not recorder.ran_module and is_smaller:
        return earlier  # The script may have ended before its work, as for --help.
    if not _is_finished(target) and (_is_finished(earlier) or is_smaller):
        return earlier
    with target.open("r+b") as stream:
        os.fsync(stream.fileno())
    earlier.unlink()
    return None


def _is_finished(path: Path) -> bool:
    with path.open("rb") as stream:
        start = stream.read(layout.PREAMBLE.size)
    return len(start) == layout.PREAMBLE.size and bool(layout.PREAMBLE.unpack(start)[-1])


def _conclude(path: StrPath, recorder: Recorder, earlier: Path | None) -> None:
    """Tell the user of anything short of a whole capture."""
    kept = "" if earlier is None else f"; the earlier capture is kept as {earlier.name}"
    if recorder.failure:
        raise InputError(f"cannot write {path}: {recorder.failure}{kept}")
    if not recorder.count and not recorder.stopped:
        problem = f"has no operations: {'; '.join(recorder.skipped) or 'none ran'}"
        if earlier is not None:
            # A warning could be missed, and the earlier capture then audited as this run's.
            raise InputError(f"the new capture {problem}{kept}")
    elif recorder.full:
        problem = f"reached its limit of {recorder.selection.max_bytes:,} bytes, and the rest was left out{kept}"
    elif earlier is not None and recorder.count:
        problem = ("is unfinished" if recorder.stopped else "has no call of a module") + kept
    else:
        return
    warnings.warn(f"the capture {path} {problem}", stacklevel=2)
