"""Cases of sum, mean, norm, var, std and cumsum."""

import numpy as np

from benchmarks.corpus.case import Case, adders, pytorch, simulated, welford


def _term_bugs(draw, terms):
    """Wrong sums along the last axis."""
    total = terms.sum(axis=-1)
    term = terms[..., draw.random.randint(terms.shape[-1])]
    return {
        "dropped term": total - term,
        "doubled term": total + term,
        "dropped tail": terms[..., :-8].sum(axis=-1),
        "off by one": terms[..., 1:].sum(axis=-1),
    }


def _rows_or_vector(draw):
    x = draw.rows("norm", 16)
    return x if draw.random.randint(2) else x[:4].ravel() if draw.real else draw.data(draw.choice([100, 1000, 20_000]))


def total(draw, op):
    x = _rows_or_vector(draw)
    n = np.float32(x.shape[-1])
    terms = x * x if op == "norm" else x
    finish = {"sum": lambda s: s, "mean": lambda s: s / n, "norm": np.sqrt}[op]
    correct = {name: finish(add(terms)) for name, add in adders(draw).items()}
    correct |= pytorch(draw, lambda torch, x: getattr(x, op)(dim=-1), x)
    correct |= simulated(draw, ["pairwise", "torch"], op, x, axis=-1)
    bugs = {name: finish(wrong) for name, wrong in _term_bugs(draw, terms).items()}
    if op == "mean":
        bugs["wrong divisor"] = x.sum(axis=-1) / (n - 1)
    return Case(op, (x,), {"axis": -1}, correct, bugs)


def variance(draw, op):
    x = draw.rows("norm", 16)
    ddof = draw.choice([0, 1])
    n = np.float32(x.shape[-1])
    finish = np.sqrt if op == "std" else np.asarray
    sums = {name: add(np.square(x - (add(x) / n)[:, None])) for name, add in adders(draw).items()}
    sums["Welford"] = welford(x)[1]
    correct = {name: finish(squares / (n - ddof)) for name, squares in sums.items()}
    correct |= pytorch(draw, lambda torch, x: getattr(x, op)(dim=-1, correction=ddof), x)
    correct |= simulated(draw, ["torch"], op, x, axis=-1, ddof=ddof)
    deviations = np.square(x - x.mean(axis=-1, keepdims=True))
    bugs = {name: finish(wrong / (n - ddof)) for name, wrong in _term_bugs(draw, deviations).items()}
    bugs["wrong divisor"] = finish(x.var(axis=-1, ddof=1 - ddof))
    bugs["mean not subtracted"] = finish(np.square(x).sum(axis=-1) / (n - ddof))
    return Case(op, (x,), {"axis": -1, "ddof": ddof}, correct, bugs)


def _doubling_scan(x):
    """Hillis and Steele's parallel scan."""
    x = x.copy()
    reach = 1
    while reach < x.shape[-1]:
        x[:, reach:] = x[:, reach:] + x[:, :-reach]
        reach *= 2
    return x


def _blocked_scan(x, carried=lambda carry: carry, block=32):
    parts = [np.cumsum(x[:, :block], axis=-1)]
    for start in range(block, x.shape[-1], block):
        parts.append(carried(parts[-1][:, -1:]) + np.cumsum(x[:, start : start + block], axis=-1))
    return np.concatenate(parts, axis=-1)


def cumsum(draw, op):
    x = draw.rows("norm", 4)
    right = np.cumsum(x, axis=-1)
    correct = {"loop": right, "doubling": _doubling_scan(x), "blocks": _blocked_scan(x)}
    correct |= pytorch(draw, lambda torch, x: x.cumsum(-1), x)
    correct |= simulated(draw, ["torch"], op, x, axis=-1)
    skipped = x.copy()
    skipped[:, draw.random.randint(x.shape[-1])] = 0
    bugs = {
        "off by one": right - x,
        "dropped term": np.cumsum(skipped, axis=-1),
        "lost carry": _blocked_scan(x, np.zeros_like),
    }
    return Case(op, (x,), {"axis": -1}, correct, bugs)


CASES = {"sum": total, "mean": total, "norm": total, "var": variance, "std": variance, "cumsum": cumsum}
