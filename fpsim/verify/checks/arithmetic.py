"""The check of single operations and casts. A case with no `op` runs them all in one CUDA kernel."""

from __future__ import annotations

from fpsim.array import elementwise
from fpsim.array.containers import Array
from fpsim.errors import whole_number
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32, as_format
from fpsim.ieee.numbers import ARITY
from fpsim.verify.backends.cuda_kernels import OPERATIONS, CudaKernels
from fpsim.verify.backends.libraries import NumPyBackend
from fpsim.verify.checks.cases import CheckCase, Setup, compare
from fpsim.verify.checks.inputs import hard_values


def _operands(case: CheckCase) -> list[Array]:
    fmt = BINARY32 if case.get("op") == "convert" else as_format(case["format"])
    return [hard_values(whole_number("n", case["n"], 1, 2**20), fmt, part) for part in range(3)]


def observe(backend: NumPyBackend, case: CheckCase) -> Array:
    if "op" not in case:
        return CudaKernels(backend).arithmetic(_operands(case), case["rounding"])
    return backend.elementwise(case["op"], _operands(case)[: ARITY[case["op"]]], as_format(case["format"]))


def judge(case: CheckCase, real: Array, setup: Setup) -> str | None:
    arithmetic = Arithmetic(case["format"], case.get("rounding", "nearest-even"))
    operands = _operands(case)
    functions = {**{op: getattr(elementwise, op) for op in OPERATIONS}, "convert": elementwise.quantize}
    ops = [case["op"]] if "op" in case else OPERATIONS
    return compare(
        real, [functions[op](*operands[: ARITY[op]], arithmetic=arithmetic) for op in ops], arithmetic.format
    )
