"""One call of an op as a handler sees it: its arguments by name, and where its results must go."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fpsim.errors import UnsupportedError
from fpsim.torch.reproducing.primitives.floats import Tensor, flush
from fpsim.torch.schemas import base_name, flat, mapped, names, tensors_in

# Their real kernels take one type of tensor, and their meta kernels do not check that.
_OF_ONE_TYPE = names("mm bmm addmm baddbmm mv addmv convolution")


class Op:
    """What an overload's schema says, read once."""

    def __init__(self, overload: Any) -> None:
        self.overload, self.schema = overload, overload._schema
        self.name = base_name(overload) if overload.namespace == "aten" else overload.name()
        self.defaults = {argument.name: argument.default_value for argument in self.schema.arguments}
        written = {
            frozenset(argument.alias_info.before_set): argument.name
            for argument in self.schema.arguments
            if argument.alias_info and argument.alias_info.is_write
        }
        # For each thing that it returns, the argument that this is, as with `add_` or `out=`, or else None.
        self.targets = [
            each.alias_info and written.get(frozenset(each.alias_info.before_set)) for each in self.schema.returns
        ]
        self.outs = [argument.name for argument in self.schema.arguments if argument.is_out]


class Call:
    """`device` is where it runs: that of its tensors, apart from any 0-d ones on the CPU."""

    __slots__ = ("args", "device", "given", "kwargs", "op")

    def __init__(self, op: Op, args: Any, kwargs: dict[str, Any], device: torch.device) -> None:
        self.op, self.args, self.kwargs, self.device = op, args, kwargs, device
        self.given = op.defaults | dict(zip(op.defaults, args, strict=False)) | kwargs

    def natively(self, /, **changed: Any) -> Any:
        """PyTorch's own kernel, with these arguments changed."""
        args = [changed.get(name, value) for name, value in zip(self.op.defaults, self.args, strict=False)]
        return self.op.overload(*args, **{name: changed.get(name, value) for name, value in self.kwargs.items()})

    def on_meta(self) -> tuple[Tensor | None, ...]:
        """What it returns on tensors without values. That raises PyTorch's own errors, the same for every device."""
        if self.op.name in _OF_ONE_TYPE and "out_dtype" not in self.given:
            first, *others = (x.dtype for x in tensors_in(self.args))
            if other := next((dtype for dtype in others if dtype != first), None):
                raise RuntimeError(f"{self.op.name} expects tensors of the same dtype, but got {first} and {other}")
        with _disable_current_modes():
            args = mapped(_without_values, self.args)
            kwargs = {name: mapped(_without_values, value) for name, value in self.kwargs.items()}
            if "device" in self.given:
                kwargs["device"] = "meta"
            try:
                return tuple(flat(self.op.overload(*args, **kwargs)))
            except ZeroDivisionError:  # The gradient of a mean loss of no elements, which is empty.
                return tuple(flat(self.natively()))
            except NotImplementedError as error:
                if "Meta" in str(error):
                    raise UnsupportedError("PyTorch cannot work out the shapes of this form of it") from None
                raise

    def returning(self, results: Any) -> Any:
        """What the op returns, given new tensors with its results. Any past the op's own are dropped."""
        returned = []
        for target, result in zip(self.op.targets, results, strict=False):
            if target is not None:
                into = self.given[target]
                if not torch.can_cast(result.dtype, into.dtype):
                    raise RuntimeError(f"result type {result.dtype} can't be cast to the output type {into.dtype}")
                if target in self.op.outs and into.shape != result.shape:
                    into.resize_(result.shape)
                result = into if result is into else store(into, result)
            returned.append(result)
        return returned[0] if len(returned) == 1 else tuple(returned) or None


def store(target: Tensor, values: Tensor) -> Tensor:
    """Round flushed values into a tensor. A rule may give them in another shape, or leave them to be broadcast."""
    if values.dtype == torch.float64 and target.dtype != torch.float64:
        values = flush(values.float())
    reshapes = values.shape != target.shape and values.numel() == target.numel()
    return target.copy_(values.reshape(target.shape) if reshapes else values)


def _without_values(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
