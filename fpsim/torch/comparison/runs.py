"""`Run`: an outline of a capture, read before any work, which shows whether it can be compared with another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, takewhile

from fpsim.errors import InputError
from fpsim.torch.captures.old_views import with_views
from fpsim.torch.captures.reading import Capture
from fpsim.torch.captures.records import OUTPUT, Record, tensors_in
from fpsim.torch.replay.operations import inputs_of

WEIGHT_ROLES = ("parameter", "buffer")


def shared_start(paths: list[list[str]]) -> list[str]:
    """The names that all these paths of modules start with."""
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))]


class Run:
    """`last_use` has the index of the last record that touches each storage, and `weights` each one's size, by name."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.last_use: dict[int, int] = {}
        self.weights: dict[str, int] = {}
        self.steps: set[int] = set()
        self.training_steps: set[int] = set()
        self.phases: set[str] = set()
        self.modules: set[str] = set()
        self.operations = 0
        self.marks_outputs = self.has_modules = False
        self._weight_names: dict[str, str] = {}
        self._prefixes = ("", "")
        step = 0
        for record in self.records():
            if record.step < step:
                raise InputError(f"{capture.path} is damaged: its steps are out of order")
            step = record.step
            self._outline(record)

    def _outline(self, record: Record) -> None:
        for stored in tensors_in([record.args, record.kwargs, record.outputs, record.mutated]):
            if stored.view is not None:
                self.last_use[stored.view.storage] = record.index
        for stored, is_read in inputs_of(record):
            if is_read and stored.role == "parameter":
                self.weights[stored.name] = max(stored.size, self.weights.get(stored.name, 0))
        self.marks_outputs |= record.op == OUTPUT
        if not record.is_mark:
            self.operations += 1
            self.steps.add(record.step)
            if record.phase != "forward":
                self.training_steps.add(record.step)
            self.phases.add(record.phase)
            self.modules.add(record.module)
            self.has_modules |= bool(record.module_type)

    def records(self) -> Iterator[Record]:
        return iter(self.capture) if self.capture.version >= 3 else with_views(self.capture)

    def by_step(self, steps: set[int]) -> Iterator[list[Record]]:
        return (list(records) for step, records in groupby(self.records(), lambda each: each.step) if step in steps)

    @property
    def trains(self) -> bool:
        return "optimizer" in self.phases

    @property
    def lacks_modules(self) -> bool:
        """Whether the user chose to capture only some modules."""
        return any("chosen modules" in reason for reason in self.capture.skipped)

    @property
    def is_cut_short(self) -> bool:
        return not self.capture.finished or any("size limit" in reason for reason in self.capture.skipped)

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


def common_steps(runs: tuple[Run, Run]) -> set[int]:
    """Where one run only logs or validates after its last step, the other may be in its next. That step is left out."""
    steps = runs[0].steps & runs[1].steps
    for run, other in (runs, runs[::-1]):
        last = max(run.steps)
        if len(steps) > 1 and run.trains and last in other.training_steps - run.training_steps:
            steps.discard(last)
    return steps
