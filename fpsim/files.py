"""Reading and writing files safely, for every part of fpsim.

`replacing` writes a file whole or not at all, and never over a file of another `Kind`. `reserved` locks a file that a
run reads and writes back. `decode_text` turns a user's file into text. Each failure is a one-line `InputError`.
"""

from __future__ import annotations

import codecs
import itertools
import os
import re
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from fpsim.errors import InputError

StrPath = str | os.PathLike[str]
# File systems allow names of 255 bytes, and a helper file adds some to the name of the file that it serves.
_LONGEST_NAME = 200
# Windows refuses to replace a file while another reader or writer has it open, which is seldom for long.
_REPLACE_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0) if sys.platform == "win32" else ()
# Every kind of file says what it is within this many bytes.
_HEAD_BYTES = 4096


class Kind(NamedTuple):
    """A kind of file that fpsim writes: what a message calls it, and a pattern that its first bytes match."""

    name: str
    start: bytes


NPY = Kind("a .npy file", rb"\x93NUMPY")
NPZ = Kind("a .npz file", rb"(?s)PK\x05\x06|PK\x03\x04.{26}.*?\.npy")


def json_kind(kind: str) -> Kind:
    """The kind of the files that `read_versioned` reads."""
    return Kind(f"a saved {kind}", rb'(?s)\s*\{.*"kind"\s*:\s*"%s"' % kind.encode())


def plain_text(text: str) -> str:
    """Text with each control character as its escape, so that it stays one line of text in any kind of file."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turn an OSError in the block into the one-line error "cannot ACTION: why"."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot {action}: {error.strerror or error}") from None


def check_writable(path: StrPath, kind: Kind, inputs: Iterable[StrPath] = ()) -> None:
    """Refuse a destination that cannot work or must not be lost, before any time is spent on its contents.

    A file that is there already must be empty or of this `kind`, and not one of the command's own `inputs`.
    """
    target = Path(path)
    with reporting(f"write {path}"):
        if target.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if not target.parent.is_dir():
            raise InputError(f"cannot write {path}: the folder {target.parent} does not exist")
        if not is_special(path) and not os.access(target.resolve().parent, os.W_OK):
            raise InputError(f"cannot write {path}: its folder is read-only")
        if not target.is_file():
            return
        if not os.access(target, os.W_OK):
            raise InputError(f"cannot write {path}: it is read-only")
        if any(os.path.exists(each) and target.samefile(each) for each in inputs):
            raise InputError(f"cannot write {path}: it is also an input; choose another name")
        with target.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
    if head and not re.match(kind.start, head):
        raise InputError(f"{path} exists and is not {kind.name}; choose another name or remove it")


def is_special(path: StrPath) -> bool:
    """Whether it is a device or a pipe, such as /dev/stdout."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _beside(target: Path, suffix: str) -> Path:
    """A hidden file in the same folder, named after `target`."""
    encoded = os.fsencode(target.name)
    name = target.name if len(encoded) <= _LONGEST_NAME else f"{target.name[:40]}{zlib.crc32(encoded):08x}"
    return target.with_name(f".{name}.{suffix}")


def _put_in_place(draft: Path, target: Path) -> None:
    with suppress(FileNotFoundError):
        draft.chmod(target.stat().st_mode)
    for pause in _REPLACE_PAUSES:
        with suppress(PermissionError):
            draft.replace(target)
            return
        time.sleep(pause)
    draft.replace(target)


@contextmanager
def replacing(path: StrPath, kind: Kind) -> Iterator[IO[bytes]]:
    """A binary stream whose contents take the place of `path` only if the block finishes.

    Each writer has a draft of its own, so of several at once the last to finish leaves its whole file.
    """
    check_writable(path, kind)
    with reporting(f"write {path}"):
        if is_special(path):
            # A device or a pipe must be written through: renaming over it would destroy it.
            with open(path, "wb") as stream:
                yield stream
            return
        target = Path(path).resolve()
        draft = _beside(target, f"{os.urandom(8).hex()}.tmp")
        try:
            with draft.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            _put_in_place(draft, target)
        finally:
            with suppress(OSError):
                draft.unlink()


@contextmanager
def reserved(path: StrPath, kind: Kind) -> Iterator[None]:
    """Keep `path` for one run that reads it and writes it back. A second is refused, since it would undo the first."""
    check_writable(path, kind)
    if is_special(path):
        yield
        return
    import filelock

    lock_file = _beside(Path(path).resolve(), "lock")
    lock = filelock.FileLock(lock_file, blocking=False, thread_local=False)
    with reporting(f"lock {path} with {lock_file.name}"):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"another run is writing {path}; wait for it to finish, or choose another name") from None
    try:
        yield
    finally:
        # Removing the file is safe only while it is locked, and a forked child does not hold its parent's lock.
        if lock.is_locked:
            with suppress(OSError):
                lock_file.unlink()
            lock.release()


def set_aside(path: Path) -> Path | None:
    """Rename a file to the first free name of PATH.1, PATH.2 and so on, and return that. An empty one stays."""
    if not path.is_file() or not path.stat().st_size:
        return None
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    with reporting(f"rename the earlier {path}"):
        return path.rename(next(name for name in names if not os.path.lexists(name)))


def write_text(path: StrPath, text: str, kind: Kind) -> None:
    """Save `text` as UTF-8."""
    with replacing(path, kind) as stream:
        stream.write(text.encode())


def read_bytes(path: StrPath, limit: int) -> bytes:
    """The contents of a file of at most `limit` bytes."""
    too_long = InputError(f"{path} is longer than the limit of {limit:,} bytes for this kind of file")
    with reporting(f"read {path}"), open(path, "rb") as stream:
        if os.fstat(stream.fileno()).st_size > limit:
            raise too_long
        data = stream.read(limit + 1)
    if len(data) > limit:
        raise too_long
    return data


def decode_text(data: bytes) -> str:
    """A user's file as text, whether it was saved as UTF-8, UTF-16 with a BOM, Windows-1252 or Mac Roman.

    Anything else, UTF-16 with no BOM included, keeps its control characters, by which the caller refuses it.
    """
    import ftfy

    try:
        # Left on a file with one stray byte, UTF-8's BOM would become three letters before the first number.
        return ftfy.guess_bytes(data.removeprefix(codecs.BOM_UTF8))[0].lstrip("\ufeff")
    except UnicodeDecodeError:
        raise InputError("it starts as UTF-16 text does, but is damaged or cut short") from None


def read_text(path: StrPath, limit: int) -> str:
    """The text in a user's file of at most `limit` bytes."""
    data = read_bytes(path, limit)
    try:
        return decode_text(data)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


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
