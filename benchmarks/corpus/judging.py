"""Draw the cases of a seed, and collect the verdict on each result."""

import itertools
import zlib
from functools import partial
from typing import NamedTuple

import numpy as np

import fpsim
from benchmarks.corpus import functions, layers, long_programs, products, reductions
from benchmarks.corpus.inputs import DTYPES, Draw

CASES = reductions.CASES | products.CASES | layers.CASES | functions.CASES
LONG_CASES = long_programs.CASES
# A planted bug counts if it moves some element by this many times the spread of the correct results there.
VISIBLE_SPREADS = 20
CORRECT, BUG, NARROWED = "correct", "planted bug", "secretly narrowed"


class Outcome(NamedTuple):
    op: str
    format: str
    data: str
    repeat: int
    truth: str
    name: str
    verdict: str
    mechanism: str


def labelled_results(case, draw):
    """Each result that counts, as (truth, name, values in the case's format)."""
    correct = {name: draw.round(value) for name, value in case.correct.items()}
    yield from ((CORRECT, name, value) for name, value in correct.items())

    stack = np.array(list(correct.values()), dtype=np.float64)
    right = draw.round(np.median(stack, axis=0))
    last_place = np.spacing(np.abs(right).astype(DTYPES[draw.format])).astype(np.float64)
    spread = np.maximum(np.ptp(stack, axis=0), last_place)
    one_wrong = right.copy()
    at = tuple(draw.random.randint(size) for size in right.shape)
    one_wrong[at] += draw.choice([-1, 1]) * draw.random.uniform(22, 60) * spread[at]
    bugs = case.bugs | {"scale": right * draw.choice([0.5, 0.99, 1.001, 1.1, 1.25]), "one wrong element": one_wrong}
    wrong = [(BUG, name, value) for name, value in bugs.items()]
    if case.narrowed and not draw.half:
        for name in ("tf32", "bfloat16"):
            wrong.append((NARROWED, name, case.narrowed(partial(fpsim.quantize, arithmetic=name))))
    for truth, name, value in wrong:
        if np.any(np.abs(draw.round(value) - right) >= VISIBLE_SPREADS * spread):
            yield truth, name, draw.round(value)


def build(op, fmt, data, repeat, seed, model=None):
    """A case and its labelled results. They depend on nothing but the arguments."""
    random = np.random.RandomState([seed, repeat, zlib.crc32(f"{op} {fmt} {data}".encode())])
    draw = Draw(data, fmt, random, model)
    with np.errstate(all="ignore"):
        case = (CASES | LONG_CASES)[op](draw, op)
        return case, list(labelled_results(case, draw))


def outcomes(ops, formats, kinds, repeats, seed, model=None):
    for op, fmt, data, repeat in itertools.product(ops, formats, kinds, range(repeats)):
        case, results = build(op, fmt, data, repeat, seed, model)
        got = [value for *_, value in results]
        diagnosis = fpsim.diagnose(case.op, *case.inputs, got=got, storage=fmt, result_format=fmt, **case.options)
        for (truth, name, _), finding in zip(results, diagnosis.findings, strict=True):
            yield Outcome(op, fmt, data, repeat, truth, name, finding.verdict, finding.mechanism)
