"""Measure `fpsim.diagnose` on a seeded corpus of correct results and planted bugs, for every operation.

    python -m benchmarks.diagnosis_corpus [--seed 0] [--repeats 1] [--jobs N] [--op softmax] [--no-model] [--list]

It needs PyTorch, ml_dtypes and transformers, and downloads distilgpt2. The targets are that no correct binary32 result
is `not-rounding`, nor more than 0.1% of the 16-bit ones, and that 95% of the planted bugs in each format are not
`rounding`. Among long programs and inputs with a large offset, no correct result may be `not-rounding`, and 95% of the
bugs must be. The exit status is 1 if one is missed.
"""

import argparse
import multiprocessing
import os
import sys
from collections import Counter

from benchmarks.corpus.inputs import DTYPES, OFFSET, REAL, SYNTHETIC, record_model
from benchmarks.corpus.judging import BUG, CASES, CORRECT, LONG_CASES, NARROWED, outcomes

VERDICTS = ("rounding", "undecided", "lower-precision", "not-rounding")
RIGHT_VERDICTS = {CORRECT: "rounding", BUG: "not-rounding", NARROWED: "lower-precision"}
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


def meets_harder_targets(found):
    bugs = tally(found, BUG)
    return not tally(found, CORRECT)["not-rounding"] and bugs["not-rounding"] >= LEAST_BUGS_FLAGGED * bugs.total()


_worker_arguments = []


def _start_worker(*arguments):
    _worker_arguments[:] = arguments


def _judge_operation(op):
    kinds, *rest = _worker_arguments
    # The model has no tensors for a long program.
    kinds = [kind for kind in kinds if kind != REAL or op in CASES]
    return list(outcomes([op], DTYPES, kinds, *rest))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=1, help="cases for each operation, format and kind of data")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--op", action="append", choices=[*CASES, *LONG_CASES], help="only this one; may be repeated")
    parser.add_argument("--no-model", action="store_true", help="leave out distilgpt2, and download nothing")
    parser.add_argument("--list", action="store_true", help="list each result that got the wrong verdict")
    arguments = parser.parse_args()
    # PyTorch's sums depend on its number of threads, and its thread pool does not survive a fork.
    os.environ["OMP_NUM_THREADS"] = "1"
    model = None if arguments.no_model else record_model(arguments.seed)
    kinds = (*SYNTHETIC, OFFSET) if arguments.no_model else (REAL, *SYNTHETIC, OFFSET)
    ops = arguments.op or [*CASES, *LONG_CASES]
    found = []
    with multiprocessing.Pool(arguments.jobs, _start_worker, (kinds, arguments.repeats, arguments.seed, model)) as pool:
        for op, part in zip(ops, pool.imap(_judge_operation, ops), strict=True):
            print(op, file=sys.stderr)
            found += part

    long = [outcome for outcome in found if outcome.op in LONG_CASES and outcome.data != "constant"]
    # A norm of equal values has only rounding noise to scale up, so these are shown apart and have no target.
    degenerate = [outcome for outcome in found if outcome.op in LONG_CASES and outcome.data == "constant"]
    offset = [outcome for outcome in found if outcome.op in CASES and outcome.data == OFFSET]
    usual = [outcome for outcome in found if outcome.op in CASES and outcome.data != OFFSET]
    parts = {"Operations": usual, "Large offsets": offset, "Long programs": long, "The same, on constants": degenerate}
    for title, part in parts.items():
        print_table((title, "Count", *VERDICTS), by_format(part))
    for field, title in (("op", "Operation"), ("data", "Data")):
        print_table((title, "Correct results called `rounding`", "Bugs called anything else"), by_field(found, field))
    if arguments.list:
        for outcome in found:
            if outcome.verdict != RIGHT_VERDICTS[outcome.truth]:
                print(*outcome, sep=", ")
    met = meets_targets(usual) and meets_harder_targets(offset) and meets_harder_targets(long)
    print("The targets are met." if met else "A target is missed.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
