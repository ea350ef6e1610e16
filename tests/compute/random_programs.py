"""Seeded random programs over most of what a simulated array can do."""

import copy

import numpy as np


def in_place(x, y):
    x = copy.copy(x)
    x *= y
    x[..., ::2] -= 0.3
    return x


def into_out(x, y):
    out = np.zeros_like(x)
    np.add(x, y, out=out)
    return out


def scattered(x, y):
    x = x.copy()
    np.add.at(x, np.arange(len(x)) // 2, y)
    return x


def swapped(step):
    return lambda x, y: step(np.swapaxes(x, 0, -1), np.swapaxes(y, 0, -1)).swapaxes(0, -1)


def few(x):
    """The last axis, cut short enough for a product or a running sum."""
    return x[..., :5]


# Each step takes two arrays of one shape, and gives an array of that shape.
STEPS = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: 0.1 - x - y,
    "multiply": lambda x, y: x * y * 0.7,
    "divide": lambda x, y: x / (abs(y) + 0.5),
    "fma": lambda x, y: x.fma(y, 0.3),
    "roots": lambda x, y: np.sqrt(abs(x)) + abs(y) ** 0.5 + (x**2 + 1) ** -1,
    "functions": lambda x, y: np.tanh(x) + np.exp(-abs(y)),
    "steps": lambda x, y: np.floor(x * 3) + np.sign(y) * np.rint(y) + np.copysign(x, y),
    "extremes": lambda x, y: np.maximum(x, y) - np.minimum(x, 0.25),
    "zeros": lambda x, y: np.copysign(y, np.fmax(x * 0, y * 0)) + np.copysign(x, np.fmin(x * 0, y * 0)),
    "where": lambda x, y: np.where(x > y, -x, 0.1 * y),
    "clip": lambda x, y: x.clip(-0.5, 1.1) + np.clip(y, None, x),
    "outside": lambda x, y: x + np.full(x.shape, 0.3, order="F"),
    "reverse": lambda x, y: x[::-1] - y[..., ::-1],
    "pick": lambda x, y: x[..., np.arange(x.shape[-1])[::-1]],
    "broadcast": lambda x, y: np.broadcast_to(x[..., :1], x.shape),
    "join": lambda x, y: np.concatenate([x[1:], y[:1]]),
    "sort": lambda x, y: np.sort(x, 0),
    "sum": lambda x, y: y + x.sum() / x.size,
    "sum of a view": lambda x, y: y - np.sum(x[::2].T, axis=0).sum() / x.size,
    "column sums": lambda x, y: y - x.sum(0) / len(x),
    "mean": lambda x, y: y - x.mean(-1, keepdims=True),
    "var": lambda x, y: y / (1 + x.var(0) + x.std()),
    "max": lambda x, y: y - x.max(-1, keepdims=True) + x.min(0).sum() / x.size,
    "norm": lambda x, y: y / (1 + np.linalg.norm(x, axis=0)),
    "cumsum": lambda x, y: y + few(x).cumsum(-1).sum(-1, keepdims=True),
    "matmul": lambda x, y: y + (few(x)[..., None, :] @ few(y)[..., None, :].mT)[..., 0],
    "einsum": lambda x, y: y + np.einsum("...i,...i->...", few(x), few(y))[..., None],
    "in place": in_place,
    "out": into_out,
    "add.at": scattered,
    "swapped": swapped(lambda x, y: x * y - x.mean(0)),
}


def random_program(random, names=tuple(STEPS), length=3):
    """A function of one array, and the names of its steps. Each step takes two of the arrays made before it."""
    plan = [(str(random.choice(names)), *random.integers(i + 1, size=2).tolist()) for i in range(length)]

    def program(x):
        made = [x]
        for name, first, second in plan:
            made.append(STEPS[name](made[first], made[second]))
        return np.stack(made)

    return program, plan
