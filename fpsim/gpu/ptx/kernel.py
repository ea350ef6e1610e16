"""A kernel loaded from CUDA C++, Triton or PTX, ready to launch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from fpsim.gpu.ptx.parsing.syntax import Function, Module


@dataclass(frozen=True)
class Argument:
    """What the source says about one of a kernel's parameters.

    `declaration` is the C++ type, such as `const float*`, or the PTX type where there is no other. `dtype` names the
    scalar, or the element that a pointer points at, as NumPy and ml_dtypes do; it is None where that is unknown, as
    for `void*` and structs. `pointer` is None where a 64-bit parameter could be either. `const` is of the pointee.
    """

    name: str
    declaration: str
    pointer: bool | None = None
    dtype: str | None = None
    const: bool = False


@dataclass(frozen=True, eq=False)
class Kernel:
    """One entry of a PTX module, with one `Argument` for each of its parameters.

    `module` and `function` have ptxas's contractions applied, and `ptx` is the text as the compiler wrote it.
    """

    name: str
    arguments: tuple[Argument, ...]
    module: Module = field(repr=False)
    function: Function = field(repr=False)
    ptx: str = field(repr=False)

    @property
    def signature(self) -> str:
        listed = ", ".join(f"{argument.declaration} {argument.name}" for argument in self.arguments)
        return f"{self.name}({listed})"

    def __repr__(self) -> str:
        return f"<kernel {self.signature}>"


class Approximation(NamedTuple):
    """An instruction with no bit-exact model, and its line of the source."""

    instruction: str
    line: str

    def __str__(self) -> str:
        return f"{self.instruction} at {self.line}"
