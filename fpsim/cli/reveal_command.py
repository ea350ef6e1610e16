"""`fpsim reveal`."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import click
import numpy as np

from fpsim import files, limits
from fpsim.cli.shared import flags
from fpsim.cli.shared.inputs import import_function
from fpsim.cli.shared.terminal import show
from fpsim.compute.reductions import trace
from fpsim.errors import FpsimError, InputError, UnsupportedError, first_line
from fpsim.report.formatting import paragraph
from fpsim.report.trees import tree_text
from fpsim.strict_json import SCHEMA
from fpsim.trees.revealing import reveal
from fpsim.trees.tree import TREE_FILE, Tree

_GRAPHVIZ_FILE = files.Kind("a tree in Graphviz's language", rb"digraph tree \{")

# The orders that a revealed tree is recognised as.
_CPU_ORDERS = ("sequential", "reverse", "pairwise", "simd:lanes=4", "simd:lanes=8", "simd:lanes=16", "numpy")
_KNOWN = (*_CPU_ORDERS, "cupy", "torch", "warp", "two-pass", "exact")
# How a NumPy array becomes each library's own.
_CONVERTERS = {"torch": "from_numpy", "cupy": "asarray"}


def _probed(target: str, n: int, format: str, op: str | None) -> Tree:
    function = import_function(target)
    library = target.partition(":")[0].partition(".")[0]
    convert: Callable[[Any], Any] = np.asarray
    if library in _CONVERTERS:
        convert = getattr(importlib.import_module(library), _CONVERTERS[library])

    def probe(*arrays: Any) -> Any:
        return function(*map(convert, arrays))

    probe.__name__ = target
    try:
        return reveal(probe, n, format=format, op=op)
    except FpsimError:
        raise
    except Exception as error:
        raise InputError(f"{target} fails when given one array or two: {first_line(error)}") from None


def _traced(order: str, n: int, format: Any, given: dict[str, Any]) -> Tree:
    return trace(np.ones(n, np.float32), arithmetic=format, order=order, device=given["device"], seed=given["seed"])


def _known_orders(tree: Tree, given: dict[str, Any]) -> list[str]:
    known = []
    for order in _KNOWN if tree.n <= limits.REVEAL_LEAVES else ():
        with suppress(UnsupportedError):
            known += [order] * (_traced(order, tree.n, tree.format, given) == replace(tree, op="sum"))
    return known


def _check_outputs(output: str | None, graphviz: str | None, compare: str | None) -> None:
    if output is not None:
        files.check_writable(output, TREE_FILE, filter(None, [compare]))
    if graphviz is not None:
        files.check_writable(graphviz, _GRAPHVIZ_FILE)
    if output is not None and graphviz is not None and os.path.realpath(output) == os.path.realpath(graphviz):
        raise InputError(f"--output and --graphviz both name {output}")


@flags.command("reveal")
@click.argument("target", required=False, metavar="[MODULE:FUNCTION|TREE.json]")
@flags.count("-n", limits.TREE_LEAVES, default="64", metavar="COUNT", help="The number of terms.")
@flags.option("--format", default="binary32", metavar="NAME", help="The format of the arrays that it is called with.")
@flags.option("--op", type=click.Choice(["sum", "dot"]), help="Call it with one array or two.  [default: try both]")
@flags.option("--order", metavar="ORDER", help="Draw one of fpsim's own orders instead.")
@flags.option("--compare", metavar="TREE.json|ORDER", help="Say where the tree first differs from this one.")
@flags.device
@flags.seed
@flags.option("--output", metavar="FILE", help="Save the tree as JSON, for --order and --compare.")
@flags.option("--graphviz", metavar="FILE", help="Save the tree in Graphviz's language.")
@flags.switch("--full", help="Print the whole outline, however long.")
@flags.json
def command(target: str | None, n: int, format: str, compare: str | None, as_json: bool, **given: Any) -> int:
    """Recover the tree of additions inside any sum or dot product, by probing it.

    The function is called with NumPy arrays (tensors for torch:..., CuPy arrays for cupy:...). The exit
    status is 1 if it has no fixed order, or if --compare finds a difference.

    \b
    Examples:
      fpsim reveal numpy:sum -n 64
      fpsim reveal numpy:dot -n 100 --output here.json
      fpsim reveal here.json --compare there.json
      fpsim reveal --order cupy -n 64 --compare numpy
    """
    if (target is None) == (given["order"] is None):
        raise InputError("give one thing to reveal: module:function, a saved tree, or --order")
    _check_outputs(given["output"], given["graphviz"], compare)
    if target is None:
        tree = _traced(given["order"], n, format, given)
    else:
        tree = Tree.load(target) if target.lower().endswith(".json") else _probed(target, n, format, given["op"])
    difference = None
    verdict = []
    if compare is not None:
        other = (
            Tree.load(compare) if compare.lower().endswith(".json") else _traced(compare, tree.n, tree.format, given)
        )
        difference = tree.first_difference(other)
        verdict = ["", *paragraph(f"Against {compare}: {difference or 'the two trees add alike'}.")]
    if given["output"] is not None:
        tree.save(given["output"])
    if given["graphviz"] is not None:
        files.write_text(given["graphviz"], tree.to_dot(), _GRAPHVIZ_FILE)
    known = _known_orders(tree, given)

    def document() -> dict[str, Any]:
        settings = {"target": target or given["order"], "n": tree.n, "format": tree.format.spelling, "compare": compare}
        found = {"tree": tree.to_dict(), "depth": tree.depth, "same_as": known, "difference": difference}
        return {"schema": SCHEMA, "value": None, "bits": None, "settings": settings, **found}

    show(as_json, document, lambda: "\n".join([tree_text(tree, known, given["full"]), *verdict]))
    return int(difference is not None)
