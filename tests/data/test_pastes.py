"""A paste gives every number that was printed, in the type that it was printed from, or one line of refusal."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim import InputError
from tests.data.test_reading import load, saved  # noqa: F401
from tests.oracles import same

# ruff: noqa: F811
TIMES = "\u00d7"


def held(source):
    return source.values.tolist(), source.format and source.format.width


@pytest.mark.parametrize(
    ("text", "width"),
    [
        ("x: tensor([1., 2., 4.], device='cuda:0')", None),
        ("layer1.bias tensor([1., 2.,\n   4.], device='cuda:0', dtype=torch.float16,\n grad_fn=<AddBackward0>)", 16),
        ("x: [1, 2, 4]", None),
        ("w[0] (before): tensor([1., 2., 4.])", None),
        ("Index([1.0, 2.0, 4.0], dtype='float64')", 64),
        ("x = 1.0e+01 *\n 0.1 0.2 0.4", 64),
        ("x [1. 2. 4.]", None),
        (">>> x\ntensor([1., 2., 4.], dtype=torch.float64)\n>>> ", 64),
        ("In [2]: x\nOut[2]: array([1., 2., 4.])", 64),
        ("array([1, 2, 4])", None),
        ("np.array([1, 2, 4], dtype=float)", 64),
        ("np.array([1, 2, 4], np.float16)", 16),
        ("torch.tensor([1, 2, 4], dtype=torch.float)", 32),
        ("array([1., 2., 4.], dtype='>f8')", 64),
        ("[np.float64(1.0), np.float64(2.0), np.float64(4.0)]", 64),
        ("[tensor(1., device='cuda:0'), tensor(2., dtype=torch.float64), 4]", 64),
        ("Array([1., 2., 4.], dtype=float32, weak_type=True)", 32),
        ("tf.Tensor([1. 2. 4.], shape=(3,), dtype=float32)", 32),
        ("tf.Tensor(\n[1. 2.\n 4.], shape=(3,), dtype=float64)", 64),
        ("<tf.Tensor: shape=(3,), dtype=float64, numpy=array([1., 2., 4.])>", 64),
        ("<tf.Variable 'w:0' shape=(3,) dtype=float32, numpy=\narray([1., 2., 4.], dtype=float32)>", 32),
        ("0    1.0\n1    2.0\n2    4.0\ndtype: float64", 64),
        ("0 1.0\n1 2.0\n2 4.0\nName: a, b, dtype: Float32", 32),
        ("[1] 1 2 4", 64),
        ("> x\n[1] 1 2\n[3] 4\n> ", 64),
        ("x =\n\n  Columns 1 through 2\n\n     1     2\n\n  Column 3\n\n     4\n", 64),
        (" Columns 1 and 2:\n\n   1   2\n\n Column 3:\n\n   4\n", 64),
        (">> x\n\nx =\n\n   1.0e+03 *\n\n    0.0010    0.0020    0.0040\n", 64),
        ("   1.0e-03 *\n\n    1000\n    2000\n    4000\n", 64),
        (f"x =\n\n  1{TIMES}3 single row vector\n\n     1     2     4\n", 32),
        (f"x = 3{TIMES}1\n     1\n     2\n     4\n", 64),
        ("3-element Vector{Float64}:\n 1.0\n 2.0\n 4.0", 64),
        ("julia> x\n3-element CuArray{Float32, 1, CUDA.DeviceMemory}:\n 1.0f0\n 2.0\n 4.0\n\njulia> ", 32),
        ("Float16[1.0, 2.0, 4.0]", 16),
    ],
)
def test_vectors(load, text, width):
    assert held(load(text)) == ([1, 2, 4], width)


@pytest.mark.parametrize(
    "text",
    [
        "tf.Tensor(\n[[1. 2. 3.]\n [4. 5. 6.]], shape=(2, 3), dtype=float32)",
        "[array([1., 2., 3.]), array([4., 5., 6.])]",
        "     [,1] [,2]\n[1,]    1    2\n[2,]    4    5\n     [,3]\n[1,]    3\n[2,]    6\n",
        "  a b c\n1 1 2 3\n2 4 5 6\n",
        "A =\n 1.0e+01 *\n Columns 1 through 2\n 0.1 0.2\n 0.4 0.5\n Column 3\n 0.3\n 0.6\n",
        f"2{TIMES}3 Matrix{{Float64}}:\n 1.0  2.0  3.0\n 4.0  5.0  6.0\n",
        f"2{TIMES}3 adjoint(::Matrix{{Float32}}) with eltype Float32:\n 1.0  2.0  3.0\n 4.0  5.0  6.0\n",
    ],
)
def test_matrices(load, text):
    assert load(text, table=True).values.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert load(text, column="1").values.tolist() == [2, 5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.5 tensor([1., 2., 4.])", "number outside"),
        ("x: tensor([1., 2., 4.]) y: tensor([8.])", "after the array"),
        ("tensor([1., 2., 4.])\ntensor([1., 2., 4.])", "line 2.*after the array"),
        ("results\nx: tensor([1., 2., 4.], device='cuda:0')", "line 2.*opens an array"),
        ("(1.0, 2.0, 4.0)", "opens an array"),
        ("{1.0, 2.0, 4.0}", "JSON"),
        ("c(1, 2, 4)", "opens an array"),
        ("x: 1, 2", "stuck"),
        ("1., 2.]", "stuck"),
        ("<1, 2, 4>", "stuck"),
        ("x=1.5, 2\nx=2.5, 4", "stuck"),
        ("x: 1, 2, 4", "not a number$"),
        ("tensor([1., 2.], size=(2,), dtype=torch.quint8, scale=0.1)", "scale="),
        ("tensor([1., 2.], dtype=torch.float8_e8m0fnu)", "type"),
        ("tf.Tensor([1. 2.], shape=(3,), dtype=float32)", "states 3"),
        ("masked_array(data=[1.0, --],\n mask=[False,  True],\n fill_value=1e+20)", "masked_array"),
        ("[1] 1 2\n[1] 4", "line 2.*place 3"),
        ("[3] 4 5", "place 1"),
        ('[1] 1 2\n [ reached getOption("max.print") -- omitted 1 entries ]', "line 2"),
        ("# A tibble: 2 x 1\n      x\n  <dbl>\n1   1.5\n2   2.5", "dbl"),
        ("  Columns 3 through 4\n 1 2\n", "column 1 should"),
        ("  Columns 1 through 2\n 1 2\n 3 4\n Column 3\n 5\n", "3 columns"),
        ("Results\n 1.0e+03 *\n 1\n 2\n", "line 1"),
        ("x =\n 1\n 2\ny =\n 1.0e+03 *\n 3\n", "line 4"),
        (f"103 {TIMES}\n 1\n 2\n", "factor"),
        ("3-element Vector{Float64}:\n 1.0\n 2.0", "states 3"),
        ("30-element Vector{Float64}:\n 1.0\n \u22ee\n 2.0", "truncated"),
        ("2-element Vector{ComplexF64}:\n 1.0 + 0.0im\n 2.0 + 0.0im", "type"),
        ("0    1.0\ndtype: float64\n0    2.0\ndtype: float64", "line 3"),
        ("0    1.0\n1    2.0\n", "row numbers"),
    ],
)
def test_a_paste_that_is_partly_understood_is_refused_without_harmful_advice(load, text, message):
    with pytest.raises(InputError, match=message) as raised:
        load(text)
    assert not any(advice in str(raised.value) for advice in ("\n", "--skip-rows", "--column all"))


def test_a_common_factor_cannot_be_skipped(load):
    with pytest.raises(InputError, match="factor"):
        load("   1.0e+03 *\n\n    1.0000\n    2.0000\n", skip_rows=1)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Column 1\n1\n2\n4\n", {}),
        ("Time [1/s]\n1\n2\n4\n", {}),
        ("[mm]\n1\n2\n4\n", {}),
        ("  1\n  2\n  4\n", {}),
        ("  value\n      1\n      2\n      4\n", {}),
        ('"(0, 1]",1\n"(1, 2]",2\n"(2, 3]",4\n', {}),
        ("12:30,1\n12:31,2\n12:32,4\n", {}),
        ("tensor(0.5),1\ntensor(0.6),2\ntensor(0.7),4\n", {"column": "1"}),
    ],
)
def test_tables_that_resemble_pastes(load, text, options):
    assert held(load(text, **options)) == ([1, 2, 4], None)


def test_printed_digits_of_binary64_stay_approximate(load):
    x = np.array([0.1, 0.2, 1 / 3])
    assert fpsim.diagnose("sum", x, got=load("[1] 0.6333333")).verdict != "not-rounding"
    assert fpsim.diagnose("sum", x, got=load("[1] 0.6333433")).verdict == "not-rounding"


def test_real_pytorch(load):
    torch = pytest.importorskip("torch")
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        x = (torch.arange(60).reshape(2, 3, 10) / 4).to(dtype)
        for printed in (x, x[0, 0, 1], torch.nn.Parameter(x), torch.nn.Parameter(x) * 1, list(x)):
            source = load(f"x: {printed!r}".replace("x: Parameter", "Parameter"))
            assert source.values.tolist() == (x if isinstance(printed, list) else printed).tolist()
            assert (source.natural_format.width == 64) == (dtype == torch.float64)
    with pytest.raises(InputError, match="truncated"):
        load(f"x: {torch.ones(5000)}")


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # From printing float16.
def test_real_pandas(load):
    pd = pytest.importorskip("pandas")
    indexes = (
        None,
        pd.Index([7, 8, 9], name="the id"),
        pd.Index(["a b", "c", "d 1"], name=0),
        pd.date_range("2024-01-01 10:00", periods=3),
        pd.MultiIndex.from_tuples([(1, 1), (1, 2), (2, 1)], names=["i", "j"]),
    )
    for index in indexes:
        for dtype, width in (("float64", 64), ("Float64", 64), ("float32", 32), ("float16", 16)):
            series = pd.Series([1.5, -2, 4], index, dtype, name="x 1")
            assert held(load(repr(series))) == ([1.5, -2, 4], width)
        frame = pd.DataFrame({"a": [1.5, -2, 4], "b": [8, 16, 32]}, index)
        for printed in (frame, frame.set_axis([0, 1], axis=1), frame.set_axis(["unit price", "n"], axis=1)):
            assert load(repr(printed), column="all").values.tolist() == frame.to_numpy().tolist()
        assert load(repr(frame), column="a").values.tolist() == [1.5, -2, 4]
    gap = repr(pd.Series([None, 2, 4], dtype="Float64"))
    assert load(gap, missing="skip").values.tolist() == [2, 4]
    for text, message in (
        (gap, "--missing"),
        (repr(pd.Series(np.ones(100))), "truncated"),
        (repr(pd.DataFrame(np.ones((100, 2)))), "truncated"),
        (repr(pd.DataFrame(np.ones((2, 100)))), "truncated"),
    ):
        with pytest.raises(InputError, match=message):
            load(text, column="all")


def test_e5m2_saved_by_ml_dtypes(load):
    x = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e5m2).reshape(16, 16).T
    for content in (saved(np.save, x), saved(np.savez, x=x)):
        assert same(load(content, raw="e5m2").values, x.astype(np.float32))
        with pytest.raises(InputError, match="--raw e5m2"):
            load(content)


def test_a_second_array_in_a_npy_file_is_not_dropped(load):
    with pytest.raises(InputError, match="after its array"):
        load(saved(np.save, np.ones(2)) * 2)


@pytest.mark.parametrize(("dtype", "offsets"), [("F32", [0, 12]), ("I32", [0, 12]), ("F32", [0, 4]), ("F32", [8, 16])])
def test_safetensors_offsets_must_fit_the_shape(load, dtype, offsets):
    table = {"w": {"dtype": dtype, "shape": [2], "data_offsets": offsets}}
    header = json.dumps(table | {"b": {"dtype": "F32", "shape": [1], "data_offsets": [12, 16]}}).encode()
    with pytest.raises(InputError, match=r"damaged.*(shape|offset)"):
        load(struct.pack("<Q", len(header)) + header + bytes(16), key="w")
