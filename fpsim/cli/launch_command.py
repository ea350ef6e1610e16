"""`fpsim launch`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import click
import numpy as np

from fpsim import limits, rng
from fpsim.array.containers import Array
from fpsim.cli.launch_arguments import KernelArgument, argument_files, kernel_arguments
from fpsim.cli.shared import flags, inputs, operation_flags
from fpsim.cli.shared.outputs import check_output, is_archive, save_archive, save_array
from fpsim.cli.shared.terminal import progress_bar, show
from fpsim.compute.operations.registry import prepare
from fpsim.diagnosis.diagnosing import examine
from fpsim.diagnosis.findings import Diagnosis
from fpsim.errors import InputError, quoted, unknown
from fpsim.gpu.devices import as_device
from fpsim.gpu.launching import Launch, LaunchPlan
from fpsim.gpu.machine.geometry import launch_extents
from fpsim.gpu.ptx.kernel import Kernel
from fpsim.gpu.ptx.loading import load_kernel
from fpsim.gpu.ptx.running.arguments import Pointer
from fpsim.ieee.formats import format_of_dtype
from fpsim.report.launches import command_lines, leading
from fpsim.strict_json import SCHEMA, json_number, nested
from fpsim.studies.tallies import LaunchTally, Variation


@dataclass(frozen=True)
class _Output:
    """An array argument, its contents after the first launch, and how those varied over all of them."""

    argument: KernelArgument
    first: Array
    variation: Variation

    @property
    def numbers(self) -> Array:
        return self.argument.numbers(self.first)

    @cached_property
    def changed(self) -> bool:
        """Whether any launch left it other than it was given."""
        return self.variation.distinct > 1 or self.first.tobytes() != self.argument.value.tobytes()

    def _bits(self) -> Any:
        fmt = format_of_dtype(self.argument.dtype)
        return None if fmt is None else nested(self.first.view(f"u{self.first.itemsize}"), fmt.hex)

    def text(self) -> str | None:
        if not (self.changed or self.argument.blank):
            return None
        bits = self._bits() if self.first.size == 1 else None
        return leading(self.numbers) + (f"  {np.ravel(bits)[0]}" if bits else "") + "  (unchanged)" * (not self.changed)

    def to_dict(self) -> dict[str, Any]:
        value = bits = None
        if self.changed or self.argument.blank:
            bits = self._bits()
            value = self.numbers.tolist() if bits is None else nested(self.numbers)
        return {
            "name": self.argument.name,
            "dtype": self.argument.dtype,
            "shape": list(self.first.shape),
            "changed": self.changed,
            "value": value,
            "bits": bits,
            "distinct": self.variation.distinct,
            "spread": json_number(self.variation.spread),
        }


def _defines(pairs: Sequence[str]) -> dict[str, str]:
    defines = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name.isidentifier() or name in defines:
            raise InputError(f"--define takes NAME or NAME=VALUE, once for each name, and not {quoted(pair)}")
        defines[name] = value if equals else "1"
    return defines


def _array(name: str, arguments: Sequence[KernelArgument]) -> KernelArgument:
    arrays = {argument.name: argument for argument in arguments if argument.is_array}
    if name not in arrays:
        raise unknown("array argument", name, arrays)
    return arrays[name]


def _launch(
    kernel: Kernel, arguments: Sequence[KernelArgument], seeds: range, options: dict[str, Any]
) -> tuple[Launch, LaunchTally, list[_Output]]:
    """The first seed's launch, the tally of them all, and the array arguments afterwards."""
    values = [Pointer(each.value, name=each.name) if each.is_array else each.value for each in arguments]
    plan = LaunchPlan(kernel, *values, **options)
    arrays = [argument for argument in arguments if argument.is_array]
    tally = LaunchTally([Variation(argument.numbers) for argument in arrays])
    with progress_bar("launch") as progress:
        first = tally.run(plan, seeds[0])
        for done, seed in enumerate(seeds[1:], 2):
            tally.run(plan, seed)
            if progress is not None:
                progress(done / len(seeds))
    return first, tally, list(map(_Output, arrays, first.outputs, tally.variations))


def _result(outputs: list[_Output], name: str | None, needed_by: str | None) -> _Output | None:
    """The output that --result names, or else the only array that was zeros, or else the only one that changed."""
    named = [output for output in outputs if output.argument.name == name]
    blank = [output for output in outputs if output.argument.blank]
    changed = [output for output in outputs if output.changed]
    candidates = named or blank or changed
    if len(candidates) == 1:
        return candidates[0]
    if needed_by is not None:
        names = ", ".join(output.argument.name for output in candidates or outputs)
        advice = f"name one of {names} with --result" if names else "the kernel has no array"
        raise InputError(f"{needed_by} needs one output: {advice}")
    return None


