"""`simulate`: a dispatch mode that sends each operation to the simulated GPU, or leaves it to the CPU."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from fpsim import rng
from fpsim.errors import InputError, quoted
from fpsim.gpu.devices import Device, as_device, require_cuda
from fpsim.ieee.formats import TF32
from fpsim.torch.cuda import generators, placement, presenting, triton_launches
from fpsim.torch.cuda.python_calls import in_this_thread, seen_by_python
from fpsim.torch.global_state import inheriting, uncompiled
from fpsim.torch.lowering import Lowering
from fpsim.torch.schemas import COMPOSITE, dispatches_itself, effects, has_kernel, taken_apart, tensors_in
from fpsim.torch.simulation import draws
from fpsim.torch.simulation.gpu import Gpu
from fpsim.torch.simulation.host_values import HostValues
from fpsim.torch.simulation.nondeterminism import NondeterminismFinder
from fpsim.torch.simulation.products import check_core
from fpsim.torch.simulation.reports import Native, Simulated, SimulationReport
from fpsim.torch.simulation.simulated_calls import op_name, run_call
from fpsim.torch.simulation.torch_state import COMPOSITES, beneath_other_modes, like_cuda
from fpsim.torch.tf32 import FLAGS
from fpsim.triton import unwritten
from fpsim.triton.simulation import check_autotune

# `torch.tensor` hands its new tensor to this op, which is a view.
_LIFT = torch.ops.aten.lift_fresh.default
_CAST = torch.ops.aten._to_copy.default
_EMPTY = {getattr(torch.ops.aten, name) for name in unwritten.FACTORIES}
# The modes of the blocks that are open, the innermost last.
_OPEN: list[SimulatingMode] = []


@cache
def _is_composite(op: Any) -> bool:
    """Whether the op only calls others. Autograd takes such an op apart, but under inference_mode it arrives whole."""
    return has_kernel(op.name(), COMPOSITE) and not has_kernel(op.name(), "CPU")


def _python_kernel(op: Any) -> Any:
    """The function that a GPU runs for a `torch.library.custom_op`, if this is one."""
    definition = OPDEFS.get(op.name())
    return definition and (definition._backend_fns.get("cuda") or definition._backend_fns.get(None))


def _place_results(op: Any, returned: Any, inputs: list[torch.Tensor]) -> None:
    """What an op writes in place stays where it is, and so does what it gives a view of."""
    for x in tensors_in(returned):
        is_new = not any(x is each for each in inputs)
        if is_new and not (effects(op).may_be_view and torch._C._is_alias_of(x, inputs[0])):
            placement.place(x)


def _noted_if_empty(op: Any, returned: Any) -> Any:
    """A Triton kernel sees new memory as unwritten."""
    if getattr(op, "overloadpacket", None) in _EMPTY and not op._schema.is_mutable:
        unwritten.note_empty(returned)
    return returned


class SimulatingMode(TorchDispatchMode):  # type: ignore[misc]
    """A capture knows it by `captured_flags`, and records those."""

    def __init__(self, device: Device, tf32: bool | None, seed: int) -> None:
        super().__init__()
        self.gpu = Gpu(device, tf32, seed)
        self.report = SimulationReport(str(device), tf32, seed)
        # A capture holds no path.
        self._setting = self.report.setting
        if device.tables is not None:
            self._setting = self._setting.replace(f"tables={device.tables}", f"tables={device.tables.sha256[:12]}")
        self.finder = NondeterminismFinder(self, device, self.report.nondeterministic)
        self.host_values = HostValues()
        self.use = placement.Use(self._begin_use, self.host_values.note_read)

    def captured_flags(self) -> dict[str, Any]:
        """What decides the precision at this moment, in place of the CPU's settings, under a capture's names."""
        allowed = {flag.key: self.gpu.allows(flag.deciding()) for flag in FLAGS}
        return {"simulated": self._setting, **allowed, "cpu_matmul_precision": "none"}

    def _begin_use(self) -> None:
        """All that has run so far was the CPU's work."""
        if self.host_values.restore():
            self.report.clear()
            self.finder.clear()
            self.gpu.launches = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(dispatches_itself, types)):
            return NotImplemented  # A tensor subclass first turns the call into calls on plain tensors.
        if _OPEN and self not in _OPEN:  # A thread has outlived the block that started it.
            return _OPEN[-1].__torch_dispatch__(func, types, args, kwargs)
        with torch._C.DisableTorchFunction():
            if not _OPEN or func.namespace == "profiler":
                return func(*args, **kwargs)
            tensors = tensors_in([*args, *kwargs.values()])
            if _is_composite(func) and not any(x.is_nested for x in tensors):
                with self:
                    kernel = COMPOSITES.get(func.name().removeprefix("aten::")) or partial(taken_apart, func)
                    return kernel(*args, **kwargs)
            if getattr(kwargs.get("device"), "type", None) == "cuda":  # TorchScript's own "cuda" arrives here.
                call = func, types, args, kwargs | {"device": placement.CPU}
                return placement.requesting(True, True, self.__torch_dispatch__, call, {})
            if func is _LIFT and placement.runs_on_device([]):
                self.use.begin()
                placement.place(args[0])
            # A number that PyTorch casts, as `vmap` does, stays a number.
            if func.is_view or (func is _CAST and not tensors):
                return func(*args, **kwargs)
            if not placement.runs_on_device(tensors):
                returned = self._on_host(func, args, kwargs, tensors)
                return _noted_if_empty(func, returned) if placement.cpu_stands_in() else returned
            if not (kernel := _python_kernel(func)):
                returned = self._on_device(func, args, kwargs, tensors)
                _place_results(func, returned, tensors)
                return _noted_if_empty(func, returned)
        with self, seen_by_python(), in_this_thread():
            return kernel(*args, **kwargs)

    def _on_host(self, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            generators.check_for_cpu([*args, *kwargs.values()])
        if not placement.cpu_stands_in():
            return func(*args, **kwargs)
        lowering = self._lowered(func, args, kwargs, tensors)
        call = partial(self._run, lowering, func, args, kwargs, tensors)
        return self.host_values.follow(func, args, kwargs, call, simulated=bool(lowering.parts))

    def _on_device(self, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        self.use.begin()
        if torch.Tag.nondeterministic_seeded in func.tags and (
            drawn := draws.draw(func, args, kwargs, self.gpu.device)
        ):
            self.report.simulated[Simulated(op_name(func), *drawn.description)] += 1
            self.finder.see(func, args, kwargs)
            return drawn.returned
        return self._run(self._lowered(func, args, kwargs, tensors), func, args, kwargs, tensors)

    def _lowered(self, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Lowering:
        if not all(x.is_cpu for x in tensors):
            return Lowering("unknown", reason="its tensors are not on the CPU")
        return self.gpu.lower(func, args, kwargs)

    def _run(self, lowering: Lowering, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        returned = run_call(self.gpu, self.report, lowering, func, args, kwargs)
        varies = all(x.is_cpu for x in tensors) and self.finder.see(func, args, kwargs)
        if varies and lowering.kind == "exact" and not lowering.reason:
            self.report.exact -= Counter([op_name(func)])
            self.report.native[Native(op_name(func), "it has several right answers, and a GPU's varies")] += 1
        return returned


@contextmanager
def _in_this_thread(mode: SimulatingMode) -> Iterator[None]:
    with in_this_thread(), beneath_other_modes(mode):
        yield


@contextmanager
def _running(mode: SimulatingMode, autotune: str) -> Iterator[SimulationReport]:
    changes = [
        # This imports the compiler, which must learn PyTorch's own functions before any is replaced.
        uncompiled(),
        like_cuda(),
        presenting.presented(mode.gpu.device, mode.use),
        triton_launches.running(mode.gpu.device, mode.gpu.seed, autotune, mode.report.count_launch),
        mode.finder.following(),
        _in_this_thread(mode),
        inheriting(threading.Thread, partial(_in_this_thread, mode)),
    ]
    with ExitStack() as stack:
        _OPEN.append(mode)
        stack.callback(_OPEN.remove, mode)
        stack.callback(mode.host_values.give_up)
        stack.enter_context(register_optimizer_step_pre_hook(lambda *_: mode.host_values.give_up()))
        for change in changes:
            stack.enter_context(change)
        yield mode.report


def simulate(
    device: Any = "h100", *, tf32: bool | None = None, seed: int = 0, autotune: str = "first"
) -> AbstractContextManager[SimulationReport]:
    """Within `with simulate() as report:`, PyTorch has one GPU, "cuda", with the arithmetic and the draws of `device`.

    In a block that puts no tensor there, CPU tensors get that arithmetic instead. Products of half types run on tensor
    cores. So do those of float32 where PyTorch's own tf32 flags allow it, as they do by default in convolutions and
    RNNs; `tf32=True` or `False` decides for every product instead. `seed` decides the order of atomics.
    `autotune="all"` checks every configuration of an autotuned Triton kernel, as in `fpsim.triton.simulate`.

    Returns a context manager, whose report says which operations follow the GPU's own steps, and which are only
    plausible. Its `nondeterministic` lists those that can vary from run to run on CUDA. Raises InputError for a device
    that does not run CUDA.
    """
    gpu = as_device(device)
    require_cuda(gpu, "fpsim.torch.simulate")
    if tf32 is not None and not isinstance(tf32, bool):
        raise InputError(f"tf32 must be True, False or None, not {quoted(tf32)}")
    if tf32:
        check_core(gpu, TF32)
    return _running(SimulatingMode(gpu, tf32, rng.check_seed(seed)), check_autotune(autotune))
