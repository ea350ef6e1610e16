"""Write a file whole or not at all, never over one of another kind, and keep two updates of one file apart."""

from __future__ import annotations

import errno
import os
import re
import sys
import threading
import time
import warnings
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
# A POSIX lock belongs to a whole process, so its threads are kept apart by a record of (process, lock file).
_held: set[tuple[int, Path]] = set()
_held_guard = threading.Lock()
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


def check_writable(path: StrPath, kind: Kind, inputs: Iterable[StrPath] = ()) -> None:
    """Refuse a destination that cannot work or must not be lost, before any time is spent on its contents.

    A file that is there already must be empty or of this `kind`, and not one of the command's own `inputs`.
    """
    target = Path(path)
    try:
        if target.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if not target.parent.is_dir():
            raise InputError(f"cannot write {path}: the folder {target.parent} does not exist")
        if not _is_special(path) and not os.access(target.resolve().parent, os.W_OK):
            raise InputError(f"cannot write {path}: its folder is read-only")
        if not target.is_file():
            return
        if not os.access(target, os.W_OK):
            raise InputError(f"cannot write {path}: it is read-only")
        if any(os.path.exists(each) and target.samefile(each) for each in inputs):
            raise InputError(f"cannot write {path}: it is also an input; choose another name")
        with target.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    if head and not re.match(kind.start, head):
        raise InputError(f"{path} exists and is not {kind.name}; choose another name or remove it")


def _is_special(path: StrPath) -> bool:
    """Whether it is a device or a pipe."""
    return Path(path).exists() and not Path(path).is_file()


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
    try:
        if _is_special(path):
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
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def _try_lock(descriptor: int) -> bool:
    """Lock an open file unless another process has. The system unlocks it when this process ends, however it ends."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Not flock, which forked workers would inherit, and hold after their parent was killed.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        warnings.warn(f"this file system has no locks ({error.strerror}): let one run at a time use it", stacklevel=2)
    return True


def _acquire(lock: Path) -> int | None:
    """The descriptor of a lock file that is now ours, or None if it is another's."""
    while (os.getpid(), lock) not in _held:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
        if not _try_lock(descriptor):
            os.close(descriptor)
            break
        # Its last holder may have removed the file since we opened it, and a lock on that one keeps nobody out.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), lock.stat()):
                _held.add((os.getpid(), lock))
                return descriptor
        os.close(descriptor)
    return None


def _release(lock: Path, descriptor: int) -> None:
    _held.discard((os.getpid(), lock))
    # POSIX must remove the file while it is still locked. Windows can remove it only when nobody has it open.
    if sys.platform == "win32":
        os.close(descriptor)
    with suppress(OSError):
        lock.unlink()
    if sys.platform != "win32":
        os.close(descriptor)


@contextmanager
def reserved(path: StrPath, kind: Kind) -> Iterator[None]:
    """Keep `path` for one run that reads it and writes it back. A second is refused, since it would undo the first."""
    check_writable(path, kind)
    if _is_special(path):
        yield
        return
    lock = _beside(Path(path).resolve(), "lock")
    try:
        with _held_guard:
            descriptor = _acquire(lock)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error} for its lock, {lock.name}") from None
    if descriptor is None:
        raise InputError(f"another run is writing {path}; wait for it to finish, or choose another name")
    try:
        yield
    finally:
        with _held_guard:
            _release(lock, descriptor)


def write_text(path: StrPath, text: str, kind: Kind) -> None:
    """Save `text` as UTF-8."""
    with replacing(path, kind) as stream:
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
