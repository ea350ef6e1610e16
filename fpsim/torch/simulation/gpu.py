"""One lowered program on a simulated GPU: by CUDA's own kernel where that is known, and else step by step."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from fpsim import rng
from fpsim.errors import UnsupportedError
from fpsim.gpu.devices import Device
from fpsim.ieee.formats import BINARY16, BINARY32, as_format
from fpsim.orders.libraries.aten.context import DTYPES
from fpsim.torch.lowering import Part
from fpsim.torch.simulation.arrays import CUDA_SUM, OpSimulation
from fpsim.torch.simulation.cuda_kernels import KERNELS, Arguments
from fpsim.torch.simulation.precision import Precision, accumulates_in_half

# The ops that add with atomics on CUDA. Other scatters, such as index_put's, sort or gather instead.
ATOMIC = (
    *("index_add", "index_reduce", "scatter", "put", "adaptive_max_pool", "_adaptive_avg_pool", "max_pool3d"),
    *("avg_pool3d", "reflection_pad", "replication_pad", "upsample_linear", "upsample_bi", "upsample_trilinear"),
    "grid_sampler",
)
STEPS = "each step correctly rounded"


class Computed(NamedTuple):
    """A tensor for each of a part's slots, not yet rounded to its type; and the format, method and evidence."""

    values: list[torch.Tensor | None]
    description: tuple[str, str, str]


def _tensor(values: Any) -> torch.Tensor | None:
    """A copy, since a program may give back a view of an input that is about to change."""
    if values is None:
        return None
    return torch.from_numpy(np.array(values.parts[0] if hasattr(values, "parts") else values, order="C"))


@dataclass
class Gpu:
    """`launches` counts the kernels with atomics, so that each has a schedule of its own."""

    device: Device
    precision: Precision
    seed: int
    launches: int = 0

    def _simulation(self, part: Part) -> OpSimulation:
        fmt = as_format(reduce(torch.promote_types, (x.dtype for x in part.inputs)))
        if fmt not in DTYPES:
            raise UnsupportedError(f"{fmt} tensors are not modelled")
        atomics = part.name.startswith(ATOMIC) and not torch.are_deterministic_algorithms_enabled()
        self.launches += atomics
        seed = rng.stream(self.seed, rng.Purpose.STEP, self.launches)
        run = OpSimulation.of(fmt, self.device, seed, atomics=atomics)
        if not part.rule.elementwise:
            run.tf32 = self.precision.tf32_cause(part) if fmt == BINARY32 else None
            run.half_accumulator = fmt == BINARY16 and accumulates_in_half(part)
        return run

    def compute(self, part: Part, given: Arguments) -> Computed:
        """`given` has the call's arguments, under the names in its schema."""
        run = self._simulation(part)
        fmt = str(run.settings.storage)
        from_source = "source" if self.device.preset else "model"
        if part.name in KERNELS:
            with contextlib.suppress(UnsupportedError), np.errstate(all="ignore"):
                outputs = KERNELS[part.name](run, given)
                values = [_tensor(outputs[slot.index]) for slot in part.slots]
                return Computed(values, (fmt, "CUDA's kernel", from_source))

        # Plain products, sums and elementwise steps never write to an input, so weights need no copy.
        only_reads = part.rule.elementwise or part.named is not None
        results = part.run(*(run.lift(x, copy=not only_reads) for x in part.inputs))
        method = "; ".join(run.methods) or STEPS
        is_the_kernel = method == CUDA_SUM and part.name in ("sum", "mean")
        return Computed([_tensor(x) for x in results], (fmt, method, from_source if is_the_kernel else "model"))
