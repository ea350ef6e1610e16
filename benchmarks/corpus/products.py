"""Cases of dot, matmul, linear and conv2d."""

import numpy as np

import fpsim
from benchmarks.corpus.case import Case, adders, pytorch


def _products(draw, a, b):
    """Correct values of `a @ b.T`."""
    terms = a[:, None, :] * b[None, :, :]
    results = {name: add(terms) for name, add in adders(draw).items()}
    results["BLAS"] = a @ b.T
    formats = {"arithmetic": "binary32", "storage": draw.format, "result_format": "binary32"}
    for device in ("a100", "h100") if draw.half else ():
        results[f"{device} tensor core"] = fpsim.matmul(a, b.T, order="tensor-core", device=device, **formats).value
    return results


def _wrong_products(draw, a, b):
    k = draw.random.randint(a.shape[1] - 1)
    term = np.outer(a[:, k], b[:, k])
    return {
        "dropped term": a @ b.T - term,
        "doubled term": a @ b.T + term,
        "dropped tail": a[:, :-8] @ b[:, :-8].T,
        "off by one": a @ b.T - term + np.outer(a[:, k], b[:, k + 1]),
    }


def dot(draw, op):
    a, b, _ = draw.linear_layer(1, 1)
    correct = {name: value[0, 0] for name, value in _products(draw, a, b).items()}
    correct |= pytorch(draw, lambda torch, a, b: a @ b, a[0], b[0])
    bugs = {name: value[0, 0] for name, value in _wrong_products(draw, a, b).items()}
    return Case(op, (a[0], b[0]), {}, correct, bugs)


def matmul(draw, op):
    a, b, _ = draw.linear_layer(8, 12)
    correct = _products(draw, a, b) | pytorch(draw, lambda torch, a, b: a @ b.T, a, b)
    return Case(op, (a, b.T), {}, correct, _wrong_products(draw, a, b), lambda narrow: narrow(a) @ narrow(b.T))


def _with_bias(draw, x, weight, bias):
    """Correct and wrong values of `x @ weight.T + bias`."""
    correct = {name: value + bias for name, value in _products(draw, x, weight).items()}
    correct["bias added afterwards"] = draw.round(x @ weight.T) + bias
    bugs = {name: value + bias for name, value in _wrong_products(draw, x, weight).items()}
    bugs["missing bias"] = x @ weight.T
    bugs["shifted bias"] = x @ weight.T + np.roll(bias, 1)
    return correct, bugs


def linear(draw, op):
    inputs = draw.linear_layer(8, 16)
    correct, bugs = _with_bias(draw, *inputs)
    correct |= pytorch(draw, lambda torch, *inputs: torch.nn.functional.linear(*inputs), *inputs)
    return Case(op, inputs, {}, correct, bugs, lambda narrow: narrow(inputs[0]) @ narrow(inputs[1]).T + inputs[2])


def conv2d(draw, op):
    channels, side, filters = draw.choice([3, 16]), 8, 6
    if draw.real:
        x, weight, bias = draw.linear_layer(channels, filters)
        x, weight = x[:, : side * side], weight[:, : channels * 9]
    else:
        x, weight, bias = draw.data(channels, side * side), draw.weights(filters, channels * 9), draw.data(filters)
    x = x.reshape(1, channels, side, side)
    options = {"stride": draw.choice([1, 2]), "padding": 1}

    def patches(x, mode="constant"):
        padded = np.pad(x[0], ((0, 0), (1, 1), (1, 1)), mode)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
        return windows[:, :: options["stride"], :: options["stride"]].transpose(1, 2, 0, 3, 4).reshape(-1, channels * 9)

    def image(rows):
        return rows.T.reshape(1, filters, side // options["stride"], -1)

    def convolve(x, kernel, mode="constant"):
        return image(patches(x, mode) @ kernel.reshape(filters, -1).T + bias)

    kernel = weight.reshape(filters, channels, 3, 3)
    correct, bugs = (
        {name: image(rows) for name, rows in r.items()} for r in _with_bias(draw, patches(x), weight, bias)
    )
    correct |= pytorch(draw, lambda torch, *inputs: torch.nn.functional.conv2d(*inputs, **options), x, kernel, bias)
    bugs["wrong padding"] = convolve(x, kernel, mode="edge")
    bugs["flipped kernel"] = convolve(x, kernel[..., ::-1, ::-1])
    return Case(op, (x, kernel, bias), options, correct, bugs, lambda narrow: convolve(narrow(x), narrow(kernel)))


CASES = {"dot": dot, "matmul": matmul, "linear": linear, "conv2d": conv2d}
