"""The one line that says which op was refused, and in which module."""

from __future__ import annotations

from typing import Any

import torch

from fpsim.errors import NotReproducibleError
from fpsim.torch.captures.frames import running_frames


def _place() -> str:
    """The innermost running module, by its name in the outermost one that holds it."""
    callers = (frame.f_locals.get("self") for frame in running_frames() if frame.f_code.co_varnames[:1] == ("self",))
    modules = [caller for caller in callers if isinstance(caller, torch.nn.Module)]
    if not modules:
        node = torch._C._current_autograd_node()
        return "outside any module" if node is None else f"in the backward pass, for {node.name()}"
    name = next(name for model in reversed(modules) for name, part in model.named_modules() if part is modules[0])
    kind = type(modules[0]).__name__
    return f"in {name} ({kind})" if name else f"in {kind}"


def refusal(op: Any, reason: object) -> NotReproducibleError:
    return NotReproducibleError(f"{op}, {_place()}, cannot be made reproducible: {reason}")
