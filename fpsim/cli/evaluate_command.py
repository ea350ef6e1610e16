"""`fpsim evaluate`."""

from __future__ import annotations

from typing import Any

import click
import numpy as np

from fpsim import limits
from fpsim.cli.shared import flags, inputs, operation_flags
from fpsim.cli.shared.help_sections import Command
from fpsim.cli.shared.simulating import check_flags, check_output, check_sizes, run_study, save_output
from fpsim.cli.shared.terminal import show
from fpsim.compute.evaluation import evaluate
from fpsim.compute.operations.registry import OPERATIONS, operation_class
from fpsim.data.generators import as_count
from fpsim.errors import InputError
from fpsim.report.formatting import extents
from fpsim.report.pictures.plotting import plot
from fpsim.report.results.single_value import reduction_text


def _generated(shapes: tuple[str, ...], given: inputs.OptionValues) -> tuple[list[Any], str]:
    inputs.refuse_reading_flags(given)
    if not shapes:
        raise InputError("give a file for each input, or a --shape for each, such as --shape 64x768")
    sizes = [
        tuple(as_count("a size in --shape", n, limits.ELEMENTS) for n in text.lower().split("x")) for text in shapes
    ]
    arrays = [inputs.generated(given, shape, offset) for offset, shape in enumerate(sizes)]
    origin = f"generated as {arrays[0].data} (data seed {arrays[0].seed})"
    return arrays, f"{', '.join(map(extents, sizes))} values {origin}"


def _read(paths: tuple[str, ...], given: inputs.OptionValues, table: bool) -> tuple[list[Any], str]:
    inputs.refuse_unused(given, ("data", "data_seed", "shape"), "is for generated data, and files are given")
    loaded = inputs.read_files(paths, given, table=table)
    names = (f"{inputs.describe(p, x)} ({extents(x.source.values.shape)})" for p, x in zip(paths, loaded, strict=True))
    return [x.source for x in loaded], ", ".join(names)


@click.command(
    "evaluate", cls=Command, epilog=f"Operations: {', '.join(name for name in OPERATIONS if name != 'scatter_add')}."
)
@click.argument("op")
@click.argument("paths", nargs=-1, metavar="[FILE]...")
@flags.orders
@operation_flags.flags_for_options
@flags.option("--output", metavar="FILE", help="Save the result as .npy.")
@flags.formats
@flags.generated
@flags.option("--shape", multiple=True, metavar="AxB", help="Generate an input of this shape; repeat for each input.")
@flags.reading
@flags.workers
@flags.plot
@flags.json
def command(op: str, paths: tuple[str, ...], output: str | None, as_json: bool, **given: Any) -> None:
    """Simulate softmax, layer norm, attention or your own function, and see the error.

    OP is an operation (listed at the end) or your own module:function, with a FILE or a --shape for each input.
    The result is compared with a high-precision one, which mpmath confirms on a sample.

    \b
    Examples:
      fpsim evaluate softmax --shape 64x1000 --format bf16
      fpsim evaluate var --shape 10000 --ddof 1 --order sequential --order pairwise
      fpsim evaluate layer_norm x.npy weight.npy bias.npy --storage bf16 --result-format bf16
      fpsim evaluate attention q.npy k.npy v.npy --causal --order tensor-core --storage fp16
      fpsim evaluate mymodel:gelu x.npy --format fp16
    """
    check_flags(given)
    check_output(output, paths, given, "result")
    operation: Any = inputs.import_function(op) if ":" in op else op
    kind = operation_class(operation)
    options = operation_flags.options_from(given)
    if paths:
        arrays, description = _read(paths, given, table=kind.takes_matrices or "axis" in options or ":" in op)
    else:
        arrays, description = _generated(given["shape"], given)
    check_sizes(operation, arrays, given, as_json, **options)
    study = run_study(evaluate, arrays, description, given, None, (operation,), **options)
    save_output(output, study.results[0])
    if given["plot"] is not None:
        spread = study.ensembles[0] is not None and np.ndim(study.results[0].value) == 0
        plot(study.ensembles if spread else study.results, given["plot"])
    show(as_json, study.to_dict, lambda: reduction_text(study))
