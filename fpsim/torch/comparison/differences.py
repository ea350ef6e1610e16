"""`RunComparison`, the result of comparing two runs, with its differences and the fix for each cause."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fpsim.printing import prints_as
from fpsim.strict_json import json_fields

FIXES = {
    "weights": "Save one state_dict and load it in both runs. A seed gives other weights on another device.",
    "inputs": "Feed both runs the same saved batch, and check the shuffling and the preprocessing.",
    "random": "A seed gives other draws on another device. Compare under model.eval() or with dropout 0, or draw on "
    "the CPU from a seeded torch.Generator and move the result.",
    "arguments": "Give both runs the same configuration, dtype and mode, and check each library version's defaults.",
    "program": "Run the same code in the same mode (train or eval), and look for branches on the device or version.",
    "arithmetic": "Nothing is wrong. Compare with a tolerance, such as the one from fpsim.torch.tolerance.",
}
# A difference hides behind one that is this many times its size. Otherwise the earlier one leads, since the later
# one's size may be only inherited from it.
_NEGLIGIBLE = 100


@prints_as("torch.comparisons.difference_text")
@dataclass(frozen=True)
class Difference:
    """A point where two runs diverge for a reason of its own, and not because they had diverged before.

    `cause` is a key of `FIXES`. `gap` is, at that point, the norm of the difference over the larger of the two
    norms. It is None if nothing was there to measure. `harmless` says that it is no more than rounding.
    """

    index: int
    step: int
    phase: str
    module: str
    op: str
    cause: str
    gap: float | None
    detail: str
    fix: str
    harmless: bool = False

    def to_dict(self) -> dict[str, Any]:
        return json_fields(vars(self))


@dataclass(frozen=True)
class Gap:
    """How far apart two runs are after a segment of one module's operations, the first of which is `index`."""

    index: int
    step: int
    phase: str
    module: str
    size: float


@prints_as("torch.comparisons.comparison_text")
@dataclass(frozen=True, eq=False)
class RunComparison:
    """Two runs: their `differences` and `gaps` in the first run's order, and how many operations were `compared`.

    `run` says how the second was captured, and `notes` what could not be compared.
    """

    differences: tuple[Difference, ...]
    gaps: tuple[Gap, ...]
    compared: int
    run: dict[str, Any]
    notes: tuple[str, ...]

    @property
    def difference(self) -> Difference | None:
        """The difference that matters: the first that is neither rounding nor dwarfed by another."""
        harmful = [each for each in self.differences if not each.harmless]
        # Extra ops whose results nothing reads, such as those of logging, have no gap.
        felt = [each for each in harmful if each.gap is not None or each.cause != "program"]
        serious = felt or harmful or self.differences
        largest = max((each.gap or 0 for each in serious), default=0)
        return next((each for each in serious if each.gap is None or each.gap * _NEGLIGIBLE >= largest), None)

    def to_dict(self) -> dict[str, Any]:
        return {
            "differences": [each.to_dict() for each in self.differences],
            "gaps": [json_fields(vars(gap)) for gap in self.gaps],
            "compared": self.compared,
            "run": self.run,
            "notes": list(self.notes),
        }
