"""Time and peak memory of whole commands as the input grows, and of refusals under a 2 GB memory cap.

python benchmarks/scaling.py [commands] [features] [limits] [refusals] [--only WORD]    # Linux; needs 400 MB of disk

`features` runs each feature at its usual size and at ten times the work, and exits 1 if the time or the memory grows
more than twice as fast as that. `limits` measures each size limit's hungriest route at two moderate sizes, and
extrapolates its memory to the limit.
"""

import argparse
import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from fpsim import limits

ORDERS = ("sequential", "numpy", "random", "cupy")
SIZES = (10**6, 10**7, 10**8)
REFUSED = (
    "reduce -n 1e15",
    "reduce --runs 1e9",
    "reduce -n 1e8 --why",
    "reduce claims.npy",
    "reduce claims.safetensors",
    "reduce --order tree.json",
    "matmul --shape 1e5x1e5x1e5",
    "reveal numpy:sum -n 1e6",
    "sweep -n 1:1e6:1000 --runs 1e5",
    "train --steps 1e9",
    "explain " + "9" * 30_000,
    "explain " + "(" * 5000 + "1" + ")" * 5000,
)
ROOT = Path(__file__).resolve().parents[1]
EXTRAS = ("torch", "triton", "jax", "cuda")
MOST_GROWTH = 20
MACHINE_BYTES = 24e9

# A route is a command of fpsim, or Python after a ">". Its work grows in proportion to {n}.
BLOCK_SUM = (
    f"> x = fpsim.generate('normal', {{n}} * 256); k = fpsim.load_kernel('{ROOT}/tests/ptx/kernels/twins.ptx', "
    "'block_partials'); fpsim.launch(k, x, len(x), np.zeros({n}, 'f4'), grid={n}, block=256, engine='%s')"
)
DEADLOCK = """> from tests.ptx.by_hand import run as launch; import pytest
with pytest.raises(fpsim.KernelError, match='deadlock'):
    wait = 'spin: ld.volatile.global.u32 %r0, [%x]; setp.eq.u32 %p0, %r0, 0; @%p0 bra spin;'
    launch(wait, grid={n}, block=256, device='h100')"""
TRITON = """> import torch, fpsim.triton; from tests.ptx.triton_kernels import softmax; x = torch.randn({n}, 781)
with fpsim.triton.simulate():
    softmax[({n},)](torch.empty_like(x), x, 781, 781, TILE=1024)"""
CAPTURE = """> import torch, fpsim.torch; model = torch.nn.TransformerEncoderLayer(64, 4, 128)
with fpsim.torch.capture('run.fpsim', model):
    for _ in range({n}):
        model(torch.randn(16, 4, 64)).sum().backward()"""
TRAINING = """> import torch, fpsim.torch
def train(device='cpu'):
    torch.manual_seed(0); model = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range({n}):
        optimizer.zero_grad(); model(torch.randn(16, 4, 64).to(device)).square().mean().backward(); optimizer.step()
"""
TWO_RUNS = """for name in 'ab':
    with torch.nn.attention.sdpa_kernel([torch.nn.attention.SDPBackend(int(name == 'a'))]), fpsim.torch.capture(name):
        train()
assert fpsim.torch.audit('a', against='b').verdict == 'rounding'"""
DRAWS = """> import torch, fpsim.torch
with fpsim.torch.simulate():
    torch.randn({n}, device='cuda').softmax(0)"""
