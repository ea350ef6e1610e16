"""Judge a large capture's calls on every core. Each call's verdict depends only on its own record.

A worker is a fresh Python that is sent batches of records, and reads their tensors from the file itself. It is not
started by `multiprocessing`, which would run the caller's script again. If one dies, as for lack of memory, the audit's
own process judges what it was sent.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from fpsim.array.compiled.threads import thread_count
from fpsim.torch.audits.one_call import Outcome, judge_record
from fpsim.torch.audits.ranges import Sizes, calm_sizes
from fpsim.torch.captures.reading import Capture
from fpsim.torch.captures.records import COMPILED, Record, tensors_in

# Roughly what an audit takes for each record, each element that a record reads or writes, and each byte of a file.
_RECORD_SECONDS, _ELEMENT_SECONDS, _BYTE_SECONDS = 4e-4, 1e-8, 1e-8
# A worker takes a second or two to import PyTorch, so each must have this much to do.
WORKER_SECONDS = 4.0
_BATCH_SECONDS = 0.05
# So many batches are sent ahead, so that one long call leaves no worker idle.
_AHEAD = 512
_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as it; it.serve()"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")

# By the index of each record that a worker has judged: its outcome, and its sizes if it is calm.
Outcomes = dict[int, tuple[Outcome | None, Sizes | None]]


def _judged(record: Record, whole: bool) -> tuple[Outcome | None, Sizes | None]:
    seen: list[Sizes | None] = [None]
    sizes_of = partial(calm_sizes, record, whole=whole)
    outcome = judge_record(record, whole=whole, watch=lambda call, lowering: seen.append(sizes_of(call, lowering)))
    return outcome, seen[-1]


def serve() -> None:
    """A worker's whole life. It ends when its input does."""
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    while True:
        records, whole = pickle.load(sys.stdin.buffer)
        pickle.dump({record.index: _judged(record, whole) for record in records}, answers)
        answers.flush()


def _started() -> Any:
    worker: Any = subprocess.Popen(
        [sys.executable, "-P", "-c", _START],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | _ONE_THREAD,
    )
    pickle.dump(sys.path, worker.stdin)
    return worker


def _stop(worker: Any) -> None:
    worker.kill()
    worker.wait()
    for pipe in (worker.stdin, worker.stdout):
        with suppress(OSError):
            pipe.close()


def _ask(idle: SimpleQueue[Any], batch: list[Record], whole: bool) -> Outcomes:
    worker = idle.get()
    try:
        pickle.dump(([each for each in batch if not each.is_mark and each.op != COMPILED], whole), worker.stdin)
        worker.stdin.flush()
        return dict(pickle.load(worker.stdout))
    except (OSError, EOFError, pickle.UnpicklingError):
        return {}
    finally:
        idle.put(worker)


def _batches(capture: Capture) -> Iterator[list[Record]]:
    batch: list[Record] = []
    seconds = 0.0
    for record in capture:
        batch.append(record)
        seconds += _RECORD_SECONDS + _ELEMENT_SECONDS * sum(x.size for x in tensors_in([record.args, record.outputs]))
        if seconds >= _BATCH_SECONDS:
            yield batch
            batch, seconds = [], 0.0
    yield batch


def judged_ahead(capture: Capture, whole: bool) -> Generator[tuple[Record, Outcomes], None, None]:
    """Each record in order, with outcomes that include its own if a worker has found it. Close it to stop them."""
    seconds = _RECORD_SECONDS * len(capture) + _BYTE_SECONDS * capture.length
    if (count := min(thread_count(), int(seconds / WORKER_SECONDS))) < 2:
        yield from ((record, {}) for record in capture)
        return
    idle: SimpleQueue[Any] = SimpleQueue()
    with ExitStack() as stack:
        threads = ThreadPoolExecutor(count)
        stack.callback(threads.shutdown, cancel_futures=True)
        for _ in range(count):
            idle.put(worker := _started())
            stack.callback(_stop, worker)
        batches = _batches(capture)
        sent: deque[tuple[list[Record], Future[Outcomes]]] = deque()
        while True:
            while len(sent) < _AHEAD and (batch := next(batches, None)) is not None:
                sent.append((batch, threads.submit(_ask, idle, batch, whole)))
            if not sent:
                return
            batch, outcomes = sent.popleft()
            yield from ((record, outcomes.result()) for record in batch)
