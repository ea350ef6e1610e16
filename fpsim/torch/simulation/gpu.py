"""Computing one lowered call on the simulated GPU: in which precision, and by which method.

An op whose CUDA kernel is known runs that (`cuda_kernels/`). Any other runs its program from the lowering table on a
`GpuArray` (`arrays.py`), which rounds each step.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from fpsim import rng
from fpsim.errors import UnsupportedError
from fpsim.gpu.devices import Device
from fpsim.ieee.formats import BINARY16, BINARY32, TF32, Format, as_format
from fpsim.orders.libraries.aten.context import DTYPES
from fpsim.torch.cuda.placement import on_device
from fpsim.torch.lowering import Lowering, Part, lower
from fpsim.torch.lowering.cuts import tensors_of
from fpsim.torch.lowering.steps import stored
from fpsim.torch.lowering.table import Arguments
from fpsim.torch.schemas import tensors_in
from fpsim.torch.simulation.arrays import OpSimulation
from fpsim.torch.simulation.basic_ops import BASIC, is_basic
from fpsim.torch.simulation.cuda_kernels import KERNELS
from fpsim.torch.simulation.cuda_kernels.launching import METHOD
from fpsim.torch.simulation.exact_ops import lower_exact
from fpsim.torch.simulation.products import CUBLAS_OPS, FORCED_TF32, has_core
from fpsim.torch.simulation.ranges import lower_range
from fpsim.torch.simulation.unknown_kernels import NETWORK, enclosing_kernels
from fpsim.torch.simulation.whole_quotients import lower_whole_quotient
from fpsim.torch.tf32 import CONVOLUTION, MATMUL, RNN, Flag

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
STEPS = "its formula, step by step"


class Computed(NamedTuple):
    """A tensor for each of a part's slots, not yet rounded to its type; and the format, method and evidence."""

    values: list[torch.Tensor | None]
    description: tuple[str, str, str]


def _tensor(values: Any) -> torch.Tensor | None:
    """A copy, since a program may give back a view of an input that is about to change."""
    if values is None:
        return None
    return torch.from_numpy(np.array(values.parts[0] if hasattr(values, "parts") else values, order="C"))


def described(fmt: Format, method: str, evidence: str) -> tuple[str, str, str]:
    """How a call was computed. As a step of a kernel that is not published, it is only a model."""
    if evidence != "model" and (kernels := enclosing_kernels()):
        return str(fmt), f"{method}, in place of {kernels[-1]}", "model"
    return str(fmt), method, evidence


def _computed(run: OpSimulation, results: list[Any]) -> Computed:
    description = described(run.settings.storage, "; ".join(run.methods) or STEPS, run.evidence)
    return Computed([_tensor(x) for x in results], description)


def _with_cudas_scalars(part: Part, given: Arguments) -> Part:
    """The part with its 0-d tensors as an elementwise kernel reads them.

    One on the CPU, beside a tensor on the GPU, is a number. Any other is cast to the operands' common type, in which
    it may overflow.
    """
    scalars = {name: x for name, x in part.arguments.items() if torch.is_tensor(x) and not x.ndim}
    if not scalars:
        return part
    operands = tensors_in([x[:1] if isinstance(x, list | tuple) else x for x in given.values()])
    hosts = {id(x) for x in operands if not on_device(x)} if any(map(on_device, operands)) else set()
    dtype = _common_type(part)
    read = {name: x.item() if id(x) in hosts else x.to(dtype) for name, x in scalars.items()}
    changed = replace(part, arguments=part.arguments | read)
    return changed if changed.inputs else part


def _promoted(part: Part) -> Part:
    floats = {name: x for name, x in tensors_of(part.arguments).items() if x.is_floating_point() and x.ndim}
    dtype = reduce(torch.promote_types, (x.dtype for x in floats.values()), _common_type(part))
    return replace(part, arguments=part.arguments | {name: x.to(dtype) for name, x in floats.items()})


def _common_type(part: Part) -> torch.dtype:
    return reduce(torch.promote_types, (x.dtype for x in part.inputs))


def has_depthwise_kernel(given: Arguments) -> bool:
    """Whether PyTorch convolves with its own kernel, which uses no tensor core, and not with cuDNN or cuBLAS."""
    x, weight = given["x"], given["weight"]
    if given["transposed"] or not x.shape[1] == given["groups"] > 1:
        return False
    layout = _CHANNELS_LAST.get(x.ndim)
    channels_last = layout and any(t.is_contiguous(memory_format=layout) and not t.is_contiguous() for t in (x, weight))
    return not (channels_last and torch.backends.cudnn.enabled)


