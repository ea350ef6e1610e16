"""Spread tasks over any `concurrent.futures.Executor`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, as_completed
from typing import Any, TypeVar

from fpsim.errors import FpsimError, InputError, quoted

T = TypeVar("T")
# Long enough to repay sending a task, and short enough that an interruption loses little.
TASK_SECONDS = 1.0


def completed(
    function: Callable[..., T], tasks: Sequence[tuple[Any, ...]], executor: Executor | None
) -> Iterator[tuple[int, T]]:
    """Each task's number and result, as it finishes. Unfinished tasks are cancelled if the caller stops."""
    if executor is None:
        yield from ((number, function(*task)) for number, task in enumerate(tasks))
        return
    if not hasattr(executor, "submit"):
        raise InputError(f"executor must be a concurrent.futures.Executor, not {quoted(executor)}")
    if hasattr(executor, "get_executor"):  # A Dask client, whose own futures are of another kind.
        executor = executor.get_executor(pure=False)
    futures = {}
    try:
        for number, task in enumerate(tasks):
            futures[executor.submit(function, *task)] = number
        for future in as_completed(futures):
            yield futures[future], future.result()
    except Exception as error:
        if isinstance(error, BrokenExecutor) or type(error).__name__ in (
            "KilledWorker",
            "CancelledError",
            "FutureCancelledError",
        ):
            raise FpsimError("a worker died or was lost before it finished its task") from None
        raise
    finally:
        for future in futures:
            future.cancel()
