"""`cause_of`: what is different at a point where two replays part. Each function here tries one kind of cause."""

from __future__ import annotations

from collections.abc import Sequence

from fpsim.torch.comparison.arguments import Changed, argument_that_explains, as_written, changed_setting, sentence
from fpsim.torch.comparison.differences import Difference
from fpsim.torch.comparison.forks import Fork
from fpsim.torch.comparison.gaps import epsilon, nearest
from fpsim.torch.comparison.values import RUNS, Value

OTHER_TENSORS = "It is given other tensors, or other slices or views of them."
HIDDEN_DROPOUT = "A kernel applies dropout inside itself, where its mask cannot be compared."
_UPDATE_FIX = (
    "Give both optimisers the same parameters, and step them alike. GradScaler skips a step after an overflow."
)
_OPS_NAMED = 4
_FLOAT32_ROUNDOFF = 2.0**-24
# A number that Python computed from a result, or a constant, may pass on this many times the error that it came with.
_PASSED_ON = 4


def both_sides(ours: Sequence[Value], theirs: Sequence[Value]) -> str:
    """Which ops each run has that the other lacks."""
    ops = [[each.op for each in side if each.does_work] for side in (ours, theirs)]
    only = [[op for op in own if op not in other] for own, other in (ops, ops[::-1])]
    if not any(only):
        only = [[op for op in dict.fromkeys(own) if own.count(op) > other.count(op)] for own, other in (ops, ops[::-1])]
    names = [list(dict.fromkeys(own)) for own in only]
    first, second = (", ".join(own[:_OPS_NAMED]) + " and more" * (len(own) > _OPS_NAMED) for own in names)
    if first and second:
        return f"The first run calls {first} where the second calls {second}."
    if not (first or second):
        return OTHER_TENSORS
    run = int(not first)
    if names[run][0] in ops[1 - run]:
        return f"The {RUNS[run]} run calls {first or second} more often."
    return f"Only the {RUNS[run]} run calls {first or second}."


def _changes(value: Value) -> list[Changed]:
    """The arguments in which a value's op differs from its counterpart."""
    other = value.counterpart
    if other is None or other.op != value.op or not value.is_computed:
        return []
    return changed_setting(*((other.settings, value.settings) if value.run else (value.settings, other.settings)))


def _changed_attributes(fork: Fork) -> list[Changed]:
    if fork.root.weight or not fork.root.record.module_type:
        return []
    return changed_setting(*(trace.attributes.get(fork.root.module, {}) for trace in fork.traces))


def _optimisers_options(fork: Fork) -> Difference | None:
    first, second = (trace.options.get(fork.root.weight) for trace in fork.traces)
    if first is None or second is None:
        return None
    classes = f"The optimiser is {first.optimiser} and {second.optimiser}. " * (first.optimiser != second.optimiser)
    if classes and first.values.keys() != second.values.keys():
        return fork.root.difference("program", classes.strip())
    changes = changed_setting(first.values, second.values)
    return fork.root.difference("arguments", classes + sentence(changes)) if changes else None


def _uncomputed(fork: Fork) -> Difference | None:
    """An op with no model, or a draw, for which the other run has no like call."""
    for each in (*fork.given[0], *fork.given[1], fork.root):
        other = each.counterpart
        if each.kind == "unknown":
            detail = f"fpsim has no model of {each.op}, so cannot tell whether the other run does the same."
            return each.difference("program", detail, "undecided")
        if each.kind != "random":
            continue
        if _changes(each):
            return _named_argument(fork, each)
        if each.hides_dropout and any(x.kind == "random" for x in fork.everything[1 - each.run]):
            return each.difference("random", HIDDEN_DROPOUT, "undecided")
        if other is not None and other.stored.size != each.stored.size and fork.has_as_many_ops:
            return each.difference("random", "The two runs draw tensors of different sizes.")
    return None


def _data_from_outside(fork: Fork) -> Difference | None:
    data = [[each for each in side if each.kind == "data"] for side in fork.given]
    for each in (*data[0], *data[1]):
        other = each.counterpart if each.counterpart is not None and not each.counterpart.equals(each) else None
        other = other or next((x for x in data[1 - each.run] if min(x.stored.size, each.stored.size) > 1), None)
        if other is None:
            continue
        ours, theirs = (other, each) if each.run else (each, other)
        a, b = ours.stored, theirs.stored
        gap = nearest(a, b)[0] if a.size == b.size else None
        how = f"has shape {a.shape} in the first run and {b.shape} in the second" if gap is None else "has other values"
        if not a.role:
            return fork.root.difference("inputs", f"A tensor that no captured op made {how}.", gap=gap)
        what = f"The optimiser's state for {a.name}" if a.role == "state" else a.name
        return ours.difference("weights", f"{what} {how}.", gap=gap, module=a.name.rpartition(".")[0])
    return None


