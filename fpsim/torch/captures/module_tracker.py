"""Which module, phase (forward, backward or optimizer) and training step the running op belongs to.

Forward hooks give the module. In the backward pass, it is the module that made the running autograd node. The hooks are
PyTorch's global ones: a hook on `nn.TransformerEncoderLayer` would turn off its fused path, and change its results.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from fpsim.torch.captures.storages import Label, Storages, storable_text

# Enough for one backward pass through 30,000 calls of modules, in 2 MB at most.
_BOUNDARIES_REMEMBERED = 2**16


class Scope(NamedTuple):
    """The name and class of the module that an op runs in. Both are empty outside any module."""

    module: str = ""
    module_type: str = ""


class Listener(Protocol):
    """What the tracker tells the recorder."""

    def sees_module(self, module: Any) -> bool: ...
    def sees_thread(self) -> bool: ...
    def mark_module(self, module: Any, scope: Scope) -> None: ...
    def mark_output(self, output: Any, scope: Scope) -> None: ...
    def mark_optimizer(self, optimizer: Any) -> None: ...


class _OpenCall(NamedTuple):
    module: Any
    scope: Scope
    # Checkpointing calls modules again during the backward pass.
    in_backward: bool


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_OpenCall] = []
        self.optimizing = False


class _NodeOwners:
    """Which module made each autograd node. Nodes are numbered in order, so only the boundaries are kept."""

    def __init__(self) -> None:
        self._starts = array("q")
        self._scopes: list[Scope] = []

    def begin(self, scope: Scope) -> None:
        """The nodes made from here on are those of `scope`."""
        start = torch.autograd._get_sequence_nr()
        if self._starts and self._starts[-1] == start:
            self._scopes[-1] = scope
            return
        if len(self._starts) == 2 * _BOUNDARIES_REMEMBERED:
            del self._starts[:_BOUNDARIES_REMEMBERED]
            del self._scopes[:_BOUNDARIES_REMEMBERED]
        self._starts.append(start)
        self._scopes.append(scope)

    def find(self, node: Any) -> Scope:
        after = bisect_right(self._starts, node._sequence_nr())
        return self._scopes[after - 1] if after else Scope()


def _has_weights(module: Any) -> bool:
    return next(module.parameters(), None) is not None


def _outermost_owner(module: Any) -> Any:
    """The model that a module is part of, where a method such as `model.forward` or `model.encode` called it."""
    frame = inspect.currentframe()
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        caller = frame.f_locals.get("self") if is_method else None
        if isinstance(caller, torch.nn.Module) and any(part is module for part in caller.modules()):
            module = caller
        frame = frame.f_back
    return module


class ModuleTracker:
    """Follows modules and optimisers as they run, and labels their weights, gradients and states by name."""

    def __init__(self, model: Any, storages: Storages, listener: Listener) -> None:
        self.step = 0
        self._storages = storages
        self._listener = listener
        self._thread = _Thread()
        self._main_thread = threading.get_ident()
        self._scopes = WeakIdKeyDictionary()
        self._roots = WeakIdKeyDictionary()
        self._by_name: dict[str, Scope] = {}
        self._models_named: Counter[str] = Counter()
        self._nodes = _NodeOwners()
        self._first_called: weakref.ref[Any] | None = None
        self._optimized = False
        self._updating: list[Scope] = []
        if model is not None:
            self._name_model(model, "")
            self._label_weights(model)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Install the hooks for the length of a block."""
        with ExitStack() as hooks:
            hooks.enter_context(register_module_forward_pre_hook(self._enter_module))
            hooks.enter_context(register_module_forward_hook(self._leave_module, always_call=True))
            hooks.enter_context(register_optimizer_step_pre_hook(self._enter_optimizer))
            hooks.enter_context(register_optimizer_step_post_hook(self._leave_optimizer))
            yield

    def locate(self, tensors: list[Any]) -> tuple[str, list[Scope]]:
        """The phase of the running operation, and its module. An optimiser's may update several modules at once."""
        calls = self._thread.calls
        node = torch._C._current_autograd_node()
        if self._thread.optimizing and node is None and not calls:
            # An op that touches only temporaries belongs to the same modules as the op before it.
            self._updating = self.owners(tensors) or self._updating
            return "optimizer", self._updating or [Scope()]
        if self._optimized and not self._thread.optimizing:
            self._next_step()
        if node is None:
            return "forward", [calls[-1].scope if calls else Scope()]
        if calls and calls[-1].in_backward:
            return "backward", [calls[-1].scope]
        if node.name().endswith("AccumulateGrad"):
            return "backward", self.owners([node.variable]) or [Scope()]
        return "backward", [self._nodes.find(node)]

    def owners(self, tensors: list[Any]) -> list[Scope]:
        """The modules whose weights, gradients or states these are."""
        names = (self._storages.label(tensor).name for tensor in tensors)
        modules = dict.fromkeys(name.rpartition(".")[0] for name in names if name)
        return [self._by_name.get(module, Scope(module)) for module in modules]

    def _next_step(self) -> None:
        self.step += 1
        self._optimized = False
        self._first_called = None

    def _enter_module(self, module: Any, _args: Any) -> None:
        if not self._listener.sees_module(module):
            return
        calls = self._thread.calls
        in_backward = torch._C._current_autograd_node() is not None
        if not calls and not in_backward:
            self._enter_from_outside(module)
        # A module made on the spot, as in `nn.Softmax(-1)(x)`, counts as its caller.
        scope = self._scopes.get(module) or (calls[-1].scope if calls else Scope())
        calls.append(_OpenCall(module, scope, in_backward))
        self._mark_nodes()
        if not in_backward and module in self._scopes:
            self._listener.mark_module(module, scope)

    def _leave_module(self, module: Any, _args: Any, output: Any) -> None:
        calls = self._thread.calls
        if any(call.module is module for call in calls):
            # An interrupt skips this hook, and leaves calls behind.
            while (call := calls.pop()).module is not module:
                pass
            self._mark_nodes()
            if not calls and not call.in_backward:
                self._listener.mark_output(output, call.scope)

    def _mark_nodes(self) -> None:
        calls = self._thread.calls
        if threading.get_ident() == self._main_thread:
            self._nodes.begin(calls[-1].scope if calls else Scope())

    def _enter_from_outside(self, module: Any) -> None:
        """A call from no other module names its model. A second call of the model starts a new step."""
        root = self._roots[module]() if module in self._roots else None
        if root is None:
            root = _outermost_owner(module)
        if root not in self._scopes:
            self._name_model(root, self._prefix(root))
        elif module is root:
            # Layers may have been added or replaced since the last call.
            self._name_model(root, self._scopes[root].module)
        if not _has_weights(module):
            return
        self._label_weights(module)
        called_again = self._first_called is not None and self._first_called() is module
        if (self._optimized or called_again) and not self._thread.optimizing:
            self._next_step()
        if self._first_called is None:
            self._first_called = weakref.ref(module)

    def _prefix(self, root: Any) -> str:
        """The first model has the names of `named_modules`. Later ones, and losses, start with their class."""
        class_name = type(root).__name__
        if not _has_weights(root):
            return class_name
        if "" not in self._by_name:
            return ""
        self._models_named[class_name] += 1
        count = self._models_named[class_name]
        return class_name if count == 1 else f"{class_name}#{count}"

    def _name_model(self, root: Any, prefix: str) -> None:
        for name, module in root.named_modules(prefix=prefix):
            if module not in self._scopes:
                scope = Scope(storable_text(name), storable_text(type(module).__name__))
                self._scopes[module] = self._by_name[scope.module] = scope
                self._roots[module] = weakref.ref(root)

    def _label_weights(self, module: Any) -> None:
        """This is repeated at each call, since `to` and `half` give weights new storages."""
        prefix = self._scopes.get(module, Scope()).module
        with torch._C.DisableTorchFunction():
            for name, parameter in module.named_parameters(prefix=prefix):
                self._storages.set_label(parameter, Label("parameter", storable_text(name)))
            for name, buffer in module.named_buffers(prefix=prefix):
                self._storages.set_label(buffer, Label("buffer", storable_text(name)))

    def _enter_optimizer(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        if not self._listener.sees_thread():
            return
        self._thread.optimizing = True
        self._updating = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                name = self._storages.label(parameter).name
                self._storages.set_label(parameter.grad, Label("gradient", name))
                for state in optimizer.state.get(parameter, {}).values():
                    self._storages.set_label(state, Label("state", name))
        self._listener.mark_optimizer(optimizer)

    def _leave_optimizer(self, _optimizer: Any, _args: Any, _kwargs: Any) -> None:
        self._thread.optimizing = False
        self._optimized = True
