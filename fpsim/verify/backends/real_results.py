"""Run real NumPy, CuPy or PyTorch on the inputs of a simulated result, for the "real NumPy" lines of a report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.array.containers import Array, same_bits, to_bits
from fpsim.array.intake.sources import Source
from fpsim.compute.operations.dot_product import Dot
from fpsim.compute.result import Result, operation_of
from fpsim.errors import first_line
from fpsim.ieee.formats import BINARY32, Format, as_format
from fpsim.orders.libraries.torch_cpu import TorchCpu
from fpsim.strict_json import nested
from fpsim.verify.backends.libraries import CuPyBackend, NumPyBackend, Unavailable
from fpsim.verify.backends.torch_cpu import CpuTorch


@dataclass(frozen=True)
class RealOutput:
    """A library's own answer, or with `values` None, the reason that there is none.

    `threads` is how many CPU threads it ran on, where its bits depend on that. `dtype` is its format, where NumPy
    may have none for it.
    """

    library: str
    version: str | None = None
    gpu: str | None = None
    values: Array | None = None
    ulps: Array | None = None
    reason: str | None = None
    threads: int | None = None
    dtype: Format | None = None

    def belongs_with(self, result: Result) -> bool:
        """Whether it ran on the number of threads that the result simulates."""
        return self.threads in (None, _cpu_threads(result))

    @property
    def format(self) -> Format:
        assert self.values is not None
        return self.dtype or as_format(self.values.dtype)

    def equal(self, result: Result) -> int:
        """How many elements of a result have this output's value."""
        return 0 if self.values is None else int(same_bits(self.values, np.asarray(result.value)).sum())

    def to_dict(self, result: Result) -> dict[str, Any]:
        ran = self.values is not None
        return {
            "version": self.version,
            "gpu": self.gpu,
            "value": nested(self.values) if ran else None,
            "bits": None if self.values is None else nested(to_bits(self.values, self.format), self.format.hex),
            "ulps": nested(self.ulps) if ran else None,
            "equal": self.equal(result) if ran else None,
            "reason": self.reason,
        }


def _cpu_threads(result: Result) -> int | None:
    order = operation_of(result).settings.order
    return order.threads if isinstance(order, TorchCpu) else None


def real_torch_outputs(results: Sequence[Result], source: Source) -> list[RealOutput]:
    """PyTorch's answer on this CPU, for each thread count that a result in order torch-cpu simulates."""
    by_threads = {threads: result for result in results if (threads := _cpu_threads(result))}
    return [_real_torch(result, source, threads) for threads, result in by_threads.items()]


def _real_torch(result: Result, source: Source, threads: int) -> RealOutput:
    operation = operation_of(result)
    settings = operation.settings
    try:
        torch = CpuTorch()
    except Unavailable as reason:
        return RealOutput("PyTorch", reason=str(reason), threads=threads)
    formats = settings.storage, settings.arithmetic.format
    try:
        axis = operation.options["axis"]
        values = torch.reduce(settings.store(source), operation.name, axis, *formats, source.layout, threads)
    except Exception as error:  # The simulation still stands.
        return RealOutput("PyTorch", torch.version, reason=first_line(error), threads=threads)
    dtype = settings.arithmetic.format
    ulps = operation.errors(values, dtype)[1]
    return RealOutput("PyTorch", torch.version, values=values, ulps=ulps, threads=threads, dtype=dtype)


def _computation(result: Result, sources: list[Source]) -> Callable[[NumPyBackend], Array | None]:
    operation = operation_of(result)
    settings, op = operation.settings, operation.numpy_name
    if op is None:
        return lambda backend: None
    if isinstance(operation, Dot) and len(sources) == 2:
        a, b = sources
        stored = [settings.store_factor(a, -1), settings.store_factor(b, operation.depth_axis(b.values.shape))]
    else:
        stored = [settings.store(source) for source in sources]
    # For a format that the library lacks, such as bfloat16, it gets the same values in binary32.
    widened = settings.arithmetic.format == BINARY32 and BINARY32.holds(settings.storage)
    if len(stored) == 2:
        return lambda backend: backend.product(op, *stored, storage=BINARY32 if widened else settings.storage)
    values = stored[0]
    storage = BINARY32 if widened and settings.storage.name != "binary16" else settings.storage
    if not sources[0].layout.native and sources[0].format == storage:
        values = values.astype(np.dtype(f"f{storage.width // 8}").newbyteorder())
    return lambda backend: backend.reduce(values, op, operation.options["axis"], storage, settings.arithmetic.format)


def real_outputs(result: Result, sources: list[Source]) -> list[RealOutput]:
    """NumPy's and CuPy's answers for the stored inputs of `result`."""
    operation = operation_of(result)
    compute = _computation(result, sources)
    outputs = []
    for library, kind in (("NumPy", NumPyBackend), ("CuPy", CuPyBackend)):
        try:
            backend = kind()
            values = compute(backend)
        except Unavailable as reason:
            outputs.append(RealOutput(library, reason=str(reason)))
            continue
        except Exception as error:  # Out of device memory, say: the simulation still stands.
            outputs.append(RealOutput(library, reason=f"{library} failed: {first_line(error)}"))
            continue
        if values is None:
            lacking = operation.settings
            name = lacking.storage if lacking.arithmetic.format.name.startswith("binary") else lacking.arithmetic.format
            outputs.append(RealOutput(library, backend.version, reason=f"{library} has no {name}"))
            continue
        ulps = operation.errors(values, as_format(values.dtype))[1]
        outputs.append(RealOutput(library, backend.version, (backend.gpu or {}).get("name"), values, ulps))
    return outputs
