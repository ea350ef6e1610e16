"""One form for each of PyTorch's optimisers, whatever `foreach`, `fused` and `capturable` say.

The forms order their arithmetic differently, and both PyTorch and many scripts pick among them by device.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

_FORM = re.compile(r"_(?:multi_tensor|fused|single_tensor)_(\w+)")


def _in_place_of_others(single: Callable[..., None]) -> Callable[..., None]:
    def step(params: Any, grads: Any, *args: Any, **options: Any) -> None:
        """A fused step also does a gradient scaler's work: it unscales the gradients, or skips after an overflow."""
        if options.get("found_inf") is not None and options["found_inf"].item():
            return
        if options.get("grad_scale") is not None:
            for grad in grads:
                grad.div_(options["grad_scale"].to(grad.device))
        plain = {"found_inf": None, "grad_scale": None, "capturable": False}
        single(params, grads, *args, **{name: plain.get(name, value) for name, value in options.items()})

    return step


@contextmanager
def one_tensor_at_a_time() -> Iterator[None]:
    """Each optimiser's module has a function for each form, and all take the same arguments."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("torch.optim.")]
    with ExitStack() as patches:
        for module in modules:
            functions = dict(vars(module))
            for name in functions:
                found = _FORM.fullmatch(name)
                if found and (single := functions.get(f"_single_tensor_{found[1]}")):
                    patches.enter_context(mock.patch.object(module, name, _in_place_of_others(single)))
        yield
