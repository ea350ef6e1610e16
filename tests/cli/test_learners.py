"""`reduce` and `explain`, read as a student would: the steps can be checked by hand, and each term is explained."""

import re
import struct

import numpy as np
import pytest

import fpsim

ADDITION = re.compile(r"(\S+)  \+ +(\S+)  = +(\S+) +(\S+)")


def words(finished):
    assert finished.status == 0, finished.err
    return " ".join(finished.out.split())


@pytest.mark.parametrize("order", ["random", "atomic", "block:threads=32", "sequential", "pairwise", "numpy"])
@pytest.mark.parametrize("n", [7, 100, 20_000])
def test_every_printed_addition_can_be_checked_and_the_list_stays_short(cli, order, n):
    text = cli("reduce", "--order", order, "-n", n, "--seed", 3, "--steps").out
    additions = [match for line in text.splitlines() if (match := ADDITION.search(line))]
    for match in additions:
        left, right, total = map(np.float32, match.groups()[:3])
        error = float(total) - float(left) - float(right)
        assert left + right == total and match[4] == (f"{error:+.3g}" if error else "none")
    result = fpsim.reduce(fpsim.generate("normal", n), order=order, seed=3)
    assert np.float32(ADDITION.findall(text.partition("The result is")[0])[-1][2]) == result.value
    assert len(text.splitlines()) < 90 and max(map(len, text.splitlines())) <= 104


def test_steps_name_a_seed_that_gives_another_sum(cli, cli_json):
    text = words(cli("reduce", "--order", "random", "-n", 100, "--seed", 3, "--steps"))
    seed, bits = re.search(r"With --seed (\d+), the warps land in the order .* \((0x\w+)\)", text).groups()
    own, other = (cli_json("reduce", "--order", "random", "-n", 100, "--seed", each) for each in (3, seed))
    assert other["bits"] == bits != own["bits"] and "steps" not in own
    assert f"in the order {', '.join(map(str, other['first_warps']))}." in text
    assert all(f"warp {k} adds x{32 * k} to" in text for k in range(4))


@pytest.mark.parametrize("order", ["random", "atomic", "block"])
def test_the_plain_report_shows_two_seeds_and_their_two_sums(cli, order):
    text = cli("reduce", "--order", order, "--seed", 3).out.partition("Why another seed can give another sum")[2]
    runs = re.findall(r"seed (\d+)  \w+s (\d+), .* give (\S+)", text)
    assert "keeps about 7 digits" in " ".join(text.split()) and runs[0][0] == "3" and runs[0][2] != runs[1][2]
    for seed, first, value in runs:
        result = fpsim.reduce(fpsim.generate(), order=order, seed=int(seed))
        turns = result.schedule.block_order if order == "block" else result.first_warps
        assert (np.float32(value), int(first)) == (result.value, turns[0])


def test_no_second_sum_is_claimed_where_there_is_none(cli):
    assert "all give this result too" in cli("reduce", "--order", "random", "-n", 200, "--data", "const:1").out
    assert "another seed" not in cli("reduce", "--order", "two-pass").out + cli("reduce", "--order", "random", 1, 2).out


def test_steps_of_a_mean_and_in_json(cli, cli_json):
    assert "Divided by 3, the result is 0 " in words(cli("reduce", "1e8", "1", "-1e8", "--op", "mean", "--steps"))
    steps = cli_json("reduce", "1e8", "1", "-1e8", "--steps")["steps"]
    assert (steps["operands"], steps["sums"], steps["errors"]) == ([[0, 1], [3, 2]], [1e8, 0], [-1, 0])
    assert cli_json("reduce", "inf", "1", "--order", "atomic", "--steps")["steps"]["landings"][1]["after"] == "inf"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--steps --order kahan", "order kahan is not a tree"),
        ("--steps --order random --order binned", "order binned is not a tree"),
        ("--steps -n 4x4 --axis 0", "--axis makes several"),
        ("--steps -n 1e9", "too many terms for --steps"),
        ("--confidence 99", "between 0 and 1"),
    ],
)
def test_refusals_are_one_line(cli, flags, cause):
    status, out, err = cli("reduce", *flags.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--order random -n 32", "one warp has one order. Try more than 64 values"),
        ("--order random -n 64", "same total either way round"),
        ("--order random -n 64 --device mi300x", "one warp has one order. Try more than 128 values"),
        ("--order atomic -n 32", "one warp has one order. Try more than 32 values"),
        ("--order block -n 200", "one block has one order. Try more than 512 values"),
        ("--order grid-stride:blocks=2 -n 2000", "Try three blocks or more"),
        ("--order two-pass -n 2000", "same arithmetic on every run. Try --order random"),
        ("--order random -n 2000 --data const:1", "few additions round"),
    ],
)
def test_one_result_comes_with_its_reason(cli, flags, reason):
    text = words(cli("reduce", *flags.split(), "--runs", 10))
    assert "1 distinct result" in text and reason in text


