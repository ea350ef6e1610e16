"""An arithmetic: a format and every choice about how results are rounded into it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fpsim.errors import InputError, quoted, unknown
from fpsim.ieee.formats import Format, as_format
from fpsim.ieee.modes import MODES, Mode

ROUNDINGS = {name: mode.description for name, mode in MODES.items()}


@dataclass(frozen=True, init=False)
class Arithmetic:
    """How operations round.

    `flush_subnormals` reads subnormal operands as zero and replaces subnormal rounded results by zero.
    `saturate` gives the largest finite number wherever the result would be infinite. `tininess` says
    whether underflow is detected "before" or "after" rounding; it changes flags, never values.
    """

    format: Format
    rounding: str
    flush_subnormals: bool
    saturate: bool
    tininess: str

    def __init__(
        self,
        format: Any = "binary32",
        rounding: str = "nearest-even",
        *,
        flush_subnormals: bool = False,
        saturate: bool = False,
        tininess: str = "after",
    ) -> None:
        mode = rounding.strip().lower().replace("_", "-") if isinstance(rounding, str) else None
        if mode not in ROUNDINGS:
            raise unknown("rounding", rounding, ROUNDINGS)
        if tininess not in ("before", "after"):
            raise unknown("tininess", tininess, ("before", "after"))
        for name, switch in (("flush_subnormals", flush_subnormals), ("saturate", saturate)):
            if switch not in (True, False):
                raise InputError(f"{name} must be True or False, not {quoted(switch)}")
        vars(self).update(
            format=as_format(format),
            rounding=mode,
            flush_subnormals=bool(flush_subnormals),
            saturate=bool(saturate),
            tininess=tininess,
        )

    def __str__(self) -> str:
        parts = [self.format.name, self.rounding]
        if self.flush_subnormals:
            parts.append("flush-subnormals")
        if self.saturate:
            parts.append("saturate")
        return ", ".join(parts)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        # Cached because every array operation looks its arithmetic up; only ints, so it survives pickling.
        fmt = self.format
        return hash((fmt.exponent_bits, fmt.fraction_bits, list(ROUNDINGS).index(self.rounding)))

    @cached_property
    def mode(self) -> Mode:
        """The properties of the mode that `rounding` names."""
        return MODES[self.rounding]

    @property
    def stochastic(self) -> bool:
        """Whether results depend on a seed."""
        return self.mode.stochastic

    @property
    def unit_roundoff(self) -> float:
        """u: the largest relative error of one rounding, away from underflow and overflow."""
        return float(self.format.epsilon) / (2 if self.mode.nearest else 1)

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def replace(self, **changes: Any) -> Arithmetic:
        """A copy with some fields changed."""
        return Arithmetic(**self._arguments() | changes)

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON."""
        return self._arguments() | {"format": self.format.spelling}


def as_arithmetic(spec: Any) -> Arithmetic:
    """An Arithmetic as it is, or nearest-even arithmetic in a format."""
    return spec if isinstance(spec, Arithmetic) else Arithmetic(spec)
