"""Real PyTorch on this machine's CPU: its sums at a given thread count, and Gloo's all-reduce."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fpsim.array.containers import Array
from fpsim.array.intake.sources import Layout
from fpsim.ieee.formats import Format
from fpsim.verify.backends.libraries import Unavailable, from_torch, import_library, torch_dtype

# OpenMP ends the process if it cannot start a thread, so only so many are asked for.
MOST_THREADS = 256
LOOPBACK = "127.0.0.1"
RANK_TIMEOUT = timedelta(seconds=30)


class CpuTorch:
    """Host arrays go in and come out. Half types come out as float32."""

    def __init__(self) -> None:
        self.torch = import_library("torch", "PyTorch")
        self.version = str(self.torch.__version__)

    def _tensor(self, values: Array, fmt: Format, layout: Layout) -> Any:
        """A new tensor with the layout's strides."""
        strides = [int(stride) if size > 1 else 1 for size, stride in zip(layout.shape, layout.strides, strict=True)]
        if not values.size:
            return self.torch.zeros(values.shape, dtype=torch_dtype(self.torch, fmt))
        span = sum((size - 1) * stride for size, stride in zip(layout.shape, strides, strict=True)) + 1
        memory = np.zeros(span, values.dtype.newbyteorder("="))
        as_strided(memory, values.shape, [stride * memory.itemsize for stride in strides])[...] = values
        return self.torch.from_numpy(memory).to(torch_dtype(self.torch, fmt)).as_strided(values.shape, strides)

    @contextmanager
    def _threads(self, count: int) -> Iterator[None]:
        """The thread count belongs to the whole process, so it is put back."""
        if count > MOST_THREADS:
            raise Unavailable(f"real PyTorch is run on at most {MOST_THREADS} threads")
        before = self.torch.get_num_threads()
        self.torch.set_num_threads(count)
        try:
            if self.torch.get_num_threads() != count:
                raise Unavailable(f"this build of PyTorch will not change to {count} threads")
            yield
        finally:
            self.torch.set_num_threads(before)

    def reduce(
        self, values: Array, op: str, axis: Any, storage: Format, dtype: Format, layout: Layout, threads: int
    ) -> Array:
        """torch.sum or torch.mean, with `dtype=` where that is not the tensor's own."""
        tensor = self._tensor(values, storage, layout)
        wider = None if dtype == storage else torch_dtype(self.torch, dtype)
        with self._threads(threads):
            return from_torch(getattr(tensor, op)(dim=axis, dtype=wider))

    def all_reduce(self, buffers: Array, fmt: Format) -> Array:
        """Rank 0's sum. Each rank is a thread of this process, and they connect over the loopback address."""
        distributed = self.torch.distributed
        if not (distributed.is_available() and distributed.is_gloo_available()):
            raise Unavailable("this build of PyTorch has no Gloo")
        gloo = distributed.ProcessGroupGloo
        store = distributed.HashStore()
        tensors = [self._tensor(buffer, fmt, Layout.of(buffer)) for buffer in buffers]

        def take_part(rank: int) -> Any:
            options = gloo._Options()
            options._timeout = RANK_TIMEOUT
            options._devices = [gloo.create_device(hostname=LOOPBACK)]
            group = gloo(store, rank, len(tensors), options)
            group.allreduce([tensors[rank]]).wait()
            return group

        with ThreadPoolExecutor(len(tensors)) as pool:
            # Every group is kept until all have finished, so that no rank hangs up on another.
            list(pool.map(take_part, range(len(tensors))))
        return from_torch(tensors[0])
