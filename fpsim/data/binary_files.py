"""Binary array files: .npy, .npz, safetensors and raw. A header is checked against the file before it is trusted."""

from __future__ import annotations

import io
import json
import math
import tempfile
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from fpsim import limits
from fpsim.array.containers import Array, from_bits, item_bytes, pieces
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Layout, Source
from fpsim.data.read_options import ReadOptions
from fpsim.errors import InputError, first_line, quoted
from fpsim.ieee.formats import BINARY16, BINARY32, BINARY64, TF32, Format, as_format

PICKLE = (
    "it is a pickle, which can run code when loaded, so fpsim never loads one; "
    'export the numbers with numpy.save("x.npy", x), or x.detach().cpu().float().numpy() for a tensor'
)
# NumPy's own limit, beyond which parsing a header is not safe.
_LONGEST_NPY_HEADER = 10_000
_SAFETENSORS_FLOATS = {
    "F64": "binary64",
    "F32": "binary32",
    "F16": "binary16",
    "BF16": "bfloat16",
    "F8_E4M3": "e4m3",
    "F8_E5M2": "e5m2",
    "F8_E4M3FNUZ": "e4m3fnuz",
    "F8_E5M2FNUZ": "e5m2fnuz",
}
_SAFETENSORS_INTEGERS = {"BOOL": "?", **{f"{k}{8 * b}": f"<{k.lower()}{b}" for k in "IU" for b in (1, 2, 4, 8)}}


def choose_key(names: Iterable[str], key: str | None) -> str:
    """The array that `--key` names, or the only one."""
    names = list(names)
    listed = ", ".join(quoted(name) for name in names[:8]) + (", ..." if len(names) > 8 else "")
    if key in names or (key is None and len(names) == 1):
        return names[0] if key is None else key
    if not names:
        raise InputError("it holds no arrays")
    cause = f"it holds {len(names)} arrays" if key is None else f"it has no array {quoted(key)}"
    raise InputError(f"{cause}; pick one with --key: {listed}")


def _read_array(stream: IO[bytes], dtype: Any, shape: tuple[int, ...], available: int, order: Any = "C") -> Array:
    if len(shape) > 32 or not all(type(size) is int and 0 <= size <= limits.ELEMENTS for size in shape):
        raise InputError(f"its header claims the shape {quoted(shape)}; the limit is {limits.ELEMENTS:,} elements")
    count = math.prod(shape)
    limits.check("elements in its header", math.prod(size or 1 for size in shape), limits.ELEMENTS)
    size = count * np.dtype(dtype).itemsize
    if size > available:
        raise InputError(f"it is cut short: its header calls for {size:,} bytes of data, and it has {available:,}")
    data = np.empty(size, dtype=np.uint8)
    for piece in pieces(size, 2**22):
        part = stream.read(piece.stop - piece.start)
        if len(part) < piece.stop - piece.start:
            raise InputError("it is cut short")
        data[piece] = np.frombuffer(part, dtype=np.uint8)
    return np.asarray(data.view(dtype).reshape(shape, order=order))


def _from_patterns(patterns: Array, fmt: Format) -> Source:
    if fmt in (BINARY16, BINARY32, BINARY64, TF32):
        return replace(as_source(patterns.view(f"<f{patterns.itemsize}")), private=True)
    if patterns.size and int(patterns.max()) >> fmt.width:
        raise InputError(f"it holds patterns wider than the {fmt.width} bits of {fmt}")
    values = from_bits(patterns, fmt)
    return Source(values, fmt, Layout.of(patterns), private=True)


def read_raw(stream: IO[bytes], size: int, spec: str) -> Source:
    """Little-endian values with no header. `spec` is FORMAT or FORMAT@ROWSxCOLUMNS."""
    name, _, dimensions = spec.partition("@")
    fmt = as_format(name)
    count, extra = divmod(size, item_bytes(fmt))
    if extra:
        raise InputError(f"its {size:,} bytes are not a whole number of {fmt} values, at {item_bytes(fmt)} bytes each")
    sizes = dimensions.lower().split("x") if dimensions else [str(count)]
    if not all(s.isascii() and s.isdigit() and len(s) < 20 for s in sizes) or math.prod(map(int, sizes)) != count:
        raise InputError(f"it holds {count:,} {fmt} values, which is not the shape {quoted(dimensions)}")
    return _from_patterns(_read_array(stream, f"<u{item_bytes(fmt)}", tuple(map(int, sizes)), size), fmt)


