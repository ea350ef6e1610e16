"""Running one of Dynamo's graphs op by op, as its code would run without `torch.compile`, and undoing that."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from fpsim.torch.captures import layout
from fpsim.torch.captures.forms import obstacle
from fpsim.torch.captures.frames import running_frames
from fpsim.torch.captures.module_tracker import ModuleTracker

_CHECKPOINT = "tag_activation_checkpoint"
# These higher-order ops only run other graphs.
_RUN_GRAPHS = (_CHECKPOINT, "autograd_function_apply", "cond", "while_loop")
# Dynamo says where it found a module as in L['self'].layers.0, from the locals or the globals of the compiled code.
_PATH = re.compile(r"([LG])\['(\w+)'\]((?:\.\w+|\['?\w+'?\])*)")


def _calls(node: fx.Node) -> list[tuple[str, str]]:
    """The calls of modules that a node is inside, outermost first: a key for each call, and its module's path."""
    return [(key, path) for key, (path, _) in node.meta.get("nn_module_stack", {}).items()]


def _has_other_effects(node: fx.Node) -> bool:
    """Whether it may do more than write to tensors and draw from the default generators."""
    target = node.target
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.name() not in _RUN_GRAPHS
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return not str(target).startswith(("aten.", "prims."))
    is_collective = str(getattr(target, "__module__", "")).startswith("torch.distributed")
    return is_collective or node.kwargs.get("generator") is not None


class Graph:
    """A copy of a graph that Dynamo made. `paths` lead to the modules that it calls, in order.

    `held` are the tensors that it has as attributes and not as arguments, as a compiled optimiser has the weights.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = fx.GraphModule(module, copy.deepcopy(module.graph))
        parts = [part for part in self.module.modules() if isinstance(part, fx.GraphModule)]
        nodes = [node for part in parts for node in part.graph.nodes if node.op.startswith("call")]
        self.paths = list(dict.fromkeys(path for node in nodes for _, path in _calls(node)))
        self.outermost = list(dict.fromkeys(path for node in nodes for _, path in _calls(node)[:1]))
        self._reason = next((f"it calls {node.target}" for node in nodes if _has_other_effects(node)), "")
        self.held = [*self.module.parameters(), *self.module.buffers()]

    def obstacle(self, args: Sequence[Any]) -> str:
        """Why it cannot be run a second time without a trace, if it cannot."""
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.held):
            return "its weights are compiled into it"
        for argument in [*args, *self.held]:
            if isinstance(argument, torch.Tensor):
                if reason := obstacle(argument):
                    return f"it takes {reason}"
            elif not isinstance(argument, int | float):
                return f"it takes a {type(argument).__name__}"
        return self._reason

    def live_modules(self) -> dict[str, Any]:
        """The modules of this call, by path. One graph serves all modules that are alike, such as a model's blocks."""
        from torch._dynamo.utils import orig_code_map

        frame = next((frame for frame in running_frames() if frame.f_code in orig_code_map), None)
        variables = {"L": frame.f_locals, "G": frame.f_globals} if frame else {}
        found = {}
        for path in self.paths:
            with suppress(LookupError, AttributeError, TypeError):
                found[path] = _followed(path, variables)
        return {path: module for path, module in found.items() if isinstance(module, torch.nn.Module)}


def _followed(path: str, variables: dict[str, Any]) -> Any:
    if (match := _PATH.fullmatch(path)) is None:
        return None
    value = variables[match[1]][match[2]]
    for attribute, key, index in re.findall(r"\.(\w+)|\['(\w+)'\]|\[(\d+)\]", match[3]):
        value = getattr(value, attribute) if attribute else value[key or int(index)]
    return value


class Interpreter(fx.Interpreter):  # type: ignore[misc]
    """Tells the tracker of the modules that the graph's ops came from."""

    def __init__(self, graph: fx.GraphModule, modules: dict[str, Any], tracker: ModuleTracker) -> None:
        super().__init__(graph)
        self._modules = modules
        self._tracker = tracker
        self._open: list[tuple[str, str]] = []

    def run(self, *args: Any) -> Any:
        try:
            return super().run(*args)
        finally:
            self._move_to([])

    def run_node(self, node: fx.Node) -> Any:
        if node.op.startswith("call"):
            self._move_to([call for call in _calls(node) if call[1] in self._modules])
        return super().run_node(node)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        return value.data if isinstance(value, torch.Tensor) else value

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Checkpointing changes no value, and would hide its ops from the capture."""
        if isinstance(target, torch._ops.HigherOrderOperator) and target.name() == _CHECKPOINT:
            return Interpreter(args[0], self._modules, self._tracker).run(*args[1:])
        return super().call_function(target, args, kwargs)

    def _move_to(self, calls: list[tuple[str, str]]) -> None:
        while self._open != calls[: len(self._open)]:
            self._tracker.close_call(self._modules[self._open.pop()[1]])
        for call in calls[len(self._open) :]:
            self._tracker.open_call(self._modules[call[1]])
            self._open.append(call)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The part of its storage that a tensor spans. Writing to it leaves the tensor's version as it is."""
    return tensor.data.as_strided((layout.span(tensor.shape, tensor.stride()),), (1,)).view(torch.uint8)


class Snapshot:
    """What a graph can change: its inputs, and the states of the random generators. The copies are kept on the CPU."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors = tensors
        self._copies = [_bytes(tensor).to("cpu", copy=True) for tensor in tensors]
        self._states = list(self._generator_states())

    def _generator_states(self) -> Iterator[tuple[int | None, torch.Tensor]]:
        yield None, torch.get_rng_state()
        kind = torch.accelerator.current_accelerator()
        backend = torch.get_device_module(kind or "cpu")
        if kind is not None and getattr(backend, "is_initialized", torch.accelerator.is_available)():
            yield from ((index, backend.get_rng_state(index)) for index in range(backend.device_count()))

    def changed(self) -> list[int]:
        """The positions of the tensors that now have other values."""
        return [i for i, tensor in enumerate(self._tensors) if not torch.equal(_bytes(tensor).cpu(), self._copies[i])]

    def original(self, position: int) -> torch.Tensor:
        tensor = self._tensors[position]
        return self._copies[position].view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def has_drawn(self) -> bool:
        return not all(
            torch.equal(a, b) for (_, a), (_, b) in zip(self._states, self._generator_states(), strict=False)
        )

    def restore(self) -> None:
        for position in self.changed():
            _bytes(self._tensors[position]).copy_(self._copies[position])
        for index, state in self._states:
            if index is None:
                torch.set_rng_state(state)
            else:
                torch.get_device_module(torch.accelerator.current_accelerator()).set_rng_state(state, index)
