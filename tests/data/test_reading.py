"""Every form of file gives the bits of a clean one, or an error that names the line and the cure."""

import io
import json
import pickle
import struct

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import fpsim
from fpsim import InputError
from fpsim.data.read_file import read, read_stream
from fpsim.data.read_options import ReadOptions
from fpsim.ieee.formats import BINARY32, as_format
from tests.oracles import normal, same

WANT = np.float32([0.1, -2.5, 1500])


@pytest.fixture
def load(tmp_path):
    def call(content, name="file.txt", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(str(tmp_path / name), ReadOptions(**options)).source

    return call


def saved(save, *args, **arrays):
    save(stream := io.BytesIO(), *args, **arrays)
    return stream.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "0.1\n-2.5\n1500\n",
        "0.1 -2.5 1500",
        "0.1, -2.5, 1.5e3\n",
        "0.1\r\n-2.5\r\n1500",
        "0.1\r-2.5\r1500\r",
        "\ufeff0.1\n-2.5\n1500\n",
        *("\ufeffx\r\n0.1\r\n-2.5\r\n1500\r\n".encode(e) for e in ("utf-16-le", "utf-16-be")),
        "H\u00f6he\r0,1\r-2,5\r1\u00a0500,0\r".encode("mac-roman"),
        b"\xef\xbb\xbf0.1\n-2.5\n1500\n# \xb0C\n",
        "\u00b0C\n0.1\n-2.5\n1500\n".encode("cp1252"),
        "Results of run 3\n\nvalue\n0.1\n-2.5\n1500\n",
        "# made by hand, 2024\n0.1  # first\n\n\n-2.5\n% more\n1500\n",
        '"value"\n"0.1"\n"-2.5"\n"1,500.0"\n',
        "value\n0,1\n-2,5\n1500\n",
        "day;value\nmon;0,1\n;\ntue;-2,5\nwed;1.500,0\n",
        "day;value\nmon;0,1\ntue;-2,5\nwed;1\u00a0500,0\n",
        "sep=;\nday;value\nmon;0.1\ntue;-2.5\nwed;1500\n",
        "day\tvalue\nmon\t0.1\ntue\t\u22122.5\nwed\t1.5D+03\n",
        'day,value,\n"mon,\nearly",0.1,\ntue,-2.5,\nwed,1500,\n',
        "1/10\n-0x1.4p1\n+1500.\n",
        "[0.1, -2.5, 1500]",
        "```json\n// pasted\n[0.1, -2.5, 1500]\n```\n",
        "value\n\uff10\uff0e\uff11\n-2.5\n1500\n",
        '{"name": "x", "values": [0.1, -2.5, 1500]}',
        '[{"v": 0.1}, {"v": -2.5}, {"v": "1500"}]',
        "[ 1.0e-01 -2.5e+00\n  1.5e+03]",
        "array([ 1.0e-01, -2.5e+00,  1.5e+03], dtype=float32)",
        "x = np.array([0.1, -2.5, 1500.])",
        "tensor([ 1.0000e-01, -2.5000e+00,\n   1.5000e+03], device='cuda:0', grad_fn=<MulBackward0>)",
        "[np.float32(0.1), np.float32(-2.5), np.float32(1500.0)]",
        saved(np.save, WANT),
        saved(np.save, WANT.astype(">f4")),
        saved(np.savez_compressed, only=WANT),
        saved(np.savetxt, WANT, header="value"),
    ],
)
def test_forms_of_one_column(load, content):
    assert same(load(content).store(BINARY32), WANT)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id,Temp Max\n1,0.1\n2,-2.5\n3,1500\n", {"column": "temp_max"}),
        ("Station 7,,\nExported,2024,\nid,T,n\n1,0.1,a\n,,\n2,-2.5,b\n3,1500,c\n", {"column": "t"}),
        ("id,T\n-,degC\n1,0.1\n2,-2.5\n3,1500\n", {"column": "T"}),
        ("1 0.1\n2 -2.5\n3 1500\n", {"column": "1"}),
        ("# id T\n1 0.1\n2 -2.5\n3 1500\n", {"column": "T"}),
        (",0\n0,0.1\n1,-2.5\n2,1500\n", {"column": "0"}),
        ("0.1 -2.5\n1500\n", {"column": "all"}),
        ("id,v\n#1,0.1\n#2,-2.5\n3,1500\n", {"column": "v", "comments": "none"}),
        ("id,v\na,0.1\n# b,7\nc,-2.5\nd,1500\n", {"comments": "skip"}),
        ("where,2023,2024\na,1,0.1\nb,2,-2.5\nc,3,1500\n", {"column": "2024"}),
        ("what,v\nmin,0.1\nmean,-2.5\nmax,1500\n", {"skip_footer": 0}),
        ("film,v\nUp,0.1\nHer,-2.5\nTotal Recall,1500\n", {}),
        ("Parameter containing:\ntensor([0.1, -2.5, 1500.], requires_grad=True)", {}),
        ("[tensor(0.1000), tensor(-2.5000), tensor(1500.)]", {}),
        ("0,100\n-2,500\n1500\n", {"decimal": "comma"}),
        ("0.1\n-2.5\n1,500\n", {"delimiter": "none"}),
        ("a,v\nx,0.1\ny,\nz,-2.5\nu,NA\nw,1500\n", {"missing": "skip"}),
        ("2024\n0.1\n-2.5\n1500\nend\n", {"skip_rows": 1, "skip_footer": 1}),
        (saved(np.savez, a=WANT, b=WANT * 2), {"key": "a"}),
        (WANT.tobytes(), {"raw": "float32"}),
    ],
)
def test_options_settle_the_rest(load, content, options):
    assert same(load(content, **options).store(BINARY32), WANT)


