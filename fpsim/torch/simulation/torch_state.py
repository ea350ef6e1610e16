"""The state of PyTorch that a simulation changes, and puts back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode

from fpsim.torch.simulation.autocast import cuda_autocast
from fpsim.torch.simulation.recurrent import watching_networks


@contextmanager
def _switched_off(get: Callable[[], bool], put: Callable[[bool], None]) -> Iterator[None]:
    before = get()
    put(False)
    try:
        yield
    finally:
        put(before)


@contextmanager
def like_cuda() -> Iterator[None]:
    """Turn off the paths that fuse a whole encoder layer or LSTM into one CPU kernel, and cast as CUDA does."""
    mha = torch.backends.mha
    with (
        _switched_off(mha.get_fastpath_enabled, mha.set_fastpath_enabled),
        _switched_off(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
        cuda_autocast(),
        watching_networks(),
    ):
        yield


def full_precision_cpu() -> AbstractContextManager[None]:
    """Keep oneDNN from computing float32 in tf32 or bfloat16, as the flags that were meant for a GPU can let it."""
    onednn = torch.backends.mkldnn
    if hasattr(onednn, "matmul"):
        narrows = any(kind.fp32_precision in ("tf32", "bf16") for kind in (onednn.matmul, onednn.conv, onednn.rnn))
    else:
        narrows = torch.get_float32_matmul_precision() != "highest"
    return _switched_off(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled) if narrows else nullcontext()


@contextmanager
def _other_modes(keep: Callable[[TorchDispatchMode], bool]) -> Iterator[list[TorchDispatchMode]]:
    """Empty the stack of dispatch modes for a while, and give those of them that are wanted."""
    before = _get_current_dispatch_mode_stack()
    for _ in before:
        _pop_mode()
    try:
        yield [mode for mode in before if keep(mode)]
    finally:
        for mode in before:
            _push_mode(mode)


@contextmanager
def as_the_hardware(mode: TorchDispatchMode) -> Iterator[None]:
    """Run `mode` beneath every other dispatch mode, in place of any of its own kind.

    A capture that is already running then sees simulated results, just as one that starts later does.
    """
    with _other_modes(lambda other: not isinstance(other, type(mode))) as others, mode:
        for other in others:
            _push_mode(other)
        try:
            yield
        finally:
            for _ in others:
                _pop_mode()
