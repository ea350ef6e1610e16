"""Tell whether two functions are the same one, so that a sweep may reuse a saved row.

A fingerprint is a hash of a function's code and of every value that the code can reach: defaults, closures, globals,
attributes, and the functions among them in turn. What is not known to be inspectable has no fingerprint.
"""

from __future__ import annotations

import builtins
import dataclasses
import dis
import hashlib
import sys
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import takewhile
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

import fpsim

# Packages whose results depend only on their arguments and their version, so that a name identifies a function.
_LIBRARIES = frozenset(
    "fpsim numpy builtins math cmath operator itertools functools fractions heapq bisect collections "  # noqa: SIM905
    "dataclasses abc typing types copy copyreg".split()
)
# The names in those packages that do reach further: to files, hidden state, or variables that the code does not name.
_OUTSIDE = frozenset(
    "open input load loadtxt genfromtxt fromfile fromregex memmap lib ctypeslib random id hash eval exec "  # noqa: SIM905
    "globals getattr attrgetter __import__ __builtins__ __globals__ __subclasses__".split()
)
# What Python and `dataclass` record about a class, which no sum depends on.
_BOOKKEEPING = frozenset(
    "__dict__ __weakref__ __module__ __annotations__ __annotate_func__ __annotations_cache__ __firstlineno__ "  # noqa: SIM905
    "__slotnames__ __dataclass_fields__ __dataclass_params__ __repr__ _abc_impl".split()
)
# A class with one of these chooses which part of an instance's state to show.
_PICKLING_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__")
_ATOMS = (type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range)
# About a second's work. Beyond it, recomputing is the cheaper way to be sure.
_MOST_VALUES = 500_000


class _Unidentified(Exception):
    """A value may hold or read something that cannot be inspected."""


def _in_library(module: str) -> bool:
    parts = module.split(".")
    return parts[0].lstrip("_") in _LIBRARIES and _OUTSIDE.isdisjoint(parts)


def _library_name(value: Any) -> str | None:
    """The full name of a library's module, class or function. A wrapper that only borrows such a name has none."""
    if isinstance(value, ModuleType):
        return value.__name__ if _in_library(value.__name__) else None
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None)
    if isinstance(value, np.ufunc):
        module = "numpy"
        name = value.__name__
    if not isinstance(module, str) or not isinstance(name, str) or not _in_library(module):
        return None
    found = sys.modules.get(module)
    for part in name.split("."):
        if part in _OUTSIDE:
            raise _Unidentified
        found = getattr(found, part, None)
    return f"{module}.{name}" if found is value else None


def _globals_read(code: CodeType, function: FunctionType) -> Iterator[Any]:
    """The global values that code loads. Of a module of the user's, only the attribute that is taken from it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            raise _Unidentified
        if step.opname == "IMPORT_NAME":
            relative = steps[at - 2].argval != 0
            if relative or not _in_library(step.argval):
                raise _Unidentified
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            value = function.__globals__.get(step.argval, vars(builtins).get(step.argval))
            for attribute in takewhile(lambda later: later.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[at + 1 :]):
                if isinstance(value, ModuleType) and not _in_library(value.__name__):
                    if _is_standard(value):
                        raise _Unidentified
                    value = getattr(value, attribute.argval)
            yield value
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant, function)


def _is_standard(module: ModuleType) -> bool:
    """Whether it comes with Python. Those not listed as libraries, such as `os` and `time`, look at the world."""
    return module.__name__.partition(".")[0] in sys.stdlib_module_names


def _function_parts(function: FunctionType) -> list[Any]:
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    read = list(_globals_read(function.__code__, function))
    return [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), closure, read]


def _code_parts(code: CodeType) -> list[Any]:
    if not _OUTSIDE.isdisjoint(code.co_names):
        raise _Unidentified
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames
    return [code.co_code, code.co_exceptiontable, code.co_consts, code.co_names, signature]


def _instance_parts(value: Any) -> list[Any]:
    """An object's class and state, as pickling sees them."""
    kind = type(value)
    own_classes = [base for base in kind.__mro__ if _library_name(base) is None]
    if any(hook in vars(base) for base in own_classes for hook in _PICKLING_HOOKS):
        raise _Unidentified
    if dataclasses.is_dataclass(kind) and not own_classes:
        # A library's record keeps nothing but caches beside its fields.
        return [kind, *(getattr(value, field.name) for field in dataclasses.fields(kind))]
    recipe = value.__reduce_ex__(4)
    if isinstance(recipe, str):
        raise _Unidentified
    return [kind, *(list(part) if isinstance(part, Iterator) else part for part in recipe)]


def _parts(value: Any) -> list[Any]:
    """The values that make up a compound one."""
    kind = type(value)
    if kind in (tuple, list):
        return list(value)
    if kind in (set, frozenset):
        return sorted(value, key=repr)
    if kind is dict:
        return list(value.items())
    if kind is np.ndarray and not value.dtype.hasobject:
        return [repr(value.dtype), value.shape, value.strides, hashlib.sha256(value.tobytes()).digest()]
    if kind is FunctionType:
        return _function_parts(value)
    if kind is CodeType:
        return _code_parts(value)
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is BuiltinMethodType and value.__self__ is not None and value.__name__ not in _OUTSIDE:
        return [value.__name__, value.__self__]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is property:
        return [value.fget, value.fset]
    if kind is cached_property:
        return [value.func]
    if kind is MemberDescriptorType:
        return [value.__name__]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        return [kind, value.__bases__, {name: x for name, x in vars(value).items() if name not in _BOOKKEEPING}]
    if isinstance(value, ModuleType):
        raise _Unidentified
    return _instance_parts(value)


class _Description:
    """Text that differs wherever two values differ."""

    def __init__(self) -> None:
        self.words = [str(sys.implementation.cache_tag), np.__version__, fpsim.__version__]
        # Each value is held as well as numbered, so that no later one takes over its id.
        self._seen: dict[int, tuple[int, Any]] = {}

    def add(self, value: Any) -> None:
        kind = type(value)
        names_a_saved_tree = kind is str and value.lower().endswith(".json")
        if names_a_saved_tree or len(self.words) > _MOST_VALUES:
            raise _Unidentified
        if kind in _ATOMS:
            self.words.append(repr(value))
        elif id(value) in self._seen:
            self.words.append(f"<as at {self._seen[id(value)][0]}>")
        elif (name := _library_name(value)) is not None:
            self.words.append(f"<{name}>")
        else:
            if kind not in (tuple, frozenset):  # Whether equal constants are one object is an accident.
                self._seen[id(value)] = len(self.words), value
            parts = _parts(value)
            self.words.append(f"<{kind.__name__} of {len(parts)}>")
            for part in parts:
                self.add(part)


def fingerprint(function: Any) -> str | None:
    """A hash that two callables share only if they compute alike, or None where that cannot be shown."""
    description = _Description()
    try:
        description.add(function)
    except Exception:  # Looking into an object runs its code, and any failure leaves it unidentified.
        return None
    return hashlib.sha256(ascii(description.words).encode()).hexdigest()[:12]
