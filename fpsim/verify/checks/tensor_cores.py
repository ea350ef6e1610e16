"""The checks of tensor cores: what a real one gives on the inputs in tensor_inputs.py, and what its model gives.

A case names an `instruction`, the formats of its `storage` and `output`, and its `data`. The instruction "mma" is
`mma.sync`, which every generation has. "native" is the 8-bit one of a GPU that only emulates that: Hopper's `wgmma`,
or Blackwell's `tcgen05.mma`. Observing needs no model, so a GPU that has none is still recorded.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from fpsim.array.containers import Array, to_bits
from fpsim.compute.reductions import dot
from fpsim.errors import whole_number
from fpsim.gpu.devices import WARP, Device
from fpsim.ieee.formats import BINARY16, BINARY32, Format, as_format
from fpsim.verify.backends.cuda_kernels import compiled_kernel, source
from fpsim.verify.backends.libraries import NumPyBackend, Unavailable
from fpsim.verify.checks.cases import CheckCase, Setup, choice, compare, recorded_device, skipping
from fpsim.verify.checks.tensor_inputs import DATA, INSTRUCTION_BITS, Dots, register_format, unrounded_tf32

PROBES = "kernels/tensor_probes.cu"
# The least compute capability with an `mma.sync` for each input format.
_MMA_CAPABILITY = {"binary16": 70, "bfloat16": 80, "tf32": 80, "e4m3": 89, "e5m2": 89}
# The least NVRTC that compiles an 8-bit `mma.sync`, by its output, and a native instruction, by capability.
_BYTE_MMA_NVRTC = {"binary32": (12, 4), "binary16": (12, 8)}
_NATIVE_NVRTC = {90: (12, 0), 100: (12, 8), 103: (12, 9), 110: (13, 0)}
_THREADS = {"mma": WARP, "native": 4 * WARP}
_WORDS = INSTRUCTION_BITS // 32
# cuBLAS takes to tensor cores only for a large product, but a few rows of it show its rounding.
_CUBLAS_ROWS = 2


def _entries(instruction: str, title: str, storages: tuple[str, ...]) -> dict[str, list[CheckCase]]:
    entries = {}
    for storage in storages:
        kinds = [data for data in DATA if data != "unrounded" or storage == "tf32"]
        for output in ("binary32",) if storage in ("bfloat16", "tf32") else ("binary32", "binary16"):
            case = {"instruction": instruction, "storage": storage, "output": output}
            into = " into binary16" if output == "binary16" else ""
            entries[f"{title}, {storage}{into}"] = [case | {"data": data} for data in kinds]
    return entries


# The cases under each title of the suite.
MMA_ENTRIES = _entries("mma", "tensor core", tuple(_MMA_CAPABILITY))
NATIVE_ENTRIES = _entries("native", "native core", ("e4m3", "e5m2"))


def dots(case: CheckCase) -> Dots:
    """A case's inputs."""
    choice(case, "instruction", _THREADS)
    storage, output = choice(case, "storage", _MMA_CAPABILITY), choice(case, "output", _BYTE_MMA_NVRTC)
    return DATA[case["data"]](as_format(storage), as_format(output))


def _require(backend: NumPyBackend, case: CheckCase) -> None:
    """Say why the case's instruction cannot run here, if it cannot."""
    gpu = backend.gpu or {}
    storage = case["storage"]
    backend.require(_MMA_CAPABILITY[storage], f"tensor core for {storage}")
    if as_format(storage).width != 8:
        return
    needed = _BYTE_MMA_NVRTC[case["output"]] if case["instruction"] == "mma" else _NATIVE_NVRTC.get(gpu["capability"])
    if needed is None:
        raise Unavailable(f"{gpu['name']} has neither wgmma nor tcgen05")
    if backend.xp.cuda.nvrtc.getVersion() < needed:
        raise Unavailable(f"this instruction needs NVRTC {needed[0]}.{needed[1]} or later")


