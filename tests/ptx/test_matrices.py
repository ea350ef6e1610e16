"""mma, wmma and the instructions that move tiles, against the layouts as the PTX ISA states them."""

from fractions import Fraction

import numpy as np
import pytest

import fpsim
from fpsim.array.containers import to_bits
from fpsim.errors import KernelError, UnsupportedError
from fpsim.ieee.formats import as_format
from fpsim.matrix_units.tensor_core import plain_chain

ENGINES = ["lockstep", "stepped"]
BYTES = {"f16": 2, "bf16": 2, "tf32": 4, "e4m3": 1, "e5m2": 1, "s8": 1, "u8": 1, "f32": 4, "s32": 4, "f64": 8}
NATIVE = {"f16": "f2", "f32": "f4", "f64": "f8", "s8": "i1", "u8": "u1", "s32": "i4"}
FORMATS = {"f16": "binary16", "bf16": "bfloat16", "tf32": "tf32", "e4m3": "e4m3", "e5m2": "e5m2", "f32": "binary32"}


def kernel(body):
    """`body` has the pointers %pa to %pd, its thread's number %t, and registers of 32 bits (%a0) and 64 (%A0)."""
    loads = "".join(f"ld.param.u64 %p{name}, [{name}];\n" for name in "dabc")
    return fpsim.load_kernel(f""".version 8.7
.target sm_70
.address_size 64
.entry k(.param .u64 d, .param .u64 a, .param .u64 b, .param .u64 c) {{
.reg .b64 %pd, %pa, %pb, %pc, %at, %A<8>, %B<8>, %C<8>, %D<8>;
.reg .b32 %t, %u, %s, %a<8>, %b<8>, %c<8>, %d<8>;
.reg .pred %q;
.shared .align 16 .b8 tiles[1024];
{loads}mov.u32 %t, %tid.x;
{body}
ret;
}}
""")


def listed(name, count):
    return "{" + ", ".join(f"%{name}{i}" for i in range(count)) + "}"


def moves(opcode, name, count):
    """Each thread loads or stores `count` neighbouring registers of the array `name`."""
    size = 8 if name.isupper() else 4
    lines = [f"mad.wide.u32 %at, %t, {size * count}, %p{name.lower()};"]
    for i in range(count):
        operands = [f"%{name}{i}", f"[%at+{size * i}]"]
        lines.append(f"{opcode}.global.b{8 * size} {', '.join(operands if opcode == 'ld' else operands[::-1])};")
    return "\n".join(lines) + "\n"


def run(body, d, a, b=None, c=None, threads=32, **options):
    arrays = [np.zeros(1, np.uint8) if x is None else np.array(x, order="C").view(np.uint8) for x in (d, a, b, c)]
    launch = fpsim.launch(kernel(body), *arrays, grid=1, block=threads, **options)
    return launch.outputs[0].view(d.dtype).reshape(d.shape)


def drawn(kind, shape, seed):
    """Values of a PTX type, and their encodings."""
    random = np.random.default_rng(seed)
    if kind[0] in "su":
        limits = np.iinfo(NATIVE[kind])
        values = random.integers(limits.min, limits.max, shape, endpoint=True).astype(NATIVE[kind])
        return values, values.view(f"u{BYTES[kind]}")
    values = random.normal(size=shape) * 2.0 ** random.integers(-4, 4, shape)
    if kind == "f64":
        return values, values.view("u8")
    values = fpsim.quantize(values, arithmetic=FORMATS[kind])
    if kind == "tf32":  # The low bits of the register must be ignored.
        return values, values.astype("f4").view("u4") | random.integers(0, 2**13, shape).astype("u4")
    return values, to_bits(values, as_format(FORMATS[kind])).astype(f"u{BYTES[kind]}")


def plain_product(a, b, c, factor, accumulator, device, depth=None):
    """D, one element at a time."""
    if accumulator == "s32":
        return (a.astype("i8") @ b.astype("i8") + c).astype("i4")
    d = np.empty(c.shape, NATIVE[accumulator])
    for i, j in np.ndindex(c.shape):
        total, row, column = float(c[i, j]), a[i].tolist(), b[:, j].tolist()
        if accumulator == "f64":
            for x, y in zip(row, column, strict=True):
                total = float(Fraction(x) * Fraction(y) + Fraction(total))
        else:
            (core,) = (core for core in fpsim.Device(device).tensor_cores if core.storage == as_format(FORMATS[factor]))
            step = depth or len(row)
            for k in range(0, len(row), step):
                total = plain_chain(
                    core, row[k : k + step], column[k : k + step], total, as_format(FORMATS[accumulator])
                )
        d[i, j] = total
    return d


