"""The versions, devices and settings that decide which kernels PyTorch runs. None names a user or a path."""

from __future__ import annotations

import os
import platform
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import fpsim
from fpsim.torch import tf32

# PyTorch's own getters of all that `flags` reads. They take a tenth as long as `torch.backends` does.
_GETTERS = (
    "_get_cublas_allow_fp16_reduced_precision_reduction",
    "_get_cublas_allow_bf16_reduced_precision_reduction",
    "_get_cublas_allow_fp16_accumulation",
    "_get_deterministic_algorithms",
    "_get_cudnn_deterministic",
    "_get_cudnn_benchmark",
    "get_num_threads",
    "_get_fp32_precision_getter",
)
_PRECISIONS = (("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "matmul"))


def versions() -> dict[str, str]:
    """The libraries in use."""
    found = {
        "torch": torch.__version__,
        "cuda": torch.cuda._is_compiled() and torch.version.cuda,
        "hip": torch.version.hip,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "fpsim": fpsim.__version__,
    }
    return {name: str(version) for name, version in found.items() if version}


def device_name(device: Any) -> str:
    """The hardware behind a device that is already in use."""
    if device.type == "cpu" and (simulated := _flags_of_modes().get("simulated")):
        return f"a simulated {simulated.partition(', ')[0]}"
    backend = getattr(torch, device.type, None)
    if hasattr(backend, "get_device_name"):
        return str(backend.get_device_name(device))  # type: ignore[union-attr]
    if backend is torch.cpu:
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{platform.machine()} {device.type}"


def wait_for_copies(arguments: list[Any], results: list[Any]) -> None:
    """A copy to the host with `non_blocking=True` has only been queued when its op returns."""
    if any(result.is_cpu for result in results):
        for device in {argument.device for argument in arguments}:
            # Apple's GPU is the only one of its kind, and takes no argument.
            torch.get_device_module(device).synchronize(*([] if device.type == "mps" else [device]))


def _flags_of_modes() -> dict[str, Any]:
    """What a running `simulate` or `reproducible` stands for, in place of PyTorch's own settings."""
    modes = [mode for mode in _get_current_dispatch_mode_stack() if hasattr(mode, "captured_flags")]
    return {name: value for mode in modes for name, value in mode.captured_flags().items()}


def flags() -> dict[str, Any]:
    """The settings at this moment. A script may change them at any time."""
    backends = torch.backends
    onednn_matmul = getattr(backends.mkldnn, "matmul", None)
    return {
        **{flag.key: flag.is_on() for flag in tf32.FLAGS},
        "cpu_matmul_precision": getattr(onednn_matmul, "fp32_precision", "none"),
        "fp16_reduced_reduction": bool(backends.cuda.matmul.allow_fp16_reduced_precision_reduction),
        "bf16_reduced_reduction": bool(backends.cuda.matmul.allow_bf16_reduced_precision_reduction),
        "fp16_accumulation": bool(getattr(backends.cuda.matmul, "allow_fp16_accumulation", False)),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cudnn_deterministic": backends.cudnn.deterministic,
        "cudnn_benchmark": backends.cudnn.benchmark,
        "threads": torch.get_num_threads(),
        **_flags_of_modes(),
    }


class FlagWatcher:
    """Gives `flags` after every operation, and works them out afresh only if a setting has changed."""

    def __init__(self) -> None:
        *getters, precision = (getattr(torch._C, name, None) for name in _GETTERS)
        self._getters: list[Any] = []
        if precision and all(getters):
            self._getters = [*getters, *(partial(precision, *each) for each in _PRECISIONS)]
        self._settings: list[Any] = []
        self._flags: dict[str, Any] = {}

    def current(self) -> dict[str, Any]:
        settings = [getter() for getter in self._getters]
        settings += os.environ.get("NVIDIA_TF32_OVERRIDE"), torch._C._len_torch_dispatch_stack() and _flags_of_modes()
        if settings != self._settings or not self._getters:
            self._settings, self._flags = settings, flags()
        return self._flags
