"""Write a file whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fpsim.errors import InputError

StrPath = str | os.PathLike[str]


def check_writable(path: StrPath) -> None:
    """Refuse a destination that cannot work, before any time is spent on its contents."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {target.parent} does not exist")


@contextmanager
def replacing(path: StrPath) -> Iterator[IO[bytes]]:
    """A binary stream whose contents take the place of `path` only if the block finishes."""
    check_writable(path)
    try:
        if Path(path).exists() and not Path(path).is_file():
            # A device or a pipe must be written through: renaming over it would destroy it.
            with open(path, "wb") as stream:
                yield stream
            return
        target = Path(path).resolve()
        draft = target.with_name(f".{target.name[:100]}.{os.getpid()}.tmp")
        try:
            with draft.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            with suppress(OSError):
                draft.unlink()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def write_text(path: StrPath, text: str) -> None:
    """Save `text` as UTF-8."""
    with replacing(path) as stream:
        stream.write(text.encode())


def read_bytes(path: StrPath, limit: int) -> bytes:
    """The contents of a file of at most `limit` bytes."""
    too_long = InputError(f"{path} is longer than the limit of {limit:,} bytes for this kind of file")
    try:
        with open(path, "rb") as stream:
            if os.fstat(stream.fileno()).st_size > limit:
                raise too_long
            data = stream.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    if len(data) > limit:
        raise too_long
    return data


def read_versioned(path: StrPath, kind: str, newest: int, limit: int) -> dict[str, object]:
    """A JSON file that fpsim saved, after checking its `kind` and its `version`."""
    import json

    data = read_bytes(path, limit)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        raise InputError(f"{path} is not a saved {kind}: it is not valid JSON") from None
    if not isinstance(document, dict) or document.get("kind") != kind:
        raise InputError(f'{path} is not a saved {kind}: it has no "kind": "{kind}"')
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is not a saved {kind}: it has no format version")
    if version > newest:
        raise InputError(f"{path} has format version {version}, and this fpsim reads up to {newest}: upgrade it")
    return document
