"""PyTorch's three flags that let CUDA's libraries round the float32 inputs of a product to tf32.

A capture records them, `simulate` obeys them, and an audit names the one that explains a lost precision. Each op's
rule in the lowering table says which of them it follows.
"""

from __future__ import annotations

import os
from typing import NamedTuple

import torch

_CUDNN_OFF = "torch.backends.cudnn.allow_tf32 = False"


class Flag(NamedTuple):
    """`setting` is its name in `torch.backends`, `key` that in a capture, and `turn_off` a line of Python."""

    setting: str
    key: str
    kernels: str
    turn_off: str

    @property
    def is_cudnns(self) -> bool:
        """cuDNN's flags are on by default."""
        return self.setting != "matmul"

    def is_on(self) -> bool:
        """The flag at this moment, however it was spelled.

        From PyTorch 2.9 every spelling ends up in `fp32_precision`, and reading `allow_tf32` fails once that is set.
        """
        if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
            return False
        backend = torch.backends.cudnn if self.is_cudnns else torch.backends.cuda.matmul
        precision = getattr(getattr(backend, self.setting, backend), "fp32_precision", None)
        return bool(backend.allow_tf32 if precision is None else precision == "tf32")

    def deciding(self) -> Flag:
        """The flag that these kernels obey at this moment. Without cuDNN, convolutions and RNNs call cuBLAS."""
        return self if torch.backends.cudnn.enabled else MATMUL


MATMUL = Flag("matmul", "matmul_tf32", "matrix products", 'torch.set_float32_matmul_precision("highest")')
CONVOLUTION = Flag("conv", "cudnn_tf32", "convolutions", _CUDNN_OFF)
RNN = Flag("rnn", "cudnn_rnn_tf32", "RNNs", _CUDNN_OFF)
FLAGS = (MATMUL, CONVOLUTION, RNN)
