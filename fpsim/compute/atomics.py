"""Who adds to the total in a GPU sum that ends in atomic additions: each warp, each block or each thread."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fpsim.compute.operations.base import Operation
from fpsim.compute.operations.summation import Summation
from fpsim.orders import gpu


@dataclass(frozen=True)
class Atomics:
    """Each `unit`, which is "warp", "block" or "thread", makes one atomic addition. `n` is the number of terms."""

    unit: str
    n: int
    warp_size: int
    threads: int
    blocks: int

    def warp_of(self, term: Any) -> Any:
        """The warp that reads a term, or each of an array of them, numbered as a Schedule does."""
        per_block = -(-self.threads // self.warp_size)
        return term // self.threads % self.blocks * per_block + term % self.threads // self.warp_size

    def owner_of(self, term: Any) -> Any:
        """The unit that carries a term to the total."""
        if self.unit == "block":
            return term // self.threads % self.blocks
        return self.warp_of(term) if self.unit == "warp" else term

    @property
    def count(self) -> int:
        """How many units hold a term."""
        return int(self.owner_of(min(self.n, self.blocks * self.threads) - 1)) + 1


def atomics_of(operation: Operation) -> Atomics | None:
    """None unless the operation is a single sum of some terms, in an order that ends in atomic additions."""
    order = operation.settings.order
    if not isinstance(operation, Summation) or operation.shape or not operation.n:
        return None
    if not isinstance(order, gpu.AtomicOrder) or (isinstance(order, gpu.GridStride) and order.deterministic):
        return None
    unit = "block" if isinstance(order, gpu.Block | gpu.GridStride) else "warp"
    unit = "thread" if isinstance(order, gpu.Atomic) else unit
    return Atomics(unit, operation.n, operation.task.device.warp_size, order.threads, order.grid(operation.n))
