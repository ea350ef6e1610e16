"""Whatever a parser is given, it answers or raises a one-line InputError. HYPOTHESIS_PROFILE=fuzz runs longer."""

import io
import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fpsim
from fpsim import Arithmetic, InputError, Tree
from fpsim.data.read_file import read_stream
from fpsim.data.read_options import ReadOptions
from fpsim.orders.registry import ORDERS, options_of
from fpsim.report.explanations import explanation_text
from fpsim.report.verification import verification_text
from fpsim.studies.sweeps import parse_sizes
from fpsim.verify.verification import replay
from tests.data.test_reading import saved
from tests.oracles import MODES

HERE = Path(__file__).parent
NUMBERS = ["0", "1", "7", "0.1", "1e", "e-", "999999999", ".", "0x", "p", "inf", "nan", "1e38", "1e-45", "-", "+", "/"]


def words(*pieces, size=14):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2) | st.sampled_from(pieces), max_size=size).map("".join)


@contextmanager
def answers_or_refuses():
    try:
        yield
    except InputError as error:
        assert str(error) and "\n" not in str(error)


operands = st.sampled_from(["0", "-0", "3", "0.1", "1e38", "1e-45", "1e-40", "inf", "nan", "1e99999", "1e-9999", "448"])
expressions = st.recursive(
    operands,
    lambda inner: (
        st.builds("({}{}{})".format, inner, st.sampled_from("+-*/"), inner)
        | st.builds("-sqrt({})".format, inner)
        | st.builds("fma({},{},{})".format, inner, inner, inner)
    ),
    max_leaves=6,
)
arithmetics = st.builds(
    Arithmetic,
    st.sampled_from(["fp32", "fp64", "e4m3", "e2m1", "e15m112"]),
    st.sampled_from(MODES),
    flush_subnormals=st.booleans(),
    saturate=st.booleans(),
)


@pytest.mark.slow
@given(expressions | words(*NUMBERS, "(", ")", "*", "sqrt(", "fma(", ",", " "), arithmetics)
def test_numbers_and_expressions(text, arithmetic):
    with answers_or_refuses():
        explanation = fpsim.explain(text, arithmetic=arithmetic)
        assert json.loads(json.dumps(explanation.to_dict(), allow_nan=False))["bits"] in explanation_text(explanation)


KEYS = sorted({key for cls in ORDERS.values() for key in options_of(cls)})
values = st.sampled_from(["1", "2", "32", "true", "2.10", "14", "none", "mma", "fp64", "e15m3", "exact", "9" * 30, ""])
settings = st.lists(st.builds("{}={}".format, st.sampled_from(KEYS), values), max_size=2).map(",".join)


@given(st.builds("{}:{}".format, st.sampled_from(list(ORDERS)), settings) | words(*ORDERS, *KEYS, ":", "=", ",", "4"))
def test_order_strings(order):
    for compute in (lambda: fpsim.reduce([1, 1, 1], order=order), lambda: fpsim.dot([1, 1], [2, 1], order=order)):
        with answers_or_refuses():
            assert compute().exact == 3


@given(words(*NUMBERS, ":", ",", "e5m2", "m", "bias=", "specials=", "const:", "cancelling:", "log-uniform:"))
def test_names_and_sizes(text):
    for parse in (Arithmetic, parse_sizes, lambda data: fpsim.generate(data, 3)):
        with answers_or_refuses():
            assert parse(text) is not None


TEXT = [
    *NUMBERS,
    "\n",
    "\n",
    "\n",
    "\r\n",
    ",",
    ",",
    ";",
    "\t",
    " ",
    '"',
    "#",
    "a",
    "NA",
    "1,234",
    "[",
    "]",
    "array(",
    ")",
    "{",
    "}",
    '"k":',
]
options = st.builds(
    ReadOptions,
    column=st.sampled_from([None, None, "a", "0", "1", "all"]),
    decimal=st.sampled_from([None, None, "comma"]),
    missing=st.sampled_from([None, "skip", "nan"]),
    skip_footer=st.sampled_from([0, 0, 1]),
    table=st.booleans(),
)