HOPPER = """> import cuda.bindings; from examples.hopper_matmul import SOURCE, multiply
multiply(SOURCE, *(fpsim.generate('normal', (rows, 200)).astype('f2') for rows in ({n}, 56)))"""
JAX = """> import jax, jax.numpy as jnp
gradient = jax.grad(lambda table, rows: jnp.tanh(table[rows]).sum())
inputs = fpsim.generate('normal', (100, 32)), np.arange({n}) % 100
assert fpsim.diagnose(gradient, *inputs, got=fpsim.jax.deterministic(gradient)(*inputs)).verdict == 'rounding'"""
SCATTER = (
    "> r = np.random.default_rng(0); x = r.standard_normal({n}, 'f4'); "
    "fpsim.scatter_add(x, r.zipf(1.3, {n}) % 10_000, size=10_000, order='block').bound"
)
CSV = "> open('a.csv', 'w').writelines(%s for i in range({n})); exit(run(['reduce', 'a.csv', '--column', '-1']))"
PLAIN_CSV = CSV % "f'{{i}},item,{{i / 7}}\\n'"
REDUCE_FILE = (
    "> np.lib.format.open_memmap('x.npy', 'w+', '%s', ({n},))[:] = 0.1; exit(run(['reduce', 'x.npy', '--order', '%s']))"
)
THREADS = """> def count(w, out):
    w.atomic_add(out, 0, 1.0, mask=w.lane == 0)
fpsim.launch(count, np.zeros(1, 'f4'), grid={n}, block=256).stats"""
PRODUCT = "matmul --shape 64x512x{n} --order tensor-core"
# Each feature's route, and its usual n.
FEATURES = {
    "many outputs, matmul": ("matmul --shape 1000x1x{n}", 100),
    "many outputs, reduce": ("reduce -n {n}x2 --axis 1", 100_000),
    "CSV": (PLAIN_CSV, 100_000),
    "scatter, block": (SCATTER, 100_000),
    "mxfp4": (f"{PRODUCT} --storage mxfp4 --device b200", 64),
    "nvfp4": (f"{PRODUCT} --storage nvfp4 --device b200", 64),
    "quantize to mxfp8": ("> fpsim.quantize(fpsim.generate('normal', {n}), arithmetic='mxfp8')", 1_000_000),
    "FNUZ sum": ("reduce -n {n} --storage e4m3fnuz --order random", 1_000_000),
    "FNUZ on mi300x": (f"{PRODUCT} --storage e4m3fnuz --device mi300x", 64),
    **{name: (f"{PRODUCT} --storage fp16 --device {name}", 64) for name in ("mi100", "mi250x", "mi300x", "w7900")},
    "splits": (f"{PRODUCT}:splits=4 --storage fp16", 64),
    "torch-cpu": ("> fpsim.reduce(fpsim.generate('normal', {n}), order='torch-cpu:threads=8').bound", 1_000_000),
    "grid-stride": ("reduce -n {n} --order grid-stride", 1_000_000),
    "gloo": ("reduce -n 8x{n} --axis 0 --order gloo", 100_000),
    "nccl": ("reduce -n 8x{n} --axis 0 --order nccl", 100_000),
    **{op: (f"evaluate {op} --shape {{n}}x1000", 64) for op in ("softmax", "log_softmax", "layer_norm", "rms_norm")},
    **{op: (f"evaluate {op} --shape {{n}}", 100_000) for op in ("var", "norm", "cumsum")},
    "linear": ("evaluate linear --shape {n}x256 --shape 256x256", 32),
    "conv2d": ("evaluate conv2d --shape {n}x8x32x32 --shape 8x8x3x3", 2),
    "attention": ("evaluate attention" + " --shape {n}x64x64" * 3, 4),
    "PTX, lockstep": (BLOCK_SUM % "lockstep", 4096),
    "PTX, stepped": (BLOCK_SUM % "stepped", 8),
    "deadlock": (DEADLOCK, 106),
    "Triton": (TRITON, 1000),
    "capture": (CAPTURE, 5),
    "--steps": ("reduce -n {n} --order random --steps", 100_000),
    "fabsum with kahan": ("reduce -n {n} --order fabsum:outer=kahan", 1_000_000),
    "gemv": ("matmul --shape 1x{n}x512 --order gemv", 1024),
    "Hopper": (HOPPER, 128),
    "a CUDA script": (TRAINING + "with fpsim.torch.simulate():\n    train('cuda')", 5),
    "CUDA's draws and math": (DRAWS, 1_000_000),
    "reproducible": (TRAINING + "with fpsim.torch.reproducible():\n    train()", 5),
    "two runs": (TRAINING + TWO_RUNS, 2),
    "JAX": (JAX, 2000),
}
# Each limit, its route, the smaller n that is measured, and how many of the limit's units make one n.
LIMITS = {
    **{
        f"elements, {order}": (limits.ELEMENTS, REDUCE_FILE % ("f4", order), 2 * 10**7, 1)
        for order in ("sequential", "random", "shuffle", "atomic")
    },
    "elements, binary64": (limits.ELEMENTS, REDUCE_FILE % ("f8", "pairwise"), 2 * 10**7, 1),
    "wide terms": (limits.WIDE_TERMS, "reduce -n {n} --order atomic --format fp64 --rounding stochastic", 2 * 10**7, 1),
    "elements in a program's input": (limits.PROGRAM_ELEMENTS, "evaluate var --shape {n}", 10**7, 1),
    "outputs of a product": (limits.MATRIX_OUTPUTS, "matmul --shape 1000x1x{n} --format fp64", 1500, 1000),
    "exact results, reduce": (limits.EXACT_RESULTS, "reduce -n {n}x2 --axis 1", 1_500_000, 1),
    "exact results, softmax": (limits.EXACT_RESULTS, "evaluate softmax --shape {n}x1000", 1500, 1000),
    "256-bit reference": (limits.PRECISE_ELEMENTS, "evaluate softmax --shape {n}x1000 --format fp64", 20, 1000),
    "outputs for --json": (limits.JSON_OUTPUTS, "matmul --shape 1000x1x{n} --json", 20, 1000),
    "terms for --why": (limits.TREE_LEAVES, "reduce -n {n} --why", 100_000, 1),
    "threads": (limits.KERNEL_THREADS, THREADS, 20_000, 256),
    "bytes of plain text": (limits.TEXT_BYTES, CSV % "f'{{i % 89 + 10}}\\n'", 1_000_000, 3),
    "lines of other text": (limits.TEXT_LINES, CSV % "f'{{i}};item;{{i}},5\\n'", 100_000, 1),
}


