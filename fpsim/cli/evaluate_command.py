"""`fpsim evaluate`."""

from __future__ import annotations

from typing import Any

import click

from fpsim.cli.shared import flags, inputs, operation_flags
from fpsim.cli.shared.simulating import simulate
from fpsim.cli.shared.typed_numbers import gathered
from fpsim.errors import InputError


@flags.command("evaluate", epilog=operation_flags.LISTING)
@click.argument("op")
@click.argument("paths", nargs=-1, metavar="[FILE]...")
@flags.orders
@operation_flags.declared
@flags.option("--output", metavar="FILE", help="Save the result as .npy.")
@flags.formats
@flags.generated
@flags.repeated("--shape", "AxB", "Generate an input of this shape; repeat for each input.")
@flags.reading
@flags.workers
@flags.plot
@flags.json
def command(op: str, paths: tuple[str, ...], **given: Any) -> None:
    """Simulate softmax, layer norm, attention or your own function, and see the error.

    OP is an operation (listed at the end) or your own module:function, with a FILE or a --shape for each input.
    Numbers may be typed in place of a FILE. The result is compared with a high-precision one, which mpmath confirms
    on a sample.

    \b
    Examples:
      fpsim evaluate softmax --shape 64x1000 --format bf16
      fpsim evaluate softmax 10 0 -10
      fpsim evaluate var --shape 10000 --ddof 1 --order sequential --order pairwise
      fpsim evaluate layer_norm x.npy weight.npy bias.npy --storage bf16 --result-format bf16
      fpsim evaluate attention q.npy k.npy v.npy --causal --order tensor-core --storage fp16
      fpsim evaluate mymodel:gelu x.npy --format fp16
    """
    operation = inputs.operation_named(op)
    if not paths and not given["shape"]:
        raise InputError("give a file for each input, or a --shape for each, such as --shape 64x768")
    shapes = [inputs.parse_shape("a size in --shape", text) for text in given["shape"]]
    simulate(operation, gathered(paths), shapes, given, operation_flags.options_from(given))
