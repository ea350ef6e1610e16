import math
import subprocess
import sys
from fractions import Fraction

import pytest

import fpsim
from tests.conftest import ROOT


def test_one_tenth(cli, cli_json):
    text = cli("explain", "0.1").out
    for part in ("0 01111011 10011001100110011001101", "0.100000001490116119384765625", "guard 1, round 1, sticky 1"):
        assert part in text
    document = cli_json("explain", "0.1")
    assert (document["bits"], document["class"], document["ulps"]) == ("0x3dcccccd", "normal", 0.2)
    assert (document["below"]["bits"], document["above"]["bits"]) == ("0x3dcccccc", "0x3dccccce")
    assert document["modes"]["toward-zero"]["bits"] == "0x3dcccccc"
    assert document["spacing"] == 2**-27


@pytest.mark.parametrize(
    ("words", "bits"),
    [
        (["-0.1"], "0xbdcccccd"),
        (["-0.1", "--rounding", "up"], "0xbdcccccc"),
        (["-inf"], "0xff800000"),
        (["nan"], "0x7fc00000"),
        (["-0"], "0x80000000"),
        (["1/3"], "0x3eaaaaab"),
        (["-0x1.8p3"], "0xc1400000"),
        (["1/0"], "0x7f800000"),
        (["1e999999999"], "0x7f800000"),
        (["-1e-999999999"], "0x80000000"),
        (["1e-40", "--flush-subnormals"], "0x00000000"),
        (["1e-40 * 1e30", "--flush-subnormals"], "0x00000000"),
        (["1000", "--format", "e4m3", "--saturate"], "0x7e"),
        (["--bits", "0x3dcccccd"], "0x3dcccccd"),
        (["--bits", "7f800001"], "0x7f800001"),
        (["(1e8 + 1) - 1e8"], "0x00000000"),
        (["(1e8 - 1e8) + 1"], "0x3f800000"),
        (["1", "+", "2", "*", "-3"], "0xc0a00000"),
        (["-(sqrt(2))"], "0xbfb504f3"),
        (["sqrt(-1)"], "0x7fc00000"),
        (["fma(2396747, 7, -2396747 * 7)"], "0x3f800000"),
        (["1e30 + 1e-30"], "0x7149f2ca"),
        (["0.1", "--format", "e15m112"], "0x3ffb999999999999999999999999999a"),
    ],
)
def test_inputs(cli, cli_json, words, bits):
    assert cli_json("explain", *words)["bits"] == bits
    assert bits in cli("explain", *words).out


def test_steps_show_alignment_and_loss(cli):
    text = cli("explain", "(1e8 + 1) - 1e8").out
    assert "shifts right 26 places" in text and "lost whole" in text
    step = fpsim.explain("(1e8 + 1) - 1e8").steps[2]
    assert (step.shift, step.error, step.guard_round_sticky) == (26, -1, (0, 0, 1))


def test_formats_side_by_side(cli, cli_json):
    arguments = ("explain", "0.1", "--format", "bf16", "--format", "half")
    assert [each["bits"] for each in cli_json(*arguments)["results"]] == ["0x3dcd", "0x2e66"]
    assert "bfloat16  0x3dcd" in cli(*arguments).out


def test_python_numbers_are_taken_as_they_are():
    assert fpsim.explain(0.1).exact == Fraction(0.1)
    assert fpsim.explain(Fraction(1, 3)).bits == 0x3EAAAAAB
    assert fpsim.explain(2**24 + 1).flags == fpsim.Flags.INEXACT


