"""Snapshots of the Python objects that a kernel can reach, to notice a change to them and to undo it.

Lockstep runs a kernel's Python once for many warps. That is right only if the Python state, apart from
registers, would be the same in each of them. A snapshot follows every reference from some variables, through
containers, objects, closures and the globals that code names. It knows a fixed list of kinds of object, and
any other, such as an iterator or a random generator, is `HiddenStateError`.
"""

from __future__ import annotations

import dis
import functools
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from fpsim.gpu.machine.memory import Buffer
from fpsim.gpu.python.registers import Register

# The functions and classes of these packages remember nothing between calls.
_STATELESS_PACKAGES = frozenset(
    "abc builtins cmath collections copy dataclasses decimal enum fpsim fractions functools itertools "  # noqa: SIM905
    "math ml_dtypes numpy operator types typing __future__ _thread".split()
)
# Code that uses one of these names can reach state that no reference leads to.
_ESCAPES = frozenset(("globals", "eval", "exec", "__import__", "input", "open", "random"))
_CONSTANTS = (type(None), bool, int, str, bytes, range, type(Ellipsis))
# These are compared by their text, since -0.0 equals 0.0 and a NaN equals nothing.
_NUMBERS = (float, complex, Fraction, Decimal, np.number, np.bool_, np.dtype)
_IMMUTABLE = (np.ufunc, Buffer, types.MemberDescriptorType, types.GetSetDescriptorType, types.CodeType)
_SEQUENCES = (list, tuple, set, frozenset, deque)
_MAPPINGS = (dict, OrderedDict, defaultdict)
_OPENABLE_BASES = (object, int, float, str, types.SimpleNamespace, *_SEQUENCES, *_MAPPINGS)
_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType, types.BuiltinFunctionType)
# Objects that only wrap others, and the attributes that hold those.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_ABSENT = object()

Parts = Iterable[tuple[Any, Any]]


class HiddenStateError(Exception):
    """Something that a kernel can reach may change in a way that a snapshot would not show."""


class SimulatorObject:
    """An object that the simulator gives a kernel. Any attribute but its own was set by the kernel, and is state."""

    _OWN_ATTRIBUTES: frozenset[str]


def _is_stateless(module: Any) -> bool:
    if not isinstance(module, str) or "random" in module:
        return False
    package = module.partition(".")[0]
    return package in _STATELESS_PACKAGES or package.lstrip("_") in _STATELESS_PACKAGES


def _is_library_constant(value: Any) -> bool:
    """Whether this is a module, function, class or frozen value of a stateless package."""
    if isinstance(value, types.ModuleType):
        return _is_stateless(value.__name__)
    if isinstance(value, types.FunctionType):
        # A library's closure may wrap the user's code, unless the library itself made it, on import.
        made_on_import = value.__closure__ is None or _is_stateless(value.__module__)
        return _is_stateless(value.__globals__.get("__name__")) and made_on_import
    if isinstance(value, type):
        return _is_stateless(value.__module__)
    frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    numpy_function = type(value) is type(np.where) and not isinstance(value, types.BuiltinFunctionType)
    return (frozen or numpy_function) and _is_stateless(type(value).__module__)


