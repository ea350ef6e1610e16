"""Berkeley TestFloat and the parse-number corpus, on the scalar path and the array path."""

import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, ieee
from tests.oracles import same

FORMATS = {"f16": "binary16", "f32": "binary32", "f64": "binary64", "bf16": "bfloat16"}
MODES = {
    "near_even": "nearest-even",
    "near_maxMag": "nearest-away",
    "minMag": "toward-zero",
    "min": "down",
    "max": "up",
    "odd": "odd",
}
OPERATIONS = ("add", "sub", "mul", "div", "sqrt", "mulAdd", "rem", "roundToInt", "roundToIntExact")
CONVERSIONS = ["f64_to_f32", "f32_to_f16", "f64_to_f16", "f32_to_bf16"]
FILES = [f"{f}_{op}" for f in ("f16", "f32", "f64") for op in OPERATIONS] + CONVERSIONS
FILES += [f"tininess_before/{n}" for n in FILES if n.endswith(("mul", "mulAdd")) or n in CONVERSIONS]


def floats(patterns, short_name):
    if short_name == "bf16":
        return floats(patterns << np.uint64(16), "f32")
    size = int(short_name[1:]) // 8
    return patterns.astype(f"u{size}").view(f"f{size}")


def scalar(operation, source, operands, arithmetic):
    if operation.startswith("to_"):
        return ieee.convert(*operands, FORMATS[source], arithmetic=arithmetic)
    if operation.startswith("roundToInt"):
        return ieee.round_to_integral(*operands, arithmetic=arithmetic, exact=operation.endswith("Exact"))
    name = {"mulAdd": "fma", "rem": "remainder"}.get(operation, operation)
    return getattr(ieee, name)(*operands, arithmetic=arithmetic)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_testfloat(name, reference_data):
    folder, _, stem = name.rpartition("/")
    source, operation = stem.split("_", 1)
    target = operation[3:] if operation.startswith("to_") else source
    with np.load(reference_data("testfloat") / f"{name}.npz") as vectors:
        tables = dict(vectors)
    assert len(tables) == len(MODES)
    for key, rows in tables.items():
        arithmetic = Arithmetic(FORMATS[target], MODES[key], tininess="before" if folder else "after")
        fmt = arithmetic.format
        for *operands, bits, flags in rows.tolist():
            want = fmt.nan_bits if fmt.classify(bits) == "nan" else bits
            assert scalar(operation, source, operands, arithmetic) == (want, flags), (key, operands)
        if not operation.startswith(("rem", "round")):
            columns = [floats(column, source) for column in rows[:, :-2].T]
            array = getattr(fpsim.array, operation.replace("mulAdd", "fma"), fpsim.quantize)
            with np.errstate(invalid="ignore"):
                assert same(array(*columns, arithmetic=arithmetic), floats(rows[:, -2], target)), key


def test_every_testfloat_file_is_listed(reference_data):
    folder = reference_data("testfloat")
    assert {p.relative_to(folder).with_suffix("").as_posix() for p in folder.rglob("*.npz")} == set(FILES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sample.txt", "generated_halfway.txt"])
def test_decimal_strings(name, reference_data):
    rows = [line.split() for line in (reference_data("parse") / name).read_text().splitlines()]
    texts = [row[3] for row in rows]
    for column, short_name in enumerate(("f16", "f32", "f64")):
        want = [int(row[column], 16) for row in rows]
        assert [ieee.parse(text, arithmetic=FORMATS[short_name]).bits for text in texts] == want
        stored = fpsim.quantize(texts, arithmetic=FORMATS[short_name])
        assert same(stored, floats(np.array(want, dtype=np.uint64), short_name))
