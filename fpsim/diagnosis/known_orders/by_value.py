"""Orders that sort or group their terms by value. They err far more than any usual order, so only bits show them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fpsim.array.adders.base import Adder, Terms
from fpsim.array.adders.calculator import values_of
from fpsim.array.containers import Array
from fpsim.orders.base import Context, TreeOrder

_SORT_KEYS = {
    "sequential over ascending values": lambda values: values,
    "sequential over descending values": lambda values: -values,
    "sequential, largest magnitude first": lambda values: -np.abs(values),
    "sequential, positive terms first": lambda values: values <= 0,
    "sequential, negative terms first": lambda values: values >= 0,
}
_APART = "one loop for the positive terms and one for the negative"


@dataclass(frozen=True)
class ByValue(TreeOrder):
    """The order that its `text` describes."""

    name, family = "by-value", "cpu"
    holds_all_terms = True

    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        items = adder.round_products(terms)
        values = values_of(items)
        if self.text == _APART:
            zero = adder.zeros(())
            return adder.add(
                adder.fold(np.where(values > 0, items, zero)), adder.fold(np.where(values > 0, zero, items))
            )
        ranks = np.argsort(_SORT_KEYS[self.text](values), axis=0, kind="stable")
        return adder.fold(np.take_along_axis(items, ranks, axis=0))


BY_VALUE = tuple(ByValue(text=text) for text in (*_SORT_KEYS, _APART))
