"""The check of tensor cores in recordings of format version 1, which is only replayed. See `tensor_cores.py`."""

from __future__ import annotations

from fpsim.array.containers import Array
from fpsim.compute.reductions import dot
from fpsim.errors import whole_number
from fpsim.ieee.formats import BINARY16, BINARY32, TF32, Format, as_format
from fpsim.verify.backends.libraries import NumPyBackend, Unavailable
from fpsim.verify.checks.cases import CheckCase, Setup, compare, recorded_device
from fpsim.verify.checks.inputs import hard_values, plain_values


def whole_tiles(case: CheckCase) -> tuple[Array, Array, Array, Format]:
    """A case's inputs, each for one instruction, and their format."""
    storage = as_format(case["storage"])
    tiles = whole_number("tiles", case["tiles"], 1, 1000)
    rows = 16
    columns = 16 if storage == BINARY16 else 8
    depth = 8 if storage == TF32 else 256 // storage.width
    tiny = storage.min_exponent // (2 if storage.exponent_bits == 8 else 1) - 1
    scale = {"ordinary": 1, "tiny": tiny, "special": 1}[case["data"]]
    a, b = (plain_values([tiles, size, depth], storage, part, scale) for part, size in enumerate((rows, columns)))
    c = plain_values([tiles, rows, columns], BINARY32, 2, 2 * scale)
    if case["data"] == "special":
        a[:, :, 0], b[:, :, 0] = (
            hard_values(x[:, :, 0].size, storage, 3 + i).reshape(tiles, -1) for i, x in enumerate((a, b))
        )
        a[:, ::4] = -0.0
        c = hard_values(c.size, BINARY32, 5).reshape(c.shape)
    return a, b, c, storage


def observe(backend: NumPyBackend, case: CheckCase) -> Array:
    raise Unavailable("this check is kept only to replay old recordings")


def judge(case: CheckCase, real: Array, setup: Setup) -> str | None:
    a, b, c, storage = whole_tiles(case)
    order, device = "tensor-core:instruction=mma", recorded_device(setup)
    result = dot(a[:, :, None], b[:, None], c, storage=storage, arithmetic=BINARY32, order=order, device=device)
    return compare(real, result.value, BINARY32)