def _npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype."""
    major, _ = np.lib.format.read_magic(stream)
    length = int.from_bytes(stream.read(2 if major == 1 else 4), "little")
    if major not in (1, 2, 3) or length > _LONGEST_NPY_HEADER:
        raise ValueError
    # ml_dtypes saves e5m2 as a one-byte float, which NumPy itself cannot load, so it is renamed to an anonymous byte.
    header = stream.read(length).replace(b"f1'", b"V1'")
    return np.lib.format.read_array_header_2_0(io.BytesIO(length.to_bytes(4, "little") + header))


def read_npy(stream: IO[bytes], size: int, options: ReadOptions) -> Source:
    """One array in NumPy's format."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            shape, fortran, dtype = _npy_header(stream)
    except (ValueError, TypeError, SyntaxError, LookupError, tokenize.TokenError, RecursionError, MemoryError):
        raise InputError("its .npy header is damaged") from None
    if dtype.hasobject:
        raise InputError(PICKLE)
    if dtype.names or dtype.subdtype or dtype.kind in "US" or not dtype.itemsize:
        raise InputError(f"it holds records or text ({quoted(str(dtype))}); save one numeric array")
    array = _read_array(stream, dtype, shape, size - stream.tell(), "F" if fortran else "C")
    if size > stream.tell():
        raise InputError(f"it has {size - stream.tell():,} bytes after its array; save several arrays with numpy.savez")
    if dtype.kind != "V" and options.raw is None:
        return replace(as_source(array), private=True)
    # NumPy saves bfloat16 and the 8-bit types as anonymous bytes.
    if options.raw is None or item_bytes(fmt := as_format(options.raw)) != dtype.itemsize:
        example = {1: "e4m3 or --raw e5m2", 2: "bfloat16", 4: "binary32"}.get(dtype.itemsize, "binary64")
        raise InputError(f"it holds {dtype.itemsize}-byte values of no stated format; name it, as in --raw {example}")
    return _from_patterns(
        array.view(f"{dtype.byteorder.replace('|', '<')}u{dtype.itemsize}").astype(f"<u{dtype.itemsize}"), fmt
    )


def read_npz(stream: IO[bytes], options: ReadOptions) -> Source:
    """One array from a zip of .npy files."""
    try:
        with zipfile.ZipFile(stream) as archive:
            names = archive.namelist()
            if any(name.endswith(".pkl") for name in names):
                raise InputError(PICKLE)
            if "[Content_Types].xml" in names or "mimetype" in names:
                raise InputError("it is a spreadsheet or document; save the sheet as CSV")
            name = choose_key((name[:-4] for name in names if name.endswith(".npy")), options.key) + ".npy"
            with archive.open(name) as member:
                return read_npy(member, archive.getinfo(name).file_size, options)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError):
        raise InputError("it is a damaged or encrypted zip archive") from None


def read_safetensors(stream: IO[bytes], size: int, options: ReadOptions) -> Source:
    """One tensor from a safetensors file. The others are not loaded."""
    import safetensors

    if isinstance(stream, io.BytesIO):  # A pipe's contents, and the library takes only a path.
        with tempfile.TemporaryDirectory() as folder, Path(folder, "piped").open("w+b") as copy:
            copy.write(stream.getbuffer())
            copy.seek(0)
            return read_safetensors(copy, size, options)
    try:
        with safetensors.safe_open(stream.name, "numpy", backend="pread") as tensors:
            key = choose_key(tensors.offset_keys(), options.key)
            tensor = tensors.get_slice(key)
            dtype, shape = tensor.get_dtype(), tuple(tensor.get_shape())
    except safetensors.SafetensorError as error:
        raise InputError(f"it is a damaged or cut-short safetensors file ({first_line(error)})") from None
    if dtype not in _SAFETENSORS_INTEGERS and dtype not in _SAFETENSORS_FLOATS:
        raise InputError(f"its dtype {quoted(dtype)} is not one that fpsim reads")
    fmt = as_format(_SAFETENSORS_FLOATS[dtype]) if dtype in _SAFETENSORS_FLOATS else None
    # The library has checked the file, but its `get_tensor` cannot give NumPy an 8-bit float. So take the bit patterns.
    header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
    stream.seek(header[key]["data_offsets"][0], io.SEEK_CUR)
    array = _read_array(stream, _SAFETENSORS_INTEGERS[dtype] if fmt is None else f"<u{item_bytes(fmt)}", shape, size)
    return as_source(array) if fmt is None else _from_patterns(array, fmt)