@pytest.mark.parametrize(
    "content",
    [
        "1,2\n3,4\n",
        "Matrix A\n1,2\n3,4\n",
        "a;b\n1;2\n3;4",
        "[[1, 2], [3, 4]]",
        "[[1. 2.]\n [3. 4.]]",
        ",0,1\n0,1,2\n1,3,4\n",
    ],
)
def test_matrices(load, content):
    assert load(content, table=True).values.tolist() == [[1, 2], [3, 4]]


def test_narrow_binary_formats(load):
    x = normal((3, 4)).astype(ml_dtypes.bfloat16)
    header = json.dumps({"w": {"dtype": "BF16", "shape": [3, 4], "data_offsets": [0, 24]}}).encode()
    for source in (
        load(x.tobytes(), raw="bf16@3x4"),
        load(saved(np.save, x), raw="bfloat16"),
        load(struct.pack("<Q", len(header)) + header + x.tobytes()),
        load(repr(x)),
    ):
        assert source.format.name == "bfloat16" and same(source.values, x.astype(np.float32))


@pytest.mark.parametrize(
    "name",
    [
        "bool",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "float32",
        "float64",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e4m3fnuz",
        "float8_e5m2fnuz",
    ],
)
def test_safetensors_of_every_dtype_from_a_file_and_a_pipe(load, name):
    want = np.array([[0, 1.25, 3], [0.4375, 20, 96]]).astype(getattr(ml_dtypes, name, name))
    data = safetensors.numpy.save({"a": normal(3), "w": want, "z": np.ones(5, np.uint8)}, {"note": "x"})
    for source in load(data, key="w"), read_stream(io.BytesIO(data), ReadOptions(key="w")).source:
        assert source.values.tolist() == want.astype(np.float64).tolist()
        assert source.format == (as_format(want.dtype) if "float" in name else None)


def test_safetensors_cut_anywhere_are_refused_in_one_line(load):
    data = safetensors.numpy.save({"w": WANT})
    for length in range(1, len(data)):
        with pytest.raises(InputError, match=r"m\.safetensors: it is a damaged or cut-short[^\n]*$"):
            load(data[:length], "m.safetensors")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["7", "12", "0.1\r\n-2.5\r\n", "\u6e29\u5ea6\n15\n"])
def test_encodings_that_are_not_read_are_never_misread(load, encoding, text):
    with pytest.raises(InputError, match="save it as plain UTF-8"):
        load(text.encode(encoding))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_of_every_version_in_fortran_order_and_as_e5m2(load, version):
    x = np.asfortranarray([[1, -2.5, 3], [0.25, 6, 96]])
    for values, options in ((x, {}), (x.astype(ml_dtypes.float8_e5m2), {"raw": "e5m2"})):
        data = saved(np.lib.format.write_array, values, version)
        assert load(data, **options).values.tolist() == x.tolist()


def test_npy_from_python_2(load):
    assert load(npy_claiming("(2L, 2L)")).values.shape == (2, 2)


