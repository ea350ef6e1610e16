"""Measure `fpsim.diagnose` on a seeded corpus of correct results and planted bugs, for every operation.

    python -m benchmarks.diagnosis_corpus [--seed 0] [--repeats 1] [--jobs N] [--op softmax] [--no-model] [--list]

It needs PyTorch, ml_dtypes and transformers, and downloads distilgpt2. The targets are that no correct binary32 result
is `not-rounding`, nor more than 0.1% of the 16-bit ones, and that 95% of the planted bugs in each format are not
`rounding`. The exit status is 1 if one is missed.
"""

import argparse
import multiprocessing
import os
import sys
from collections import Counter

from benchmarks.corpus.inputs import DTYPES, REAL, SYNTHETIC, record_model
from benchmarks.corpus.judging import BUG, CASES, CORRECT, NARROWED, outcomes

VERDICTS = ("rounding", "undecided", "lower-precision", "not-rounding")
MOST_HALF_ALARMS = 0.001
LEAST_BUGS_FLAGGED = 0.95


def print_table(heading, rows):
    print(f"| {' | '.join(heading)} |\n|---|{'---:|' * (len(heading) - 1)}")
    for label, *cells in rows:
        print(f"| {label} | {' | '.join(f'{cell:,}' if isinstance(cell, int) else cell for cell in cells)} |")
    print()


def tally(found, truth, **fields):
    """How often each verdict came up, among the outcomes with these values of their fields."""
    chosen = (o for o in found if o.truth == truth and all(getattr(o, key) == fields[key] for key in fields))
    return Counter(outcome.verdict for outcome in chosen)


def by_format(found):
    for truth in (CORRECT, BUG, NARROWED):
        for fmt in DTYPES:
            if count := tally(found, truth, format=fmt):
                yield f"{truth}, {fmt}", count.total(), *(count[verdict] for verdict in VERDICTS)


def by_field(found, field):
    for value in dict.fromkeys(getattr(outcome, field) for outcome in found):
        correct, bugs = (tally(found, truth, **{field: value}) for truth in (CORRECT, BUG))
        flagged = bugs.total() - bugs["rounding"]
        yield value, f"{correct['rounding']:,} of {correct.total():,}", f"{flagged:,} of {bugs.total():,}"


def meets_targets(found):
    half = tally(found, CORRECT, format="bfloat16") + tally(found, CORRECT, format="binary16")
    bugs = [tally(found, BUG, format=fmt) for fmt in DTYPES]
    return (
        not tally(found, CORRECT, format="binary32")["not-rounding"]
        and half["not-rounding"] <= MOST_HALF_ALARMS * half.total()
        and all(count["rounding"] <= (1 - LEAST_BUGS_FLAGGED) * count.total() for count in bugs)
    )


_worker_arguments = []


def _start_worker(*arguments):
    _worker_arguments[:] = arguments


def _judge_operation(op):
    return list(outcomes([op], DTYPES, *_worker_arguments))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=1, help="cases for each operation, format and kind of data")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--op", action="append", choices=list(CASES), help="only this operation; may be repeated")
    parser.add_argument("--no-model", action="store_true", help="leave out distilgpt2, and download nothing")
    parser.add_argument("--list", action="store_true", help="list each result that got the wrong verdict")
    arguments = parser.parse_args()
    # PyTorch's sums depend on its number of threads, and its thread pool does not survive a fork.
    os.environ["OMP_NUM_THREADS"] = "1"
    model = None if arguments.no_model else record_model(arguments.seed)
    kinds = SYNTHETIC if arguments.no_model else (REAL, *SYNTHETIC)
    ops = arguments.op or list(CASES)
    found = []
    with multiprocessing.Pool(arguments.jobs, _start_worker, (kinds, arguments.repeats, arguments.seed, model)) as pool:
        for op, part in zip(ops, pool.imap(_judge_operation, ops), strict=True):
            print(op, file=sys.stderr)
            found += part

    print_table(("Case", "Count", *VERDICTS), by_format(found))
    for field, title in (("op", "Operation"), ("data", "Data")):
        print_table((title, "Correct results called `rounding`", "Bugs called anything else"), by_field(found, field))
    if arguments.list:
        for outcome in found:
            if (outcome.verdict == "rounding") != (outcome.truth == CORRECT):
                print(*outcome, sep=", ")
    met = meets_targets(found)
    print("The targets are met." if met else "A target is missed.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
