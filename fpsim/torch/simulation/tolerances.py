"""`tolerance`: how far a correct port of a model to a narrower format lies from the float32 model.

The port is run on a simulated GPU, on the CPU, and with its weights and inputs perturbed by about one rounding. The
tolerance is a margin times the largest error in any of those runs.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from fpsim import rng
from fpsim.array.containers import Array, spacing
from fpsim.array.rounding.random_bits import uniform
from fpsim.diagnosis.tolerances import allclose_pair, rounded_up
from fpsim.errors import InputError, UnsupportedError, quoted
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BFLOAT16, BINARY16, BINARY32, TF32, Format, as_format
from fpsim.printing import prints_as
from fpsim.strict_json import SCHEMA
from fpsim.torch.simulation.mode import simulate
from fpsim.torch.simulation.reports import SimulationReport
from fpsim.torch.simulation.torch_state import full_precision_cpu

DTYPES = {BINARY32: torch.float32, BFLOAT16: torch.bfloat16, BINARY16: torch.float16}
# Correct kernels differ in where they round, and the worst of them errs about three times as much as the usual one.
MARGIN = 3.0
# A small output gives few samples of the error, so perturbed runs are repeated until there are this many.
ERRORS_WANTED = 32
MOST_PERTURBED_RUNS = 12

Outputs = dict[str, Array]


@prints_as("torch.simulations.port_tolerance_text")
@dataclass(frozen=True)
class PortTolerance:
    """`rtol` and `atol` for `torch.testing.assert_close(port.float(), reference)`, which cover every output.

    `outputs` has a closer (rtol, atol) for each output alone. `overflowed` counts the elements that were infinite or
    NaN only in the port: no tolerance passes them. `notes` says whatever else limits the answer.
    """

    rtol: float
    atol: float
    outputs: dict[str, tuple[float, float]]
    format: str
    overflowed: int
    notes: tuple[str, ...]
    simulation: SimulationReport = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The tolerance as strict JSON."""
        outputs = {name: {"rtol": rtol, "atol": atol} for name, (rtol, atol) in self.outputs.items()}
        nested = {"outputs": outputs, "notes": list(self.notes), "simulation": self.simulation.to_dict()}
        return {"schema": SCHEMA, **vars(self), **nested}


def _port_format(dtype: Any, tf32: bool | None) -> Format:
    fmt = BINARY32 if dtype is None else as_format(dtype)
    if fmt not in DTYPES:
        raise UnsupportedError(f"dtype must be bfloat16, float16 or float32, not {fmt}; for tf32 pass tf32=True")
    if tf32 and fmt != BINARY32:
        raise InputError(f"tf32 is a way to multiply float32 tensors, so it does not go with dtype {fmt}")
    return fmt


def _tensors(item: Any, name: str = "output", within: tuple[int, ...] = ()) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a model's inputs or output, each named as Python would reach it.

    They may be held by any object, such as a dataclass or a cache of keys and values. A module's are not its data.
    """
    if isinstance(item, torch.Tensor):
        yield name, item
    elif id(item) not in within and not callable(item) and not inspect.ismodule(item):
        if isinstance(item, Mapping | list | tuple):
            keyed = item.items() if isinstance(item, Mapping) else enumerate(item)
            parts = {f"[{key!r}]": part for key, part in keyed}
        else:
            fields = [each.name for each in dataclasses.fields(item)] if dataclasses.is_dataclass(item) else []
            parts = {f".{key}": getattr(item, key) for key in fields or list(getattr(item, "__dict__", ()))}
        for step, part in parts.items():
            yield from _tensors(part, name + step, (*within, id(item)))


def _with_tensors(change: Callable[[torch.Tensor], torch.Tensor], inputs: Any) -> Any:
    """A copy of the inputs with each tensor changed. What holds no tensor is passed on as it is."""
    changed = {id(tensor): change(tensor) for _, tensor in _tensors(inputs)}
    return tree_map(lambda leaf: copy.deepcopy(leaf, changed) if any(_tensors(leaf)) else leaf, inputs)


def _copied(model: torch.nn.Module) -> torch.nn.Module:
    """A copy on the CPU. PyTorch refuses to copy a computed weight, such as weight_norm's, unless it is detached."""
    held = (item for module in model.modules() for item in vars(module).values())
    computed = {id(item): item.detach().clone() for item in held if isinstance(item, torch.Tensor) and item.grad_fn}
    return copy.deepcopy(model, computed).cpu()