def read_and_sum(data, read_options):
    with answers_or_refuses():
        source = read_stream(io.BytesIO(data), read_options).source
        assert fpsim.reduce(source).to_dict()["n"] == source.values.size


@given(words(*TEXT, size=30), options)
def test_text_files(text, read_options):
    read_and_sum(text.encode(errors="replace"), read_options)


HEADER = b'{"a":{"dtype":"F32","shape":[2,1],"data_offsets":[0,8]}}'
BINARY = [
    saved(np.save, np.eye(2)),
    saved(np.savez_compressed, a=np.eye(2)),
    bytes([len(HEADER), *[0] * 7]) + HEADER + bytes(8),
]


@given(
    st.sampled_from(BINARY),
    st.lists(
        st.tuples(st.integers(0, 300), st.binary(max_size=3) | st.sampled_from([b"9", b"-", b"V", b"("])), max_size=3
    ),
)
def test_binary_files(data, edits):
    for position, replacement in edits:
        data = data[: position % len(data)] + replacement + data[position % len(data) + 1 :]
    read_and_sum(data, ReadOptions())


junk = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        1,
        3,
        5,
        10**12,
        1.5,
        "",
        "x",
        "binary16",
        "e15m9",
        "mean",
        "tiled",
        [],
        [[]],
        [1],
        [10**9] * 3,
        {},
    ]
)


def damaged(document, data):
    """A document with one value, at any depth, replaced or removed."""
    if not isinstance(document, dict | list) or not document or data.draw(st.integers(0, 5)) == 0:
        return data.draw(junk)
    copy = document.copy()
    key = data.draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    copy[key] = damaged(copy[key], data)
    if data.draw(st.integers(0, 9)) == 0:
        del copy[key]
    return copy


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "file.json"


@given(st.data())
def test_trees(scratch, data):
    scratch.write_text(json.dumps(damaged(json.loads((HERE / "samples/tree-v1.json").read_text()), data)))
    with answers_or_refuses():
        tree = Tree.load(scratch)
        assert tree.to_text() and tree.to_dot() and tree.first_difference(tree) is None
        assert fpsim.dot([1] * 4, [1] * 4, order=tree).value == 4


CASES = {
    "sum": {"order": "cupy", "format": "binary32", "shape": [5], "inputs": 1, "scale": 0},
    "arithmetic": {"format": "binary32", "op": "add", "n": 1},
    "distribution": {"order": "random", "n": 64, "runs": 2},
    "completion": {"order": "block", "n": 2048, "runs": 2},
    "matmul": {"order": "split-k", "shape": [1, 4, 1], "fma": True},
    "mma": {"storage": "tf32", "data": "tiny", "tiles": 1},
}


@given(st.sampled_from(list(CASES)), st.data())
def test_recordings(scratch, check, data):
    setup = {
        "name": "cupy",
        "version": "14.0",
        "gpu": {"name": "made up", "capability": 90, "sms": 9, "threads_per_sm": 2048},
    }
    section = {
        "setup": setup,
        "case": CASES[check],
        "rest": {"title": "t", "check": check},
        "outputs": {"dtype": "<f4", "base64": "AAAAAA=="},
    }
    part = data.draw(st.sampled_from(list(section)))
    section[part] = damaged(section[part], data)
    rest, outputs = (section[key] if isinstance(section[key], dict) else {} for key in ("rest", "outputs"))
    backends = [
        {"setup": section["setup"], "observations": [{**rest, "cases": [{"case": section["case"], **outputs}]}]}
    ]
    scratch.write_text(json.dumps({"kind": "fpsim-recording", "version": 1, "backends": backends}))
    with answers_or_refuses():
        assert "passed" in verification_text(replay(scratch))
