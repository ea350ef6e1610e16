"""A seeded corpus of correct sums and products in binary32 and binary64, and of planted bugs.

Correct results come from real NumPy, in several orders. A planted bug counts only if it moves a result by at
least 20 times the spread, which is the highest minus the lowest of those orders' results for that element.
"""

from collections import Counter

import numpy as np

import fpsim

DISTRIBUTIONS = {
    "normal": lambda random, shape: random.standard_normal(shape),
    "uniform": lambda random, shape: random.uniform(size=shape),
    "log-normal": lambda random, shape: random.lognormal(0, 2, shape),
    "offset": lambda random, shape: 100 + random.standard_normal(shape),
    "heavy-tailed": lambda random, shape: random.standard_t(2, shape),
    "sparse": lambda random, shape: np.maximum(random.standard_normal(shape) - 0.5, 0),
    "prices": lambda random, shape: np.round(random.uniform(1, 50, shape), 1),
}
SIZES = (10, 100, 1000, 10_000, 50_000)
SHAPES = ((8, 32, 8), (16, 200, 12), (24, 1000, 16), (48, 96, 48))


def sums(terms, random):
    """The sum along the first axis, in real NumPy's orders."""
    shuffled, rows = terms[random.permutation(len(terms))], np.moveaxis(terms, 0, -1).copy()
    blocks = np.array([part.sum(axis=0) for part in np.array_split(terms, 8)])
    chains = (np.cumsum(x, axis=0)[-1] for x in (terms, terms[::-1], shuffled, terms[random.permutation(len(terms))]))
    return [rows.sum(axis=-1), rows[..., ::-1].sum(axis=-1), blocks.sum(axis=0), *chains]


def narrowed(x, name):
    return fpsim.quantize(x, arithmetic=name)


def cases(number, seed):
    """One input's cases: (what it is, op, inputs, the result to judge, options)."""
    random = np.random.RandomState([seed, number])
    op = ("sum", "mean", "dot", "matmul")[number % 4]
    draw = list(DISTRIBUTIONS.values())[random.randint(len(DISTRIBUTIONS))]
    dtype = np.float64 if random.uniform() < 0.2 else np.float32
    rows, n, columns = SHAPES[random.randint(len(SHAPES))]
    n = n if op == "matmul" else SIZES[random.randint(len(SIZES))]
    a, b = (draw(random, s).astype(dtype) for s in (((rows, n), (n, columns)) if op == "matmul" else (n, n)))
    inputs = (a,) if op in ("sum", "mean") else (a, b)
    terms = a.T[:, :, None] * b[:, None, :] if op == "matmul" else a * b if op == "dot" else a
    count = dtype(n if op == "mean" else 1)
    correct = [total / count for total in sums(terms, random)] + [a @ b if len(inputs) == 2 else getattr(a, op)()]
    yield from (("correct", op, inputs, got, {}) for got in correct)

    spread = np.maximum(np.ptp(np.array(correct, dtype=np.float64), axis=0), np.abs(np.spacing(correct[0])))
    k = random.randint(n - 1)
    bugs = [np.delete(terms, k, axis=0).sum(axis=0) / count, (terms.sum(axis=0) + terms[k]) / count]
    if len(inputs) == 2:
        mispaired = b.copy()
        mispaired[k] = b[k + 1]
        bugs.append(a @ mispaired)
    if op == "matmul":
        at, one_wrong = (random.randint(rows), random.randint(columns)), correct[-1].copy()
        one_wrong[at] += random.choice([-1, 1]) * random.uniform(22, 60) * spread[at]
        bugs.append(one_wrong)
    for got in bugs:
        if np.any(np.abs(got - correct[0].astype(np.float64)) >= 20 * spread):
            yield "planted bug", op, inputs, got, {}

    if op == "matmul" and dtype == np.float32:
        for name in ("tf32", "bfloat16"):
            yield f"secretly {name}", op, inputs, narrowed(a, name) @ narrowed(b, name), {}
        left, right = narrowed(a, "bfloat16"), narrowed(b, "bfloat16")
        formats = {"storage": "bfloat16", "result_format": "bfloat16"}
        yield "correct bfloat16", op, (left, right), narrowed(left @ right, "bfloat16"), formats


def verdicts(inputs, seed=0):
    """For each kind of case, how often each verdict came up."""
    counts = {}
    for number in range(inputs):
        listed = list(cases(number, seed))
        for options in ({}, {"storage": "bfloat16", "result_format": "bfloat16"}):
            if group := [case for case in listed if case[4] == options]:
                found = fpsim.diagnose(group[0][1], *group[0][2], got=[case[3] for case in group], **options)
                for case, finding in zip(group, found.findings, strict=True):
                    counts.setdefault(case[0], Counter())[finding.verdict] += 1
    return counts
