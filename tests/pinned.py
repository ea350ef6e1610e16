"""The released surface and the seeded bits, as data. Run as a module, it pins new entries and changes no old one."""

import contextlib
import dataclasses
import hashlib
import inspect
import io
import json
import tempfile
from pathlib import Path

import numpy as np

import fpsim
from fpsim import Arithmetic
from fpsim.cli.main import COMMANDS, run
from fpsim.cli.main import fpsim as group
from fpsim.data.generators import GENERATORS, synthetic_temperatures
from fpsim.gpu.devices import DEVICES
from fpsim.gpu.python.warp import Warp
from fpsim.ieee.blocks import BLOCK_FORMATS
from fpsim.orders.registry import ORDERS, options_of
from tests.gpu import kernels
from tests.oracles import MODES

SAMPLES = Path(__file__).parent / "samples"
JSON_COMMANDS = (
    "explain 0.1+0.2 --format fp16 --format fp32",
    "reduce -n 100 --order random --order warp --why",
    "matmul --shape 2x3x2 --runs 2",
    "evaluate softmax x.txt",
    "diagnose sum x.txt --got 16777216",
    "reveal numpy:sum -n 4",
    "launch "
    + str(Path(fpsim.__file__).parent / "backends/samples/layers.ptx").replace(" ", "\0")
    + " --kernel softmax --grid 1 --block 32 --arg normal@8 --arg 1 --arg 8 --arg zeros@8",
    "sweep -n 10",
    "train --steps 1",
    "verify --replay " + str(SAMPLES.parent / "recordings" / "numpy-1.26.json").replace(" ", "\0"),
    "list",
)


def _parameters(name, function):
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        default = "" if p.default is p.empty else f"={p.default!r}"
        yield f"{name}({p.name}{default})" + (" keyword" if p.kind == p.KEYWORD_ONLY else f" at {position}")


