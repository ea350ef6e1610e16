"""Time and peak memory of whole commands as the input grows, and of refusals under a 2 GB memory cap.

python benchmarks/scaling.py    # Linux; needs 400 MB of disk
"""

import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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


def main():
    print(f"| `fpsim reduce` | {' | '.join(f'{n:,} values' for n in SIZES)} |\n|---|{'---:|' * len(SIZES)}")
    for n in SIZES:
        measure("-c", f"import fpsim, numpy; numpy.save('{n}.npy', fpsim.generate('normal', {n}))")
    for order in ORDERS:
        print(f"| `{order}` | {' | '.join(cell('reduce', f'{n}.npy', '--order', order) for n in SIZES)} |", flush=True)

    print("\n| `fpsim matmul` | 256 x 256 x 256 |\n|---|---:|")
    for order in ("sequential", "tiled", "split-k", "tensor-core"):
        print(f"| `{order}` | {cell('matmul', '--shape', '256x256x256', '--order', order)} |", flush=True)

    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (900000000,)}\n"
    Path("claims.npy").write_bytes(b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header)
    header = b'{"x":{"dtype":"F32","shape":[900000000],"data_offsets":[0,3600000000]}}'
    Path("claims.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    Path("tree.json").write_text('{"kind": "fpsim-tree", "version": 1, "n": 1000000000000}')
    refusals = [measure("-m", "fpsim", *line.split(), cap=2 * 2**30) for line in REFUSED]
    assert all(status == 2 for *_, status in refusals)
    print(f"\nThe slowest of {len(refusals)} refusals took {max(seconds for seconds, *_ in refusals):.1f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