@pytest.mark.parametrize(("n", "warps"), [(32, "1 group of"), (100, "4 groups of"), (10_000, "313 groups of")])
def test_only_warps_with_data_are_counted(cli, n, warps):
    assert warps in cli("reduce", "--order", "random", "-n", n).out


def test_the_confidence_reaches_the_report_and_json(cli, cli_json):
    bound = fpsim.reduce(fpsim.generate()).bounds.at_confidence(0.5)
    assert f"at most {bound.value:.3g} in 50% of cases" in cli("reduce", "--confidence", 0.5).out
    assert cli_json("reduce", "--confidence", 0.5)["bounds"]["probabilistic"] == bound.to_dict()


@pytest.mark.parametrize(
    "command",
    [
        "reduce 1e8 1 -1e8 -1",
        "reduce 1e8 1 -1e8 -1 --order sequential --order pairwise",
        "reduce 1e8 1 -1e8 -1 --order shuffle --runs 20",
        "explain (1e8+1)-1e8==1",
        "explain (1e8+1)-1e8-1",
    ],
)
def test_no_error_is_counted_in_the_ulps_of_zero(cli, command):
    assert not re.search(r"e\+[34]\d", words(cli(*command.split())))


@pytest.mark.parametrize(
    ("number", "reason"), [("0.1", "never ends"), ("16777217", "needs more"), ("0.5", "This number fits")]
)
def test_explain_opens_with_why_a_number_fits_or_does_not(cli, number, reason):
    opening = words(cli("explain", number)).partition(" bits ")[0]
    assert "24 binary digits of mantissa, or about 7 digits" in opening and reason in opening


def test_explain_builds_the_number_from_its_fields(cli):
    (bits,) = struct.unpack("I", struct.pack("f", -6.3))
    exponent, mantissa = bits >> 23 & 255, 1 + (bits & 2**23 - 1) / 2**23
    text = words(cli("explain", "-6.3"))
    assert f"exponent {exponent}, less a bias of 127" in text and f"gives 2^{exponent - 127} " in text
    assert float(re.search(r"that is (\S+), the mantissa", text)[1]) == mantissa
    assert "1 means negative" in text and "a hidden 1 that is not stored" in text
    assert "no hidden 1" in words(cli("explain", "1e-40"))


@pytest.mark.parametrize(
    ("number", "defined", "absent"),
    [
        ("0.1", ["ULP", "guard, round", "sticky", "nearest-even", "inexact"], "subnormal"),
        ("1e-40", ["subnormal", "underflow"], "overflow"),
        ("0/0", ["NaN"], "sticky"),
        ("0.1+0.2==0.3", ["sticky"], "NaN"),
    ],
)
def test_explain_defines_the_terms_that_it_uses(cli, number, defined, absent):
    terms = re.findall(r"(?m)^  (\S.*?)  ", cli("explain", number).out.partition("\nTerms\n")[2])
    assert set(defined) <= set(terms) and absent not in terms


def test_the_exact_sum_says_when_it_is_not_that_of_the_numbers_as_typed(cli):
    assert "123456793  (of the inputs as stored" in cli("reduce", "123456789", "1").out
    assert "3  (with no rounding" in cli("reduce", "2", "1").out


def test_a_function_as_an_order_is_sent_to_the_commands_that_take_one(cli):
    finished = cli("reduce", "--order", "numpy_like.sums:halves")
    assert finished.status == 2 and "only a sweep" in finished.err
