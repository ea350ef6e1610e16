"""The flags for an operation's own options, such as --axis and --eps, and the keyword arguments that they become."""

from __future__ import annotations

import ast
from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.cli.shared import flags
from fpsim.cli.shared.inputs import OptionValues
from fpsim.compute.operations.arguments import SHARED_OPTIONS
from fpsim.compute.operations.registry import OPERATIONS
from fpsim.data.read_file import read
from fpsim.data.read_options import ReadOptions
from fpsim.errors import InputError, quoted

_VALUED = ("axis", "ddof", "eps", "stride", "padding", "dilation", "groups", "scale")

declared = flags.together(
    flags.option("--axis", metavar="N[,N]", help="The axis or axes to work along."),
    flags.option("--ddof", metavar="N", help="var, std: divide by the count less N.  [default: 0]"),
    flags.option("--eps", metavar="X", help="layer_norm, rms_norm: added under the root.  [default: 1e-5]"),
    flags.option("--stride", metavar="N[,N]", help="conv2d: the step between outputs.  [default: 1]"),
    flags.option("--padding", metavar="N[,N]", help="conv2d: zeros on each side, or same.  [default: 0]"),
    flags.option("--dilation", metavar="N[,N]", help="conv2d: the step within the kernel.  [default: 1]"),
    flags.option("--groups", metavar="N", help="conv2d: separate groups of channels.  [default: 1]"),
    flags.option("--mask", metavar="FILE", help="attention: 1 where a key takes part and 0 where it does not."),
    flags.option("--add-mask", metavar="FILE", help="attention: numbers to add to the scores."),
    flags.switch("--causal", help="attention: query i sees keys 0 to i."),
    flags.option("--scale", metavar="X", help="attention: multiplies the scores.  [default: 1/sqrt(E)]"),
    flags.switch("--no-fma", help="dot, matmul: round each product before adding it."),
    flags.repeated("--option", "KEY=VALUE", "Any option, or a keyword of your function."),
)
# A scatter's integer index cannot be read from a file, so that operation is only in Python.
LISTING = f"Operations: {', '.join(name for name in OPERATIONS if name != 'scatter_add')}."


def _value(text: str) -> Any:
    """A number, a tuple, True, False or None as Python writes them, or else the text itself."""
    try:
        return ast.literal_eval(text.capitalize() if text in ("true", "false", "none") else text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


def _mask(keep: str | None, add: str | None) -> Array:
    if keep is not None and add is not None:
        raise InputError("give --mask or --add-mask, not both")
    values = read(keep or add or "", ReadOptions(table=True)).source.values
    if keep is None:
        return values
    if not np.isin(values, (0, 1)).all():
        raise InputError(f"--mask takes only 0 and 1, and {keep} has other numbers; --add-mask adds them to the scores")
    return np.asarray(values == 1)


def options_from(given: OptionValues) -> dict[str, Any]:
    """The options that were given. The operation fills in the rest, and refuses those that are not its own."""
    options = {name: _value(given[name]) for name in _VALUED if given[name] is not None}
    if given["causal"]:
        options["causal"] = True
    if given["no_fma"]:
        options["fma"] = False
    if given["mask"] is not None or given["add_mask"] is not None:
        options["mask"] = _mask(given["mask"], given["add_mask"])
    for pair in given["option"]:
        key, equals, text = pair.partition("=")
        if not equals or not key.isidentifier():
            raise InputError(f"--option takes KEY=VALUE, such as eps=1e-6, not {quoted(pair)}")
        if key in (*SHARED_OPTIONS, "op", "seed", "seeds", "executor", "progress", "function", *options):
            raise InputError(f"--option cannot set {key}, which is given already or is fpsim's own")
        options[key] = _value(text)
    return options
