"""Ask fpsim about each pair, and hold its answers against the right ones."""

import time
from collections import Counter

import fpsim.torch

LEAST_RIGHT, LEAST_ROUNDING, MOST_COST = 0.9, 0.95, 2
FIELDS = ("cause", "module", "phase", "detail")
COLUMNS = {
    "correct": "Correct pairs",
    "passed": "`rounding`",
    "undecided": "`undecided`",
    "blamed": "Blamed",
    "buggy": "Buggy pairs",
    "excused": "`rounding`",
    "right": "Right module and cause",
}


def answer(folder, pair):
    first, second = (folder / name for name in pair["captures"])
    try:
        audit = fpsim.torch.audit(first, against=second)
    except Exception as error:  # One crash is one miss, and the other pairs are still scored.
        return {"verdict": "error", "detail": repr(error)}
    return {"verdict": audit.verdict} | {name: getattr(audit.difference, name, None) for name in FIELDS}


def outcome(pair, answer):
    """A buggy pair is right only if the verdict also says that something is wrong."""
    verdict = answer["verdict"]
    if not pair["bug"]:
        return {"rounding": "passed", "undecided": "undecided"}.get(verdict, "blamed")
    if verdict not in ("not-rounding", "lower-precision"):
        return "excused" if verdict == "rounding" else "wrong"
    is_placed = any(place.items() <= answer.items() for place in pair["places"])
    return "right" if is_placed and answer["cause"] in pair["causes"] else "wrong"


def miss(pair, answer):
    """What to print of a wrong answer."""
    wanted = "rounding"
    if pair["bug"]:
        places = (f"{key} {value!r}" for place in pair["places"] for key, value in place.items())
        wanted = f"{' or '.join(pair['causes'])} in {' or '.join(places)}"
    got = ", ".join(f"{name} {answer[name]!r}" for name in FIELDS if answer.get(name) is not None)
    return f"- {pair['name']}\n  wanted {wanted}\n  got {answer['verdict']}: {got}"


def _counts(scored):
    return Counter(key for pair, result in scored for key in (result, "buggy" if pair["bug"] else "correct"))


def _table(scored, *keys):
    def row(*cells):
        print("|", " | ".join(map(str, cells)), "|")

    def tally(labels, group):
        counts = _counts(group)
        row(*labels, *(counts[column] for column in COLUMNS))

    print()
    row(*(key.capitalize() for key in keys), *COLUMNS.values())
    row(*["---"] * len(keys), *["---:"] * len(COLUMNS))
    for labels in sorted({tuple(pair[key] for key in keys) for pair, _ in scored}):
        tally(labels, [(pair, result) for pair, result in scored if tuple(pair[key] for key in keys) == labels])
    tally(["All", *[""] * (len(keys) - 1)], scored)


def verdicts(folder, pairs, mapped):
    """Print each miss as it comes, and then the tables. Return whether the targets are met."""
    scored, same_bits = [], []
    for pair, given in zip(pairs, mapped(answer, [folder] * len(pairs), pairs), strict=True):
        result = outcome(pair, given)
        (scored if pair["bug"] or pair["kernels_differ"] else same_bits).append((pair, result))
        if result not in ("passed", "right"):
            print(miss(pair, given), flush=True)
    _table(scored, "model", "dtype")
    _table(scored, "loop")
    counts, apart = _counts(scored), _counts(same_bits)
    print(f"\nApart from these, {apart['correct']} correct pairs end in the same bits; {apart['passed']} are rounding.")
    return (
        not (counts["excused"] or counts["blamed"] or apart["blamed"])
        and counts["right"] >= LEAST_RIGHT * counts["buggy"]
        and counts["passed"] >= LEAST_ROUNDING * counts["correct"]
    )


def _seconds(path, **keywords):
    start = time.process_time()
    fpsim.torch.audit(path, **keywords)
    return time.process_time() - start


def costs(folder, pair):
    """The CPU time to audit each run alone, and to compare them. A first, untimed call loads and compiles code."""
    first, second = (folder / name for name in pair["captures"])
    _seconds(first, against=second)
    return _seconds(first) + _seconds(second), _seconds(first, against=second)


def speed(folder, pairs, mapped):
    """On a correct pair of each model in each whole dtype. Such a pair must be followed to its end."""
    timed = [pair for pair in pairs if pair["kernels_differ"] and not pair["bug"] and pair["dtype"] != "autocast"]
    timed = list({(pair["model"], pair["dtype"]): pair for pair in timed}.values())
    print("\n| Pair | Both audits, s | Compared, s | Ratio |\n| --- | ---: | ---: | ---: |")
    met = True
    for pair, (alone, compared) in zip(timed, mapped(costs, [folder] * len(timed), timed), strict=True):
        print(f"| {pair['name']} | {alone:.1f} | {compared:.1f} | {compared / alone:.2f} |", flush=True)
        met &= compared <= MOST_COST * alone
    return met
