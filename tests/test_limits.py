"""The limits that stand for memory refuse the costly step alone, in one line."""

import io

import numpy as np
import pytest

import fpsim
from fpsim import InputError, limits
from fpsim.cli.main import run
from fpsim.data.read_file import read_stream
from fpsim.data.read_options import ReadOptions


def test_values_need_no_room_for_exact_results(monkeypatch):
    monkeypatch.setattr("fpsim.array.exact._SLAB_OUTPUTS", 4)
    monkeypatch.setattr(limits, "EXACT_RESULTS", 10)
    result = fpsim.reduce(np.ones((11, 2)), axis=1)
    assert result.value.tolist() == [2] * 11
    with pytest.raises(InputError, match="exact results: 11, and the limit is 10"):
        _ = result.error


def test_a_precise_reference_has_its_own_limit(monkeypatch):
    monkeypatch.setattr(limits, "PRECISE_ELEMENTS", 3)
    with pytest.raises(InputError, match="256-bit reference: 4"):
        _ = fpsim.evaluate("softmax", np.ones(4)).error


def test_json_has_its_own_limit(monkeypatch, capsys):
    monkeypatch.setattr(limits, "JSON_OUTPUTS", 3)
    assert run(["matmul", "--shape", "2x2x2", "--json"]) == 2
    assert "outputs for --json" in capsys.readouterr().err


def test_only_text_that_is_read_line_by_line_has_a_limit_on_lines(monkeypatch):
    monkeypatch.setattr(limits, "TEXT_LINES", 700)
    options = ReadOptions(column="x")
    assert read_stream(io.BytesIO(b"name,x\n" + b"a,1.5\n" * 800), options).source.values.sum() == 1200
    with pytest.raises(InputError, match="lines of text"):
        read_stream(io.BytesIO(b"name;x\n" + b"a;1,5\n" * 800), options)


def test_atomics_committed_in_pieces_keep_their_order(monkeypatch):
    x = fpsim.generate("normal", 3000)
    index = np.arange(3000) ** 2 % 7
    arithmetic = fpsim.Arithmetic("bfloat16", "stochastic")

    def bits():
        return [
            fpsim.reduce(x, order="atomic", arithmetic=arithmetic).bits,
            fpsim.scatter_add(x, index, size=7, order="atomic", arithmetic=arithmetic).bits.tolist(),
        ]

    whole = bits()
    monkeypatch.setattr("fpsim.gpu.machine.atomic_log._INSTRUCTIONS_AT_ONCE", 5)
    assert bits() == whole
