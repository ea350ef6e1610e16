"""`fpsim diagnose`."""

from __future__ import annotations

import os
import re
from typing import Any

import click

from fpsim.cli.shared import flags, inputs, operation_flags
from fpsim.cli.shared.terminal import progress_bar, show
from fpsim.cli.shared.typed_numbers import gathered
from fpsim.compute.operations.registry import result_shape
from fpsim.data.number_spellings import plain_number, tidy
from fpsim.data.read_file import read
from fpsim.data.read_options import ReadOptions
from fpsim.diagnosis.diagnosing import examine
from fpsim.diagnosis.observations import with_shown_format
from fpsim.errors import InputError, quoted
from fpsim.report.diagnoses import diagnosis_text


def _typed(text: str, decimal: str | None) -> str | None:
    """The number in a --got that is no file. `tensor(1.5)` and `np.float32(1.5)` count."""
    if text == "-" or os.path.exists(text):
        return None
    cell = tidy(text.partition("(")[2].rstrip(")").split(", ")[0] if text.endswith(")") else text)
    literal = plain_number(cell, "," if decimal == "comma" else ".") if decimal or "," not in cell else None
    if literal is None:
        hint = "; for a decimal comma, add --decimal comma" if "," in cell else ""
        raise InputError(f"--got {quoted(text, 80)} is neither a number nor a file{hint}")
    return literal


@flags.command("diagnose", epilog=operation_flags.LISTING)
@click.argument("op")
@click.argument("paths", nargs=-1, metavar="FILE...")
@flags.option("--got", multiple=True, required=True, metavar="NUMBER|FILE", help="A result to judge; repeat for more.")
@flags.repeated("--got-key", "NAME", "The array to take from each --got file.")
@flags.option("--got-skip-rows", type=click.IntRange(0), metavar="N", help="As --skip-rows, for each --got file.")
@operation_flags.declared
@flags.formats
@flags.reading
@flags.json
def command(op: str, paths: tuple[str, ...], got: tuple[str, ...], as_json: bool, **given: Any) -> int:
    """Say whether a result that disagrees is a bug or rounding, why, and what to do.

    OP is an operation or your own module:function, with a FILE or typed numbers for each input.
    The verdict is rounding, lower-precision, not-rounding or undecided. The exit status is 0 only for
    rounding. A typed number stands for every value that would print as those digits.

    \b
    Examples:
      fpsim diagnose sum x.npy --got 63.11888 --got 63.11896
      fpsim diagnose sum 1e8 1 -1e8 --got 0
      fpsim diagnose matmul A.npy B.npy --got C.npy
      fpsim diagnose layer_norm x.npy weight.npy bias.npy --eps 1e-6 --got y.npy
      fpsim diagnose matmul m.npz m.npz --key a --key b --got m.npz --got-key c
    """
    operation = inputs.operation_named(op)
    options = operation_flags.options_from(given)
    if not paths:
        raise InputError(f"give a file for each input of {op}")
    keys = iter(given["got_key"])
    typed = [_typed(text, given["decimal"]) for text in got]
    files = inputs.read_operands(operation, gathered(paths), given, options.get("axis"))
    sources = [with_shown_format(loaded.source) for loaded in files]
    shared = {"delimiter": given["delimiter"], "decimal": given["decimal"], "skip_rows": given["got_skip_rows"]}
    # A text is read in the result's shape. That of a user's function is not known yet.
    shape = result_shape(operation, *(source.values.shape for source in sources), **options)
    shared |= {"table": shape is None or len(shape) > 1, "vector": shape is None}
    try:
        results = [
            number or read(text, ReadOptions(key=next(keys, None), raw=_raw_result(text, given), **shared)).source
            for text, number in zip(got, typed, strict=True)
        ]
    except InputError as error:
        raise InputError(re.sub(r"(?<=with --)(?=key|skip-rows)", "got-", str(error))) from None
    plain = (
        given["format"] is None
        and given["rounding"] == "nearest-even"
        and not (given["flush_subnormals"] or given["saturate"])
    )
    options["arithmetic"] = None if plain else inputs.arithmetic_from(given, sources)
    options |= {name: given[name] for name in ("storage", "result_format")}
    with progress_bar("diagnose") as progress:
        diagnosis = examine(operation, sources, results if results[1:] else results[0], options, progress)
    show(as_json, diagnosis.to_dict, lambda: diagnosis_text(diagnosis))
    return int(diagnosis.verdict != "rounding")


def _raw_result(path: str, given: inputs.OptionValues) -> str | None:
    """A result in a bare binary file has the result's format, or else the raw inputs'."""
    if not path.lower().endswith((".bin", ".raw")):
        return None
    return str(given["result_format"] or next(iter(given["raw"]), "binary32").partition("@")[0])
