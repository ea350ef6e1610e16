"""`fpsim launch`."""

from __future__ import annotations

import math
import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from fpsim import files, limits, rng
from fpsim.cli.launch_arguments import argument_files, kernel_arguments
from fpsim.cli.shared import flags, inputs, operation_flags
from fpsim.cli.shared.terminal import progress_bar, show
from fpsim.compute.operations.registry import operation_class, prepare
from fpsim.data.generators import as_count
from fpsim.diagnosis.diagnosing import examine
from fpsim.errors import InputError, quoted, unknown
from fpsim.gpu.devices import as_device
from fpsim.gpu.machine.geometry import launch_extents
from fpsim.gpu.ptx.loading import load_kernel
from fpsim.report.kernel_runs import Comparison, KernelReport, kernel_text
from fpsim.studies.kernel_runs import KernelArgument, KernelRuns, Output, run_kernel


def _extents(flag: str, text: str) -> tuple[int, ...]:
    return tuple(as_count(f"a size in {flag}", size, limits.KERNEL_THREADS) for size in re.split("[xX,]", text))


def _defines(pairs: Sequence[str]) -> dict[str, str]:
    defines = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name.isidentifier() or name in defines:
            raise InputError(f"--define takes NAME or NAME=VALUE, once for each name, and not {quoted(pair)}")
        defines[name] = value if equals else "1"
    return defines


def _seeds(first: int, runs: str) -> range:
    count = as_count("--runs", runs, limits.RUNS)
    if not count:
        raise InputError("--runs must be at least 1")
    return range(rng.check_seed(first), rng.check_seed(first + count - 1) + 1)


def _check_output(path: str | None, sources: Sequence[str]) -> None:
    if path is not None:
        files.check_writable(path, _kind(path), sources)
        if os.path.splitext(path)[1].lower() not in (".npy", ".npz", ""):
            raise InputError(f"--output writes NumPy's .npy or .npz format, and {path} is named as something else")


def _array(name: str, arguments: Sequence[KernelArgument]) -> KernelArgument:
    arrays = {argument.name: argument for argument in arguments if argument.is_array}
    if name not in arrays:
        raise unknown("array argument", name, arrays)
    return arrays[name]


def _result(runs: KernelRuns, name: str | None, needed_by: str | None) -> Output | None:
    """The output that --result names, or else the only array that was zeros, or else the only one that changed."""
    named = [output for output in runs.outputs if output.argument.name == name]
    blank = [output for output in runs.outputs if output.argument.blank]
    changed = [output for output in runs.outputs if output.changed]
    candidates = named or blank or changed
    if len(candidates) == 1:
        return candidates[0]
    if needed_by is not None:
        names = ", ".join(output.argument.name for output in candidates or runs.outputs)
        advice = f"name one of {names} with --result" if names else "the kernel has no array"
        raise InputError(f"{needed_by} needs one output: {advice}")
    return None


def _compare(op: str, operation: Any, operands: list[KernelArgument], result: Output, options: Any) -> Comparison:
    sources = [operand.source(operand.value) for operand in operands]
    names = [operand.name for operand in operands]
    shape = prepare(operation, *sources, **options).shape
    if math.prod(shape) != result.first.size:
        raise InputError(
            f"{op}({', '.join(names)}) gives {math.prod(shape):,} value(s), and {result.argument.name} holds "
            f"{result.first.size:,}; shape the inputs, as in normal@40x256 with --axis 1 for a sum in each of 40 blocks"
        )
    with progress_bar("diagnose") as progress:
        got = result.argument.source(result.first.reshape(shape))
        return Comparison(op, names, examine(operation, sources, [got], options, progress))


def _is_archive(path: str) -> bool:
    return path.lower().endswith(".npz")


def _kind(path: str) -> files.Kind:
    return files.NPZ if _is_archive(path) else files.NPY


def _save(path: str, runs: KernelRuns, result: Output | None) -> None:
    """An archive holds every array. Not by `numpy.savez`, which has its own use for an argument named `file`."""
    with files.replacing(path, _kind(path)) as stream:
        if result is not None and not _is_archive(path):
            np.save(stream, result.numbers)
            return
        with zipfile.ZipFile(stream, "w") as archive:
            for output in runs.outputs:
                with archive.open(f"{output.argument.name}.npy", "w", force_zip64=True) as member:
                    np.save(member, output.numbers)


