"""What an order may change about scatter_add, which is out[index[i]] += values[i].

Any order can scatter, by taking each bin as a sum of its own. A `ScatterOrder` may name another order to do it, scatter
everything in one launch, or let bins of different lengths share a launch. gpu.py has an example of each.
"""

from __future__ import annotations

from dataclasses import dataclass

from fpsim.array.adders.base import Adder
from fpsim.array.containers import Array
from fpsim.gpu.devices import Device
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.orders.base import Context, Order


@dataclass(frozen=True)
class ScatterOrder(Order):
    def for_scatter(self) -> Order:
        """The order that takes this one's place in a scatter."""
        return self

    def scatter(self, rows: Array, index: Array, out: Array, adder: Adder, context: Context) -> Array | None:
        """`out` after out[index[i]] += rows[i]. None means that each bin is a sum of its own."""
        return None

    def padded_length(self, n: int, device: Device) -> int:
        """A length that n terms can be padded to with the adder's zeros, changing nothing, so that bins share a run."""
        return n

    def for_bins(self, n: int, arithmetic: Arithmetic) -> Order:
        """An order with less work, and the same bits for n terms that start from +0."""
        return self
