"""Running one call on the simulated GPU, and counting it in the report.

PyTorch runs the operation too. That gives its errors, types, strides and integer outputs, in every variant of the
operation, and the simulated values are then written over its own.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from fpsim.errors import InputError, UnsupportedError, first_line
from fpsim.ieee.formats import as_format
from fpsim.torch.lowering import Lowering
from fpsim.torch.schemas import HALVES, bound, tensors_in
from fpsim.torch.simulation.basic_ops import BASIC
from fpsim.torch.simulation.gpu import STEPS, Computed, Gpu, described
from fpsim.torch.simulation.products import MissingFormatError
from fpsim.torch.simulation.reports import Native, Simulated, SimulationReport

RANDOM = 'random draws, which are the GPU\'s only for tensors on "cuda"'


@cache
def op_name(op: Any) -> str:
    return str(op.overloadpacket).removeprefix("aten.")


def _all_finite(tensors: Any) -> bool:
    return all(bool(x.isfinite().all()) for x in tensors)


def run_call(gpu: Gpu, report: SimulationReport, lowering: Lowering, func: Any, args: Any, kwargs: Any) -> Any:
    if lowering.kind == "program" and lowering is not BASIC:
        return _simulated(gpu, report, lowering, func, args, kwargs)
    returned = func(*args, **kwargs)
    if lowering is BASIC:
        report.simulated[Simulated(op_name(func), *described(as_format(returned.dtype), STEPS, "compiled-code"))] += 1
    elif lowering.kind == "exact" and not lowering.reason:
        report.exact[op_name(func)] += 1
    elif lowering.kind != "valueless":
        report.native[Native(op_name(func), lowering.reason or RANDOM)] += 1
    return returned


def _simulated(gpu: Gpu, report: SimulationReport, lowering: Lowering, func: Any, args: Any, kwargs: Any) -> Any:
    """The program runs first, since PyTorch's own call may overwrite its inputs."""
    name = op_name(func)
    given = bound(func._schema, args, kwargs)
    try:
        computed = [gpu.compute(part, given) for part in lowering.parts]
    except MissingFormatError:
        raise
    except (ValueError, TypeError, LookupError, RuntimeError, ArithmeticError, AttributeError) as error:
        returned = func(*args, **kwargs)  # For bad arguments, this raises the error that the caller expects.
        if isinstance(error, UnsupportedError):
            report.native[Native(name, first_line(error))] += 1
        elif all(part.inputs[0].numel() for part in lowering.parts) and all(map(torch.numel, tensors_in(returned)[:1])):
            raise InputError(f"{name} cannot be simulated: {first_line(error)}") from error
        else:
            report.exact[name] += 1  # With no elements, nothing rounds.
        return returned
    # Inputs that are about to be overwritten are looked at now, and others only once an output is not finite.
    inputs = [x for part in lowering.parts for x in part.inputs]
    watching = report.overflow is None and any(x.dtype in HALVES for x in inputs)
    watching = watching and (not func._schema.is_mutable or _all_finite(inputs))
    returned = func(*args, **kwargs)
    written = []
    for part, result in zip(lowering.parts, computed, strict=True):
        written += _write(result, [slot.find(given, returned) for slot in part.slots])
    if watching and not _all_finite(written) and (func._schema.is_mutable or _all_finite(inputs)):
        report.overflow = name
    report.simulated.update({Simulated(name, *result.description) for result in computed})
    return returned


def _write(result: Computed, targets: list[torch.Tensor | None]) -> list[torch.Tensor]:
    """Round each array into its tensor, and give those written. An op may leave a result out, or empty."""
    written = []
    for values, target in zip(result.values, targets, strict=True):
        if values is None or target is None or not target.numel() or not values.numel():
            continue
        is_reshaped = values.shape != target.shape and values.numel() == target.numel()
        target.copy_(values.reshape(target.shape) if is_reshaped else values)
        written.append(target)
    return written
