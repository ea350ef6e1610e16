"""`reproducible`: a dispatch mode that hands each op to its rule, and refuses one that has none."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode

from fpsim.errors import InputError, NotReproducibleError, UnsupportedError, quoted
from fpsim.torch.global_state import between
from fpsim.torch.reproducing.calls import Call
from fpsim.torch.reproducing.primitives.ways import WAYS, Way
from fpsim.torch.reproducing.process_state import prepared, prepared_thread
from fpsim.torch.reproducing.refusals import refusal
from fpsim.torch.reproducing.rules.handlers import handler_for
from fpsim.torch.reproducing.self_test import tested_way
from fpsim.torch.schemas import dispatches_itself, tensors_in

_CPU, _META = torch.device("cpu"), torch.device("meta")
# By device and `float64`. A self-test beneath another mode, such as `simulate`, counts only for its own block.
_TESTED: dict[tuple[torch.device, bool], Way] = {}


class _Blocks:
    """How many blocks are open in the process. Those of threads that merely inherit one are not counted."""

    lock = threading.Lock()
    count = 0
    changes = ExitStack()


class ReproducibleMode(TorchDispatchMode):  # type: ignore[misc]
    # They come here to be refused by name.
    supports_higher_order_operators = True

    def __init__(self, float64: bool, tested: dict[tuple[torch.device, bool], Way]) -> None:
        super().__init__()
        self._float64, self._tested = float64, tested
        self.last_refusal: NotReproducibleError | None = None

    def captured_flags(self) -> dict[str, Any]:
        return {"reproducible": True}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(dispatches_itself, types)):
            return NotImplemented  # A tensor subclass first turns the call into calls on plain tensors.
        if not _Blocks.count:  # A thread may outlive the block that started it.
            return func(*args, **kwargs)
        if not hasattr(func, "_schema"):
            raise refusal(func, "there is no rule for an op that takes functions")
        if (handler := handler_for(func)) is None:
            return func(*args, **kwargs)
        try:
            call = Call(handler.op, args, kwargs, _device(args, kwargs))
            if call.device == _META:
                return call.natively()
            if handler.calls_ops:
                _push_mode(self)
                try:
                    return handler.run(call)
                finally:
                    _pop_mode()
            key = call.device, self._float64
            if key not in self._tested:
                self._tested[key] = tested_way(*key)
            WAYS[call.device] = self._tested[key]
            return handler.run(call)
        except UnsupportedError as error:
            self.last_refusal = refusal(func, error)
            raise self.last_refusal from None


def _device(args: Any, kwargs: dict[str, Any]) -> torch.device:
    """Where a call runs. A tensor on the CPU may be a scalar or an index beside another device's."""
    device = _CPU
    for x in tensors_in([*args, *kwargs.values()]):
        if x.layout != torch.strided or x.is_nested:
            raise UnsupportedError("there is no rule for sparse or nested tensors")
        if not x.is_cpu:
            device = x.device
    return device


@contextmanager
def _in_this_thread(float64: bool) -> Iterator[None]:
    """The mode goes beneath a capture, which then records its results, and above a simulated device."""
    modes = [mode for mode in _get_current_dispatch_mode_stack() if not isinstance(mode, ReproducibleMode)]
    captures = [mode for mode in modes if hasattr(mode, "tracker")]
    others = [mode for mode in modes if mode not in captures]
    ours = ReproducibleMode(float64, {} if others else _TESTED)
    try:
        with between(others, ours, captures), prepared_thread():
            yield
    except RuntimeError as error:
        # TorchScript's interpreter passes on an error of Python's as one of its own, with no message.
        if ours.last_refusal and "TorchScript" in str(error) and str(error).rstrip().endswith("RuntimeError:"):
            raise ours.last_refusal.with_traceback(error.__traceback__) from None
        raise


def _inherited(float64: bool) -> AbstractContextManager[None]:
    """The block of a new thread or process. One that was spawned afresh has the process to prepare too."""
    is_spawned = not _Blocks.count and threading.current_thread() is threading.main_thread()
    return _block(float64) if is_spawned else _in_this_thread(float64) if _Blocks.count else nullcontext()


@contextmanager
def _block(float64: bool) -> Iterator[None]:
    with _Blocks.lock:
        if not _Blocks.count:
            _Blocks.changes.enter_context(prepared(partial(_inherited, float64)))
        _Blocks.count += 1
    try:
        with _in_this_thread(float64):
            yield
    finally:
        with _Blocks.lock:
            _Blocks.count -= 1
            if not _Blocks.count:
                _Blocks.changes.close()


def reproducible(*, float64: bool = True) -> AbstractContextManager[None]:
    """Within `with reproducible():`, PyTorch gives the same bits on every CPU and GPU, and for a row in any batch.

    That covers random draws, which follow `torch.manual_seed`, the forward and backward passes, and the optimisers. So
    build the model inside the block, or load its weights. Threads and processes that the block starts are covered too.
    With `float64=False`, every device works as one without float64 does, such as an Apple GPU. The bits are the same.

    Returns a context manager. Raises NotReproducibleError, naming the op and its module, for an op that has no rule,
    and for a device that fails the self-test at its first use.
    """
    if not isinstance(float64, bool):
        raise InputError(f"float64 must be True or False, not {quoted(float64)}")
    return _block(float64)
