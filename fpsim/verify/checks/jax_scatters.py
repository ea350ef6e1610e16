"""`fpsim.jax.deterministic` on a real device: it must give the bits that its definition does, on every run.

On a GPU it is also timed, against plain JAX and against XLA's own flag. Judging needs no JAX.
"""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.errors import whole_number
from fpsim.ieee.formats import BINARY32, Format, as_format
from fpsim.verify.backends.libraries import NumPyBackend, Unavailable
from fpsim.verify.checks.cases import CheckCase, Remark, Setup, check_count, choice, compare
from fpsim.verify.checks.inputs import plain_values, rounded

_OPS = ("add", "set", "pooling")
_WIDTH, _ROWS, _WINDOW, _RUNS = 4, 13, 3, 5
_TIMED_WIDTH, _TIMED_ROWS = 64, 512
# The ways that are timed, with the options of each for XLA.
_WAYS = {"plain": {}, "deterministic": {}, "--xla_gpu_deterministic_ops": {"xla_gpu_deterministic_ops": True}}


def _cases(device: str, terms: int, *kinds: tuple[str, str]) -> list[CheckCase]:
    return [{"device": device, "op": op, "format": fmt, "terms": terms} for op, fmt in kinds]


_SUMS = [("add", fmt) for fmt in ("binary32", "bfloat16", "binary16")]
GPU_ENTRIES = {"deterministic scatters on a GPU": _cases("gpu", 20_011, *_SUMS, ("set", "binary32"))}
GPU_ENTRIES["deterministic pooling on a GPU"] = _cases("gpu", 1001, ("pooling", "binary32"))
CPU_ENTRIES = {"deterministic scatters on the CPU": _cases("cpu", 1001, *_SUMS[:2])}
TIMING_ENTRIES = {"its speed, against XLA's flag": [{"device": "gpu", "terms": 8192}]}


def _device(backend: NumPyBackend, case: CheckCase) -> Any:
    try:
        return backend.xp.devices(case["device"])[0]
    except RuntimeError:
        raise Unavailable(f"JAX finds no {case['device'].upper()}") from None


def _inputs(case: CheckCase) -> tuple[Format, Array, Array, Array]:
    """The format, each term's row, the terms, and the values that a pooling chooses among."""
    fmt, count = as_format(case["format"]), whole_number("terms", case["terms"], _WINDOW, 2**16)
    terms, values = (plain_values([count, _WIDTH], fmt, part) for part in range(2))
    return fmt, np.arange(count) ** 2 % _ROWS, terms, values


def observe(backend: NumPyBackend, case: CheckCase) -> Array:
    """The results of several runs."""
    from fpsim.jax import deterministic

    jax, device = backend.xp, _device(backend, case)
    fmt, rows, *floats = _inputs(case)

    def pooled(x: Any) -> Any:
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (_WINDOW, 1), (1, 1), "VALID")

    def function(rows: Any, terms: Any, x: Any) -> Any:
        if case["op"] == "pooling":
            return jax.vjp(pooled, x)[1](terms[: 1 - _WINDOW])[0]
        return getattr(jax.numpy.zeros((_ROWS, _WIDTH), terms.dtype).at[rows], case["op"])(terms)

    given = jax.device_put((rows, *(x.astype(fmt.name.replace("binary", "float")) for x in floats)), device)
    run = deterministic(function)
    return np.array([np.asarray(run(*given), np.float32) for _ in range(_RUNS)])


def _sum(terms: Array, fmt: Format) -> float:
    """Each term on a grid 38 bits below the top of the largest, and their exact sum rounded once."""
    unit = math.ldexp(1, math.frexp(float(np.abs(terms).max(initial=0)))[1] - 38)
    return float(rounded(np.array(math.fsum(np.rint(terms.astype(np.float64) / unit)) * unit), fmt))


def defined(case: CheckCase) -> Array:
    """What the definition gives, an element at a time."""
    fmt, rows, terms, x = _inputs(case)
    op = choice(case, "op", _OPS)
    result = np.zeros(x.shape if op == "pooling" else (_ROWS, _WIDTH), np.float32)
    for column in range(_WIDTH):
        if op == "pooling":
            windows = np.lib.stride_tricks.sliding_window_view(x[:, column], _WINDOW)
            rows = np.arange(len(windows)) + windows.argmax(axis=1)
        for row in np.unique(rows):
            own = terms[np.flatnonzero(rows == row), column]
            result[row, column] = own[-1] if op == "set" else _sum(own, fmt)
    return result


def judge(case: CheckCase, real: Array, setup: Setup) -> str | None:
    return compare(real, np.tile(defined(case).ravel(), _RUNS), BINARY32)


def observe_timings(backend: NumPyBackend, case: CheckCase) -> Array:
    """For each way, the least seconds for the gradient of an embedding and a layer, and its distinct results."""
    from fpsim.jax import deterministic

    jax, device = backend.xp, _device(backend, case)
    shapes = [_TIMED_ROWS, _TIMED_WIDTH], [_TIMED_WIDTH, _TIMED_WIDTH]
    weights = [plain_values(shape, BINARY32, part, -1) for part, shape in enumerate(shapes)]
    given = jax.device_put((weights, np.arange(case["terms"]) ** 2 % _TIMED_ROWS), device)
    scales = np.linspace(1, 2, case["terms"], dtype=np.float32)[:, None]
    gradient = jax.grad(lambda weights, rows: jax.numpy.tanh(weights[0][rows] * scales @ weights[1]).sum())
    found = []
    for way, options in _WAYS.items():
        run = (deterministic if way == "deterministic" else jax.jit)(gradient, compiler_options=options)
        seconds, results = [], set()
        for _ in range(1 + _RUNS):
            start = time.perf_counter()
            result = jax.block_until_ready(run(*given))
            seconds.append(time.perf_counter() - start)
            results.add(b"".join(np.asarray(each).tobytes() for each in result))
        found.append([min(seconds), len(results)])
    return np.array(found, np.float64)


def judge_timings(case: CheckCase, real: Array, setup: Setup) -> str | None:
    """No time fails the check. Only a result that varies does."""
    check_count(real, 2 * len(_WAYS))
    found = dict(zip(_WAYS, real.reshape(-1, 2), strict=True))
    text = "; ".join(f"{way}: {1000 * seconds:.3g} ms, {count:.0f} distinct" for way, (seconds, count) in found.items())
    return Remark(text) if found["deterministic"][1] == 1 else f"the results vary from run to run ({text})"
