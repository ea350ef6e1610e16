"""Every order by name, and how the text of its options, as in "simd:lanes=4", becomes its fields."""

from __future__ import annotations

import os
from dataclasses import Field, fields
from typing import Any

from fpsim.errors import InputError, quoted, unknown
from fpsim.options import parse_options
from fpsim.orders import accurate, cpu, gpu
from fpsim.orders.base import Order
from fpsim.orders.binned import Binned
from fpsim.orders.libraries.all_reduce import Gloo, Nccl
from fpsim.orders.libraries.aten.order import TorchOrder
from fpsim.orders.libraries.cupy_sum import CuPySum
from fpsim.orders.libraries.numpy_sum import NumPySum
from fpsim.orders.libraries.torch_cpu import TorchCpu
from fpsim.orders.products.shared_sums import Gemv, Sliced
from fpsim.orders.products.tensor_core import TensorCoreOrder
from fpsim.orders.products.tiled import SplitK, Tiled
from fpsim.orders.saved_tree import SavedTree
from fpsim.trees.tree import Tree

_CLASSES: tuple[type[Order], ...] = (
    *(cpu.Sequential, cpu.Reverse, cpu.Sorted, cpu.Pairwise, cpu.Shuffle, cpu.Simd),
    *(gpu.Random, gpu.WarpOrder, gpu.Atomic, gpu.Block, gpu.TwoPass, gpu.GridStride),
    *(NumPySum, CuPySum, TorchOrder, TorchCpu, Gloo, Nccl),
    *(accurate.Kahan, accurate.Neumaier, accurate.FabSum, Binned, accurate.ExactSum),
    *(Tiled, SplitK, Sliced, Gemv, TensorCoreOrder),
)
ORDERS = {cls.name: cls for cls in _CLASSES}


def options_of(cls: type[Order]) -> dict[str, Field[Any]]:
    """An order's options by name. A field ends in an underscore where a method has the option's name."""
    return {f.name.removesuffix("_"): f for f in fields(cls) if "allowed" in f.metadata}


def _option_value(order: str, key: str, option: Field[Any], text: str) -> Any:
    allowed = option.metadata["allowed"]
    wanted = "some text"
    if isinstance(option.default, bool):
        if text in ("true", "false"):
            return text == "true"
        wanted = "true or false"
    elif not option.default and text == option.metadata["unset"]:
        return option.default
    elif isinstance(allowed, range):
        if text.isascii() and text.isdigit() and len(text) < 20 and int(text) in allowed:
            return int(text)
        kind = "a whole number" if allowed.step == 1 else f"a multiple of {allowed.step}"
        wanted = f"{kind} from {allowed[0]:,} to {allowed[-1]:,}"
    elif text and (allowed is None or text in allowed):
        return text
    elif allowed is not None:
        wanted = " or ".join(allowed)
    raise InputError(f"order {order}: {key} must be {wanted}, not {quoted(text)}")


def _names_function(spec: str) -> bool:
    module, _, name = spec.partition(":")
    return name.isidentifier() and module.strip().lower().replace("_", "-") not in ORDERS


def as_order(spec: Any) -> Order:
    """The order that a string, a Tree or the path of a saved tree stands for."""
    if isinstance(spec, Order):
        return spec
    if isinstance(spec, Tree):
        return SavedTree(spec)
    if isinstance(spec, os.PathLike) or (isinstance(spec, str) and spec.lower().endswith(".json")):
        return SavedTree(Tree.load(spec), text=os.fspath(spec))
    if callable(spec) or (isinstance(spec, str) and _names_function(spec)):
        raise InputError("only a sweep takes a function as an order; give it to evaluate, or to reveal for its tree")
    if not isinstance(spec, str):
        raise InputError(f"an order is a name such as 'pairwise', or a Tree, not {quoted(spec)}")
    name = spec.partition(":")[0]
    cls = ORDERS.get(name.strip().lower().replace("_", "-"))
    if cls is None:
        raise unknown("order", name, ORDERS)
    options = options_of(cls)
    texts = parse_options(spec.lower(), f"order {cls.name}", options)
    given = {options[key].name: _option_value(cls.name, key, options[key], text) for key, text in texts.items()}
    listed = ",".join(f"{key}={text}" for key, text in texts.items())
    order = cls(**given, text=f"{cls.name}:{listed}" if listed else cls.name)
    return order.chosen() if isinstance(order, accurate.FabSum) else order
