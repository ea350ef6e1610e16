"""Check and write the NumPy file that --output names."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fpsim import files
from fpsim.array.containers import Array
from fpsim.cli.shared.inputs import OptionValues
from fpsim.errors import InputError


def is_archive(path: str) -> bool:
    return path.lower().endswith(".npz")


def check_output(given: OptionValues, inputs: Sequence[str], suffixes: Sequence[str] = (".npy",)) -> None:
    """Refuse an --output that cannot be saved, or that would replace one of the `inputs` or a mask, before any work."""
    if (path := given.get("output")) is None:
        return
    if Path(path).suffix.lower() not in (*suffixes, ""):
        formats = " or ".join(suffixes)
        raise InputError(f"--output writes NumPy's {formats} format, and {path} is named as something else")
    masks = filter(None, (given.get("mask"), given.get("add_mask")))
    files.check_writable(path, files.NPZ if is_archive(path) else files.NPY, [*inputs, *masks])


def save_array(path: str, values: Array) -> None:
    with files.replacing(path, files.NPY) as stream:
        np.save(stream, values)


def save_archive(path: str, arrays: dict[str, Array]) -> None:
    # Not numpy.savez, which has its own use for an array named `file`.
    with files.replacing(path, files.NPZ) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values)
