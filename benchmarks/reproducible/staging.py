"""The machines that one CPU can stand in for. Run as a module, it is one of them, and prints its digests as JSON."""

import json
import platform
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager, nullcontext, redirect_stdout
from itertools import islice
from typing import NamedTuple

import torch

import fpsim
from benchmarks.reproducible.common import WAYS, WITH_FLOAT64
from benchmarks.reproducible.works import WORKS
from tests.pytorch.reproducing.adversary import adversary


@contextmanager
def flushing_without_onednn(_way):
    if not torch.set_flush_denormal(True):
        raise RuntimeError("this CPU cannot flush subnormal numbers")
    torch.backends.mkldnn.enabled = False
    yield


@contextmanager
def bfloat16_products(_way):
    torch.set_float32_matmul_precision("medium")
    yield


class Machine(NamedTuple):
    """`context` takes the name of a way. An `emulated` machine is so slow that it runs only a work's first stages."""

    description: str
    environment: tuple[str, ...] = ()
    threads: int = 1
    context: Callable = nullcontext
    emulated: bool = False


MACHINES = {
    "plain": Machine("this CPU"),
    "avx2": Machine(
        "AVX2, flush-to-zero, oneDNN off",
        ("ATEN_CPU_CAPABILITY=avx2", "MKL_CBWR=AVX2"),
        context=flushing_without_onednn,
    ),
    "scalar": Machine(
        "no vector kernels, MKL's compatible path", ("ATEN_CPU_CAPABILITY=default", "MKL_CBWR=COMPATIBLE")
    ),
    "threads": Machine("3 threads, matmul precision `medium`", threads=3, context=bfloat16_products),
    "adversary": Machine("the adversary, a stand-in", context=lambda way: adversary(float64=way == WITH_FLOAT64)),
    "simulate": Machine(
        "fpsim's simulated H100, with tf32", context=lambda _: fpsim.torch.simulate("h100", tf32=True), emulated=True
    ),
    "aarch64": Machine("aarch64", emulated=True),
}


def run_as(name, works, short):
    """For each work and way, its stages and their digests. The environment must be the machine's already."""
    machine = MACHINES[name]
    torch.set_num_threads(machine.threads)
    runs = {work: {} for work in works}
    for work in works:
        for way, mode in WAYS.items():
            start = time.process_time()
            with machine.context(way), mode():
                runs[work][way] = list(islice(WORKS[work].stages(), WORKS[work].short if short else None))
            stage, digest = runs[work][way][-1]
            seconds = time.process_time() - start
            print(f"{name}, {work}, {way}: {digest} after {stage}, in {seconds:.0f} s of CPU time", flush=True)
    build = f"{torch.__version__}, {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {"build": build, "runs": runs}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        report = run_as(sys.argv[1], sys.argv[3:], short=sys.argv[2] == "short")
    print(json.dumps(report))
