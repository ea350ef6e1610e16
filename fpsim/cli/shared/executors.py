"""Start the processes that --jobs asks for, or connect to the cluster that --dask names."""

from __future__ import annotations

import logging
import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager

from fpsim.errors import InputError, UnsupportedError
from fpsim.processes import follow_parent, safe_path
from fpsim.studies.parallel import Cluster

_CONNECT_SECONDS = 10
# Windows waits on at most 63 handles at once, and a process pool needs two for itself.
_MOST_JOBS_ON_WINDOWS = 61


@contextmanager
def _cluster(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        raise UnsupportedError("--dask needs Dask (the cluster extra): pip install 'dask[distributed]'") from None
    # Dask logs a traceback for each failure that is reported here in a line. Its client's log has a level of its own.
    for name in ("distributed", "distributed.client"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError):
        raise InputError(f"no Dask scheduler answers at {address}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=6 * _CONNECT_SECONDS)
        except TimeoutError:
            raise InputError(f"the Dask scheduler at {address} has no workers") from None
        yield Cluster(client.get_executor(pure=False), had_workers=True)


@contextmanager
def executor_from(jobs: int | None, dask: str | None) -> Iterator[Executor | None]:
    """Processes, a cluster, or None to work in this process."""
    if jobs is not None and dask is not None:
        raise InputError("give --jobs or --dask, not both")
    if dask is not None:
        with _cluster(dask) as executor:
            yield executor
    elif jobs is None or jobs == 1:
        yield None
    else:
        if sys.platform == "win32":
            jobs = min(jobs, _MOST_JOBS_ON_WINDOWS)
        bystanders = set(multiprocessing.active_children())
        pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), follow_parent)
        try:
            with safe_path():
                yield pool
        finally:
            # Whatever is still running after an error or Ctrl-C is not worth waiting for.
            for worker in set(multiprocessing.active_children()) - bystanders:
                worker.kill()
            pool.shutdown(cancel_futures=True)