def _flag_of(part: Part) -> Flag | None:
    """The tf32 flag that the call's products obey on CUDA."""
    flag = part.rule.tf32_flag
    if flag is None or (flag is CONVOLUTION and has_depthwise_kernel(part.arguments)):
        return None
    return (RNN if NETWORK in enclosing_kernels() else flag).deciding()


def _accumulates_in_half(part: Part) -> bool:
    """Whether cuBLAS has been told to add this call's float16 products in float16. That reaches `mv`, unlike tf32."""
    allowed = getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)
    return allowed and (part.name in ("mv", "addmv") or _flag_of(part) is MATMUL)


@dataclass
class Gpu:
    """`tf32` is the caller's choice for every product, or None to follow PyTorch's flags.

    `launches` counts the kernels with atomics, so that each has a schedule of its own.
    """

    device: Device
    tf32: bool | None
    seed: int
    launches: int = 0

    def lower(self, op: Any, args: Any, kwargs: Any) -> Lowering:
        """What a call computes on a GPU."""
        if is_basic(op, args, kwargs):
            return BASIC
        own = lower_range(op, args, kwargs) or lower_whole_quotient(op, args, kwargs)
        lowering = own or lower(op, args, kwargs, device="cuda", simulating=True)
        return (lowering.kind == "exact" and lower_exact(op, args, kwargs)) or lowering

    def allows(self, flag: Flag) -> bool:
        """Whether the float32 products that follow this flag run in tf32 at this moment."""
        return has_core(self.device, TF32) and flag.is_on() if self.tf32 is None else self.tf32

    def _tf32_cause(self, part: Part) -> str | None:
        """What puts this call's float32 products on tf32 tensor cores, if anything does."""
        if self.tf32 is not None:
            return FORCED_TF32 if self.tf32 else None
        if (flag := _flag_of(part)) is None or not self.allows(flag):
            return None
        return f"{'cuDNN' if flag.is_cudnns else 'PyTorch'}'s flag for {flag.kernels}"

    def _fresh_seed(self) -> int:
        self.launches += 1
        return rng.stream(self.seed, rng.Purpose.STEP, self.launches)

    def _simulation(self, part: Part) -> OpSimulation:
        fmt = as_format(_common_type(part))
        if fmt not in DTYPES:
            raise UnsupportedError(f"{fmt} tensors are not modelled")
        atomics = part.rule.atomics and not torch.are_deterministic_algorithms_enabled()
        self.launches += atomics
        seed = rng.stream(self.seed, rng.Purpose.STEP, self.launches)
        run = OpSimulation.of(fmt, self.device, seed, atomics=atomics)
        run.fresh_seed = self._fresh_seed
        if not part.rule.elementwise:
            run.tf32 = self._tf32_cause(part) if fmt == BINARY32 else None
            run.half_accumulator = fmt == BINARY16 and _accumulates_in_half(part)
            run.cublas = part.name in CUBLAS_OPS and _flag_of(part) is not RNN
        return run

    def compute(self, part: Part, given: Arguments) -> Computed:
        """`given` has the call's arguments, under the names in its schema."""
        evidence = part.rule.evidence(part.arguments) if callable(part.rule.evidence) else part.rule.evidence
        part = _promoted(part) if part.rule.promotes else part
        run = self._simulation(part)
        if part.name in KERNELS:
            with contextlib.suppress(UnsupportedError), np.errstate(all="ignore"):
                attempt = replace(run, methods={})
                outputs = KERNELS[part.name](attempt, {**given, "item": part.slots[0].item})
                if not attempt.methods:
                    attempt.used(METHOD, "source" if self.device.preset else "model")
                return _computed(attempt, [outputs[slot.index] for slot in part.slots])

        if part.rule.elementwise and not part.rule.keeps_scalars:
            part = _with_cudas_scalars(part, given)
        run.limit(evidence)
        # Plain products, sums and elementwise steps never write to an input, so weights need no copy.
        only_reads = part.rule.elementwise or part.named is not None
        results = part.run(*(run.lift(x, copy=not only_reads) for x in part.inputs))
        if part.rule.elementwise and torch.is_tensor(given.get("out")):
            results = [stored(x) for x in results]  # A wider `out` gets the result in the operands' type.
        return _computed(run, results)
