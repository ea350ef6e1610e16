"""Letting `torch.compile` work under a capture, and getting hold of each graph that it hands to a backend.

Dynamo cuts a compiled module or function into graphs of tensor ops, and keeps all else, such as appending to a cache or
printing, outside them. So a graph can be run twice, uncompiled and compiled, while the script's own code runs once.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from fpsim.torch.captures.compiled_calls import call_compiled
from fpsim.torch.captures.module_tracker import ModuleTracker
from fpsim.torch.captures.uncompiled import Graph

if TYPE_CHECKING:
    from fpsim.torch.captures.recorder import Recorder

# In an older PyTorch, any dispatch mode turns compilation off.
_IS_POSSIBLE = hasattr(TorchDispatchMode, "ignore_compile_internals")


def is_compilation_off() -> bool:
    """Whether compiled code would run uncompiled here, as it does under `simulate`."""
    return not _IS_POSSIBLE or not all(mode.ignore_compile_internals() for mode in _get_current_dispatch_mode_stack())


def _run(graph: Graph, compiled: Callable[..., Any], *args: Any) -> Any:
    """Compiled code outlives the capture, and may also run in a thread that the capture does not see."""
    for mode in reversed(_get_current_dispatch_mode_stack()):
        if hasattr(mode, "tracker") and mode.sees_thread():
            return call_compiled(mode, graph, compiled, args)
    return compiled(*args)


@contextmanager
def watching(recorder: Recorder) -> Iterator[None]:
    """Record the block's ops, and follow its modules, optimisers and compiled graphs."""
    with ExitStack() as patches, recorder.tracker.following(), recorder:
        if "torch._dynamo" in sys.modules:
            patches.enter_context(_compiling())
        else:
            # Importing the compiler reads environment variables, which a script may set in its first lines.
            recorder.on_first_op.append(lambda: patches.enter_context(_compiling()))
        yield


@contextmanager
def _compiling() -> Iterator[None]:
    if not _IS_POSSIBLE:
        yield
        return
    from torch._C._dynamo import eval_frame
    from torch._dynamo.convert_frame import input_codes
    from torch._dynamo.output_graph import OutputGraph

    call_backend = OutputGraph.call_user_compiler

    def call_backend_and_keep(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        # The copy comes first, since a backend may edit the graph.
        graph = Graph(module)
        return partial(_run, graph, call_backend(self, module, *args, **kwargs))

    # What was compiled before has no graph to be judged against, so it is compiled again.
    for reference in input_codes.seen:
        if (code := reference()) is not None:
            eval_frame.reset_code(code)
    never = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
    for hook in ModuleTracker.HOOKS:
        eval_frame.set_code_exec_strategy(hook.__code__, never)
    with (
        mock.patch.object(OutputGraph, "call_user_compiler", call_backend_and_keep),
        # PyTorch asks this only to warn the script of the capture's own hooks.
        mock.patch.object(torch.nn.modules.module, "_has_any_global_hook", bool),
    ):
        yield
