"""The global state of PyTorch that `simulate` and `tolerance` change for a block, and then put back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode

from fpsim.torch.simulation.autocast import CUDA_CASTS, cuda_meaning_cpu
from fpsim.torch.simulation.recurrent import network_kernels


@contextmanager
def _set(get: Callable[[], Any], put: Callable[[Any], None], value: Any) -> Iterator[None]:
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


def _install(modes: list[TorchDispatchMode]) -> None:
    """Make these the stack of dispatch modes, from the bottom up."""
    for _ in _get_current_dispatch_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


_mode_stack = partial(_set, _get_current_dispatch_mode_stack, _install)
_without_onednn = partial(_set, torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, False)


@contextmanager
def like_cuda() -> Iterator[None]:
    """Turn off the paths that fuse a whole encoder layer or LSTM into one CPU kernel, and cast as CUDA does."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with (
        _set(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, False),
        _without_onednn(),
        _set(lambda: torch.autocast.__init__, partial(setattr, torch.autocast, "__init__"), cuda_meaning_cpu()),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        for key, kernels in (("AutocastCPU", CUDA_CASTS), ("AutogradCPU", network_kernels())):
            for name, kernel in kernels.items():
                if torch._C._dispatch_has_kernel(f"aten::{name}") and not has_kernel(f"aten::{name}", key):
                    library.impl(name, kernel, key)
        yield


def full_precision_cpu() -> AbstractContextManager[None]:
    """Keep oneDNN from computing float32 in tf32 or bfloat16, as the flags that were meant for a GPU can let it."""
    onednn = torch.backends.mkldnn
    if hasattr(onednn, "matmul"):
        narrows = any(kind.fp32_precision in ("tf32", "bf16") for kind in (onednn.matmul, onednn.conv, onednn.rnn))
    else:
        narrows = torch.get_float32_matmul_precision() != "highest"
    return _without_onednn() if narrows else nullcontext()


@contextmanager
def beneath_other_modes(mode: TorchDispatchMode) -> Iterator[None]:
    """Run `mode` beneath every other dispatch mode, in place of any of its own kind.

    A capture that is already running then sees simulated results, just as one that starts later does.
    """
    others = [other for other in _get_current_dispatch_mode_stack() if not isinstance(other, type(mode))]
    with _mode_stack([]), mode, _mode_stack([mode, *others]):
        yield
