"""The operations whose CUDA kernel is known from its source, and is simulated in place of the general program.

Each takes the operation's arguments by their names in its schema, and gives its outputs as plain arrays. One that
raises `UnsupportedError` leaves the call to the program.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from fpsim.array.containers import Array
from fpsim.array.rounding.operations import operate
from fpsim.errors import UnsupportedError
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format
from fpsim.orders.libraries.aten.layer_norm import normalised, statistics
from fpsim.orders.libraries.aten.order import TorchOrder
from fpsim.orders.libraries.base import LibraryCall
from fpsim.torch.simulation.arrays import OpSimulation, source_of

ORDER = TorchOrder()
# Embedding's backward takes up to this many indices a warp's chunk at a time. It sorts more, and sums short runs.
UNSORTED_INDICES = 3072
CHUNK_INDICES = 32
RUN_LENGTH = 10

Arguments = dict[str, Any]
Kernel = Callable[[OpSimulation, Arguments], list[Array]]


def _call(run: OpSimulation, x: torch.Tensor, widens: bool = False) -> tuple[LibraryCall, Array]:
    """The call of a kernel whose first input is x, and x's values."""
    source, settings = source_of(x), run.settings
    result = settings.arithmetic.format if widens else settings.storage
    call = LibraryCall(Arithmetic(result), settings.storage, result, settings.device, layout=source.layout)
    return call, source.values


def _by_name(name: str, call: LibraryCall, x: Array, **options: Any) -> list[Array]:
    kernel = ORDER.kernel(name)
    assert kernel is not None
    return [kernel(call, x, **options)]


def _softmax(name: str, run: OpSimulation, given: Arguments) -> list[Array]:
    return _by_name(name, *_call(run, given["self"], given["half_to_float"]), axis=given["dim"])


def _cumsum(run: OpSimulation, given: Arguments) -> list[Array]:
    x = given["self"]
    if given["dtype"] not in (None, x.dtype):
        raise UnsupportedError("a cumsum into another type")
    return _by_name("cumsum", *_call(run, x), axis=given["dim"])


def _variance(name: str, run: OpSimulation, given: Arguments) -> list[Array]:
    x = given["self"]
    if "correction" not in given or not x.ndim or not x.numel():
        raise UnsupportedError("an old overload, or nothing to reduce")
    ddof = 1 if given["correction"] is None else given["correction"]
    return _by_name(name, *_call(run, x), axis=tuple(given["dim"] or range(x.ndim)), ddof=ddof)


def _layer_norm(run: OpSimulation, given: Arguments) -> list[Array]:
    if not given["input"].numel():
        raise UnsupportedError("nothing to normalise")
    call, x = _call(run, given["input"].reshape(-1, math.prod(given["normalized_shape"])))
    weight, bias = (
        None if given[name] is None else source_of(given[name]).values.ravel() for name in ("weight", "bias")
    )
    launch = ORDER.launch("layer_norm", call)
    mean, scale = statistics(launch, x, given["eps"])
    return [normalised(launch, x, mean, scale, weight, bias), mean, scale]


def _sums_by_key(keys: Array, rows: Array) -> tuple[Array, Array]:
    """The distinct keys, and the sum of each one's rows, added in order."""
    distinct, at = np.unique(keys, return_inverse=True)
    sums = np.zeros((len(distinct), rows.shape[1]), rows.dtype)
    np.add.at(sums, at, rows)
    return distinct, sums


def _add_by_chunks(table: Array, indices: Array, rows: Array, fmt: Format) -> None:
    """Each chunk sums its duplicates, rounds, and adds into the gradient in the gradient's type."""
    for first in range(0, len(indices), CHUNK_INDICES):
        chunk = slice(first, first + CHUNK_INDICES)
        targets, sums = _sums_by_key(indices[chunk], rows[chunk])
        rounded = operate("convert", (sums,), Arithmetic(fmt))
        table[targets] = operate("add", (table[targets], rounded), Arithmetic(fmt))


def _add_by_runs(table: Array, indices: Array, rows: Array) -> None:
    """The rows are sorted by index. Each index sums its rows in runs, and then the runs."""
    by_index = np.argsort(indices, kind="stable")
    indices = indices[by_index]
    starts_run = (np.arange(len(indices)) - np.searchsorted(indices, indices)) % RUN_LENGTH == 0
    _, run_sums = _sums_by_key(np.cumsum(starts_run), rows[by_index])
    targets, sums = _sums_by_key(indices[starts_run], run_sums)
    table[targets] = sums


def _embedding_backward(run: OpSimulation, given: Arguments) -> list[Array]:
    """No atomics, so the seed has no part in it."""
    if given["scale_grad_by_freq"] or not given["grad_output"].numel():
        raise UnsupportedError("gradients scaled by frequency, or none")
    indices = given["indices"].numpy().ravel()
    rows = source_of(given["grad_output"]).values.reshape(len(indices), -1)
    table = np.zeros((given["num_weights"], rows.shape[1]), rows.dtype)
    if len(indices) <= UNSORTED_INDICES:
        _add_by_chunks(table, indices, rows, run.settings.storage)
    else:
        _add_by_runs(table, indices, rows)
    if given["padding_idx"] >= 0:
        table[given["padding_idx"]] = 0
    return [table]


KERNELS: dict[str, Kernel] = {
    "_softmax": partial(_softmax, "softmax"),
    "_log_softmax": partial(_softmax, "log_softmax"),
    "cumsum": _cumsum,
    "var": partial(_variance, "var"),
    "std": partial(_variance, "std"),
    "native_layer_norm": _layer_norm,
    "embedding_dense_backward": _embedding_backward,
}
