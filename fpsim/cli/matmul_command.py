"""`fpsim matmul`."""

from __future__ import annotations

from typing import Any

import click

from fpsim.cli.shared import flags, inputs
from fpsim.cli.shared.simulating import simulate
from fpsim.cli.shared.typed_numbers import gathered
from fpsim.errors import InputError, quoted


@flags.command("matmul")
@click.argument("paths", nargs=-1, metavar="[A B]")
@flags.orders
@flags.switch("--no-fma", help="Round each product before adding it.")
@flags.option("--output", metavar="FILE", help="Save the product as .npy.")
@flags.formats
@flags.generated
@flags.option("--shape", metavar="MxKxN", help="The generated matrices' sizes.  [default: 64x256x64]")
@flags.reading
@flags.workers
@flags.plot
@flags.json
def command(paths: tuple[str, ...], no_fma: bool, **given: Any) -> None:
    """Multiply matrices as a loop, a GPU kernel or a tensor core does, and see the error.

    The product is compared with the exact one, and with real NumPy and CuPy. With no files A and B, the matrices are
    generated.

    \b
    Examples:
      fpsim matmul --shape 64x256x64 --order tiled --order split-k --order tensor-core
      fpsim matmul --order tensor-core --storage fp16 --device v100 --device a100 --device h100
      fpsim matmul --order tensor-core --storage mxfp4 --device b200
      fpsim matmul --order split-k --runs 20
      fpsim matmul --shape 1x2048x64 --order sequential --order sliced:slices=4 --order gemv:lanes=16,run=64
      fpsim matmul A.npy B.npy --order tensor-core --output C.npy
    """
    if len(matrices := gathered(paths)) not in (0, 2):
        raise InputError(f"matmul takes two files, or none to generate its input, and got {len(matrices)}")
    sizes = inputs.parse_shape("a size in --shape", "64x256x64" if given["shape"] is None else given["shape"])
    if len(sizes) != 3:
        raise InputError(f"--shape is MxKxN, such as 64x256x64, not {quoted(given['shape'])}")
    simulate("matmul", matrices, [sizes[:2], sizes[1:]], given, {"fma": not no_fma})
