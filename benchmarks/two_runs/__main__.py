"""Measure `fpsim.torch.audit(a, against=b)` on pairs of training runs that differ by kernels, with and without a bug.

    python -m benchmarks.two_runs [capture] [verdicts] [speed] [--models held-out] [--only TEXT] [--keep DIR]

It needs the `bench` extra, and downloads nothing. The targets are that no buggy pair is `rounding`; that 90% of them
get the right module and cause; that 95% of the correct pairs are `rounding`, and the rest `undecided`; and that
comparing two runs takes at most twice the CPU time of auditing both. The exit status is 1 if one is missed.

The right answers are in bugs.py. A bug that changes no loss, weight, buffer or optimiser's state is dropped, and a
correct pair whose runs end in the same bits is counted apart. All runs are on the CPU: `simulate` stands in for a GPU.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from benchmarks.two_runs import scoring
from benchmarks.two_runs.models import SETS, SUBJECTS
from benchmarks.two_runs.pairs import described, planned
from benchmarks.two_runs.runs import capture_path, carry_out, result_path

PARTS = {"verdicts": scoring.verdicts, "speed": scoring.speed}
# A pool's idle threads spin, which counts as CPU time.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@contextmanager
def workers(jobs, **environment):
    """A `map` over new processes. PyTorch reads its instruction set from the environment once."""
    with mock.patch.dict(os.environ, ONE_THREAD | environment):
        pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
        try:
            yield pool.map
        finally:
            pool.shutdown(cancel_futures=True)


def missing(folder, pairs):
    """The runs that the folder lacks, and whether each is to be captured. A control need not be."""
    runs = {pair.control: False for pair in pairs} | {run: True for pair in pairs for run in pair}
    return {
        run: captured
        for run, captured in runs.items()
        if not result_path(folder, run).exists() or (captured and not capture_path(folder, run).exists())
    }


def fill(folder, pairs, jobs):
    for no_simd, environment in ((False, {}), (True, {"ATEN_CPU_CAPABILITY": "default"})):
        runs = {run: keep for run, keep in missing(folder, pairs).items() if ("no-simd" in run.switches) == no_simd}
        with workers(jobs, **environment) as mapped:
            list(mapped(carry_out, [folder] * len(runs), runs, runs.values()))


def prepared(folder, plan, chosen, jobs):
    """Run what is missing of the chosen pairs, list all that the folder has in pairs.json, and give those to score."""
    fill(folder, chosen, jobs)
    ready = (pair for pair in plan if not missing(folder, [pair]))
    entries = {pair: described(pair, SUBJECTS[pair.first.model], folder) for pair in ready}
    kept = {pair: entry for pair, entry in entries.items() if entry.get("bug_matters", True)}
    (folder / "pairs.json").write_text(json.dumps(list(kept.values()), indent=1))
    for pair in chosen:
        if pair not in kept:
            print(f"Dropped, since the bug changes nothing: {pair.name}")
    pairs = [kept[pair] for pair in chosen if pair in kept]
    buggy = [pair for pair in pairs if pair["bug"]]
    kinds = {pair["bug"].partition(":")[0] for pair in buggy}
    print(f"{len(pairs) - len(buggy)} correct pairs, and {len(buggy)} with {len(kinds)} kinds of bug.", end=" ")
    print(f"Without the bug, {sum(pair['kernels_differ'] for pair in buggy)} of those differ in bits.", flush=True)
    return pairs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="verdicts and speed by default; capture alone scores nothing")
    parser.add_argument("--models", choices=list(SETS), default="tuning")
    parser.add_argument("--seed", type=int, default=0, help="decides the weights, the data and each pair's setting")
    parser.add_argument("--only", action="append", default=[], metavar="TEXT", help="each must be in a pair's name")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the captures and pairs.json, and reuse them")
    given = parser.parse_args()
    if unknown := set(given.parts) - {"capture", *PARTS}:
        parser.error(f"there is no part called {unknown.pop()}")
    plan = planned(SETS[given.models], given.seed)
    chosen = [pair for pair in plan if all(text in pair.name for text in given.only)]
    if not chosen:
        parser.error(f"no pair matches; their names are like {plan[-1].name!r}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = given.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        pairs = prepared(folder, plan, chosen, given.jobs)
        with workers(given.jobs) as mapped:
            met = [PARTS[name](folder, pairs, mapped) for name in given.parts or PARTS if name in PARTS]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
