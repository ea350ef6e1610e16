"""Spread the tasks of a sweep or an ensemble over any `concurrent.futures.Executor`, and notice lost workers."""

from __future__ import annotations

import queue
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import suppress
from typing import Any, TypeVar

from fpsim.errors import FpsimError, InputError, quoted

T = TypeVar("T")
# Long enough to repay sending a task, and short enough that an interruption loses little.
TASK_SECONDS = 1.0
# How long a cluster may have no workers: time enough for Dask to restart one that died.
RESTART_SECONDS = 15.0
_POLL_SECONDS = 0.5
# Dask's errors go by name, since it may not be installed.
_LOST_TASK_ERRORS = ("KilledWorker", "CancelledError", "FutureCancelledError")


class WorkerLostError(FpsimError):
    """Tasks went unfinished because what ran them is gone."""


class Cluster(Executor):
    """A Dask client's executor, which notices when no worker is left. Dask itself would wait for ever."""

    def __init__(self, executor: Any, had_workers: bool = False) -> None:
        self._executor = executor
        self._client = executor._client
        self._had_workers = had_workers
        self._warned = False
        self._empty_since: float | None = None

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = self._executor.submit(fn, *args, **kwargs)
        return future

    def check(self) -> None:
        """Give up on workers that died and stay away. Workers that are yet to start are awaited, with a warning."""
        try:
            workers = self._client.nthreads()
        except (OSError, RuntimeError, AttributeError):  # The last two come from a client that has closed itself.
            raise WorkerLostError("the Dask scheduler stopped answering") from None
        if workers:
            self._had_workers = True
            self._empty_since = None
        elif self._empty_since is None:
            self._empty_since = time.monotonic()
        elif time.monotonic() - self._empty_since > RESTART_SECONDS:
            starts_its_own = getattr(self._client.cluster, "_adaptive", None) is not None
            if self._had_workers and not starts_its_own:
                raise WorkerLostError(f"the last Dask worker died, and none came back in {RESTART_SECONDS:g} seconds")
            if not self._warned:
                self._warned = True
                warnings.warn("the Dask cluster has no workers, and fpsim is waiting for one", stacklevel=2)


def _watched(executor: Any) -> Executor:
    """The executor, as a Cluster if it is Dask's."""
    if not hasattr(executor, "submit"):
        raise InputError(f"executor must be a concurrent.futures.Executor, not {quoted(executor)}")
    if hasattr(executor, "get_executor"):  # A Dask client, whose own futures are of another kind.
        executor = executor.get_executor(pure=False)
    return Cluster(executor) if hasattr(getattr(executor, "_client", None), "nthreads") else executor


def _next_finished(finished: queue.SimpleQueue[Future[T]], executor: Executor) -> Future[T]:
    while True:
        with suppress(queue.Empty):
            return finished.get(timeout=_POLL_SECONDS)
        if isinstance(executor, Cluster):
            executor.check()


def completed(
    function: Callable[..., T], tasks: Sequence[tuple[Any, ...]], executor: Executor | None
) -> Iterator[tuple[int, T]]:
    """Each task's number and result, as it finishes. Unfinished tasks are cancelled if the caller stops."""
    if executor is None:
        yield from ((number, function(*task)) for number, task in enumerate(tasks))
        return
    executor = _watched(executor)
    numbers: dict[Future[T], int] = {}
    finished: queue.SimpleQueue[Future[T]] = queue.SimpleQueue()
    try:
        if tasks and isinstance(executor, Cluster):
            executor.check()
        for number, task in enumerate(tasks):
            future = executor.submit(function, *task)
            numbers[future] = number
            future.add_done_callback(finished.put)
        while numbers:
            future = _next_finished(finished, executor)
            yield numbers.pop(future), future.result()
    except Exception as error:
        if isinstance(error, BrokenExecutor):
            # A broken pool fails its own futures, and prints a traceback if it meets a cancelled one.
            numbers.clear()
        elif type(error).__name__ not in _LOST_TASK_ERRORS:
            raise
        raise WorkerLostError("a worker died or was lost before it finished its task") from None
    finally:
        for future in numbers:
            future.cancel()
