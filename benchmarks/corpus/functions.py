"""Cases of functions that a user might write."""

import math

import numpy as np

import fpsim
from benchmarks.corpus.case import Case, adders, pytorch
from benchmarks.corpus.layers import online_sum


def gelu(x):
    return 0.5 * x * (1 + fpsim.array.erf(x / math.sqrt(2)))


def swiglu(gate, x):
    return gate / (1 + np.exp(-gate)) * x


def log_sum_exp(x):
    top = x.max(axis=-1, keepdims=True)
    return np.log(np.exp(x - top).sum(axis=-1)) + top[:, 0]


def leaky_layer(x, weight):
    y = x @ weight.T
    return np.where(y > 0, y, 0.01 * y)


def library(function, x):
    """A function of Python's math module, as a float32 library would give it."""
    return np.vectorize(function)(x.astype(np.float64)).astype(np.float32)


def gelu_case(draw, _):
    x = draw.rows("hidden", 2)
    root_half = np.float32(math.sqrt(0.5))
    correct = {
        "erf": x * (1 + library(math.erf, x * root_half)) / 2,
        "erfc": x * library(math.erfc, -x * root_half) / 2,
        "expanded": x / 2 + x / 2 * library(math.erf, x * root_half),
    }
    correct |= pytorch(draw, lambda torch, x: torch.nn.functional.gelu(x), x)
    bugs = {
        "tanh approximation": x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
        "sigmoid approximation": x / (1 + np.exp(-1.702 * x)),
        "wrong divisor": x * (1 + library(math.erf, x / 2)) / 2,
    }
    return Case(gelu, (x,), {}, correct, bugs)


def swiglu_case(draw, _):
    gate, x = np.split(draw.rows("hidden", 4), 2)
    correct = {
        "NumPy": swiglu(gate, x),
        "reciprocal": gate * x * (1 / (1 + np.exp(-gate))),
        "exp2": gate * (1 / (1 + np.exp2(gate * np.float32(-math.log2(math.e))))) * x,
        "float64": swiglu(gate.astype(np.float64), x),
    }
    bugs = {"swapped inputs": swiglu(x, gate), "off by one": swiglu(gate, np.roll(x, 1, axis=-1))}
    return Case(swiglu, (gate, x), {}, correct, bugs)


def log_sum_exp_case(draw, _):
    x = draw.rows("logits", 16)
    top = x.max(axis=-1)
    powers = np.exp(x - top[:, None])
    correct = {name: np.log(add(powers)) + top for name, add in adders(draw).items()}
    correct["online"] = np.log(online_sum(x)[1][:, 0]) + top
    correct |= pytorch(draw, lambda torch, x: x.float().logsumexp(-1), x)
    bugs = {
        "dropped term": log_sum_exp(x[:, :-1]),
        "maximum not added back": np.log(powers.sum(axis=-1)),
        "sum not rescaled": np.log(online_sum(x, rescale=False)[1][:, 0]) + top,
    }
    return Case(log_sum_exp, (x,), {}, correct, bugs)


def leaky_layer_case(draw, _):
    x, weight, _ = draw.linear_layer(8, 16)
    products = {name: add(x[:, None, :] * weight) for name, add in adders(draw).items()} | {"BLAS": x @ weight.T}
    correct = {name: np.maximum(y, np.float32(0.01) * y) for name, y in products.items()}
    bugs = {"wrong slope": np.maximum(x @ weight.T, 0), "dropped term": leaky_layer(x[:, 1:], weight[:, 1:])}
    return Case(leaky_layer, (x, weight), {}, correct, bugs, lambda narrow: leaky_layer(narrow(x), narrow(weight)))


CASES = {"GELU": gelu_case, "SwiGLU": swiglu_case, "log-sum-exp": log_sum_exp_case, "leaky layer": leaky_layer_case}
