"""The digests that `fpsim run` prints: of the weights after each step, and of what the modules returned."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_map_only

from fpsim.torch.captures.frames import running_frames
from fpsim.torch.captures.marks import nested_tensors
from fpsim.torch.reproducing.digests import Digest, digest

# The functions that run PyTorch's hooks. Each call of a module or of an optimiser's step has one frame of them.
_MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
_OPTIMIZER_STEP: CodeType = torch.optim.Optimizer.profile_hook_step(print).__code__


def _is_outermost(code: CodeType) -> bool:
    """Frames tell this even after a step has raised an error, for which no hook runs."""
    return sum(frame.f_code is code for frame in running_frames()) <= 1


def _is_readable() -> bool:
    """Whether tensors have values here. They have none while a graph is traced or recorded."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


def _parameters(distribution: Any) -> Any:
    """What a policy or an encoder means when it returns a distribution."""
    return tree_map_only(torch.distributions.Distribution, _parameters, vars(distribution))


class RunDigests:
    """Follows a script's optimisers and modules, and gives each line to `say`.

    As in a capture, steps count from 0, and optimisers that step one right after another share a step.
    """

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._owner = os.getpid(), threading.get_ident()
        self._step = -1
        # The ids of the optimisers that have run since a module last did.
        self._stepped: set[int] = set()
        self._outputs = Digest()
        self._calls = 0
        self._has_inferred = False

    @contextmanager
    def following(self) -> Iterator[None]:
        """Install the hooks for the length of a block."""
        with (
            warnings.catch_warnings(),
            register_module_forward_hook(self._leave_module),
            register_optimizer_step_post_hook(self._leave_optimizer),
        ):
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
            yield

    def conclude(self, expected: bool) -> None:
        """The closing line. It covers what weights do not show, such as buffers, averaged models and sampling."""
        if self._calls and (self._step < 0 or self._has_inferred):
            self._say(f"{self._calls:,} module call{'s' * (self._calls > 1)}  outputs {self._outputs}")
        elif self._step < 0 and expected:
            self._say("there is no digest, since no optimiser stepped and no module returned a tensor")

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _leave_optimizer(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        if not _is_readable() or not _is_outermost(_OPTIMIZER_STEP):
            return
        if not self._stepped or id(optimizer) in self._stepped:
            self._step += 1
            self._stepped.clear()
        self._stepped.add(id(optimizer))
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self._say(f"step {self._step}  weights {digest(weights)}")

    def _leave_module(self, _module: Any, _args: Any, output: Any) -> None:
        # Other threads and forked data loaders have no fixed order, and checkpointing only repeats earlier calls.
        if not _is_readable() or self._owner != (os.getpid(), threading.get_ident()):
            return
        self._stepped.clear()
        # Once training is under way, the weights stand for the calls that have gradients.
        counts = self._step < 0 or not torch.is_grad_enabled()
        if counts and torch._C._current_autograd_node() is None and _is_outermost(_MODULE_CALL):
            tensors = nested_tensors(tree_map_only(torch.distributions.Distribution, _parameters, output))
            self._outputs.add(tensors)
            self._calls += bool(tensors)
            self._has_inferred |= not torch.is_grad_enabled()