@cache
def native_binary(nvrtc: Any, capability: int) -> bytes:
    """The kernels compiled for a target such as sm_90a, which CuPy's own compiler cannot be asked for."""
    program = nvrtc.createProgram(source(PROBES), "tensor_probes.cu", (), ())
    try:
        nvrtc.compileProgram(program, (f"-arch=sm_{capability}a", "-DNATIVE"))
        # CuPy takes the ELF file's last byte, a zero, for the end of a C string, and drops it.
        return bytes(nvrtc.getCUBIN(program)) + b"\0"
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def _kernel(backend: NumPyBackend, case: CheckCase) -> Any:
    cupy = backend.xp
    name = f"{case['instruction']}_{case['storage']}_{case['output']}"
    if case["instruction"] == "mma":
        return cupy.RawKernel(source(PROBES), name)
    return compiled_kernel(backend, name, native_binary(cupy.cuda.nvrtc, (backend.gpu or {})["capability"]), ".cubin")


def _words(values: Array, fmt: Format) -> Array:
    return np.ascontiguousarray(to_bits(values, fmt)).view(np.uint32)


def observe(backend: NumPyBackend, case: CheckCase) -> Array:
    """The real outputs of a chain of instructions, one launch each."""
    _require(backend, case)
    inputs = dots(case)
    storage, output = as_format(case["storage"]), as_format(case["output"])
    return run_instructions(backend, _kernel(backend, case), _THREADS[case["instruction"]], inputs, storage, output)


def run_instructions(
    backend: NumPyBackend, kernel: Any, threads: int, inputs: Dots, storage: Format, output: Format
) -> Array:
    """Launch a kernel of one instruction over the depth of the inputs, with a block for each dot product."""
    a, b, c = inputs
    register = register_format(storage)
    left, right = _words(a, register), _words(b, register)
    # A binary16 accumulator goes in twice, to fill its word, and comes out in the low half.
    copies = 32 // output.width
    for first in range(0, left.shape[1], _WORDS):
        vectors = [backend.upload(np.ascontiguousarray(x[:, first : first + _WORDS])) for x in (left, right)]
        total = backend.upload(_words(np.repeat(c, copies), output))
        kernel((len(c),), (threads,), (*vectors, total))
        c = backend.download(total).view(np.float16 if output == BINARY16 else np.float32)[::copies]
    return np.asarray(c)


def modelled(a: Any, b: Any, c: Any, **options: Any) -> Array:
    """A simulated dot product. One that has no model is not judged."""
    with skipping():
        return np.asarray(dot(a, b, c, **options).value)


def simulated(case: CheckCase, device: Device) -> Array:
    """The model's outputs. The bare instruction truncates what tf32 cannot hold."""
    a, b, c = dots(case)
    order = f"tensor-core:instruction={case['instruction']},tf32=truncate"
    storage = as_format(case["storage"])
    return modelled(a, b, c, order=order, storage=register_format(storage), arithmetic=case["output"], device=device)


def judge(case: CheckCase, real: Array, setup: Setup) -> str | None:
    return compare(real, simulated(case, recorded_device(setup)), as_format(case["output"]))


def _cublas_input(case: CheckCase) -> Array:
    return unrounded_tf32([whole_number("n", case["n"], _CUBLAS_ROWS, 1024)] * 2, 29)


def observe_cublas(backend: NumPyBackend, case: CheckCase) -> Array:
    """A product with the identity in cuBLAS's tf32 mode, which is its rounded input in any order of addition."""
    backend.require(_MMA_CAPABILITY["tf32"], "tensor core for tf32")
    core = backend.xp._core
    a = _cublas_input(case)
    before = core.get_compute_type(np.float32)
    core.set_compute_type(np.float32, core._routines_linalg.COMPUTE_TYPE_TF32)
    try:
        product = backend.download(backend.upload(a) @ backend.upload(np.eye(len(a), dtype=np.float32)))
    finally:
        core.set_compute_type(np.float32, before)
    if np.array_equal(product, a):
        raise Unavailable("cuBLAS was allowed tf32, and did not use it")
    return product[:_CUBLAS_ROWS]


def judge_cublas(case: CheckCase, real: Array, setup: Setup) -> str | None:
    a = _cublas_input(case)[:_CUBLAS_ROWS, :, None]
    rounded = modelled(a, [1.0], None, order="tensor-core", arithmetic=BINARY32, device=recorded_device(setup))
    return compare(real, rounded, BINARY32)