def _diagnose(call: str, operation: Any, operands: list[KernelArgument], result: _Output, options: Any) -> Diagnosis:
    sources = [operand.source(operand.value) for operand in operands]
    shape = prepare(operation, *sources, **options).shape
    if math.prod(shape) != result.first.size:
        raise InputError(
            f"{call} gives {math.prod(shape):,} value(s), and {result.argument.name} holds "
            f"{result.first.size:,}; shape the inputs, as in normal@40x256 with --axis 1 for a sum in each of 40 blocks"
        )
    with progress_bar("diagnose") as progress:
        got = result.argument.source(result.first.reshape(shape))
        return examine(operation, sources, [got], options, progress)


@flags.command("launch")
@click.argument("path", metavar="FILE")
@flags.option("--kernel", metavar="NAME", help="Which kernel, such as total or 'total<float, 4>', if FILE has several.")
@flags.option("--grid", required=True, metavar="X[xYxZ]", help="Blocks in the grid.")
@flags.option("--block", required=True, metavar="X[xYxZ]", help="Threads in a block.")
@flags.count("--shared", limits.PTX_VARIABLE_BYTES, default="0", metavar="BYTES", help="Dynamic shared memory a block.")
@flags.repeated("--arg", "[NAME=][TYPE:]VALUE", "One for each parameter; see above.")
@flags.repeated("--define", "NAME[=VALUE]", "A macro for the compiler.", "-D")
@flags.repeated("--include", "FOLDER", "Where else to look for headers.", "-I")
@flags.repeated("--compiler-option", "OPTION", "Passed on, such as --use_fast_math.")
@flags.device
@flags.option("--seed", type=int, default=0, metavar="N", help="Picks the schedule.")
@flags.runs(default="1")
@flags.count("--max-steps", 2**32, help="The most basic blocks that a warp may run, past which a loop is runaway.")
@flags.option("--output", metavar="FILE", help="Save the result as .npy, or every array as .npz.")
@flags.option("--result", metavar="NAME", help="The array to compare or save.  [default: the one of zeros]")
@flags.option("--compare", metavar="OP", help="Diagnose the result as that of an operation or a module:function.")
@flags.repeated("--input", "NAME", "OP's inputs, in order.  [default: the arrays with data]")
@operation_flags.declared
@flags.option("--data-seed", type=int, metavar="N", help="The first generated array's seed.  [default: 0]")
@flags.reading
@flags.json
def command(path: str, compare: str | None, as_json: bool, **given: Any) -> int:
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
    launch: dict[str, Any] = {
        name: inputs.parse_shape(f"a size in --{name}", given[name].replace(",", "x"), limits.KERNEL_THREADS)
        for name in ("grid", "block")
    }
    launch_extents(launch["grid"], launch["block"])
    launch |= {"shared": given["shared"], "device": as_device(given["device"])}
    settings = {"file": path, **launch, "device": str(launch["device"]), "seed": given["seed"], "compare": compare}
    if given["max_steps"] is not None:
        launch["max_steps"] = given["max_steps"]
    seeds = range(rng.check_seed(given["seed"]), rng.check_seed(given["seed"] + given["runs"] - 1) + 1)
    check_output(given, [path, *argument_files(given["arg"])], (".npy", ".npz"))
    options = operation_flags.options_from(given)
    if compare is not None:
        operation = inputs.operation_named(compare)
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
    first, tally, outputs = _launch(kernel, arguments, seeds, launch)

    saved = given["output"]
    saves_one = saved is not None and not is_archive(saved)
    result = _result(outputs, given["result"], "--compare" if compare else "--output as .npy" if saves_one else None)
    call = f"{compare}({', '.join(operand.name for operand in operands)})"
    diagnosis = _diagnose(call, operation, operands, result, options) if compare and result else None
    if saves_one and result:
        save_array(saved, result.numbers)
    elif saved is not None:
        save_archive(saved, {output.argument.name: output.numbers for output in outputs})
    settings = {"kernel": kernel.name, **settings, "result": result and result.argument.name, "engine": first.engine}

    def document() -> dict[str, Any]:
        listed = {output.argument.name: output.to_dict() for output in outputs}
        return {
            "schema": SCHEMA,
            **{key: result and listed[result.argument.name][key] for key in ("value", "bits")},
            "settings": settings,
            "arguments": [{"name": each.name, "dtype": each.dtype, "origin": each.origin} for each in arguments],
            "outputs": list(listed.values()),
            **tally.to_dict(),
            "seeds": list(tally.groups.values()),
            "races": [{"seed": seed, **asdict(race)} for seed, race in tally.races.values()],
            "approximate": [instruction._asdict() for instruction in tally.approximate],
            "notes": tally.notes,
            "stats": first.stats.to_dict(),
            "diagnosis": diagnosis and diagnosis.to_dict(),
        }

    def text() -> str:
        written = {output.argument.name: output.text() for output in outputs}
        lines = command_lines(settings, {each.name: str(each) for each in arguments}, written, tally, first.stats)
        if diagnosis and result:
            lines += ["", f"{result.argument.name} against {call}", str(diagnosis)]
        return "\n".join([*lines, "", "No GPU ran here: these figures are predictions."])

    show(as_json, document, text)
    return int(bool(tally.races) or (diagnosis is not None and diagnosis.verdict != "rounding"))
