"""Which module, phase (forward, backward or optimizer) and training step the running op belongs to.

Forward hooks give the module. In the backward pass, it is the module that made the running autograd node. The hooks are
PyTorch's global ones: a hook on `nn.TransformerEncoderLayer` would turn off its fused path, and change its results.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fpsim.torch.captures.frames import running_frames
from fpsim.torch.captures.names import Names, Scope, has_weights, uncompiled
from fpsim.torch.captures.node_owners import NodeOwners
from fpsim.torch.captures.steps import Steps
from fpsim.torch.captures.storages import Label, Storages
from fpsim.torch.schemas import tensors_in

_OPTIMIZER_GLOBALS = register_optimizer_step_pre_hook.__globals__


class Listener(Protocol):
    """What the tracker asks of the recorder, and tells it."""

    def sees_module(self, module: Any) -> bool: ...
    def sees_thread(self) -> bool: ...
    def has_step(self, step: int) -> object: ...
    def restart_steps(self) -> None: ...
    def mark_module(self, module: Any, scope: Scope) -> None: ...
    def mark_output(self, output: Any, scope: Scope) -> None: ...
    def mark_group(self, optimizer: Any, group: dict[str, Any]) -> None: ...


class _OpenCall(NamedTuple):
    module: Any
    scope: Scope
    # Checkpointing calls modules again during the backward pass.
    in_backward: bool


@dataclass
class _OpenStep:
    """A call of an optimiser's `step`. One optimiser's may be inside another's, or inside its own subclass's."""

    optimizer: Any
    frame: FrameType
    # Where it was called from. An op with another `_place` is in a module or a backward pass that the optimiser ran.
    place: tuple[int, int]
    # The ids of the groups that have been marked, shared with the steps around this one.
    marked: set[int]
    in_closure: bool = False
    # How many weights had a state when they were last labelled, or None if they are yet to be.
    labelled: int | None = None
    updating: list[Scope] = field(default_factory=list)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_OpenCall] = []
        self.optimizers: list[_OpenStep] = []


class ModuleTracker:
    """Follows modules and optimisers as they run, and labels their weights, gradients and states by name."""

    def __init__(self, model: Any, storages: Storages, listener: Listener) -> None:
        self.names = Names(model, storages)
        self.steps = Steps(self.names, lambda step: bool(listener.has_step(step)), listener.restart_steps)
        self._storages = storages
        self._listener = listener
        self._thread = _Thread()
        self.nodes = NodeOwners()

    @property
    def step(self) -> int:
        return self.steps.current

    @contextmanager
    def following(self) -> Iterator[None]:
        """Install the hooks for the length of a block."""
        with ExitStack() as hooks:
            hooks.enter_context(register_module_forward_pre_hook(self._enter_module))
            hooks.enter_context(register_module_forward_hook(self._leave_module, always_call=True))
            hooks.enter_context(register_optimizer_step_pre_hook(self._enter_optimizer))
            hooks.enter_context(register_optimizer_step_post_hook(self._leave_optimizer))
            yield

    def locate(self, arguments: list[Any], *, writes: bool = False) -> tuple[str, list[Scope]]:
        """The phase of the running operation, and its module. An optimiser's may update several modules at once.

        `writes` says whether it changes an argument.
        """
        calls, stepping = self._thread.calls, self._stepping()
        if stepping and not stepping[-1].in_closure and stepping[-1].place == self._place():
            step = stepping[-1]
            self._prepare(step, writes)
            # An op that touches only temporaries belongs to the same modules as the op before it.
            step.updating = self.names.owners(tensors_in(arguments)) or step.updating
            return "optimizer", step.updating or [Scope()]
        node = torch._C._current_autograd_node()
        if node is None:
            self.steps.forward()
            return "forward", [calls[-1].scope if calls else Scope()]
        self.steps.backward()
        if calls and calls[-1].in_backward:
            return "backward", [calls[-1].scope]
        if node.name().endswith("AccumulateGrad"):
            return "backward", self.names.owners([node.variable]) or [Scope()]
        return "backward", [self.nodes.find(node)]

    def _enter_module(self, module: Any, _args: Any) -> None:
        if (
            torch.compiler.is_dynamo_compiling()
            or _is_compilers_graph(module)
            or not self._listener.sees_module(module)
        ):
            return
        module = uncompiled(module)
        self.open_call(module, self._enter_from_outside(module) if self._is_outside() else None)

    def _leave_module(self, module: Any, _args: Any, output: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        call = self.close_call(uncompiled(module))
        if call is not None and self._is_outside():
            self._listener.mark_output(output, call.scope)

    def enter_graph(self, modules: list[Any]) -> Scope:
        """A compiled graph is about to call these modules, with no hooks. Return the scope that all of it is in."""
        if self._is_outside():
            scopes = {self._enter_from_outside(module, may_start=module is modules[0]) for module in modules}
        else:
            scopes = set(filter(None, map(self.names.scope, modules)))
        return scopes.pop() if len(scopes) == 1 and not self._thread.calls else self._running_scope()

    def open_call(self, module: Any, scope: Scope | None = None) -> None:
        """The ops from here on are this module's."""
        calls, node = self._thread.calls, torch._C._current_autograd_node()
        # A module made on the spot, as in `nn.Softmax(-1)(x)`, counts as its caller.
        scope = scope or self.names.scope(module) or self._running_scope()
        calls.append(_OpenCall(module, scope, node is not None))
        self.nodes.begin(scope)
        if node is None and self.names.scope(module):
            self._listener.mark_module(module, scope)

    def close_call(self, module: Any) -> _OpenCall | None:
        """A module has returned. Its call is None if it began unseen."""
        calls = self._thread.calls
        if not any(call.module is module for call in calls):
            return None
        # An interrupt skips the hook, and leaves calls behind.
        while (call := calls.pop()).module is not module:
            pass
        self.nodes.begin(calls[-1].scope if calls else None)
        return call

    def _is_outside(self) -> bool:
        return not self._thread.calls and torch._C._current_autograd_node() is None

    def _running_scope(self) -> Scope:
        calls, node = self._thread.calls, torch._C._current_autograd_node()
        return calls[-1].scope if calls else Scope() if node is None else self.nodes.find(node)

    def _enter_from_outside(self, module: Any, *, may_start: bool = True) -> Scope:
        scope = self.names.meet(module)
        self.names.label_weights(module)
        self.steps.forward()
        if has_weights(module):
            self.steps.called(module, may_start=may_start and not self._stepping())
        return scope

    def _place(self) -> tuple[int, int]:
        return torch._C._current_graph_task_id(), len(self._thread.calls)

    def _stepping(self) -> list[_OpenStep]:
        """The optimisers' steps that this thread is inside. No hook tells of one that raised an error."""
        stepping = self._thread.optimizers
        while stepping and stepping[-1].frame not in running_frames():
            stepping.pop()
        return stepping

    def _enter_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if torch.compiler.is_dynamo_compiling() or not self._listener.sees_thread():
            return None
        stepping = self._stepping()
        frame = next(frame for frame in running_frames() if frame.f_globals is _OPTIMIZER_GLOBALS)
        step = _OpenStep(optimizer, frame, self._place(), stepping[-1].marked if stepping else set())
        stepping.append(step)
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": _watched(kwargs["closure"], stepping)}
        if len(args) > 1 and callable(args[1]) and not isinstance(args[1], torch.nn.Module):
            return (args[0], _watched(args[1], stepping), *args[2:]), kwargs
        return None

    def _leave_optimizer(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        stepping = [] if torch.compiler.is_dynamo_compiling() else self._stepping()
        if stepping and stepping[-1].optimizer is optimizer:
            step = stepping.pop()
            step.labelled = None
            self._prepare(step, writes=True)
            if not stepping:
                self.steps.updated(optimizer)

    def _prepare(self, step: _OpenStep, writes: bool) -> None:
        """Before an optimiser's own op, label the gradients and the states, and mark the groups' options."""
        states = getattr(step.optimizer, "state", {})
        if step.labelled is None:
            for group in step.optimizer.param_groups:
                for weight in group["params"]:
                    self._storages.set_label(weight.grad, Label("gradient", self._storages.label(weight).name))
                if id(group) not in step.marked:
                    step.marked.add(id(group))
                    self._listener.mark_group(step.optimizer, group)
            self._label_states(states.items())
            step.labelled = sum(map(bool, states.values()))
        elif writes and step.labelled < len(states):
            # The first step makes its states as it goes. Each is whole by the time that anything is updated.
            self._label_states(islice(states.items(), step.labelled, None))
            step.labelled = len(states)

    def _label_states(self, states: Any) -> None:
        for weight, state in states:
            if isinstance(weight, torch.Tensor) and isinstance(state, dict):
                for tensor in state.values():
                    self._storages.set_label(tensor, Label("state", self._storages.label(weight).name))

    HOOKS = (_enter_module, _leave_module, _enter_optimizer, _leave_optimizer)


def _is_compilers_graph(module: Any) -> bool:
    return isinstance(module, torch.fx.GraphModule) and not has_weights(module)


def _watched(closure: Callable[..., Any], stepping: list[_OpenStep]) -> Callable[..., Any]:
    """A closure that tells the open steps when it runs, since what it does is not the optimiser's own work."""

    def watched(*args: Any, **kwargs: Any) -> Any:
        entered = [step for step in stepping if not step.in_closure]
        for step in entered:
            step.in_closure = True
        try:
            return closure(*args, **kwargs)
        finally:
            for step in entered:
                step.in_closure, step.labelled = False, None

    return watched