def npy_claiming(shape):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + bytes(16)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,234\n", "line 1.*--decimal"),
        ("1,234\n5,678\n", "line 1.*--decimal"),
        ("value\n1,234\n5,678\n", "line 2.*--decimal"),
        ("a;v\nx;1,5\ny;2.5\n", "line 2.*line 3.*--decimal"),
        ("a,v\nx,1\ny,\nz,3\n", "line 3.*empty.*--missing"),
        ("a,v\nx,\ny,2\nz,3\n", "line 2.*empty.*--missing"),
        ("NA\n1\n2\n", "line 1.*--missing"),
        ("a,b\n1,2\n3,4\n", "line 2.*'a', 'b'.*--column"),
        ("1\n2\nthree\n4\n", "line 3.*'three'"),
        ("1.5.2\n2\n3\n", "line 1.*'1.5.2'"),
        ("v\n12%\n3\n4\n", "line 2.*'12%'"),
        ("1\n#DIV/0!\n3\n", "line 2.*DIV"),
        ("a,v\nx,oops\ny,2\nz,3\n", "line 2.*'oops'"),
        ("x,1\ny,oops\nz,3\nw,4\n", "line 2.*'oops'"),
        ("day,v\n2024-01-01,oops\n2024-01-02,2\n2024-01-03,3\n", "line 2.*'oops'"),
        ("value\nabout 10.5\n1\n2\n", "line 2"),
        ('v\n1\n""\n2\n', "line 3.*--missing"),
        ("my numbers\n[1, 2, 3]\n", "line 2.*array"),
        ("Measurements\n1 200.5\n2 300.25\n", "line 2.*--column"),
        ("1 200\n5\n7\n9\n", "line 1"),
        ("Matrix A\n1,200,300\n4,500,600\n", "line 2.*--column"),
        ("color,price\nred,5\n#ff0000,10\nblue,30\n", "line 3.*--comments"),
        ("a,v\nx,5\ny,10\nTotal sales,15\n", "line 4.*--skip-footer 1"),
        ("a,v\nx,5\ny,10\n,15\n,\n", "line 4.*--skip-footer 2"),
        ("a,v\nx,5\nSubtotal,5\ny,10\n", "line 3.*summary"),
        ("a;v\nx;1.234\ny;12\n", "line 2.*--decimal"),
        ("id,price\n1,$5\n2,$6\n", "2 numeric columns"),
        ("1\n1_000\n", "line 2"),
        ("a,v\nx,1\ny,2,5\nz,3\nw,4\n", "line 3"),
        ("a,v\nx,1\ny,2\nTotal,3\n", "line 4.*--skip-footer"),
        ('a,v\nx,1\n"y,2\nz,3\nw",4\n', "line 3.*quote"),
        ("hello world\n", "not a number"),
        ("array([1., 2., ...,\n 9.])", "line 1.*truncated"),
        ("[1, 2", "never closed"),
        ("[1, null]", "--missing"),
        ("[[1, 2], [3]]", "differ in length"),
        ("[1, 2]\n[3, 4]\n", "line 2"),
        ("[" * 5000, "deep"),
        ('{"a": [1], "b": [2]}', "--key"),
        (pickle.dumps([1.0]), "pickle.*numpy.save"),
        (saved(np.save, np.array([{}]), allow_pickle=True), "pickle"),
        (saved(np.savez, a=WANT, b=WANT), "--key: 'a', 'b'"),
        (saved(np.save, np.zeros(2, complex)), "complex"),
        (saved(np.save, np.zeros(2, ml_dtypes.bfloat16)), "--raw"),
        (saved(np.save, WANT)[:-3], "cut short"),
        (npy_claiming("((4,"), "damaged"),
        (npy_claiming((10**8,)), "cut short"),
        (npy_claiming((10**6, 10**6)), "limit"),
        (bytes(range(256)), "--raw"),
        ("1.5\n25\n".encode("utf-16")[:-3], "UTF-16.*cut short"),
        (safetensors.numpy.save({"w": np.zeros(2, np.complex64)}), "dtype 'C64'"),
    ],
)
def test_ambiguous_and_broken_files(load, content, message):
    with pytest.raises(InputError, match=rf"file\.txt: .*{message}") as raised:
        load(content)
    assert "\n" not in str(raised.value)


def test_text_is_not_rounded_through_float64(load):
    assert fpsim.reduce(load("v\n1,00000005960464477539062500000001\n")).bits == 0x3F800001


@pytest.mark.parametrize("content", ["where,2023,2024\na,1,2\nb,3,4\n", "0,1\n1.5,2.5\n3.5,4.5\n"])
def test_a_header_of_numbers_is_not_summed(load, content):
    with pytest.raises(InputError, match=r"line 1.*--skip-rows 1"):
        load(content, column="1")
    assert [len(load(content, column="1", skip_rows=rows).values) for rows in (0, 1)] == [3, 2]
