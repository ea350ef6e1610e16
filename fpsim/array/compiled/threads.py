"""Share work among threads that last for one call, so that none is alive when a process forks."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

# The first of these that holds a count decides.
VARIABLES = ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS")


def thread_count() -> int:
    """The threads that a call may use: those asked for, else one in another pool's worker, else one for each core."""
    import multiprocessing

    for name in VARIABLES:
        # OpenMP takes a list, with a count for each level of nesting.
        count = os.environ.get(name, "").partition(",")[0].strip()
        if count.isdecimal() and int(count):
            return int(count)
    if threading.current_thread() is not threading.main_thread() or multiprocessing.parent_process() is not None:
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_each(work: Callable[[Any], None], items: Sequence[Any], most_threads: int) -> None:
    """Call `work` on every item, in no fixed order."""
    threads = min(most_threads, len(items))
    if threads > 1:
        threads = min(threads, thread_count())
    if threads <= 1:
        for item in items:
            work(item)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, items))  # An error or an interrupt cancels the items that have not begun.