def _perturbed(tensor: torch.Tensor, fmt: Format, key: int) -> torch.Tensor:
    """Each element moved by about one rounding into `fmt`, so that it and all that follows round differently."""
    noise = torch.from_numpy(uniform(key, tensor.numel())).reshape(tensor.shape)
    return (tensor * (1 + (2 * noise - 1) * Arithmetic(fmt).unit_roundoff)).to(tensor.dtype)


@dataclass
class _Runner:
    """Runs a fresh copy of the model each time, since a run may change the model or its inputs."""

    model: Callable[..., Any]
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    dropout_off: bool = False

    def run(self, fmt: Format, seed: int | None = None) -> Outputs:
        """The outputs in a format. With a `seed`, the weights and inputs are perturbed first."""
        # tf32 lives in float32 tensors, and has the precision of float16.
        dtype, narrow = (torch.float32, torch.float16) if fmt == TF32 else (DTYPES[fmt], DTYPES[fmt])
        keys = (rng.stream(seed or 0, rng.Purpose.WEIGHTS, part) for part in itertools.count())

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.detach().cpu().clone()
            if not tensor.is_floating_point():
                return tensor
            if seed is not None:  # What a half type holds exactly may be a mask, and must stay as it is.
                tensor = torch.where(tensor.to(narrow) == tensor, tensor, _perturbed(tensor, fmt, next(keys)))
            return tensor.to(dtype)

        model = self.model
        if isinstance(model, torch.nn.Module):
            model = _copied(model)
            for module in model.modules():
                # Batch norm keeps its mode, which decides the statistics that it uses.
                if self.dropout_off and not hasattr(module, "running_mean"):
                    module.training = False
            for parameter in model.parameters():
                if seed is not None and parameter.is_floating_point():
                    parameter.copy_(_perturbed(parameter, fmt, next(keys)))
            model.to(dtype)
        args, kwargs = _with_tensors(cast, self.inputs)
        output = _tensors(model(*args, **kwargs))
        return {name: x.detach().double().numpy() for name, x in output if x.is_floating_point() and x.numel()}

    def reference(self) -> Outputs:
        """The float32 outputs. Dropout is turned off if the model draws random numbers."""
        state = torch.get_rng_state()
        outputs = self.run(BINARY32)
        if torch.equal(state, torch.get_rng_state()):
            return outputs
        if not self.dropout_off:
            self.dropout_off = True
            return self.reference()
        again = self.run(BINARY32)
        if not all(np.array_equal(again[name], values, equal_nan=True) for name, values in outputs.items()):
            raise UnsupportedError("the model's output is random even in eval mode; pass its noise in as an input")
        return outputs


def _perturbed_in_tf32(runner: _Runner, reference: Outputs, run: int, device: Any, tf32: bool | None) -> Outputs:
    """The reference, with the error that tf32 makes in a slightly moved model. Only some of its layers may use tf32."""
    wide = runner.run(TF32, run)
    with simulate(device, tf32=tf32):
        narrow = runner.run(TF32, run)
    _check_shapes(reference, [wide, narrow])
    with np.errstate(invalid="ignore"):
        return {name: values + (narrow[name] - wide[name]) for name, values in reference.items()}


def _check_shapes(reference: Outputs, ports: list[Outputs]) -> None:
    for name, values in reference.items():
        if any(name not in port or port[name].shape != values.shape for port in ports):
            raise UnsupportedError(f"the shape of {name} depends on rounding, so no tolerance can compare it")


def _largest_errors(reference: Outputs, ports: list[Outputs]) -> Outputs:
    """Each element's largest finite error in any of the runs."""
    _check_shapes(reference, ports)
    errors = {name: np.zeros(values.shape) for name, values in reference.items()}
    for port in ports:
        for name, values in reference.items():
            error = np.abs(port[name] - values)
            errors[name] = np.maximum(errors[name], np.where(np.isfinite(error), error, 0))
    return errors


def _rtol_and_atol(errors: list[Array], references: list[Array], fmt: Format) -> tuple[float, float]:
    """The rtol and atol that cover these outputs."""
    error = np.concatenate([part.ravel() for part in errors])
    size = np.abs(np.concatenate([part.ravel() for part in references]))
    size[~(size <= float(fmt.max_finite))] = 0  # An element out of range must not widen the others' tolerance.
    atol, rtol = allclose_pair(MARGIN * error + spacing(size, fmt), size)
    # Other inputs may put an output near zero, where it keeps an error of the usual size.
    return rtol, max(atol, rounded_up(MARGIN * float(np.median(error))))


