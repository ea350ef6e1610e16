"""The dispatch mode that writes each operation to a capture, and runs it unchanged."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils.weak import WeakIdKeyDictionary

from fpsim.errors import first_line
from fpsim.files import StrPath
from fpsim.torch.captures import environment, layout, marks
from fpsim.torch.captures.compiling import is_compilation_off
from fpsim.torch.captures.module_tracker import ModuleTracker
from fpsim.torch.captures.names import Scope
from fpsim.torch.captures.partial_reads import elements_read, is_faithful_copy
from fpsim.torch.captures.records import COMPILED, OUTPUT, SETTINGS, WEIGHTS
from fpsim.torch.captures.selection import Selection
from fpsim.torch.captures.storages import Storages, storable_text
from fpsim.torch.captures.writing import FullError, UnstorableError, Writer
from fpsim.torch.schemas import Effects, effects, flat, tensors_in

# Under any dispatch mode, PyTorch differentiates these by a formula that does not look for zeros first.
_OTHER_FORMULAS = ("ProdBackward0", "ProdBackward1", "CumprodBackward0")
_UPDATE_SCALE = "aten._amp_update_scale_.default"


@cache
def _partly_read(full_name: str) -> int | None:
    namespace, name, _ = full_name.split(".")
    return layout.PARTLY_READ.get(name) if namespace == "aten" else None


def _is_view(result: Any, base: Any) -> bool:
    return all(torch._C._is_alias_of(x, base) or not torch._C._has_storage(x) for x in tensors_in(result))


class _Guard:
    """Hides the recorder's own work from other modes and from autograd, and keeps its failures from the model."""

    def __init__(self, lock: threading.RLock, absorbs: Callable[[Any, BaseException], bool], subject: Any) -> None:
        self._lock, self._absorbs, self._subject = lock, absorbs, subject

    def __enter__(self) -> None:
        self._lock.acquire()
        self._had_gradients = torch.is_grad_enabled()
        self._dispatch, self._functions = torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction()
        self._dispatch.__enter__()
        self._functions.__enter__()
        torch._C._set_grad_enabled(False)

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        try:
            return error is not None and self._absorbs(self._subject, error)
        finally:
            torch._C._set_grad_enabled(self._had_gradients)
            self._functions.__exit__(None, None, None)
            self._dispatch.__exit__(None, None, None)
            self._lock.release()


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Records while it is entered. A failure to record never reaches the model: it is noted in the file.

    `count` is the number of operations saved. `stopped` says why the run broke off, and `failure` why writing did.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Leave `torch.compile` on. `compiling.py` records what it runs."""
        return True

    def __init__(self, path: StrPath, model: Any, selection: Selection, script: bool) -> None:
        super().__init__()
        self.selection = selection
        self._process = os.getpid()
        # Each GPU has its own thread for the backward pass.
        self._lock = threading.RLock()
        self.script = script
        self.ran_module = False
        self.count = 0
        # The index of the next record. Marks have one too.
        self.index = 0
        self.on_first_op: list[Callable[[], object]] = []
        self._warm_up = 0
        self._settings = WeakIdKeyDictionary()
        self.full = False
        self.stopped = ""
        self.failure = ""
        self._closed = False
        self._flags: dict[str, Any] = {}
        self._flag_watcher = environment.FlagWatcher()
        self._devices: dict[str, str] = {}
        self.skipped: Counter[str] = Counter()
        self._notes: list[str] = []
        self._writer = Writer(path, self._summary([]), selection.max_bytes)
        self._storages = Storages(self._writer, sees_every_op=script)
        self.tracker = ModuleTracker(model, self._storages, self)

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_recording():
            return op(*args, **kwargs)
        while self.on_first_op:
            self.on_first_op.pop()()
        if not isinstance(op, torch._ops.OpOverload):
            with self._guarded(op):
                self._skip(f"{op} runs other operations out of sight")
            return op(*args, **kwargs)
        effect = effects(op)
        if effect.loads:
            result = op(*args, **kwargs)
            with self._guarded(op):
                self._storages.mark_loaded(result)
            return result
        if not effect.has_values:
            return op(*args, **kwargs)
        loaded = None if effect.copies is None else self._loaded_source(op, args[effect.copies], args[0])
        if effect.may_be_view or loaded is not None:
            # Under inference_mode, `to` and `reshape` arrive whole, and only the result shows whether they copied.
            result = op(*args, **kwargs)
            if effect.may_be_view and _is_view(result, args[0]):
                return result
            if loaded is not None and self._loaded_faithfully(op, loaded, result):
                return result
            record = self._begin(op, effect, args, kwargs)
        else:
            record = self._begin(op, effect, args, kwargs)
            result = op(*args, **kwargs)
        self._complete(record, op, effect, args, kwargs, result)
        return result

    def note_ending(self, error: BaseException) -> None:
        """Only the class of an error is kept, since its message may hold paths or data."""
        if not isinstance(error, SystemExit):
            self.stopped = f"the run raised {type(error).__name__}"
        elif error.code:
            self.stopped = "the run exited with a failure"

    def close(self) -> None:
        """Finish the file, or say in it what stopped the run."""
        if not self._is_recording():
            return
        self._mark_weights()
        with self._guarded("the summary"):
            self._save_summary(finished=not self.stopped)
            self._writer.close()
        self._closed = True

    def _is_recording(self) -> bool:
        """A forked data loader inherits the mode and the file, and must leave both alone."""
        return not self._closed and os.getpid() == self._process

    def sees_thread(self) -> bool:
        """Whether the ops of the running thread reach this recorder."""
        return not torch.compiler.is_compiling() and self._is_recording() and self in _get_current_dispatch_mode_stack()

    def sees_module(self, module: Any) -> bool:
        """Whether the ops of a module that is being called will reach this recorder."""
        if torch.compiler.is_compiling() or not self._is_recording():
            return False
        sees = self.sees_thread()
        self.ran_module |= sees
        # A checkpoint may call a module again from inside compiled code's backward pass, which is judged whole.
        if not sees and torch._C._current_autograd_node() is None:
            with self._guarded("a note"):
                self._skip("a call of a module in another thread")
        elif (hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None)) and is_compilation_off():
            with self._guarded("a note"):
                if "reproducible" not in environment.flags():  # That mode runs it uncompiled anyway.
                    self._note(
                        "a compiled module ran uncompiled, so its bits may differ from those of a run with no capture"
                    )
        return sees

    def mark_module(self, module: Any, scope: Scope) -> None:
        """Save a module's settings, if they are new."""
        if not self._may_mark([scope]):
            return
        settings = marks.plain_settings(vars(module))
        # As text, a NaN equals itself.
        if self._settings.get(module) != (text := repr(settings)):
            self._settings[module] = text
            with self._guarded("a module's settings"):
                self._mark(SETTINGS, scope, "forward", [], settings)

    def mark_output(self, output: Any, scope: Scope) -> None:
        """Save what a model returned."""
        if self._may_mark([scope]):
            with self._guarded("a model's output"):
                if tensors := [each for each in marks.nested_tensors(output) if self._storages.is_known(each)]:
                    self._mark(OUTPUT, scope, "forward", tensors, {})

    def mark_group(self, optimizer: Any, group: dict[str, Any]) -> None:
        """Save the options of a group of an optimiser's parameters."""
        scope = Scope("", storable_text(type(optimizer).__name__))
        if self._may_mark(self.tracker.names.owners(group["params"]) or [scope]):
            with self._guarded("an optimiser's settings"):
                names = [self._storages.label(parameter).name for parameter in group["params"]]
                self._mark(SETTINGS, scope, "optimizer", names, marks.group_settings(group))

    def _mark_weights(self) -> None:
        """An update such as `p.data = p - step` makes a tensor that has no name until the model is next called."""
        if self.count and not self.stopped and self._may_mark([Scope()]):
            with self._guarded("the last weights"):
                weights = self.tracker.names.weights()
                if written := list(filter(self._storages.is_result, weights)):
                    self._mark(WEIGHTS, Scope(), "forward", written, {"names": list(map(self.name, weights))})

    def wants(self, scopes: list[Scope]) -> bool:
        """Whether to record what runs in these modules now. If not, it is counted as left out."""
        with self._guarded("a note"):
            self.tracker.locate([])
            if not (reason := self._reason_to_skip(scopes)):
                return True
            self._skip(reason)
        return False

    def leave_out(self, reason: str) -> None:
        if self._is_recording():
            with self._guarded("a note"):
                self._skip(reason)

    def mark_unrecorded(self, tensors: list[Any]) -> None:
        with self._guarded("compiled code"):
            self._storages.mark_unrecorded(tensors)

    def name(self, tensor: Any) -> str:
        """The name of the weight or buffer that a tensor is, if it is one."""
        return self._storages.label(tensor).name

    def saved(self, tensors: list[Any]) -> list[Any] | None:
        """Tensors as they are now, for a later record, or None if they cannot be saved."""
        if self._is_recording():
            with self._guarded("compiled code"):
                return list(self._storages.encode(tensors))
        return None

    def add_compiled(self, scope: Scope, uncompiled: list[Any], compiled: list[Any], details: dict[str, Any]) -> None:
        """Save the results of compiled code beside those of its own ops, which are `saved`."""
        if not self._is_recording():
            return
        with self._guarded("compiled code"):
            phase, _ = self.tracker.locate([])
            record = {"op": COMPILED, **scope._asdict(), "phase": phase, "step": self.tracker.step, "mutated": {}}
            record |= {"args": uncompiled, "kwargs": details, "outputs": self._storages.encode(compiled, self.index)}
            self._note_environment(compiled)
            self._write(record)
            self.count += 1

    def has_step(self, step: int) -> bool:
        return self.selection.has_step(step)

    def restart_steps(self) -> None:
        """Training begins at step 0, so the records so far are all before its end."""
        self._warm_up = self.index
        with self._guarded("the summary"):
            self._save_summary()

    def _may_mark(self, scopes: list[Scope]) -> bool:
        return self._is_recording() and not self._reason_to_skip(scopes)

    def _mark(self, op: str, scope: Scope, phase: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        record = {"op": op, **scope._asdict(), "phase": phase, "step": self.tracker.step, "outputs": [], "mutated": {}}
        record["args"] = self._storages.encode(args)
        record["kwargs"] = {name: self._storages.encode(value) for name, value in kwargs.items()}
        self._write(record)

    def _write(self, record: dict[str, Any]) -> None:
        self._writer.add_json(layout.OPERATION, record)
        self.index += 1
        self._writer.commit()

    def _guarded(self, op: Any) -> _Guard:
        return _Guard(self._lock, self._absorbs, op)

    def _absorbs(self, op: Any, error: BaseException) -> bool:
        """Note a failure of the recorder's own, and say whether it was one."""
        try:
            if isinstance(error, FullError):
                self.full = True
                self._skip(self._past_limit())
            elif isinstance(error, UnstorableError):
                self._skip(f"{op} has {error}")
            elif isinstance(error, RuntimeError | IndexError | MemoryError):
                self._skip(f"{op} has a tensor that could not be read ({type(error).__name__})")
            elif isinstance(error, OSError):
                self._give_up(error)
            else:
                return False
        except OSError as failure:
            self._give_up(failure)
        return True

    def _give_up(self, error: OSError) -> None:
        self._closed = True
        self.failure = error.strerror or first_line(error)
        with suppress(OSError):
            self._writer.close()

    def _loaded_source(self, op: Any, source: Any, target: Any) -> Any:
        """The data that a copy only brings into another type or device, as `torch.tensor(data_set)` does, or None."""
        with self._guarded(op):
            return source if self._storages.is_loading(source, target) else None
        return None

    def _loaded_faithfully(self, op: Any, source: Any, result: Any) -> bool:
        """Saving such a copy would put the whole data set in the file. So it is checked here, and saved if wrong."""
        with self._guarded(op), suppress(RuntimeError):
            if is_faithful_copy(result, source):
                self._storages.mark_loaded(result)
                return True
        return False

    def _begin(self, op: Any, effect: Effects, args: Any, kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """The record of an operation with its inputs saved, or None if it is left out."""
        with self._guarded(op):
            if effect.full_name == _UPDATE_SCALE:
                self.tracker.steps.scaled()
            # The tensors tell which modules an optimiser updates. That is slow, and of no use in a skipped step.
            given = [args, *kwargs.values()] if self.selection.has_step(self.tracker.step) else []
            phase, scopes = self.tracker.locate(given, writes=bool(effect.written))
            if reason := self._reason_to_skip(scopes):
                self._skip(reason)
                return None
            self._check_formula()
            module, module_type = scopes[0] if len(scopes) == 1 else Scope()
            partly_read = _partly_read(effect.full_name)
            return {
                "op": effect.full_name,
                "module": module,
                "module_type": module_type,
                "phase": phase,
                "step": self.tracker.step,
                "args": [
                    self._storages.encode_part(value, lambda: elements_read(op, args, kwargs))
                    if position == partly_read
                    else self._input(effect, effect.names[position], value)
                    for position, value in enumerate(args)
                ],
                "kwargs": {name: self._input(effect, name, value) for name, value in kwargs.items()},
            }
        return None

    def _reason_to_skip(self, scopes: list[Scope]) -> str:
        if not self.selection.has_step(self.tracker.step):
            return layout.OTHER_STEPS
        if self.selection.modules and not any(self.selection.has_module(scope.module) for scope in scopes):
            return layout.OTHER_MODULES
        if self.full:
            return self._past_limit()
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "inside a CUDA graph"
        return ""

    def _check_formula(self) -> None:
        node = torch._C._current_autograd_node()
        if node is not None and node.name() in _OTHER_FORMULAS:
            self._note(f"{node.name()} takes another formula under capture, so its last bits may differ without it")

    def _input(self, effect: Effects, name: str, value: Any) -> Any:
        if name in effect.overwritten:
            return self._storages.encode_destination(value)
        return self._storages.encode(value)

    def _complete(
        self, record: dict[str, Any] | None, op: Any, effect: Effects, args: Any, kwargs: Any, result: Any
    ) -> None:
        """Add the results to a record, and write it."""
        if not self._is_recording():
            return
        with self._guarded(op):
            given = dict(zip(effect.names, args, strict=False)) | kwargs
            written = {name: given[name] for name in effect.written if given.get(name) is not None}
            outputs = flat(list(written.values()) if result is None else result)
            if record is None:
                self._storages.mark_unrecorded(tensors_in(outputs))
                return
            if given.get("non_blocking"):
                environment.wait_for_copies(tensors_in(args), tensors_in(outputs))
            record["outputs"] = self._storages.encode(outputs, self.index)
            record["mutated"] = {name: self._storages.encode(value, self.index) for name, value in written.items()}
            self._note_environment(tensors_in([outputs, args]))
            self._write(record)
            self.count += 1

    def _note_environment(self, tensors: list[Any]) -> None:
        flags = self._flag_watcher.current()
        if flags is not self._flags and flags != self._flags:
            self._writer.add_json(layout.FLAGS, flags)
            self._flags = flags
            if "simulated" in flags:
                self._note(storable_text(f"simulated by fpsim ({flags['simulated']}): these are not a real GPU's bits"))
        for tensor in tensors:
            if ("cpu" if tensor.is_cpu else str(tensor.device)) not in self._devices:
                self._devices[str(tensor.device)] = storable_text(environment.device_name(tensor.device))
                self._save_summary()

    def _past_limit(self) -> str:
        return f"{layout.PAST_LIMIT} of {self.selection.max_bytes:,} bytes"

    def _skip(self, reason: str) -> None:
        reason = storable_text(reason)
        self.skipped[reason] += 1
        # A killed run keeps each reason, and at least half of its count.
        if self.skipped[reason].bit_count() == 1:
            self._save_summary()

    def _note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)
            self._save_summary()

    def _save_summary(self, finished: bool = False) -> None:
        self._writer.add_json(layout.SUMMARY, self._summary(self.tracker.steps.left_out()))
        self._writer.commit(finished)

    def _summary(self, notes: list[str]) -> dict[str, Any]:
        return {
            "versions": environment.versions(),
            "devices": self._devices,
            "skipped": self.skipped,
            "notes": self._notes + notes,
            "warm_up": self._warm_up,
            "stopped": storable_text(self.stopped),
        }