def test_numpy_is_not_imported():
    code = "import sys; from fpsim.cli.main import run; run(['explain', '0.1']); assert 'numpy' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("text", "python"),
    [
        ("2**24+1", 2.0**24 + 1),
        ("2^53 + 1", 2.0**53 + 1),
        ("-2**2", -4.0),
        ("2**-3**2", 2.0**-9),
        ("(-2)**3", -8.0),
        ("pi", math.pi),
        ("-math.pi / 2", -math.pi / 2),
        ("e", math.e),
        ("np.exp(1)", math.e),
        ("log(2)", 0.6931471805599453),
        ("sin(pi)", 1.2246467991473532e-16),
        ("0.1f", 0.10000000149011612),
        ("0x1.8p1f + 1.F", 4.0),
        ("0x1f", 31.0),
        ("exp(1e300)", math.inf),
        ("log(0)", -math.inf),
        ("-tanh(1e300)", -1.0),
    ],
)
def test_powers_constants_suffixes_and_functions(cli, cli_json, text, python):
    assert fpsim.explain(text, arithmetic="binary64").value == python
    assert cli_json("explain", text)["bits"] in cli("explain", text).out


@pytest.mark.parametrize(
    ("text", "answers"),
    [
        ("0.1+0.2==0.3", (True, False, True)),
        ("0.1+0.2 > 0.3", (False, True, False)),
        ("2**24+1 != 2**24", (False, True, True)),
        ("0.1f == 0.1", (True, False, True)),
        ("nan <= nan", (False, False, None)),
        ("-0 >= 0", (True, True, True)),
        ("sqrt(2)*sqrt(2) == 2", (False, False, None)),
        ("tanh(1e4) == tanh(2e4)", (True, True, None)),
        ("2**3 == sqrt(64)", (True, True, True)),
        ("pi < 22/7", (True, True, True)),
    ],
)
def test_comparisons_in_the_format_in_binary64_and_exactly(cli, cli_json, text, answers):
    found = cli_json("explain", text)["comparison"]
    assert (found["holds"], found["in_binary64"], found["exactly"]) == answers
    report = cli("explain", text).out
    assert f"is {str(answers[0]).lower()} in binary32" in report
    assert f"{str(answers[1]).lower()}, as with Python's floats" in report
    assert "result" in cli("explain", text, "--format", "fp16", "--format", "fp64").out


def test_no_made_up_exact_value_or_error():
    assert fpsim.explain("sin(pi)").exact is None
    assert fpsim.explain("exp(1e30)").exact is None
    assert fpsim.explain("tanh(1e30)").error is None
    assert fpsim.explain("exp(1)").to_dict()["exact"].startswith("2.718281828459045235360287471352662497757")


def test_a_pattern_given_as_a_number_gets_a_hint(cli):
    report = cli("explain", "0x3dcccccd").out
    assert "1036831936" in report and report.rstrip().endswith("--bits 0x3dcccccd")
    assert "--bits 0x3fb999999999999a --format binary64" in cli("explain", "0x3fb999999999999a").out
    assert "--bits" not in cli("explain", "0x1.8p3").out + cli("explain", "--bits", "0x3dcccccd").out
    for text in ("3dcccccd", "0b00111101"):
        with pytest.raises(fpsim.InputError, match="--bits"):
            fpsim.explain(text)


@pytest.mark.parametrize("text", ["0.1+0.2", "0.7+0.1", "1+1e-40", "0.3*3", "9.7-0.3"])
@pytest.mark.parametrize("fmt", ["fp16", "fp32", "fp64"])
def test_different_values_never_read_the_same(cli, text, fmt):
    rows = [line.split() for line in cli("explain", text, "--format", fmt).out.split("\n  bits")[1].splitlines()]
    shown = [Fraction(row[1]) for row in rows if row and row[0] in ("exact", "below", "stored", "above")]
    assert len(set(shown)) == 4


@pytest.mark.parametrize(
    ("text", "losing"),
    [
        ("(1e8+1)-1e8", "1e8+1"),
        ("0.1 + ((1e8+1)-1e8)", "1e8+1"),
        ("(1e8+1) * 1e-20 + 0.1", "0.1"),
        ("1 / ((1e8+1)-1e8) + 0.1", "1e8+1"),
        ("1e30*1e30/3", "1e30*1e30"),
    ],
)
def test_the_picture_shows_the_costliest_step(text, losing):
    axes = fpsim.plot(fpsim.explain(text)).axes[0]
    assert f"costliest rounding: {losing} becomes" in axes.get_title(loc="left")
    assert not any("e-45" in label.get_text() for label in axes.get_xticklabels())