# The row and column of element i, in the lane with groupID g and threadID_in_group t, by the factors' bytes.
A_PLACE = {
    1: lambda g, t, i: (g if i < 4 or 8 <= i < 12 else g + 8, 4 * t + (i & 3) + (16 if i >= 8 else 0)),
    2: lambda g, t, i: (g if i < 2 or 4 <= i < 6 else g + 8, 2 * t + (i & 1) + (8 if i >= 4 else 0)),
    4: lambda g, t, i: (g if i in (0, 2) else g + 8, t if i < 2 else t + 4),
    8: lambda g, t, i: (g if i % 2 == 0 else g + 8, 2 * i + t if i % 2 == 0 else 2 * i - 2 + t),
}
B_PLACE = {
    1: lambda g, t, i: (4 * t + (i & 3) + (16 if i >= 4 else 0), g),
    2: lambda g, t, i: (2 * t + (i & 1) + (8 if i >= 2 else 0), g),
    4: lambda g, t, i: (t if i == 0 else t + 4, g),
    8: lambda g, t, i: (t + 4 * i, g),
}


def c_place(g, t, i):
    return g if i < 2 else g + 8, 2 * t + (i & 1)


def by_lane(matrix, place):
    return np.array([[matrix[place(lane >> 2, lane % 4, i)] for i in range(matrix.size // 32)] for lane in range(32)])


def mma(shape, factor, accumulator, a, b, c, modifier="", second=None, guard="", **options):
    """Runs mma on encodings that are already dealt out to threads."""
    names = "DABC" if factor == "f64" else "dabc"
    counts = [x[0].nbytes // max(BYTES[factor], 4) for x in (c, a, b, c)]
    body = "".join(moves("ld", name, count) for name, count in zip(names[1:], counts[1:], strict=True))
    types = f"{modifier}.{accumulator}.{factor}.{second or factor}.{accumulator}"
    operands = ", ".join(map(listed, names, counts))
    body += f"{guard} mma.sync.aligned.m{shape[0]}n{shape[1]}k{shape[2]}.row.col{types} {operands};\n"
    return run(body + moves("st", names[0], counts[0]), np.zeros_like(c), a, b, c, threads=len(c), **options)


def dealt(shape, factor, accumulator, seed=0):
    """The values of A, B and C, and the encodings that each lane holds."""
    m, n, k = shape
    matrices = drawn(factor, (m, k), seed), drawn(factor, (k, n), seed + 1), drawn(accumulator, (m, n), seed + 2)
    places = A_PLACE[BYTES[factor]], B_PLACE[BYTES[factor]], c_place
    return [values for values, _ in matrices], [by_lane(x[1], place) for x, place in zip(matrices, places, strict=True)]


PRODUCTS = [
    ((16, 8, 8), "f16", "f32", "t4"),
    ((16, 8, 8), "f16", "f16", "h100"),
    ((16, 8, 16), "f16", "f32", "a100"),
    ((16, 8, 16), "f16", "f32", "h100"),
    ((16, 8, 16), "f16", "f16", "a100"),
    ((16, 8, 8), "bf16", "f32", "a100"),
    ((16, 8, 16), "bf16", "f32", "b200"),
    ((16, 8, 4), "tf32", "f32", "a100"),
    ((16, 8, 8), "tf32", "f32", "a100"),
    ((16, 8, 8), "tf32", "f32", "h100"),
    ((16, 8, 32), "e4m3", "f32", "l40s"),
    ((16, 8, 32), "e5m2", "f16", "rtx4090"),
    ((8, 8, 16), "s8", "s32", "t4"),
    ((16, 8, 16), "u8", "s32", "a100"),
    ((16, 8, 32), "s8", "s32", "a100"),
    ((8, 8, 4), "f64", "f64", "a100"),
    ((16, 8, 4), "f64", "f64", "h100"),
    ((16, 8, 8), "f64", "f64", "h100"),
    ((16, 8, 16), "f64", "f64", "h100"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "factor", "accumulator", "device"), PRODUCTS, ids=str)
def test_mma_follows_the_layouts_and_the_plain_tensor_core(shape, factor, accumulator, device):
    warps = [dealt(shape, factor, accumulator, seed) for seed in (0, 10)]
    held = [np.concatenate(parts) for parts in zip(*(lanes for _, lanes in warps), strict=True)]
    expected = np.concatenate([by_lane(plain_product(*x, factor, accumulator, device), c_place) for x, _ in warps])
    for engine in ENGINES:
        got = mma(shape, factor, accumulator, *held, device=device, engine=engine)
        assert got.tobytes() == expected.tobytes()


@pytest.mark.parametrize("device", ["h100", "b200"])
def test_8_bit_mma_runs_on_the_binary16_core_of_later_gpus(device):
    (a, b, c), held = dealt((16, 8, 32), "e4m3", "f32")
    options = {"order": "tensor-core:instruction=mma", "storage": "e4m3", "arithmetic": "binary32", "device": device}
    expected = by_lane(fpsim.matmul(a, b, c, **options).value.astype("f4"), c_place)
    assert mma((16, 8, 32), "e4m3", "f32", *held, device=device).tobytes() == expected.tobytes()


def test_mma_of_e4m3_by_e5m2_equals_mma_sims():
    torch, sim = pytest.importorskip("torch"), pytest.importorskip("mmasim.nv_ptx.sim")
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (16, 32), "u1") & 0x8F, rng.integers(0, 256, (32, 8), "u1") & 0xBB
    a[::2] &= 0x83
    unit = sim.MMA("Ada Lovelace", "m16n8k32.f32.e4m3.e5m2.f32")
    expected = unit(torch.from_numpy(a).view(unit.a_type), torch.from_numpy(b).view(unit.b_type), torch.zeros(16, 8))
    held = by_lane(a, A_PLACE[1]), by_lane(b, B_PLACE[1]), np.zeros((32, 4), "f4")
    got = mma((16, 8, 32), "e4m3", "f32", *held, second="e5m2", device="l40s")
    assert got.tobytes() == by_lane(expected.numpy(), c_place).tobytes()


@pytest.mark.parametrize(("modifier", "expected"), [("", -(2**31) + 32 * 127 * 255 - 1), (".satfinite", 2**31 - 1)])
def test_integer_sums_wrap_or_saturate(modifier, expected):
    a, b, c = np.full((32, 16), 127, "i1"), np.full((32, 8), 255, "u1"), np.full((32, 4), 2**31 - 1, "i4")
    assert (mma((16, 8, 32), "s8", "s32", a, b, c, modifier, second="u8") == expected).all()


def test_infinities_pass_and_a_nan_is_the_gpus_own():
    a, b = np.ones((16, 8), "f2"), np.ones((8, 8), "f2")
    a[0, 0], b[0, 0] = np.inf, 0
    expected = np.full((16, 8), 8, "f4")
    expected[:, 0], expected[0] = 7, np.inf
    expected.view("u4")[0, 0] = 0x7FFFFFFF
    got = mma((16, 8, 8), "f16", "f32", by_lane(a, A_PLACE[2]), by_lane(b, B_PLACE[2]), np.zeros((32, 4), "f4"))
    assert got.tobytes() == by_lane(expected, c_place).tobytes()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_row_of_mmas_gives_what_each_does_alone(engine):
    """The second overwrites what the first reads, the third needs both, and one warp skips them all."""
    _, (a, b, c) = dealt((16, 8, 8), "f16", "f32")
    held = [np.concatenate([x, x]) for x in (a, b, np.hstack([c, -c]))]
    first, second = listed("c", 4), "{%c4, %c5, %c6, %c7}"
    operands = [(listed("d", 4), "%a0", first), (first, "%a1", second), (second, "%c0", listed("d", 4))]
    row = [f"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {d}, {{%a0, {x}}}, {{%b0}}, {c};" for d, x, c in operands]
    start = moves("ld", "a", 2) + moves("ld", "b", 1) + moves("ld", "c", 8) + "setp.lt.u32 %q, %t, 32; @%q bra end;"
    end = moves("st", "c", 8).replace("%pc", "%pd")
    together, apart = (
        run(f"{start}{between.join(row)} end: {end}", held[2], *held, threads=64, engine=engine)
        for between in ("", "mov.u32 %u, 0;")
    )
    assert together.tobytes() == apart.tobytes() != held[2].tobytes()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_warp_may_skip_mma_but_a_part_of_one_may_not(engine):
    ones = np.ones((64, 4), "f2"), np.ones((64, 2), "f2"), np.ones((64, 4), "f4")
    cleared = f"mov.v4.b32 {listed('d', 4)}, {{0, 0, 0, 0}};"
    got = mma((16, 8, 8), "f16", "f32", *ones, guard=f"{cleared} setp.ge.u32 %q, %t, 32; @%q", engine=engine)
    assert (got[:32] == 0).all() and (got[32:] == 9).all()
    with pytest.raises(KernelError, match=r"whole warp, and lane 8 .*warp 1"):
        mma((16, 8, 8), "f16", "f32", *ones, guard=f"{cleared} setp.lt.u32 %q, %t, 40; @%q", engine=engine)


@pytest.mark.parametrize(
    ("shape", "factor", "accumulator", "options", "message"),
    [
        ((16, 8, 32), "e4m3", "f32", {"device": "a100"}, "a100 has no tensor core for .e4m3"),
        ((8, 8, 4), "f64", "f64", {"device": "t4"}, "t4 has no tensor core for .f64"),
        ((16, 8, 32), "e4m3", "f32", {"second": "s8"}, "no model"),
        ((16, 8, 16), "bf16", "f16", {}, "no model"),
        ((16, 8, 16), "f16", "f32", {"modifier": ".sp"}, r"mma\.sync.*\.sp"),
    ],
)
def test_products_with_no_model_are_refused(shape, factor, accumulator, options, message):
    with pytest.raises(UnsupportedError, match=message):
        mma(shape, factor, accumulator, *dealt(shape, factor, accumulator)[1], **options)


def tile_place(lane, half, transposed):
    """Which element of a tile is in a half of a lane's register."""
    row, column = lane // 4, 2 * (lane % 4) + half
    return (column, row) if transposed else (row, column)


def row_addresses(tiles):
    """Puts in %u the address of the row (5 t + 3) % 64. Lanes that give no address hold a wild one."""
    return f"""mad.lo.u32 %u, %t, 5, 3; and.b32 %u, %u, 63; mad.lo.u32 %u, %u, 16, %d7;
    and.b32 %c0, %t, 31; setp.lt.u32 %q, %c0, {8 * tiles}; selp.b32 %u, %u, 999999, %q;\n"""


OWN_ROW = "mov.u32 %d7, tiles; mad.lo.u32 %s, %t, 16, %d7;\n"


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("trans", ["", ".trans"])
@pytest.mark.parametrize("tiles", [1, 2, 4])
def test_ldmatrix_and_stmatrix(tiles, trans, engine):
    memory = np.arange(1, 513, dtype="u2").reshape(64, 8)
    registers, stored = np.zeros((64, tiles, 2), "u2"), np.zeros_like(memory)
    for warp, lane, tile, half in np.ndindex(2, 32, tiles, 2):
        row, column = tile_place(lane, half, trans)
        place = (5 * (32 * warp + 8 * tile + row) + 3) % 64, column
        registers[32 * warp + lane, tile, half] = stored[place] = memory[place]
    form = f"sync.aligned.m8n8.x{tiles}{trans}.shared.b16"
    fill = f"{OWN_ROW}{moves('ld', 'a', 4)}st.shared.v4.b32 [%s], {listed('a', 4)}; bar.sync 0;\n{row_addresses(tiles)}"

    load = f"{fill}ldmatrix.{form} {listed('d', tiles)}, [%u];\n{moves('st', 'd', tiles)}"
    assert np.array_equal(run(load, np.zeros_like(registers), memory, threads=64, engine=engine), registers)

    store = f"{fill}{moves('ld', 'b', tiles)}stmatrix.{form} [%u], {listed('b', tiles)}; bar.sync 0;\n"
    store += f"ld.shared.v4.b32 {listed('d', 4)}, [%s];\n{moves('st', 'd', 4)}"
    zeros = np.zeros_like(memory)
    assert np.array_equal(run(store, zeros, zeros.copy(), registers, threads=64, engine=engine), stored)


def test_movmatrix():
    tiles = np.arange(128, dtype="u2").reshape(2, 8, 8)
    body = f"{moves('ld', 'a', 1)}movmatrix.sync.aligned.m8n8.trans.b16 %d0, %a0;\n{moves('st', 'd', 1)}"
    assert np.array_equal(run(body, np.zeros_like(tiles), tiles, threads=64), tiles.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("shape", "factor", "accumulator", "registers", "layouts", "device"),
    [
        ((16, 16, 16), "f16", "f32", (8, 8, 8), "row col row row", "a100"),
        ((16, 16, 16), "f16", "f16", (8, 8, 4), "col row col row", "v100"),
        ((32, 8, 16), "f16", "f32", (8, 8, 8), "row row row col", "t4"),
        ((8, 32, 16), "f16", "f16", (8, 8, 4), "col col row col", "h100"),
        ((32, 8, 16), "bf16", "f32", (8, 2, 8), "col col col col", "a100"),
        ((8, 32, 16), "bf16", "f32", (2, 8, 8), "row col row row", "h100"),
        ((16, 16, 8), "tf32", "f32", (4, 4, 8), "row col row row", "h100"),
        ((16, 16, 16), "s8", "s32", (2, 2, 8), "row row row row", "a100"),
        ((8, 32, 16), "u8", "s32", (1, 4, 8), "col col col row", "t4"),
        ((8, 8, 4), "f64", "f64", (1, 1, 2), "row col row row", "a100"),
    ],
    ids=str,
)
def test_wmma_multiplies_matrices_in_memory(shape, factor, accumulator, registers, layouts, device):
    (m, n, k), stride = shape, 48
    matrices = drawn(factor, (m, k), 0), drawn(factor, (k, n), 1), drawn(accumulator, (m, n), 2)
    expected = plain_product(*(x[0] for x in matrices), factor, accumulator, device, 4 if factor == "tf32" else None)
    layouts, geometry = layouts.split(), f"m{m}n{n}k{k}"
    a, b, c, d = map(listed, "ABCD" if factor == "f64" else "abcd", (*registers, registers[2]))

    def laid_out(matrix, layout):
        lines = matrix if layout == "row" else matrix.T
        return np.pad(lines, [(0, 0), (0, stride - lines.shape[1])])

    types = f"{accumulator}.{accumulator}" if factor == "f16" else f"{accumulator}.{factor}.{factor}.{accumulator}"
    body = f"""wmma.load.a.sync.aligned.{layouts[0]}.{geometry}.global.{factor} {a}, [%pa], {stride};
    wmma.load.b.sync.aligned.{layouts[1]}.{geometry}.{factor} {b}, [%pb], {stride};
    wmma.load.c.sync.aligned.{layouts[2]}.{geometry}.global.{accumulator} {c}, [%pc], {stride};
    wmma.mma.sync.aligned.{layouts[0]}.{layouts[1]}.{geometry}.{types} {d}, {a}, {b}, {c};
    wmma.store.d.sync.aligned.{layouts[3]}.{geometry}.global.{accumulator} [%pd], {d};"""
    expected = np.ascontiguousarray(expected if layouts[3] == "row" else expected.T)
    inputs = [laid_out(bits, layout) for (_, bits), layout in zip(matrices, layouts, strict=False)]
    for engine in ENGINES:
        assert run(body, np.zeros_like(expected), *inputs, device=device, engine=engine).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("geometry", "shape", "place"),
    [
        ("m16n16k16", (16, 16), lambda g, t, i: (g + 8 * (i >> 1 & 1), 2 * t + (i & 1) + 8 * (i >> 2))),
        ("m32n8k16", (32, 8), lambda g, t, i: (g + 8 * (i >> 1), 2 * t + (i & 1))),
        ("m8n32k16", (8, 32), lambda g, t, i: (2 * t + (i & 1), g + 8 * (i >> 1))),
    ],
)
def test_wmma_accumulators_lie_where_ptxas_loads_them(geometry, shape, place):
    """Kernels that apply a bias or a mask in registers rely on this."""
    matrix = np.arange(256, dtype="f4").reshape(shape)
    body = f"wmma.load.c.sync.aligned.row.{geometry}.global.f32 {listed('d', 8)}, [%pa];\n{moves('st', 'd', 8)}"
    assert np.array_equal(run(body, np.zeros((32, 8), "f4"), matrix), by_lane(matrix, place))
