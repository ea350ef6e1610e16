"""A row against its batch: noticing that one run's input is a slice of the other's, and what that does to logits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice, product

import numpy as np

from fpsim.array.containers import Array
from fpsim.torch.captures.records import Record, StoredTensor
from fpsim.torch.comparison.differences import TopTokens
from fpsim.torch.comparison.layouts import Rows
from fpsim.torch.comparison.values import RUNS, Value
from fpsim.torch.replay.operations import inputs_of

# The batch is sought among this many of the first tensors that each run's model is given.
_FIRST_INPUTS = 4


def _model_inputs(records: Sequence[Record]) -> Iterator[StoredTensor]:
    inside = [record for record in records if record.module_type and record.phase == "forward"]
    made = {record.index for record in inside}
    for record in inside or records:
        for stored, is_read in inputs_of(record):
            if is_read and not stored.role and stored.source not in made and stored.held is None and stored.shape:
                yield stored


def _simplest(length: int, indices: list[int]) -> Rows:
    """An axis may hold the batch folded with another: 8 to 15 of 32 are row 1 of 4, and so are 1, 5, 9 and so on."""
    start, count = indices[0], len(indices)
    if indices == list(range(start, start + count)):
        run = math.gcd(length, start, count)
        return Rows(length // run, tuple(range(start // run, (start + count) // run)))
    if length % count == 0 and indices == list(range(start, length, length // count)):
        return Rows(length // count, (start,))
    return Rows(length, tuple(indices))


def _indices(slices: list[bytes], wanted: list[bytes]) -> list[int] | None:
    """Slices may repeat, as padding does, so evenly spaced ones are tried first."""
    for start in (i for i, each in enumerate(slices) if each == wanted[0]):
        for step in (1, len(slices) // len(wanted)):
            if slices[start : start + step * len(wanted) : step] == wanted:
                return list(range(start, start + step * len(wanted), step))
    places = {each: i for i, each in enumerate(slices)}
    return [places[each] for each in wanted] if all(each in places for each in wanted) else None


def _rows_of(batch: Array, part: Array) -> Rows | None:
    for axis, length in enumerate(batch.shape):
        outer, inner = math.prod(batch.shape[:axis]), math.prod(batch.shape[axis + 1 :])
        if part.size % (outer * inner) == 0:
            slices, wanted = (
                [x.tobytes() for x in each.reshape(outer, -1, inner).swapaxes(0, 1)] for each in (batch, part)
            )
            if indices := _indices(slices, wanted):
                return _simplest(length, indices)
    return None


def _unpadded_row(batch: Array, row: Array) -> Rows | None:
    """One sequence of a batch, without the padding on its left or right."""
    if not (batch.ndim == row.ndim > 1 and len(row) == 1 and batch.shape[2:] == row.shape[2:]):
        return None
    length, count = batch.shape[1], row.shape[1]
    for index, start in product(range(len(batch)), (0, length - count) if count < length else ()):
        if np.array_equal(batch[index, start : start + count], row[0]):
            return Rows(len(batch), (index,), length, range(start, start + count))
    return None


def find_rows(ours: Sequence[Record], theirs: Sequence[Record]) -> tuple[int, Rows] | None:
    """Which run has the batch and which of its rows the other has, if that is how their inputs differ."""
    first, second = (list(islice(_model_inputs(records), _FIRST_INPUTS)) for records in (ours, theirs))
    if {x.size for x in first} & {x.size for x in second} >= {x.size for x in first[:1] + second[:1]}:
        return None
    for pair in product(first, second):
        run = int(pair[1].size > pair[0].size)
        if pair[0].dtype == pair[1].dtype and pair[0].size != pair[1].size:
            batch, part = pair[run].numpy(), pair[1 - run].numpy()
            if (batch != batch.flat[0]).any() and (rows := _unpadded_row(batch, part) or _rows_of(batch, part)):
                return run, rows
    return None


def rows_text(run: int, rows: Rows) -> str:
    """The sizes are in lowest terms, since the batch may have been folded with another axis."""
    first, last, count = rows.indices[0], rows.indices[-1], len(rows.indices)
    unpadded = f", at positions {rows.kept[0]} to {rows.kept[-1]} of {rows.length}" if rows.kept else ""
    is_range = rows.indices == tuple(range(first, last + 1))
    which = f"part {first}" if count == 1 else f"parts {first} to {last}" if is_range else f"{count:,} parts"
    return (
        f"The {RUNS[1 - run]} run's input is {which} of the {RUNS[run]} run's {rows.size:,}, counted from 0{unpadded}"
    )


def top_tokens(values: Sequence[Value]) -> TopTokens | None:
    """What the batch does to the top token. `values` are of the run with the rows, and its first output is taken."""
    shared = [each for each in values if each.stored.is_floating and each.partner and each.from_data]
    outputs = [each for each in shared if each.kind == "output"] or shared[-1:]
    return next(filter(None, map(_as_logits, outputs)), None)


def _as_logits(output: Value) -> TopTokens | None:
    if output.partner is None or not output.stored.shape or output.stored.shape[-1] < 2:
        return None
    other, ours, theirs = output.partner
    if ours.axes is not None or other.stored.shape[-1:] != output.stored.shape[-1:]:
        return None
    tokens = output.stored.shape[-1]
    alone = output.stored.numpy().astype(np.float64).reshape(-1, tokens)
    in_batch = theirs.of(other.stored.numpy()).astype(np.float64).reshape(-1, tokens)
    tops, their_tops = alone.argmax(-1), in_batch.argmax(-1)
    changed = np.flatnonzero(tops != their_tops)
    with np.errstate(all="ignore"):
        leads = np.diff(np.partition(alone, -2)[:, -2:])[:, 0]
        at = int(changed[0] if changed.size else leads.argmin())
        margin = alone[at, tops[at]] - alone[at, their_tops[at]] if changed.size else leads[at]
        moved = np.nan_to_num(np.abs(alone[at] - in_batch[at])).max()
    return TopTokens(len(tops), changed.size, at, int(tops[at]), int(their_tops[at]), float(margin), float(moved))
