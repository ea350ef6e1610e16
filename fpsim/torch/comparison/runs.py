"""`Run`: an outline of a capture, read before any work, which shows whether it can be compared with another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, takewhile

from fpsim.errors import InputError
from fpsim.torch.captures import layout
from fpsim.torch.captures.old_views import with_views
from fpsim.torch.captures.reading import Capture
from fpsim.torch.captures.records import OUTPUT, WEIGHTS, Record, StoredTensor, tensors_in
from fpsim.torch.replay.operations import inputs_of

WEIGHT_ROLES = ("parameter", "buffer")


def shared_start(paths: list[list[str]]) -> list[str]:
    """The names that all these paths of modules start with."""
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))]


def is_named(stored: StoredTensor, roles: tuple[str, ...] = WEIGHT_ROLES) -> bool:
    """`deepcopy` reads a weight as bytes, which are not its values."""
    return bool(stored.name) and stored.role in roles and stored.view is not None and stored.dtype != "uint8"


class Run:
    """`last_use` has the index of the last record that touches each storage, and `weights` each one's size, by name.

    It `trains` if an optimiser or its own code updates a parameter. `ending` is its mark of the last weights.
    """

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.last_use: dict[int, int] = {}
        self.weights: dict[str, int] = {}
        self.steps: set[int] = set()
        self.model_steps: set[int] = set()
        self.training_steps: set[int] = set()
        self.modules: set[str] = set()
        self.operations = 0
        self.ending: Record | None = None
        self.marks_outputs = self.trains = False
        self._first_backward: int | None = None
        self._weight_names: dict[str, str] = {}
        self._prefixes = ("", "")
        step = 0
        for record in self.records():
            if record.step < step:
                raise InputError(f"{capture.path} is damaged: its steps are out of order")
            step = record.step
            self._outline_tensors(record)
            self._outline(record)

    def _outline_tensors(self, record: Record) -> None:
        for stored in tensors_in([record.args, record.kwargs, record.outputs, record.mutated]):
            if stored.view is not None:
                self.last_use[stored.view.storage] = record.index
            if stored.role == "parameter" and self._first_backward is not None:
                self.trains |= (stored.source or 0) > self._first_backward
        for stored, is_read in inputs_of(record):
            if is_read and is_named(stored, ("parameter",)) and not record.is_mark:
                self.weights[stored.name] = max(stored.size, self.weights.get(stored.name, 0))

    def _outline(self, record: Record) -> None:
        self.marks_outputs |= record.op == OUTPUT
        self.ending = record if record.op == WEIGHTS else None
        if record.is_mark:
            return
        self.operations += 1
        self.steps.add(record.step)
        self.modules.add(record.module)
        self.trains |= record.phase == "optimizer"
        if record.module_type:
            self.model_steps.add(record.step)
        if record.phase != "forward":
            self.training_steps.add(record.step)
        if record.phase == "backward" and self._first_backward is None:
            self._first_backward = record.index

    def records(self) -> Iterator[Record]:
        return iter(self.capture) if self.capture.version >= 3 else with_views(self.capture)

    def by_step(self, steps: set[int]) -> Iterator[list[Record]]:
        """The records of each of these steps, in order. They are none for a step that it lacks."""
        groups = groupby((each for each in self.records() if each.op != WEIGHTS), lambda each: each.step)
        for wanted in sorted(steps):
            yield next(list(records) for step, records in groups if step == wanted) if wanted in self.steps else []

    @property
    def phases(self) -> set[str]:
        return {"forward", *["backward"] * (self._first_backward is not None), *["optimizer"] * self.trains}

    @property
    def has_modules(self) -> bool:
        return bool(self.model_steps)

    @property
    def lacks_modules(self) -> bool:
        """Whether the user chose to capture only some modules."""
        return layout.OTHER_MODULES in self.capture.skipped

    @property
    def is_cut_short(self) -> bool:
        return not self.capture.finished or any(reason.startswith(layout.PAST_LIMIT) for reason in self.capture.skipped)

    @property
    def has_holes(self) -> bool:
        """Whether it lacks ops that the format cannot hold, such as those on nested tensors."""
        return any(not reason.startswith((*layout.CHOSEN, layout.PAST_LIMIT)) for reason in self.capture.skipped)

    @property
    def shows_its_end(self) -> bool:
        return not self.is_cut_short and layout.OTHER_STEPS not in self.capture.skipped

    def module_name(self, name: str) -> str:
        """What the first run calls a module. A wrapper, such as Lightning's or DDP's, puts a prefix on every name."""
        own, first = self._prefixes
        return (first + (name + ".").removeprefix(own)).strip(".") if (name + ".").startswith(own) else name

    def weight_name(self, name: str) -> str:
        return self._weight_names.get(name) or (name and self.module_name(name))

    def take_names_of(self, first: Run) -> None:
        """Pair this run's weights with the first's: by name, and the rest by their sizes, in order of use."""
        if self.weights and first.weights and not self.weights.keys() & first.weights.keys():
            own, other = (next(iter(run.weights)).split(".") for run in (self, first))
            if shared := len(shared_start([own[::-1], other[::-1]])):
                own_prefix, other_prefix = ("".join(f"{part}." for part in parts[:-shared]) for parts in (own, other))
                self._prefixes = own_prefix, other_prefix
        names = {self.weight_name(name) for name in self.weights}
        spare = defaultdict(list)
        for name, size in reversed(first.weights.items()):
            if name not in names:
                spare[size].append(name)
        for name, size in self.weights.items():
            if self.weight_name(name) not in first.weights and spare[size]:
                self._weight_names[name] = spare[size].pop()


def _check_same_model(first: Run, second: Run) -> None:
    theirs = {second.weight_name(name): size for name, size in second.weights.items()}
    shared = sum(size for name, size in first.weights.items() if theirs.get(name) == size)
    if 2 * shared < min(sum(first.weights.values()), sum(theirs.values())):
        counts = " and ".join(f"{sum(weights.values()):,}" for weights in (first.weights, theirs))
        raise InputError(
            f"{first.capture.path} and {second.capture.path} are of different models: "
            f"their weights have {counts} elements, and most have no counterpart of the same size"
        )


def paired(first: Capture, second: Capture) -> tuple[Run, Run]:
    """The outlines of two captures. InputError is raised if they cannot be compared."""
    runs = Run(first), Run(second)
    runs[1].take_names_of(runs[0])
    both = f"{first.path} and {second.path}"
    if not runs[0].steps & runs[1].steps:
        raise InputError(f"{both} have no step in common; capture the same steps in both")
    if any(run.lacks_modules for run in runs) and not runs[0].modules & set(map(runs[1].module_name, runs[1].modules)):
        raise InputError(f"{both} have no module in common; capture the same modules in both")
    _check_same_model(*runs)
    return runs


def common_steps(runs: tuple[Run, Run]) -> tuple[set[int], str]:
    """The steps to compare, and what is to be said if one run does more than the other.

    What a run does after its last update, such as validating or clamping, is a step of its own. It is compared with
    the like in the other run, or with nothing, but not with a further step of training.
    """
    steps, unseen = runs[0].steps & runs[1].steps, ""
    for number, (run, other) in enumerate((runs, runs[::-1])):
        last = max(run.steps)
        ends_early = len(steps) > 1 and run.trains and last in other.training_steps - run.training_steps
        steps -= {last} if ends_early else set()
        work, theirs = (each.training_steps if other.trains else each.model_steps for each in (run, other))
        if not run.shows_its_end:
            continue
        if max(theirs, default=0) > max(work, default=last):
            counts = [max(each, default=last) + 1 for each in (work, theirs)][:: -1 if number else 1]
            unseen = f"The first run has {counts[0]:,} steps and the second {counts[1]:,}"
        elif other.shows_its_end:
            steps |= {step for step in other.steps if step > last}
    return steps, unseen
