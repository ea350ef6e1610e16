"""`RunComparison`, the result of comparing two runs, with its differences and the fix for each cause."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fpsim.diagnosis.findings import VERDICTS
from fpsim.printing import prints_as
from fpsim.strict_json import json_fields

_CURE = "`fpsim run --reproducible`"
FIXES = {
    "weights": f"A seed gives other weights on another device. Run both under {_CURE}, or save one state_dict and "
    "load it in both.",
    "inputs": "Feed both runs the same saved batch, and check the shuffling and the preprocessing.",
    "random": f"A seed gives other draws on another device. Run both under {_CURE}, or compare under model.eval() "
    "or with dropout 0.",
    "arguments": "Give both runs the same configuration, dtype and mode, and check each library version's defaults.",
    "program": "Run the same code in the same mode (train or eval), and look for branches on the device or version.",
    "batch": "Keep this op from mixing rows: call model.eval() for batch norm, and check the axis of a sum or a mask.",
    "arithmetic": "Nothing in the captured steps needs mending. Compare with a tolerance, such as the one from "
    f"fpsim.torch.tolerance. For equal bits, run both under {_CURE}.",
}


@prints_as("torch.comparisons.difference_text")
@dataclass(frozen=True)
class Difference:
    """A point where two runs diverge for a reason of its own, and not because they had diverged before.

    `cause` is a key of `FIXES`. `gap` is, at that point, the norm of the difference over the larger of the two
    norms, or None if nothing was there to measure. `verdict` is an audit's: "rounding" if it is no more than that,
    and "undecided" if that could be neither shown nor ruled out.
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
    verdict: str

    @property
    def harmless(self) -> bool:
        return self.verdict == "rounding"

    def to_dict(self) -> dict[str, Any]:
        return json_fields(vars(self)) | {"harmless": self.harmless}


def _weight(difference: Difference) -> int:
    """More than rounding, then undecided, then rounding, and last of all work that affects nothing."""
    if difference.harmless:
        return int(difference.cause != "program")
    return 2 if difference.verdict == "undecided" else 3


@dataclass(frozen=True)
class Gap:
    """How far apart two runs are over some consecutive operations of one module, the first of which is `index`."""

    index: int
    step: int
    phase: str
    module: str
    size: float


@dataclass(frozen=True)
class Growth:
    """An op that is the same in both runs, and widened their gap from `before` to `after`."""

    step: int
    phase: str
    module: str
    op: str
    before: float
    after: float


@dataclass(frozen=True)
class FinalGap:
    """How far apart the runs end, in their "weights" if they train and otherwise in their last "output"."""

    of: str
    step: int
    size: float


@dataclass(frozen=True)
class TopTokens:
    """A row's output alone and in its batch, read as logits: the top token `changed` at so many of its `positions`.

    `position` is the first of those, or else the closest call. There the top token is `alone` and `in_batch`. Alone, it
    leads the other, or the runner-up, by `margin`, and the batch moves a logit by up to `moved`.
    """

    positions: int
    changed: int
    position: int
    alone: int
    in_batch: int
    margin: float
    moved: float


@prints_as("torch.comparisons.comparison_text")
@dataclass(frozen=True, eq=False)
class RunComparison:
    """Two runs: their `differences` and `gaps` in the first run's order, and how many operations were `compared`.

    `growths` say where the largest gap and the weights' gap grew. `rows` says which rows of one run's batch the other
    has, if that is how they differ, and `unseen` why later steps were left out. `run` is how the second was captured,
    with its own verdict, and `notes` what could not be compared.
    """

    differences: tuple[Difference, ...]
    gaps: tuple[Gap, ...]
    final: FinalGap | None
    growths: tuple[Growth, ...]
    compared: int
    run: dict[str, Any]
    notes: tuple[str, ...]
    rows: str = ""
    unseen: str = ""
    top_tokens: TopTokens | None = None

    @property
    def difference(self) -> Difference | None:
        """The first difference that is more than rounding; or else the first undecided; or else the first."""
        return max(self.differences, key=_weight, default=None)

    @property
    def largest(self) -> Gap | None:
        return max(self.gaps, key=lambda gap: gap.size, default=None)

    @property
    def verdict(self) -> str:
        """The most alarming of the differences' and the second run's own, and undecided if steps are `unseen`."""
        verdicts = [self.run["verdict"], *(each.verdict for each in self.differences)]
        return str(max(verdicts + ["undecided"] * bool(self.unseen), key=VERDICTS.index))

    def to_dict(self) -> dict[str, Any]:
        single = {name: getattr(self, name) for name in ("largest", "final", "top_tokens")}
        return {
            "differences": [each.to_dict() for each in self.differences],
            "gaps": [json_fields(vars(gap)) for gap in self.gaps],
            **{name: None if each is None else json_fields(vars(each)) for name, each in single.items()},
            "growths": [json_fields(vars(each)) for each in self.growths],
            "rows": self.rows or None,
            "unseen": self.unseen or None,
            "compared": self.compared,
            "run": self.run,
            "notes": list(self.notes),
        }