@flags.command("launch")
@click.argument("path", metavar="FILE")
@flags.option("--kernel", metavar="NAME", help="Which kernel, such as total or 'total<float, 4>', if FILE has several.")
@flags.option("--grid", required=True, metavar="X[xYxZ]", help="Blocks in the grid.")
@flags.option("--block", required=True, metavar="X[xYxZ]", help="Threads in a block.")
@flags.option("--shared", default="0", metavar="BYTES", help="Dynamic shared memory for each block.")
@flags.repeated("--arg", "[NAME=][TYPE:]VALUE", "One for each parameter; see above.")
@flags.repeated("--define", "NAME[=VALUE]", "A macro for the compiler.", "-D")
@flags.repeated("--include", "FOLDER", "Where else to look for headers.", "-I")
@flags.repeated("--compiler-option", "OPTION", "Passed on, such as --use_fast_math.")
@flags.device
@flags.option("--seed", type=int, default=0, metavar="N", help="Picks the schedule.")
@flags.option("--runs", default="1", metavar="N", help="Run this many seeds, from --seed upward, and show the spread.")
@flags.option(
    "--max-steps", metavar="N", help="The most basic blocks that a warp may run, past which a loop is runaway."
)
@flags.option("--output", metavar="FILE", help="Save the result as .npy, or every array as .npz.")
@flags.option("--result", metavar="NAME", help="The array to compare or save.  [default: the one of zeros]")
@flags.option("--compare", metavar="OP", help="Diagnose the result as that of an operation or a module:function.")
@flags.repeated("--input", "NAME", "OP's inputs, in order.  [default: the arrays with data]")
@operation_flags.declared
@flags.option("--data-seed", type=int, metavar="N", help="The first generated array's seed.  [default: 0]")
@flags.reading
@flags.json
def command(path: str, compare: str | None, output: str | None, as_json: bool, **given: Any) -> int:
    """Run a CUDA C++ or PTX kernel with no GPU, to see its bits, races, determinism and accuracy.

    The VALUE of an --arg is a number, a file, zeros@SHAPE, a generator@SHAPE, or null. It takes the type of its
    parameter. PTX does not say what a pointer points at, so there a TYPE such as int32 or bf16 may be needed.
    The exit status is 1 if there is a race, or if the verdict of --compare is not rounding.

    \b
    Examples:
      fpsim launch sum.cu --grid 40 --block 256 --arg x.npy --arg 10000 --arg zeros@1 --runs 100
      fpsim launch layers.cu --kernel softmax --grid 8 --block 128 --compare softmax \\
          --arg x=normal@32x100 --arg rows=32 --arg columns=100 --arg y=zeros@32x100
      fpsim launch scale.ptx --grid 4x4 --block 16x16 --arg fp16:uniform@64x64 --arg 0.5 --output y.npy
    """
    launch: dict[str, Any] = {name: _extents(f"--{name}", given[name]) for name in ("grid", "block")}
    launch_extents(launch["grid"], launch["block"])
    launch["shared"] = as_count("--shared", given["shared"], limits.PTX_VARIABLE_BYTES)
    launch["device"] = as_device(given["device"])
    settings = {"file": path, **launch, "device": str(launch["device"]), "seed": given["seed"], "compare": compare}
    if given["max_steps"] is not None:
        launch["max_steps"] = as_count("--max-steps", given["max_steps"], 2**32)
    seeds = _seeds(given["seed"], given["runs"])
    _check_output(output, [path, *argument_files(given["arg"]), *filter(None, (given["mask"], given["add_mask"]))])
    options = operation_flags.options_from(given)
    operation: Any = inputs.import_function(compare) if compare and ":" in compare else compare
    if compare is not None:
        operation_class(operation)
    elif options or given["input"]:
        raise InputError(f"{next(iter(options), '--input')} belongs to an operation, so name one with --compare")

    compiling = {"defines": _defines(given["define"]), "include": given["include"], "options": given["compiler_option"]}
    kernel = load_kernel(Path(path), given["kernel"], **compiling, device=launch["device"])
    arguments = kernel_arguments(kernel, given["arg"], given)
    if given["result"] is not None:
        _array(given["result"], arguments)
    operands = [_array(name, arguments) for name in given["input"]]
    operands = operands or [argument for argument in arguments if argument.is_array and not argument.blank]
    if compare is not None and not operands:
        raise InputError(f"no array holds data for {compare} to work on; name its inputs with --input")
    with progress_bar("launch") as progress:
        runs = run_kernel(kernel, arguments, seeds, launch, progress)

    saves_one = output is not None and not _is_archive(output)
    result = _result(runs, given["result"], "--compare" if compare else "--output as .npy" if saves_one else None)
    comparison = None if compare is None or result is None else _compare(compare, operation, operands, result, options)
    if output is not None:
        _save(output, runs, result)
    report = KernelReport(runs, {"kernel": kernel.name, **settings}, result, comparison)
    show(as_json, report.to_dict, lambda: kernel_text(report))
    return int(bool(runs.races) or (comparison is not None and comparison.diagnosis.verdict != "rounding"))
