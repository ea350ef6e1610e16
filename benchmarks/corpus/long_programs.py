"""Cases of long functions: three transformer blocks, and ten steps of Adam on a small network."""

import math
from functools import partial

import numpy as np

import fpsim
from benchmarks.corpus.case import Case, chain, lanes, pytorch, simulated
from benchmarks.corpus.functions import library

BLOCKS, HEADS, STEPS = 3, 2, 10
PRODUCTS = {
    "BLAS": np.matmul,
    "loop": lambda a, b: chain(a[..., :, None, :] * b.swapaxes(-1, -2)[..., None, :, :]),
    "8 lanes": lambda a, b: lanes(a[..., :, None, :] * b.swapaxes(-1, -2)[..., None, :, :]),
}


def _erf(x):
    return library(math.erf, x) if isinstance(x, np.ndarray) else fpsim.array.erf(x)


def transformer(x, qkv, out, up, bias, down, *, bug="", times=np.matmul):
    """Causal blocks with a norm before each half. Each weight has a block along its first axis."""
    tokens, width = x.shape

    def norm(x):
        centred = x - x.mean(-1, keepdims=True)
        variance = (centred * centred).sum(-1, keepdims=True) / (width - (bug == "wrong divisor"))
        return centred / np.sqrt(variance + (1e-3 if bug == "wrong epsilon" else 1e-5))

    def gelu(x):
        if bug == "tanh approximation":
            return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
        return x * (1 + _erf(x / math.sqrt(2))) / 2

    seen = np.tri(tokens, k=int(bug == "mask one place off"), dtype=bool)
    for block in range(BLOCKS - (bug == "last block skipped")):
        q, k, v = times(norm(x), qkv[block]).reshape(tokens, 3, HEADS, -1).transpose(1, 2, 0, 3)
        scores = times(q, k.swapaxes(-1, -2)) / math.sqrt(width if bug == "wrong scale" else width // HEADS)
        scores = np.where(seen, scores, -np.inf)
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = times(powers / powers.sum(-1, keepdims=True), v).swapaxes(0, 1).reshape(tokens, width)
        x = x + times(mixed, out[block].T if (bug, block) == ("one weight transposed", 1) else out[block])
        hidden = gelu(times(norm(x), up[block]) + bias[block] * ((bug, block) != ("one bias left out", 1)))
        terms = slice(-1 if (bug, block) == ("dropped term", 0) else None)
        x = x + times(hidden[:, terms], down[block][terms])
    return x


def _pytorch_transformer(torch, x, *weights):
    functional, (tokens, width) = torch.nn.functional, x.shape
    for qkv, out, up, bias, down in zip(*weights, strict=True):
        heads = (functional.layer_norm(x, (width,)) @ qkv).reshape(tokens, 3, 1, HEADS, -1).permute(1, 2, 3, 0, 4)
        x = x + functional.scaled_dot_product_attention(*heads, is_causal=True)[0].transpose(0, 1).flatten(1) @ out
        x = x + functional.gelu(functional.linear(functional.layer_norm(x, (width,)), up.T, bias)) @ down
    return x


def _weight(draw, *shape):
    return draw.round(draw.random.standard_normal(shape) / math.sqrt(shape[-2]))


def transformer_case(draw, _):
    width = draw.choice([16, 32, 48])
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    qkv, out, up, down = (_weight(draw, BLOCKS, *shape) for shape in shapes)
    inputs = draw.data(12, width), qkv, out, up, _weight(draw, BLOCKS, 4 * width), down
    correct = {name: transformer(*inputs, times=times) for name, times in PRODUCTS.items()}
    correct |= pytorch(draw, _pytorch_transformer, *inputs)
    correct |= simulated(draw, ["pairwise", "reverse"], transformer, *inputs)
    names = (
        "mask one place off",
        "wrong scale",
        "wrong epsilon",
        "wrong divisor",
        "tanh approximation",
        "dropped term",
    )
    names += ("one weight transposed", "one bias left out", "last block skipped")
    bugs = {name: transformer(*inputs, bug=name) for name in names}
    bugs |= {"zeros": 0 * inputs[0], "noise": correct["BLAS"].std() * draw.random.standard_normal((12, width))}

    def narrowed(narrow):
        return transformer(*inputs, times=lambda a, b: narrow(a) @ narrow(b))

    return Case(transformer, inputs, {}, correct, bugs, narrowed)


def training(x, target, first, second, *, bug="", times=np.matmul):
    """A network's two weights, joined, after Adam has fitted relu(x @ first) @ second to the target."""
    rate, decay = 0.0105 if bug == "wrong rate" else 0.01, 0.99 if bug == "wrong beta" else 0.999
    weights, gradients, means, squares = [first, second], [0, 0], [0, 0], [0, 0]
    for step in range(1, STEPS + (bug != "one step short")):
        before = times(x, weights[0])
        hidden = np.maximum(before, 0)
        slope = (times(hidden, weights[1]) - target) * (2 / target.size)
        back = times(slope, weights[1].T)
        new = (
            times(x.T, back if bug == "no mask in backward" else np.where(before > 0, back, 0)),
            times(hidden.T, slope),
        )
        for i, gradient in enumerate(new):
            gradient = gradients[i] = gradient + gradients[i] if bug == "gradients not zeroed" else gradient
            means[i] = 0.9 * means[i] + 0.1 * gradient
            squares[i] = decay * squares[i] + (1 - decay) * gradient * gradient
            mean = means[i] / (1 - 0.9**step * (bug != "no bias correction"))
            square = squares[i] / (1 - decay**step)
            size = np.sqrt(square + 1e-8) if bug == "epsilon inside the root" else np.sqrt(square) + 1e-8
            weights[i] = weights[i] * (1 - 1e-4 * (bug == "weight decay")) - rate * mean / size
    return np.concatenate([weight.ravel() for weight in weights])


def pytorch_training(torch, x, target, *weights, mixed, fused):
    x, target, *weights = (each.float() if mixed else each for each in (x, target, *weights))
    weights = [weight.requires_grad_() for weight in weights]
    optimiser = torch.optim.Adam(weights, lr=0.01, fused=fused)
    for _ in range(STEPS):
        optimiser.zero_grad()
        torch.nn.functional.mse_loss((x @ weights[0]).relu() @ weights[1], target).backward()
        optimiser.step()
    return torch.cat([weight.detach().ravel() for weight in weights])


def training_case(draw, _):
    batch, width = draw.choice([16, 64]), draw.choice([16, 32])
    inputs = draw.data(batch, 12), _weight(draw, batch, 4), _weight(draw, 12, width), _weight(draw, width, 4)
    correct = {name: training(*inputs, times=times) for name, times in PRODUCTS.items()}
    # Adam's second moments underflow in binary16, so there the arithmetic is said to be binary32.
    mixed = draw.format == "binary16"
    for name, fused in (("plain", False), ("fused", True)):
        results = pytorch(draw, partial(pytorch_training, mixed=mixed, fused=fused), *inputs)
        correct |= {f"PyTorch, {name}": result for result in results.values()}
    names = ("wrong rate", "wrong beta", "one step short", "no mask in backward", "gradients not zeroed")
    names += ("no bias correction", "epsilon inside the root", "weight decay")
    bugs = {name: training(*inputs, bug=name) for name in names} | {"zeros": 0 * correct["BLAS"]}
    return Case(training, inputs, {"arithmetic": "binary32"} if mixed else {}, correct, bugs)


CASES = {"transformer": transformer_case, "training": training_case}
