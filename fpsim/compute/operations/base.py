"""The interface of an operation, such as a sum, a matmul or a softmax.

`prepare` checks and stores the inputs, `solve` simulates them under one seed, and `exact` is the reference that errors
are measured from. `Result`, ensembles and reports use nothing else. To add an operation, subclass `Summation` if each
output is one sum, and otherwise `Program`.
"""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.exact import Exact
from fpsim.compute.confirmation import Confirmation
from fpsim.compute.settings import Settings
from fpsim.gpu.machine.finished_run import Run
from fpsim.ieee.formats import Format
from fpsim.orders.base import PassCache

Shape = tuple[int, ...]
Progress = Callable[[float], None]
# In a sweep, the length of a matrix's axes that do not grow with n: a tensor-core tile's shorter side.
SWEEP_SIDE = 8


@dataclass(eq=False)
class Operation(ABC):
    """An operation on stored inputs, with everything fixed but the seed.

    `shape` is the result's, and `options` are the operation's own, such as `axis`. `storage_error` works out how
    far storing the inputs moved the reference. A subclass supplies the abstract methods. The others have defaults
    that claim nothing, such as no confirmed model. Only a `Summation` has error bounds and a tree.
    """

    name: ClassVar[str]
    # Whether each input is a matrix, so that a file is read as a table.
    takes_matrices: ClassVar[bool] = False
    # The inputs that a single column of text stands for as a matrix, and those that even a table is a vector for.
    matrix_inputs: ClassVar[tuple[int, ...]] = ()
    vector_inputs: ClassVar[tuple[int, ...]] = ()
    # What `error_scale` is called in pictures.
    scale_name: ClassVar[str] = "scale"
    # Whether it is a product, whose factors may be stored in a block format.
    takes_blocks: ClassVar[bool] = False

    settings: Settings
    shape: Shape
    options: dict[str, Any]
    storage_error: Callable[[], Array]

    @classmethod
    @abstractmethod
    def prepare(cls, *inputs: Any, **options: Any) -> Self:
        """Check a caller's inputs and options, and keep a private copy of the inputs, rounded into storage."""

    @classmethod
    def input_shapes(cls, n: int) -> list[Shape]:
        """The inputs of a problem of size `n`, for a sweep. The sums inside grow with `n`."""
        return [(n,)]

    @classmethod
    def result_shape(cls, *shapes: Any, **options: Any) -> Shape | None:
        """The result's shape for inputs of these shapes, or None if only running it tells. Limits are checked here."""
        return None

    @classmethod
    def signature(cls) -> inspect.Signature:
        """The operation's inputs, which are positional, and its own options."""
        return inspect.signature(cls.prepare)

    @abstractmethod
    def solve(
        self, seed: int, progress: Progress | None = None, cache: PassCache | None = None
    ) -> tuple[Array, list[Run]]:
        """The simulated values, and the launches behind them. Runs that share a `cache` share lockstep passes."""

    @property
    @abstractmethod
    def exact(self) -> Exact:
        """The reference that errors are measured from, with an element for each of the result's."""

    @abstractmethod
    def confirm(self) -> Confirmation:
        """Check a sample of the reference against mpmath."""

    @property
    def reference_bits(self) -> int | None:
        """The precision that `exact` was computed in, or None if it is the answer itself."""
        return None

    @property
    def stated_options(self) -> dict[str, Any]:
        """The options, as a result's `settings` and its JSON give them."""
        return self.options

    @property
    def seeded(self) -> bool:
        """Whether the seed can change the result."""
        return self.settings.order.seeded or self.settings.arithmetic.stochastic

    @property
    def evidence(self) -> str:
        """How far the model is confirmed."""
        return "model"

    @property
    def n(self) -> int | None:
        """The number of terms in an output, where each is one sum."""
        return None

    @property
    def numpy_name(self) -> str | None:
        """The NumPy function that computes the same thing, if there is one."""
        return None

    def as_sums(self) -> Operation:
        """The same computation as a `Summation`, if each output is one sum. Otherwise the operation itself."""
        return self

    def error_scale(self) -> Array:
        """The size that each output's rounding errors are relative to, or NaN if there is no such thing."""
        return np.full(self.shape, np.nan)

    def errors(self, values: Array, fmt: Format) -> tuple[Array, Array]:
        """Some result's errors, absolutely and in ULPs of `fmt`, in that result's shape."""
        absolute, ulps = self.exact.errors(np.reshape(values, self.exact.special.shape), fmt)
        return absolute.reshape(np.shape(values)), ulps.reshape(np.shape(values))

    def warps_with_data(self, warps: Array) -> Array:
        """Those of the first launch's warps that are not past the end of the data."""
        return warps

    @property
    def launched_whole(self) -> bool:
        """Whether the launches do all the work, rather than standing for one member of a batch."""
        return False
