"""Autocast by one list, CUDA's, on every device. PyTorch has a list for each, and a default type for each."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from fpsim.torch import cuda_autocast
from fpsim.torch.global_state import setting

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "mps": "AutocastMPS", "xpu": "AutocastXPU"}
CAST = cuda_autocast.CAST | cuda_autocast.NETWORKS


def register_casts(library: Any) -> None:
    """An op that only a device's own list has is left to run in the types that it is given."""
    for device, key in _KEYS.items():
        listed = {name.removeprefix("aten::") for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)}
        for name in listed | CAST:
            if torch._C._dispatch_has_kernel(f"aten::{name}"):
                casts = partial(cuda_autocast.cast_and_call, device, name)
                library.impl(name, key, casts if name in CAST else torch.library.fallthrough_kernel, False)


@contextmanager
def bfloat16_by_default() -> Iterator[None]:
    """For `torch.autocast(device)` with no type. Unlike float16, it needs no gradient scaler."""
    with ExitStack() as stack:
        for device in _KEYS:
            get, put = partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)
            stack.enter_context(setting(get, put, torch.bfloat16))
        yield
