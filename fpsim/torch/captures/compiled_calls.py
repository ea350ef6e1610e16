"""One call of a compiled graph under a capture.

The graph first runs uncompiled, on aliases of its inputs, and that is what the capture's ops show. Its effects are
undone. Then the compiled code runs, unrecorded, and the script gets its results. A COMPILED record pairs the two.

The backward pass is treated alike. The compiled code's inputs and outputs each go through a gate, a node of autograd
that changes nothing. The outputs' gate runs the uncompiled backward pass, and the inputs' gate pairs the gradients.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode, _pop_mode

from fpsim.torch.captures.names import Scope
from fpsim.torch.captures.uncompiled import Graph, Interpreter, Snapshot
from fpsim.torch.schemas import tensors_in

if TYPE_CHECKING:
    from fpsim.torch.captures.recorder import Recorder

Tensors = Sequence[torch.Tensor]
_NO_GRADIENTS = "compiled code's gradients cannot be judged"


class _Gate(torch.autograd.Function):  # type: ignore[misc]
    """Passes tensors on without copying them, and shows their gradients to `watch` on the way back."""

    @staticmethod
    def forward(context: Any, watch: Callable[[Any], None] | None, *tensors: torch.Tensor) -> Any:
        context.watch = watch
        context.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        if context.watch is not None:
            context.watch(gradients)
        return None, *gradients


def _gated(values: Sequence[Any], positions: list[int], watch: Callable[[Any], None] | None) -> list[Any]:
    gated = list(values)
    with torch.enable_grad():
        for position, tensor in zip(positions, _Gate.apply(watch, *(values[i] for i in positions)), strict=True):
            # The compiler notes on a result which of its sizes vary, for the next graph.
            vars(tensor).update({name: each for name, each in vars(values[position]).items() if "_dynamo" in name})
            gated[position] = tensor
    return gated


def _differentiable(values: Sequence[Any]) -> list[int]:
    return [i for i, value in enumerate(values) if isinstance(value, torch.Tensor) and value.requires_grad]


def _run_unrecorded(recorder: Recorder, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Run compiled code with no dispatch mode, as it would without a capture, and have its backward pass run so too."""

    def leave_mode(_gradients: Any) -> None:
        # Autograd sets the thread's modes anew for each node.
        recorder.tracker.steps.backward()
        while _get_current_dispatch_mode() is not None:
            _pop_mode()

    with _disable_current_modes():
        seen = {tensor.grad_fn for tensor in tensors_in(args)}
        first = torch.autograd._get_sequence_nr()
        results = compiled(*args)
        made = range(first, torch.autograd._get_sequence_nr())
        nodes = [tensor.grad_fn for tensor in tensors_in([results, args])]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen and node._sequence_nr() in made:
            seen.add(node)
            node.register_prehook(leave_mode)
            nodes += [parent for parent, _ in node.next_functions]
    recorder.mark_unrecorded(tensors_in(results))
    return results


