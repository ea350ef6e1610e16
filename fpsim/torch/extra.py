"""`with needing_torch():` turns a failed import of PyTorch into one line that says how to install it."""

from functools import partial

from fpsim.errors import needing_extra

needing_torch = partial(needing_extra, "torch", "PyTorch")
