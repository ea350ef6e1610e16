"""Which runs are paired. Kernels, dtypes and loops are dealt out over the pairs, since their product is too large."""

import json
import random
from functools import cache
from typing import NamedTuple

import torch

from benchmarks.two_runs.bugs import BUGS, OPTIMIZER
from benchmarks.two_runs.loops import LOOPS
from benchmarks.two_runs.runs import FROM_SCRATCH, Run, capture_path, result_path

CORRECT_PER_MODEL = 14
# oneDNN's LSTM takes ten times as long to audit in bfloat16. So this many correct pairs of a forecaster, and as many
# buggy ones, have it on one side, and its other bfloat16 pairs have it on neither.
SLOW_LSTM_PAIRS = 2
DTYPES = ("float32", "bfloat16") * 3 + ("autocast",)
EVERY_MODEL = ("no-simd", "fused", "foreach", "simulate")
# The switches of one run, and those of the other.
KERNELS = (
    ((), ("no-simd",)),
    ((), ("no-onednn",)),
    ((), ("math",)),
    ((), ("eager",)),
    ((), ("fused",)),
    ((), ("simulate",)),
    (("foreach",), ("no-simd", "fused")),
    ((), ("no-onednn", "foreach")),
    (("no-onednn",), ("no-simd", "fused")),
    (("math",), ("no-onednn", "fused")),
    (("eager",), ("no-simd", "fused")),
    (("eager", "foreach"), ("math",)),
    (("no-simd",), ("simulate", "fused")),
)


class Pair(NamedTuple):
    first: Run
    second: Run

    @property
    def name(self):
        first, second = self
        kernels = " against ".join("+".join(run.switches) or "stock" for run in self)
        return f"{first.model} {first.dtype} {first.loop}, {kernels}, {second.bug or 'correct'}"

    @property
    def control(self):
        """The second run without its bug."""
        return self.second._replace(bug="")


def _is_possible(subject, bug, dtype, loop, kernels):
    switches = {*kernels[0], *kernels[1]}
    if not switches <= {*EVERY_MODEL, *subject.switches}:
        return False
    autocast = "autocast" in (dtype, bug and bug.name)
    # Autocast casts other tensors under `simulate`, and in an LSTM without oneDNN. That is more than other kernels.
    if autocast and ("simulate" in switches or ("no-onednn" in switches and subject.is_forecaster)):
        return False
    # Lightning refuses to clip for a fused optimiser under autocast.
    if loop == "lightning" and "fused" in switches and autocast:
        return False
    if bug is None:
        return True
    # The attention bugs are arguments of `scaled_dot_product_attention`, which eager attention does not call.
    return bug.fits(subject, dtype, loop) and not (bug.site == "attention" and "eager" in kernels[1])


def _dealt(subject, bugs, seed):
    """A pair for each bug, or a correct one for None. Each takes a setting whose parts have been used least."""
    rng = random.Random(f"{subject.name} {seed} {len(bugs)}")
    settings = [
        (dtype, loop, kernels[::side])
        for dtype in dict.fromkeys(DTYPES)
        for loop in LOOPS
        for kernels in KERNELS
        for side in (1, -1)
    ]
    taken = []

    def use(setting):
        dtype, loop, kernels = setting
        alike = [other for other in taken if set(other[2]) == set(kernels)]
        share = sum(other[0] == dtype for other in taken) / DTYPES.count(dtype)
        return len(alike), sum(other[0] == dtype for other in alike), share, sum(other[1] == loop for other in taken)

    def is_slow(setting):
        dtype, _, kernels = setting
        return subject.is_forecaster and dtype != "float32" and any("no-onednn" in side for side in kernels)

    for bug in bugs:
        rng.shuffle(settings)
        if sum(map(is_slow, taken)) == SLOW_LSTM_PAIRS:
            settings = [setting for setting in settings if not is_slow(setting)]
        if possible := [setting for setting in settings if _is_possible(subject, bug, *setting)]:
            taken.append(setting := min(possible, key=use))
            dtype, loop, kernels = setting
            name = bug.name if bug else ""
            if subject.is_forecaster and (dtype != "float32" or name == "autocast") and not is_slow(setting):
                kernels = [("no-onednn", *side) for side in kernels]
            first, second = (Run(subject.name, dtype, loop, seed, side) for side in kernels)
            yield Pair(first, second._replace(bug=name))


def planned(subjects, seed):
    pairs = []
    for subject in subjects:
        scratch = Run(subject.name, "float32", FROM_SCRATCH, seed)
        stock = Run(subject.name, "float32", "plain", seed)
        pairs.append(Pair(scratch, scratch._replace(switches=("no-simd",))))
        pairs.append(Pair(stock, stock._replace(switches=("foreach",))))
        pairs += _dealt(subject, [None] * CORRECT_PER_MODEL, seed)
        pairs += _dealt(subject, [bug for bug in BUGS.values() if bug.site in (None, *subject.sites)], seed)
    return pairs


@cache
def _fused_sgd_is_faulty():
    """PyTorch 2.13's CPU kernel leaves whole vectors of 16-bit weights as they were (pytorch 191763)."""
    weight = torch.nn.Parameter(torch.ones(64, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=0.5, fused=True).step()
    return bool((weight == 1).any())


def _has_faulty_kernel(run, subject):
    """`simulate` replaces that kernel."""
    is_fused = "fused" in run.switches and "simulate" not in run.switches
    return is_fused and run.dtype == "bfloat16" and subject.optimizer is torch.optim.SGD and _fused_sgd_is_faulty()


def described(pair, subject, folder):
    """A pair that has been run, as plain data: its captures, its right answer, and what its results show."""
    first, second, control = (json.loads(result_path(folder, run).read_text()) for run in (*pair, pair.control))
    entry = {
        "name": pair.name,
        **{key: getattr(pair.second, key) for key in ("model", "dtype", "loop", "bug")},
        "captures": [capture_path(folder, run).name for run in pair],
        "losses": [first["losses"], second["losses"]],
        "kernels_differ": first["digest"] != control["digest"],
    }
    if bug := BUGS.get(pair.second.bug):
        site = subject.sites.get(bug.site)
        # Eager attention has no such argument: its mask and its scale are operations.
        across_eager = ["program"] * (bug.site == "attention" and "eager" in pair.first.switches)
        entry["bug_matters"] = second["digest"] != control["digest"]
        entry["causes"] = [*bug.causes, *across_eager]
        entry["places"] = [{key: value.format(site=site) for key, value in place.items()} for place in bug.places]
    elif any(_has_faulty_kernel(run, subject) for run in pair):
        entry |= {"bug": "pytorchs-fused-sgd", "causes": ["arithmetic"], "places": [OPTIMIZER]}
    return entry
