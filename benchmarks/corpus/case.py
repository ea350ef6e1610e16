"""One computation, with results that are right and results that are wrong."""

import importlib.util
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

import fpsim

HAS_TORCH = importlib.util.find_spec("torch") is not None
TORCH_DTYPES = {"binary32": "float32", "bfloat16": "bfloat16", "binary16": "float16"}


@dataclass
class Case:
    """Results by the name of their implementation, before the last rounding into the format.

    `narrowed` is a correct implementation that is given a function with which to round its products' factors.
    """

    op: object
    inputs: tuple
    options: dict
    correct: dict
    bugs: dict
    narrowed: object = field(default=None)


def pytorch(draw, function, *inputs):
    """The result of PyTorch's CPU kernel in the case's own dtype. `function` is given the module first."""
    if not HAS_TORCH:
        return {}
    import torch

    dtype = getattr(torch, TORCH_DTYPES[draw.format])
    return {"PyTorch": function(torch, *(torch.tensor(x).to(dtype) for x in inputs)).float().numpy()}


def simulated(draw, orders, op, *inputs, **options):
    """fpsim's own results with a binary32 accumulator, for those of `orders` that model this case."""
    results = {}
    formats = {"arithmetic": "binary32", "storage": draw.format, "result_format": "binary32"}
    for order in orders:
        with suppress(fpsim.UnsupportedError):
            results[f"fpsim {order}"] = fpsim.evaluate(op, *inputs, order=order, **formats, **options).value
    return results


def chain(terms):
    """The sum along the last axis, as a plain loop adds it."""
    return np.cumsum(terms, axis=-1)[..., -1]


def lanes(terms, count=8):
    """The sum along the last axis, as a vectorised loop adds it."""
    return chain(np.stack([chain(terms[..., lane::count]) for lane in range(min(count, terms.shape[-1]))], axis=-1))


def adders(draw):
    """Ways to sum float32 terms along the last axis."""
    return {
        "NumPy": lambda terms: np.ascontiguousarray(terms).sum(axis=-1),
        "loop": chain,
        "backward loop": lambda terms: chain(terms[..., ::-1]),
        "shuffled loop": lambda terms: chain(terms[..., draw.random.permutation(terms.shape[-1])]),
        "8 lanes": lanes,
    }


def welford(x):
    """The mean and the sum of squared deviations along the last axis, in one pass."""
    mean = np.zeros(x.shape[:-1], np.float32)
    squares = np.zeros_like(mean)
    for count, value in enumerate(np.moveaxis(x, -1, 0), start=1):
        step = value - mean
        mean = mean + step / np.float32(count)
        squares = squares + step * (value - mean)
    return mean, squares