def call_compiled(recorder: Recorder, graph: Graph, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
    """What `compiled(*args)` returns, with the same effects."""
    modules = graph.live_modules()
    scope = recorder.tracker.enter_graph([modules[path] for path in graph.outermost if path in modules])
    scopes = [scope, *filter(None, map(recorder.tracker.names.scope, modules.values()))]
    if recorder.wants(scopes):
        if reason := graph.obstacle(args):
            recorder.leave_out(f"compiled code cannot be judged, since {reason}")
        else:
            return _Call(recorder, scope).forward(graph, modules, compiled, args)
    return _run_unrecorded(recorder, compiled, args)


class _Call:
    """`_spans` are the ranges of indices of the uncompiled ops' records: those of the forward pass, then backward."""

    def __init__(self, recorder: Recorder, scope: Scope) -> None:
        self._recorder = recorder
        self._scope = scope
        self._boundaries = recorder.tracker.nodes.current()
        self._spans: list[list[int]] = []
        self._is_whole = True
        self._draws = False
        self._names: list[str] = []
        # The uncompiled run's inputs and outputs that have gradients, and then the gradients of those inputs.
        self._leaves: Tensors = []
        self._outputs: Tensors = []
        self._gradients: Sequence[torch.Tensor | None] | None = None

    def forward(self, graph: Graph, modules: dict[str, Any], compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        recorder, tensors, inputs = self._recorder, [*tensors_in(args), *graph.held], _differentiable(args)
        with _disable_current_modes():
            snapshot = Snapshot(tensors)
            leaves = [x.data.requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x for x in args]
            # Autocast and in-place ops treat a leaf differently, so what was no leaf must not become one.
            aliases = _gated(leaves, [i for i in inputs if not args[i].is_leaf], None)
            nodes = [aliases[i].grad_fn for i in inputs]
        try:
            # The graph may leave gradients on or off, and a checkpoint around it must not count what it saves.
            with (
                torch.set_grad_enabled(torch.is_grad_enabled()),
                torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
            ):
                wanted = self._recorded(lambda: Interpreter(graph.module, modules, recorder.tracker).run(*aliases))
            with _disable_current_modes():
                changed, self._draws = snapshot.changed(), snapshot.has_drawn()
            before = recorder.saved([*tensors_in(wanted), *(tensors[i] for i in changed)])
        except Exception as error:
            wanted = None
            recorder.leave_out(f"compiled code cannot be judged, since uncompiled it raised {type(error).__name__}")
        finally:
            with _disable_current_modes():
                snapshot.restore()
        if wanted is None:
            return _run_unrecorded(recorder, compiled, args)

        outputs = _differentiable(wanted) if torch.is_grad_enabled() and inputs else []
        rewrites = nodes != [aliases[i].grad_fn for i in inputs]
        shared = _shares_storage([wanted[i] for i in outputs], [args[i] for i in inputs])
        if rewrites or shared or (not outputs and any(x.grad_fn for x in tensors_in(wanted))):
            # A gate would cut the link between two views, which a later in-place op needs.
            outputs = []
            recorder.leave_out(f"{_NO_GRADIENTS}, since it returns or changes a tensor that shares its storage")
        self._leaves, self._outputs = [leaves[i] for i in inputs], [wanted[i] for i in outputs]
        results = _run_unrecorded(recorder, compiled, _gated(args, inputs, self._pair_gradients) if outputs else args)

        with _disable_current_modes():
            wrongly = [i for i in snapshot.changed() if i not in changed]
            originals = [snapshot.original(i) for i in wrongly]
        returned, updated = tensors_in(results), [tensors[i] for i in changed + wrongly]
        names = [f"result {i}" for i in range(len(returned))] + [recorder.name(x) or "an input" for x in updated]
        self._write(None if before is None else before + (recorder.saved(originals) or []), returned + updated, names)
        self._names = [f"the gradient of {recorder.name(args[i]) or 'an input'}" for i in inputs]
        if not outputs:
            return results
        outputs = sorted(set(outputs).intersection(_differentiable(results)))
        if len(outputs) < len(self._outputs):
            recorder.leave_out("compiled code returned a result with no gradient, where uncompiled it has one")
            self._outputs = [wanted[i] for i in outputs]
        return tuple(_gated(results, outputs, self._run_backward))

    def _recorded(self, work: Callable[[], Any]) -> Any:
        first, skipped = self._recorder.index, self._recorder.skipped.total()
        result = work()
        self._spans[1:] = []
        self._spans.append([first, self._recorder.index])
        self._is_whole &= skipped == self._recorder.skipped.total()
        return result

    def _run_backward(self, gradients: Sequence[torch.Tensor | None]) -> None:
        pairs = [pair for pair in zip(self._outputs, gradients, strict=False) if pair[1] is not None]
        self._gradients = None
        if not pairs or not self._recorder.sees_thread():
            return
        if torch.is_grad_enabled():
            self._outputs = []
            self._recorder.leave_out(f"{_NO_GRADIENTS} when they are differentiated again")
            return
        keeps = torch._C._autograd._get_current_graph_task_keep_graph()
        outputs, given = zip(*pairs, strict=True)
        self._recorder.tracker.nodes.resume(self._boundaries)
        self._gradients = self._recorded(
            lambda: torch.autograd.grad(outputs, self._leaves, given, retain_graph=keeps, allow_unused=True)
        )
        if not keeps:
            self._leaves = self._outputs = []

    def _pair_gradients(self, gradients: Sequence[torch.Tensor | None]) -> None:
        if self._gradients is None:
            return
        rows = zip(self._gradients, gradients, self._names, strict=True)
        found = [row for row in rows if row[0] is not None or row[1] is not None]
        self._gradients = None
        with _disable_current_modes():
            # To autograd, a missing gradient is zero.
            uncompiled = [torch.zeros_like(got) if wanted is None else wanted for wanted, got, _ in found]
            compiled = [torch.zeros_like(wanted) if got is None else got for wanted, got, _ in found]
        self._write(self._recorder.saved(uncompiled), compiled, [name for _, _, name in found])

    def _write(self, uncompiled: list[Any] | None, compiled: list[torch.Tensor], names: list[str]) -> None:
        if uncompiled is None or not self._is_whole:
            self._recorder.leave_out("compiled code can be judged only if all of its operations are captured")
        elif uncompiled or compiled:
            details = {"spans": self._spans, "names": names, "draws": self._draws}
            self._recorder.add_compiled(self._scope, uncompiled, compiled, details)


def _shares_storage(outputs: Tensors, inputs: Tensors) -> bool:
    counts = Counter(x.untyped_storage()._cdata for x in [*outputs, *inputs] if torch._C._has_storage(x))
    return any(not torch._C._has_storage(x) or counts[x.untyped_storage()._cdata] > 1 for x in outputs)
