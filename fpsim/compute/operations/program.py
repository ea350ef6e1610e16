"""What the operations share that are programs: several steps, written once in NumPy style."""

from __future__ import annotations

import inspect
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from fpsim.array.adapters import as_source
from fpsim.array.containers import Array
from fpsim.array.exact import Exact
from fpsim.array.sources import Source
from fpsim.compute.confirmation import Confirmation
from fpsim.compute.operations.base import Operation, Progress, Shape
from fpsim.compute.programs.base import ProgramArray
from fpsim.compute.programs.double import DoubleArray
from fpsim.compute.settings import resolve
from fpsim.errors import InputError, unknown
from fpsim.gpu.machine.runs import Run
from fpsim.orders.base import PassCache

SHARED_OPTIONS = ("arithmetic", "storage", "result_format", "order", "device")
# Makes an array of some kind, with its own copy of an input's values.
Lift = Callable[[Array], ProgramArray]


@dataclass(eq=False)
class Program(Operation):
    """An operation that is a function of arrays. `inputs` are as stored, and None where one was left out.

    A subclass writes `program`, whose signature gives the inputs and the options, and refuses bad ones in `check`.
    """

    takes_matrices: ClassVar[bool] = True

    sources: tuple[Source | None, ...]
    inputs: tuple[Array | None, ...]

    @staticmethod
    @abstractmethod
    def program(*inputs: Any, **options: Any) -> Any:
        """The operation, on arrays of any kind."""

    @classmethod
    def check(cls, *shapes: Any, **options: Any) -> dict[str, Any]:
        """The options as `program` takes them, if they suit inputs of these shapes."""
        return options

    @classmethod
    def prepare(cls, *inputs: Any, **options: Any) -> Self:
        shared = {name: options.pop(name) for name in SHARED_OPTIONS if name in options}
        inputs, options = cls._bound(inputs, options)
        sources = tuple(None if x is None else as_source(x).snapshot() for x in inputs)
        options = cls.check(*(None if x is None else x.values.shape for x in sources), **options)
        return cls._made(sources, shared, options)

    @classmethod
    def _bound(cls, inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Every input and option, with defaults filled in."""
        signature = inspect.signature(cls.program)
        for name in options:
            if name not in signature.parameters:
                own = [p.name for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY]
                raise unknown(f"option of {cls.name}", name, [*own, *SHARED_OPTIONS, "seed"])
        positional = [p for p in signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]
        wanted = ", ".join(p.name if p.default is p.empty else f"optionally {p.name}" for p in positional)
        try:
            call = signature.bind(*inputs, **options)
        except TypeError:
            raise InputError(f"{cls.name} takes {wanted}, but the number of inputs is {len(inputs)}") from None
        call.apply_defaults()
        if any(call.arguments[p.name] is None and p.default is p.empty for p in positional):
            raise InputError(f"{cls.name} takes {wanted}, and only an optional input may be None")
        return call.args, call.kwargs

    @classmethod
    def _made(cls, sources: tuple[Source | None, ...], shared: dict[str, Any], options: Any, *more: Any) -> Self:
        settings = resolve([source for source in sources if source is not None], **shared)
        stored = tuple(None if source is None else settings.store(source) for source in sources)
        operation = cls(settings, (), options, lambda: operation.moved_by_storage(), sources, stored, *more)
        operation.shape = operation.approximate.shape
        return operation

    def call(self, *arrays: ProgramArray | None) -> ProgramArray:
        """The program's result for these inputs."""
        with np.errstate(all="ignore"):
            result: ProgramArray = self.program(*arrays, **self.options)
        return result

    def run(self, lift: Lift) -> ProgramArray:
        """The program's result for the stored inputs, on the kind of array that `lift` makes."""
        return self.call(*(None if x is None else lift(x) for x in self.inputs))

    @cached_property
    def approximate(self) -> Array:
        """The answer as float64 computes it."""
        return self.run(DoubleArray.of).parts[0]

    def moved_by_storage(self) -> Array:
        raise NotImplementedError

    @property
    def exact(self) -> Exact:
        return Exact.of(self.approximate)

    def confirm(self) -> Confirmation:
        raise NotImplementedError

    def solve(
        self, seed: int, progress: Progress | None = None, cache: PassCache | None = None
    ) -> tuple[Array, list[Run]]:
        raise NotImplementedError


def check_fits(name: str, shape: Shape | None, wanted: Shape) -> None:
    """Refuse a weight or a bias of the wrong shape."""
    if shape is not None and shape != wanted:
        raise InputError(f"{name} must have shape {wanted}, not {shape}")