def _members(name, cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for member in sorted({*vars(cls), *fields}):
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isfunction(vars(cls).get(member)):
                yield from _parameters(f"{name}.{member}", getattr(cls, member))


def _keys(path, document):
    if isinstance(document, dict):
        for key, value in document.items():
            yield f"{path}.{key}"
            if not (key == "results" and "." not in path):
                yield from _keys(f"{path}.{key}", value)
    elif isinstance(document, list):
        for item in document:
            yield from _keys(f"{path}[]", item)


def surface():
    """One line for each public name, parameter, flag, order option and JSON key."""
    entries = set(_members("w", Warp))
    for module in (fpsim, fpsim.ieee, fpsim.array, fpsim.testing):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            entries.add(name)
            if inspect.isfunction(value) or short in ("Format", "Arithmetic", "Device", "TensorCore"):
                entries.update(_parameters(name, value))
            if inspect.isclass(value) and module is fpsim and short != "Flags":
                entries.update(_members(name, value))
    for command in COMMANDS:
        entries.update(
            f"{command} {flag}" for p in group.get_command(None, command).params for flag in p.opts if flag[0] == "-"
        )
    for name, cls in ORDERS.items():
        entries.update([f"order {name}", *(f"order {name}:{key}={o.default}" for key, o in options_of(cls).items())])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("x.txt").write_text("16777216\n" + "1\n" * 99)
        for line in JSON_COMMANDS:
            with contextlib.redirect_stdout(io.StringIO()) as out:
                run([*(word.replace("\0", " ") for word in line.split()), "--json"])
            entries.update(_keys(f"json {line.split()[0]}", json.loads(out.getvalue())))
    return dict.fromkeys(sorted(entries), True)


def _digest(*arrays):
    return hashlib.sha256(b"".join(np.asarray(a, dtype="<f8").tobytes() for a in arrays)).hexdigest()[:16]


def golden():
    """The bits of every order, mode, device and generator under fixed seeds."""
    x, a, b = (
        fpsim.generate("cancelling", 20_011),
        fpsim.generate("normal", (9, 70)),
        fpsim.generate("normal", (70, 5), seed=1),
    )
    bits = {f"generate {name}": _digest(fpsim.generate(name, 1001, format="binary64", seed=3)) for name in GENERATORS}
    for order, cls in ORDERS.items():
        for mode in ("nearest-even", "stochastic")[: 1 + (order != "tensor-core")]:
            options = {"order": order, "arithmetic": Arithmetic("binary32", mode), "seed": 3}
            if cls.family != "matmul":
                bits[f"reduce {order} {mode}"] = hex(fpsim.reduce(x, **options).bits)
            if order not in ("cupy", "torch", "torch-cpu", "gloo", "nccl"):
                bits[f"matmul {order} {mode}"] = _digest(fpsim.matmul(a, b, 0.1, **options).value)
    for mode in MODES:
        narrow = Arithmetic("bfloat16", mode)
        bits[f"quantize {mode}"] = _digest(fpsim.quantize(x, arithmetic=narrow, seed=3))
        mean = fpsim.reduce(a, axis=1, op="mean", arithmetic=narrow, storage="binary32", result_format="e5m2", seed=3)
        array = fpsim.asarray(a, arithmetic=narrow, seed=3)
        bits[f"mean and asarray {mode}"] = _digest(mean.value, (np.sqrt(abs(array * 0.3 - 1)) / array + array) @ b)
    for fmt in BLOCK_FORMATS.values():
        bits[f"quantize {fmt}"] = _digest(*(fpsim.quantize(x, arithmetic=str(each)) for each in fmt.under_each_rule()))
        unit = {"order": "tensor-core", "device": "b200"} if not fmt.integers else {}
        bits[f"matmul in {fmt}"] = _digest(fpsim.matmul(a * a * a, b * b * b, 0.1, storage=fmt.name, **unit).value)
    deep = fpsim.generate("normal", (9, 403)), fpsim.generate("normal", (403, 5), seed=1)
    for options in ("splits=3", "splits=3,merge=partials", "splits=3,merge=running,tile_depth=32"):
        for storage in ("bfloat16", "e4m3"):
            split = fpsim.matmul(*deep, 0.1, order=f"tensor-core:{options}", storage=storage, result_format="binary16")
            bits[f"matmul tensor-core:{options} {storage}"] = _digest(split.value)
    long = np.tile(x, 40)
    for device in DEVICES:
        runs = [fpsim.reduce(long, order=order, device=device, seed=3) for order in ("random", "block")]
        bits[f"schedule {device}"] = _digest(*(r.value for r in runs), *(r.schedule.warp_order for r in runs))
    for device, storage in ((name, core.storage) for name, each in DEVICES.items() for core in each.tensor_cores):
        product = fpsim.matmul(a, b, 0.1, storage=storage, order="tensor-core", device=device)
        bits[f"tensor-core {device} {storage}"] = _digest(product.value)
    for fmt in ("e4m3fnuz", "e5m2fnuz"):
        bits[f"quantize {fmt}"] = _digest(fpsim.quantize(a / 100, arithmetic=Arithmetic(fmt, "stochastic"), seed=3))
    for order in ("torch-cpu:threads=6", "grid-stride:blocks=40", "grid-stride:blocks=40,deterministic=true"):
        bits[f"reduce {order}"] = hex(fpsim.reduce(long, order=order, seed=3).bits)
    for order in ("torch-cpu", "gloo", "nccl", "nccl:algorithm=tree"):
        bits[f"reduce {order} along axis 0"] = _digest(fpsim.reduce(a, axis=0, order=order).value)
    bits["scatter_add atomic"] = _digest(
        fpsim.scatter_add(x, np.arange(len(x)) % 7, size=7, order="atomic", seed=3).value
    )
    for kernel in (kernels.histogram, kernels.in_place, kernels.counting_loop):
        options = {"grid": 5, "block": 100, "arithmetic": Arithmetic("binary32", "stochastic"), "seed": 3}
        bits[f"launch {kernel.__name__}"] = _digest(*fpsim.launch(kernel, a.ravel(), np.zeros(4), **options).outputs)
    bits["train"] = _digest(synthetic_temperatures(1461), fpsim.train(seed=(1, 2), steps=10).weights)
    return bits


def pinned(name):
    return json.loads((SAMPLES / f"{name}.json").read_text())


if __name__ == "__main__":
    for current in (surface, golden):
        path = SAMPLES / f"{current.__name__}.json"
        old = pinned(current.__name__) if path.exists() else {}
        path.write_text(json.dumps(current() | old, indent=0) + "\n")