def measure(*words, cap=resource.RLIM_INFINITY):
    """Seconds, peak megabytes and exit status of one Python process."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *words],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (cap, cap)),
    )
    _, status, usage = os.wait4(process.pid, 0)
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, os.waitstatus_to_exitcode(status)


def cell(*words):
    seconds, megabytes, status = measure("-m", "fpsim", *words)
    assert status == 0, words
    return f"{seconds:.1f} s, {megabytes:,.0f} MB"


def commands(_):
    print(f"| `fpsim reduce` | {' | '.join(f'{n:,} values' for n in SIZES)} |\n|---|{'---:|' * len(SIZES)}")
    for n in SIZES:
        measure("-c", f"import fpsim, numpy; numpy.save('{n}.npy', fpsim.generate('normal', {n}))")
    for order in ORDERS:
        print(f"| `{order}` | {' | '.join(cell('reduce', f'{n}.npy', '--order', order) for n in SIZES)} |", flush=True)

    print("\n| `fpsim matmul` | 256 x 256 x 256 |\n|---|---:|")
    for order in ("sequential", "tiled", "split-k", "tensor-core"):
        print(f"| `{order}` | {cell('matmul', '--shape', '256x256x256', '--order', order)} |", flush=True)


def run_route(route, n):
    """CPU seconds and peak megabytes of a route, in a process of its own."""
    text = route.format(n=n)
    program = f"import sys; sys.path.insert(0, '{ROOT}'); import fpsim, numpy as np; from fpsim.cli.main import run\n"
    words = ("-c", program + text[2:]) if text.startswith(">") else ("-m", "fpsim", *text.split())
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    _, megabytes, status = measure(*words)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert status == 0, text
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, megabytes


def features(word):
    print("| Feature | Usual size | Ten times the work |\n|---|---:|---:|")
    missed = False
    for name, (route, n) in FEATURES.items():
        if word not in name or not all(find_spec(extra) for extra in EXTRAS if f" {extra}" in route):
            continue
        usual, large = run_route(route, n), run_route(route, 10 * n)
        missed |= any(after > MOST_GROWTH * before for before, after in zip(usual, large, strict=True))
        cells = (f"{seconds:.1f} s, {megabytes:,.0f} MB" for seconds, megabytes in (usual, large))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return missed


def reach(word):
    print("| Limit | Bytes for each | GB at the limit, extrapolated |\n|---|---:|---:|")
    missed = False
    for name, (limit, route, n, units) in LIMITS.items():
        if word not in name:
            continue
        small, large = (run_route(route, size)[1] * 1e6 for size in (n, 2 * n))
        each = (large - small) / (n * units)
        total = large + each * (limit - 2 * n * units)
        missed |= total > MACHINE_BYTES
        print(f"| {name} | {each:,.1f} | {total / 1e9:.1f} |", flush=True)
    return missed


def refusals(_):
    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (900000000,)}\n"
    Path("claims.npy").write_bytes(b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header)
    header = b'{"x":{"dtype":"F32","shape":[900000000],"data_offsets":[0,3600000000]}}'
    Path("claims.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    Path("tree.json").write_text('{"kind": "fpsim-tree", "version": 1, "n": 1000000000000}')
    refused = [measure("-m", "fpsim", *line.split(), cap=2 * 2**30) for line in REFUSED]
    assert all(status == 2 for *_, status in refused)
    print(f"\nThe slowest of {len(refused)} refusals took {max(seconds for seconds, *_ in refused):.1f} s.")


def main():
    parts = {"commands": commands, "features": features, "limits": reach, "refusals": refusals}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--only", default="", metavar="WORD", help="only the features or limits named with it")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        missed = [parts[name](given.only) for name in given.parts]
    return int(any(missed))


if __name__ == "__main__":
    sys.exit(main())
