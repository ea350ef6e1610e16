"""The one line that a missing PyTorch gets."""

from functools import partial

from fpsim.errors import needing_extra

needing_torch = partial(needing_extra, "torch", "PyTorch")