def _overflowed(reference: Outputs, ports: list[Outputs]) -> int:
    lost = (
        np.isfinite(values) & np.any([~np.isfinite(port[name]) for port in ports], axis=0)
        for name, values in reference.items()
    )
    return sum(int(mask.sum()) for mask in lost)


def _cautions(result: PortTolerance, reference: Outputs) -> Iterator[str]:
    """What makes the tolerance unfit for a test."""
    first = result.simulation.overflow
    if result.overflowed:
        where = f", first in {first}" if first else ""
        yield f"{result.format} overflows{where}: {result.overflowed:,} output elements pass no tolerance"
    elif first:
        yield f"{first} makes an infinity or a NaN in {result.format}, although the outputs stay finite"
    for name, values in reference.items():
        if np.isnan(values).any():
            yield f"{name} holds NaN in float32 already"
        elif values.any() and np.allclose(0, values, *result.outputs[name]):
            yield f"{name} keeps no digit in {result.format}: its tolerance would pass zeros"


@contextmanager
def _on_its_own() -> Iterator[None]:
    """Out of reach of the caller's capture, simulation, autocast and autograd, and leaving its generator alone."""
    with (
        _disable_current_modes(),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
        torch.random.fork_rng([]),
        full_precision_cpu(),
    ):
        yield


def tolerance(
    model: Any, *inputs: Any, dtype: Any = None, tf32: bool | None = None, device: Any = "h100", **keyword_inputs: Any
) -> PortTolerance:
    """The `rtol` and `atol` for testing `model.to(dtype)`, or the model under tf32, against the float32 model.

    It is measured on these inputs, from a simulated run on `device` and from CPU runs that round differently. With no
    `dtype` it is for float32 on that device, where `tf32` is as for `simulate`: by default PyTorch's flags decide.
    The model is called with `inputs` and `keyword_inputs`, and is not changed.

    Returns an object with `rtol`, `atol`, and in `outputs` a pair for each output. Raises InputError for an unknown
    dtype or device, or a model with no floating output.
    """
    if not callable(model):
        raise InputError(f"model must be a torch.nn.Module or a function, not {quoted(model)}")
    fmt = _port_format(dtype, tf32)
    floating = any(x.is_floating_point() for _, x in _tensors((inputs, keyword_inputs)))
    if fmt != BINARY32 and not floating and not isinstance(model, torch.nn.Module):
        raise InputError(f"a function with no floating-point input cannot be cast to {fmt}; pass the module itself")
    simulation = simulate(device, tf32=tf32)
    with _on_its_own():
        # Copies made here are the CPU's, even of tensors that an earlier block left on the simulated GPU.
        own_inputs = _with_tensors(lambda tensor: tensor.detach().cpu().clone(), (inputs, keyword_inputs))
        runner = _Runner(_copied(model) if isinstance(model, torch.nn.Module) else model, own_inputs)
        reference = runner.reference()
        if not reference:
            raise InputError("the model gives no floating-point tensor to compare")
        with simulation as report:
            ports = [runner.run(fmt)]
        ports.append(runner.run(fmt))
        narrowest = TF32 if tf32 or (fmt == BINARY32 and report.in_tf32) else fmt
        runs = math.ceil(ERRORS_WANTED / min(values.size for values in reference.values()))
        for run in range(min(runs, MOST_PERTURBED_RUNS)):
            if narrowest == TF32:
                ports.append(_perturbed_in_tf32(runner, reference, run, device, tf32))
            else:
                ports.append(runner.run(fmt, run))

    with np.errstate(all="ignore"):
        errors = _largest_errors(reference, ports)
        outputs = {name: _rtol_and_atol([errors[name]], [values], fmt) for name, values in reference.items()}
        rtol, atol = _rtol_and_atol(list(errors.values()), list(reference.values()), fmt)
        result = PortTolerance(rtol, atol, outputs, str(narrowest), _overflowed(reference, ports), (), report)
        notes = list(_cautions(result, reference))
    for caution in notes:
        warnings.warn(caution, RuntimeWarning, stacklevel=2)
    if runner.dropout_off:
        notes.append("dropout was turned off, and must be off in the test too")
    return dataclasses.replace(result, notes=tuple(notes))