def _prepared_data(fork: Fork) -> Difference | None:
    """What a script does to data outside the model. A loss is outside too, so there it must be spelled alike."""
    root = fork.root
    prepared = [[each for each in side if each.is_computed and not each.record.module_type] for side in fork.given]
    reads_data = root.record.module_type or (fork.has_same_ops and fork.traces[0].run.has_modules)
    if root.record.phase == "forward" and any(prepared) and reads_data:
        changed = next(filter(_changes, prepared[0]), None)
        how = (
            both_sides(*prepared) if changed is None else sentence([as_written(x, changed) for x in _changes(changed)])
        )
        return root.difference("inputs", f"Its data is prepared in another way. {how}")
    if root.counterpart is None or not fork.has_same_ops or _changes(root):
        return None
    gaps = [
        (nearest(a, b)[0] if a.size == b.size else 2.0, not any(each.from_weights for each in makers))
        for (a, makers), (b, _) in zip(root.reads, root.counterpart.reads, strict=False)
        if a.held is None and b.held is None and any(each.varies for each in makers)
    ]
    largest, is_data = max(gaps, default=(0, False))
    return root.difference("inputs", "It is given other slices or views of the data.") if largest and is_data else None


def _named_argument(fork: Fork, value: Value) -> Difference:
    """A module's attribute is what its user wrote. An op may have it in another form, as 1 - p for dropout's p."""
    if attributes := _changed_attributes(fork):
        is_mode = any(each.name == "training" for each in attributes)
        return fork.root.difference("program" if is_mode else "arguments", sentence(attributes))
    changes = [as_written(each, value) for each in _changes(value)]
    read = [each.gap or 0 for each in fork.traces[0].read_by_python if each.index <= value.index]
    if max(each.relative_change for each in changes) > _PASSED_ON * max(read, default=0):
        return fork.root.difference("arguments", sentence(changes), op=value.record.op)
    detail = f"{sentence(changes)} Python code may have computed that from a result, which rounding had moved."
    return fork.root.difference("arguments", detail, "undecided", fix="Keep that number in a tensor, without item().")


def _arguments(fork: Fork) -> Difference | None:
    """Across kernels an elementwise op may have a counterpart by chance, with another number for a good reason."""
    root = fork.root
    suspects = [root, *fork.given[root.run]] if fork.has_same_ops else [root] * (root.part is not None)
    if (changed := next(filter(_changes, suspects), None)) is not None:
        return _named_argument(fork, changed)
    for run in (0, 1):
        kernel = next((each for each in fork.astray[run] if each.is_activation and each.does_work), None)
        if kernel is None or kernel.part is None or kernel.counterpart is not None:
            continue
        if change := argument_that_explains(kernel, [*fork.astray[1 - run], *fork.given[1 - run]]):
            return kernel.difference("arguments", sentence([change]))
    numbers = [each for each in _changed_attributes(fork) if isinstance(each.first, float)]
    return root.difference("arguments", sentence(numbers)) if numbers else None


def _same_call(fork: Fork) -> Difference | None:
    """The same op, with the same arguments, can still give other exact results."""
    root, other = fork.root, fork.root.counterpart
    if other is None or not fork.has_as_many_ops or any(fork.given):
        return None
    if any(trace.rows is not None for trace in fork.traces):
        return root.difference("batch", "Even without rounding, its result for a row depends on the other rows.")
    if root.part is not None and "device" in root.part.arguments and root.record.device != other.record.device:
        detail = "PyTorch's kernels for these two devices have different formulas, such as GELU's two forms."
        return root.difference("arithmetic", detail, fix="Run the module without its fused kernel.")
    return None


def _training_loop(fork: Fork) -> Difference | None:
    root, run = fork.root, RUNS[fork.root.run]
    if root.weight and not all(fork.everything):
        return root.difference("program", f"Only the {run} run's optimiser makes an update here.", fix=_UPDATE_FIX)
    reads_old = any(each.stored.role == "gradient" and each.record.step < root.record.step for each in root.parents)
    if root.record.phase == "backward" and root.op == "add" and reads_old:
        fix = "Call optimizer.zero_grad() at the same points in both runs."
        return root.difference("program", f"The {run} run adds to the gradient of an earlier step.", fix=fix)
    return None


def _other_ops(fork: Fork, exact_gap: float) -> Difference:
    sides = [[*dict.fromkeys([*fork.given[run], *fork.astray[run]])] for run in (0, 1)]
    detail = both_sides(*([each for each in side if each.place == fork.root.place] for side in sides))
    if attributes := _changed_attributes(fork):
        detail = f"{sentence(attributes)} {detail}"
    constants = [each.stored for side in sides for each in side if each.kind == "data" and each.stored.size == 1]
    if exact_gap > max(_FLOAT32_ROUNDOFF, _PASSED_ON * epsilon(*constants)):
        return fork.root.difference("program", detail)
    detail += " Without rounding they differ so little that a rounded constant could be the reason."
    return fork.root.difference("program", detail, "undecided")


_CAUSES = (_optimisers_options, _uncomputed, _data_from_outside, _prepared_data, _arguments, _same_call, _training_loop)


def cause_of(fork: Fork, exact_gap: float) -> Difference:
    """`exact_gap` is how far apart the replays are where they should have agreed."""
    return next(filter(None, (cause(fork) for cause in _CAUSES)), None) or _other_ops(fork, exact_gap)
