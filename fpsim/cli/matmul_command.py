"""`fpsim matmul`."""

from __future__ import annotations

from typing import Any

import click

from fpsim import limits
from fpsim.cli.shared import flags, inputs
from fpsim.cli.shared.help_sections import Command
from fpsim.cli.shared.simulating import check_flags, check_output, check_sizes, run_study, save_output
from fpsim.cli.shared.terminal import show
from fpsim.compute.reductions import matmul
from fpsim.data.generators import as_count
from fpsim.errors import InputError, quoted
from fpsim.report.pictures.plotting import plot
from fpsim.report.results.many_values import array_study_text


def _generated(given: inputs.OptionValues) -> tuple[list[Any], str]:
    inputs.refuse_reading_flags(given)
    sizes = ("64x256x64" if given["shape"] is None else given["shape"]).lower().split("x")
    if len(sizes) != 3:
        raise InputError(f"--shape is MxKxN, such as 64x256x64, not {quoted(given['shape'])}")
    rows, depth, columns = (as_count("a size in --shape", size, limits.ELEMENTS) for size in sizes)
    a, b = inputs.generated(given, (rows, depth)), inputs.generated(given, (depth, columns), offset=1)
    return [a, b], f"{rows:,} x {depth:,} by {depth:,} x {columns:,}, generated as {a.data} (data seed {a.seed})"


@click.command("matmul", cls=Command)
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
def command(paths: tuple[str, ...], no_fma: bool, output: str | None, as_json: bool, **given: Any) -> None:
    """Multiply matrices as a loop, a GPU kernel or a tensor core does, and see the error.

    The product is compared with the exact one, and with real NumPy and CuPy. With no files A and B, the matrices are
    generated.

    \b
    Examples:
      fpsim matmul --shape 64x256x64 --order tiled --order split-k --order tensor-core
      fpsim matmul --order tensor-core --storage fp16 --device v100 --device a100 --device h100
      fpsim matmul --order tensor-core --storage mxfp4 --device b200
      fpsim matmul --order split-k --runs 20
      fpsim matmul A.npy B.npy --order tensor-core --output C.npy
    """
    check_flags(given)
    check_output(output, paths, given, "product")
    if len(paths) not in (0, 2):
        raise InputError(f"matmul takes two files, or none to generate its input, and got {len(paths)}")
    if paths:
        inputs.refuse_unused(given, ("data", "data_seed", "shape"), "is for generated data, and files are given")
        loaded = inputs.read_files(paths, given, table=True)
        matrices: list[Any] = [each.source for each in loaded]
        description = " by ".join(
            f"{inputs.describe(p, each)} {each.source.values.shape}" for p, each in zip(paths, loaded, strict=True)
        )
    else:
        matrices, description = _generated(given)
    check_sizes("matmul", matrices, given, as_json)
    study = run_study(matmul, matrices, description, given, None, fma=not no_fma)
    save_output(output, study.results[0])
    if given["plot"] is not None:
        plot(study.results, given["plot"])
    show(as_json, study.to_dict, lambda: array_study_text(f"product of {description}", study, "u|A||B|"))