@functools.lru_cache(maxsize=256)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals that code, or a function defined inside it, reads or writes."""
    if _ESCAPES.intersection(code.co_names):
        raise HiddenStateError
    names = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME" and not _is_stateless(instruction.argval):
            raise HiddenStateError
        if instruction.opname.endswith("_GLOBAL"):
            names.append(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _names_in(constant)
    return tuple(dict.fromkeys(names))


def globals_of(code: types.CodeType, namespace: dict[str, Any]) -> dict[str, Any]:
    """The globals that code names, including those that do not exist yet."""
    return {name: namespace.get(name, _ABSENT) for name in _names_in(code)}


def _attribute(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):
        return _ABSENT


def _put_attribute(holder: Any, name: str, value: Any) -> None:
    if _attribute(holder, name) is value:
        return
    if value is _ABSENT:
        delattr(holder, name)
    else:
        setattr(holder, name, value)


def _put_globals(namespace: dict[str, Any], values: dict[str, Any]) -> None:
    namespace.update(values)
    for name in values:
        if namespace[name] is _ABSENT:
            del namespace[name]


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    fill = container.extend if isinstance(container, list | deque) else container.update
    fill(contents)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class Snapshot:
    """The state that can be reached from some variables, by the path to each part of it.

    `plain` holds something comparable for every part that is not a register.
    """

    def __init__(self, variables: dict[Any, Any]) -> None:
        self.registers: dict[tuple[Any, ...], Register] = {}
        self.plain: dict[tuple[Any, ...], Any] = {}
        self._undo: list[Callable[[], object]] = []
        # Holding each object keeps its id from being reused.
        self._seen: dict[int, tuple[Any, tuple[Any, ...]]] = {}
        pending: list[tuple[tuple[Any, ...], Any]] = [((name,), value) for name, value in variables.items()]
        while pending:
            path, value = pending.pop()
            pending += [((*path, key), part) for key, part in self._note(path, value)]

    def same_as(self, other: Snapshot) -> bool:
        if self.plain != other.plain or self.registers.keys() != other.registers.keys():
            return False
        return all(register is other.registers[path] for path, register in self.registers.items())

    def restore(self) -> None:
        """Put every object back as it was."""
        for undo in self._undo:
            undo()

    def _note(self, path: tuple[Any, ...], value: Any) -> Parts:
        """Record one value, and return the parts inside it."""
        kind = type(value)
        if isinstance(value, Register):
            self.registers[path] = value
        elif kind in _CONSTANTS:
            self.plain[path] = kind, value
        elif isinstance(value, _NUMBERS) and not hasattr(value, "__dict__"):
            self.plain[path] = kind, repr(value)
        elif kind is object or isinstance(value, _IMMUTABLE) or _is_library_constant(value):
            self.plain[path] = id(value)
            self._seen[id(value)] = value, path
        elif id(value) in self._seen:
            self.plain[path] = self._seen[id(value)][1]
        else:
            self.plain[path] = kind
            self._seen[id(value)] = value, path
            return self._open(value)
        return ()

    def _open(self, value: Any) -> Parts:
        kind = type(value)
        if kind in _WRAPPERS:
            return [(name, getattr(value, name)) for name in _WRAPPERS[kind]]
        if kind is types.FunctionType:
            return self._open_function(value)
        if kind is types.CellType:
            return self._open_attributes(value, ["cell_contents"])
        if kind is types.ModuleType:
            return self._open_attributes(value, [name for name in vars(value) if not _is_special(name)])
        if isinstance(value, SimulatorObject):
            return [(name, part) for name, part in vars(value).items() if name not in value._OWN_ATTRIBUTES]
        if kind is np.ndarray and not value.dtype.hasobject:
            if value.flags.writeable:
                self._undo.append(functools.partial(np.copyto, value, value.copy()))
            return [("shape", value.shape), ("bytes", value.tobytes())]
        if isinstance(value, type):
            return self._open_class(value)
        return self._open_instance(value)

    def _open_attributes(self, holder: Any, names: Iterable[str]) -> Parts:
        parts = [(name, _attribute(holder, name)) for name in names]
        self._undo += [functools.partial(_put_attribute, holder, name, part) for name, part in parts]
        return parts

    def _open_function(self, function: types.FunctionType) -> Parts:
        code = function.__code__
        named = globals_of(code, function.__globals__)
        self._undo.append(functools.partial(_put_globals, function.__globals__, named))
        return [
            *((name, getattr(function, name)) for name in ("__code__", "__defaults__", "__kwdefaults__", "__dict__")),
            *zip(code.co_freevars, function.__closure__ or (), strict=True),
            *named.items(),
        ]

    def _open_class(self, cls: type) -> Parts:
        """Its bases, its methods, and its data apart from Python's own bookkeeping."""
        members = vars(cls)
        methods = [(name, part) for name, part in members.items() if isinstance(part, (types.FunctionType, *_WRAPPERS))]
        # A named tuple's fields are descriptors written in C, which hold nothing.
        skipped = {*dict(methods), *members.get("_fields", ()), "_abc_impl"}
        data = [name for name in members if name not in skipped and not _is_special(name)]
        return [("__bases__", cls.__bases__), *methods, *self._open_attributes(cls, data)]

    def _open_instance(self, value: Any) -> Parts:
        parts: list[tuple[Any, Any]] = [("__class__", type(value))]
        for base in type(value).__mro__:
            if base in _OPENABLE_BASES:
                continue
            members = vars(base)
            if any(isinstance(part, _C_METHODS) for name, part in members.items() if _is_special(name)):
                raise HiddenStateError
            slots = [name for name, part in members.items() if isinstance(part, types.MemberDescriptorType)]
            parts += self._open_attributes(value, slots)
        if hasattr(value, "__dict__"):
            parts.append(("__dict__", vars(value)))
        if isinstance(value, int | float | str):
            parts.append(("__repr__", repr(value)))
        if isinstance(value, _SEQUENCES + _MAPPINGS):
            contents = list(value.items() if isinstance(value, dict) else value)
            parts += enumerate(contents)
            if not isinstance(value, tuple | frozenset):
                self._undo.append(
                    functools.partial(_refill, value, dict(contents) if isinstance(value, dict) else contents)
                )
        return parts
