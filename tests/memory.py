"""Measure memory without help from the cycle collector, whose timing depends on all that ran before."""

import gc
import tracemalloc
from contextlib import contextmanager


@contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def peak_of(function):
    """What a call returns, and the most bytes that it held."""
    with no_collector():
        tracemalloc.start()
        try:
            return function(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
