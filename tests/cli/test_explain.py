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
