"""The names that the manual shows, and the seeded bits. Run as a module, it pins new entries and changes no old one.

Entries that need PyTorch, Triton or JAX are made in `pinned_extras.py`.
"""

import contextlib
import dataclasses
import hashlib
import importlib.util
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

import numpy as np

import fpsim
from fpsim import Arithmetic
from fpsim.cli.main import COMMANDS, run
from fpsim.cli.main import fpsim as group
from fpsim.compute.operations.registry import OPERATIONS
from fpsim.data.generators import GENERATORS, synthetic_temperatures
from fpsim.diagnosis.findings import Finding, Tolerance
from fpsim.gpu.devices import DEVICES
from fpsim.gpu.ptx.kernel import Approximation, Argument
from fpsim.gpu.python.warp import Warp
from fpsim.gpu.scheduler_presets import SCHEDULERS
from fpsim.ieee.blocks import BLOCK_FORMATS
from fpsim.ieee.formats import FORMATS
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
    + str(Path(fpsim.__file__).parent / "verify/samples/layers.ptx").replace(" ", "\0")
    + " --kernel softmax --grid 1 --block 32 --arg normal@8 --arg 1 --arg 8 --arg zeros@8",
    "sweep -n 10",
    "train --steps 1",
    "verify --replay " + str(SAMPLES.parent / "recordings" / "numpy-1.26.json").replace(" ", "\0"),
    "list",
)
# Private members that share their name with something that the manual shows.
NAMESAKES = ("fpsim.Kernel.function", "fpsim.Kernel.module")
# Types that have no public name, by the way that a user reaches them.
REACHED = {
    "fpsim.Diagnosis.findings[]": Finding,
    "fpsim.Diagnosis.tolerance": Tolerance,
    "fpsim.Kernel.arguments[]": Argument,
    "fpsim.Launch.approximate[]": Approximation,
}


def _code_words(text):
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", text))
    return {*re.findall(r"\w+", code), *re.findall(r"[\w-]+", code)}


def shown(entries):
    """Those entries whose every name stands as code in the README or in a page for users.

    A JSON key must stand in a paragraph about JSON.
    """
    root = SAMPLES.parents[1]
    pages = [root / "README.md", *(page for page in (root / "docs").rglob("*.md") if page.stem != "architecture")]
    text = "\n\n".join(page.read_text() for page in pages)
    words = _code_words(text)
    prose = re.sub(r"(?ms)^```.*?^```|^\|.*?$", "", text).split("\n\n")
    keys = _code_words(" ".join(each for each in prose if re.search("JSON|--json", each)))

    def is_shown(entry):
        if path := re.search(r"json(?: \w+)?\.(.*)", entry):
            return keys.issuperset(re.findall(r"\w+", path[1]))
        # A default value, and the words that say what kind of entry it is, are no names.
        names = re.sub(r"=.*|\) (keyword|at \d+)$|^(device|format|operation|scheduler|order) ", " ", entry)
        return words.issuperset(re.findall(r"[\w-]+", names)) and entry not in NAMESAKES

    return dict.fromkeys(sorted(filter(is_shown, entries)), True)


def parameters(name, function):
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        default = "" if p.default is p.empty else f"={p.default!r}"
        yield f"{name}({p.name}{default})" + (" keyword" if p.kind == p.KEYWORD_ONLY else f" at {position}")


def members(name, cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    records = [base for base in reversed(cls.__mro__[1:]) if dataclasses.is_dataclass(base)]
    own = {key: value for each in (*records, cls) for key, value in vars(each).items()}
    if cls is fpsim.SimulatedArray:  # It inherits NumPy's methods, beside primitives that are not public.
        own |= {key: value for key, value in inspect.getmembers(cls) if key == "fma" or hasattr(np.ndarray, key)}
    for member in sorted({*own, *fields}):
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isfunction(own.get(member)):
                yield from parameters(f"{name}.{member}", getattr(cls, member))


def json_keys(path, document):
    if isinstance(document, dict):
        for key, value in document.items():
            yield f"{path}.{key}"
            if not (key == "results" and "." not in path):
                yield from json_keys(f"{path}.{key}", value)
    elif isinstance(document, list):
        for item in document:
            yield from json_keys(f"{path}[]", item)


def surface():
    """One line for each name, parameter, flag, order option and JSON key that the manual shows."""
    entries = set(members("w", Warp))
    for module in (fpsim, fpsim.ieee, fpsim.array, fpsim.testing):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            entries.add(name)
            if inspect.isfunction(value) or short in ("Format", "Arithmetic", "Device", "TensorCore"):
                entries.update(parameters(name, value))
            if inspect.isclass(value) and module is fpsim and short != "Flags":
                entries.update(members(name, value))
    entries.update(["fpsim.triton.simulate", *parameters("fpsim.triton.simulate", fpsim.triton.simulate)])
    for name, cls in REACHED.items():
        entries.update(members(name, cls))
    named = {"device": DEVICES, "format": FORMATS | BLOCK_FORMATS, "operation": OPERATIONS, "scheduler": SCHEDULERS}
    entries.update(f"{kind} {name}" for kind, names in named.items() for name in names)
    for command in COMMANDS:
        flags = [flag for p in group.get_command(None, command).params for flag in (*p.opts, *p.secondary_opts)]
        entries.update(f"{command} {flag}" for flag in flags if flag[0] == "-")
    for name, cls in ORDERS.items():
        entries.update([f"order {name}", *(f"order {name}:{key}={o.default}" for key, o in options_of(cls).items())])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("x.txt").write_text("16777216\n" + "1\n" * 99)
        for line in JSON_COMMANDS:
            with contextlib.redirect_stdout(io.StringIO()) as out:
                run([*(word.replace("\0", " ") for word in line.split()), "--json"])
            entries.update(json_keys(f"json {line.split()[0]}", json.loads(out.getvalue())))
    return shown(entries)


def digest(*arrays):
    return hashlib.sha256(b"".join(np.asarray(a, dtype="<f8").tobytes() for a in arrays)).hexdigest()[:16]


def _operation_bits():
    def normal(*shapes):
        return [fpsim.generate("normal", shape, seed=seed) for seed, shape in enumerate(shapes)]

    rows = normal((6, 300))
    cases = {op: (rows, {"axis": 1}) for op in ("sum", "mean", "norm", "var", "std", "softmax", "log_softmax")}
    cases |= {
        "cumsum": (normal((6, 40)), {}),
        "layer_norm": (normal((6, 300), 300, 300), {}),
        "rms_norm": (normal((6, 300), 300), {}),
        "linear": (normal((6, 70), (5, 70), 5), {}),
        "conv2d": (normal((2, 4, 6, 6), (6, 2, 3, 3), 6), {"stride": 2, "padding": 1, "groups": 2}),
        "attention": (normal((2, 9, 16), (2, 9, 16), (2, 9, 16)), {"causal": True}),
    }
    ways = {
        "sequential": {},
        "random": {"order": "random"},
        "stochastic": {"order": "pairwise", "arithmetic": Arithmetic("bfloat16", "stochastic")},
    }
    products = {"tensor-core": {"order": "tensor-core", "storage": "binary16", "result_format": "binary16"}}
    kernels = {"torch": {"order": "torch"}, "torch in bfloat16": {"order": "torch", "arithmetic": "bfloat16"}}
    more = dict.fromkeys(("linear", "conv2d", "attention"), products) | {"norm": {}, "rms_norm": {}}
    bits = {}
    for op, (inputs, options) in cases.items():
        for way, settings in (ways | more.get(op, kernels)).items():
            bits[f"evaluate {op} {way}"] = digest(fpsim.evaluate(op, *inputs, seed=3, **options, **settings).value)
    for way, settings in ways.items():
        own = fpsim.evaluate(lambda x: x * np.tanh(np.log1p(np.exp(x))) - x.mean(), *rows, seed=3, **settings)
        bits[f"evaluate a function {way}"] = digest(own.value)
    return bits


def _schedule_bits():
    """A PTX kernel, with a shuffle, a barrier, a product that ptxas fuses and an atomic; and two long sums."""
    kernel = fpsim.load_kernel(SAMPLES / "pinned.ptx")
    x = fpsim.generate("normal", 20_011)
    bits = {}
    for device in ("h100", "a100:sms=2", "v100:scheduler=paced", "rtx3090", "h100:scheduler=shuffled"):
        launch = fpsim.launch(kernel, x, len(x), np.zeros(2, np.float32), grid=313, block=64, device=device, seed=3)
        bits[f"launch PTX {device}"] = digest(launch.outputs[1], launch.schedule.warp_order)
    for order in ("random", "block:threads=64"):
        paced = fpsim.reduce(np.tile(x, 10), order=order, device="v100:scheduler=paced", seed=3)
        bits[f"schedule paced {order}"] = digest(paced.value, paced.schedule.warp_order)
    return bits


def golden():
    """The bits of every order, mode, device and generator under fixed seeds."""
    x, a, b = (
        fpsim.generate("cancelling", 20_011),
        fpsim.generate("normal", (9, 70)),
        fpsim.generate("normal", (70, 5), seed=1),
    )
    bits = {f"generate {name}": digest(fpsim.generate(name, 1001, format="binary64", seed=3)) for name in GENERATORS}
    for order, cls in ORDERS.items():
        for mode in ("nearest-even", "stochastic")[: 1 + (order != "tensor-core")]:
            options = {"order": order, "arithmetic": Arithmetic("binary32", mode), "seed": 3}
            if cls.family != "matmul":
                bits[f"reduce {order} {mode}"] = hex(fpsim.reduce(x, **options).bits)
            if order not in ("numpy", "cupy", "torch", "torch-cpu", "gloo", "nccl"):
                bits[f"matmul {order} {mode}"] = digest(fpsim.matmul(a, b, 0.1, **options).value)
    for mode in MODES:
        narrow = Arithmetic("bfloat16", mode)
        bits[f"quantize {mode}"] = digest(fpsim.quantize(x, arithmetic=narrow, seed=3))
        mean = fpsim.reduce(a, axis=1, op="mean", arithmetic=narrow, storage="binary32", result_format="e5m2", seed=3)
        array = fpsim.asarray(a, arithmetic=narrow, seed=3)
        bits[f"mean and asarray {mode}"] = digest(mean.value, (np.sqrt(abs(array * 0.3 - 1)) / array + array) @ b)
    for fmt in BLOCK_FORMATS.values():
        bits[f"quantize {fmt}"] = digest(*(fpsim.quantize(x, arithmetic=str(each)) for each in fmt.under_each_rule()))
        unit = {"order": "tensor-core", "device": "b200"} if not fmt.integers else {}
        bits[f"matmul in {fmt}"] = digest(fpsim.matmul(a * a * a, b * b * b, 0.1, storage=fmt.name, **unit).value)
    deep = fpsim.generate("normal", (9, 403)), fpsim.generate("normal", (403, 5), seed=1)
    for options in ("splits=3", "splits=3,merge=partials", "splits=3,merge=running,tile_depth=32"):
        for storage in ("bfloat16", "e4m3"):
            split = fpsim.matmul(*deep, 0.1, order=f"tensor-core:{options}", storage=storage, result_format="binary16")
            bits[f"matmul tensor-core:{options} {storage}"] = digest(split.value)
    long = np.tile(x, 40)
    for device in DEVICES:
        runs = [fpsim.reduce(long, order=order, device=device, seed=3) for order in ("random", "block")]
        bits[f"schedule {device}"] = digest(*(r.value for r in runs), *(r.schedule.warp_order for r in runs))
    for device, storage in ((name, core.storage) for name, each in DEVICES.items() for core in each.tensor_cores):
        product = fpsim.matmul(a, b, 0.1, storage=storage, order="tensor-core", device=device)
        bits[f"tensor-core {device} {storage}"] = digest(product.value)
    for fmt in ("e4m3fnuz", "e5m2fnuz"):
        bits[f"quantize {fmt}"] = digest(fpsim.quantize(a / 100, arithmetic=Arithmetic(fmt, "stochastic"), seed=3))
    for order in ("torch-cpu:threads=6", "grid-stride:blocks=40", "grid-stride:blocks=40,deterministic=true"):
        bits[f"reduce {order}"] = hex(fpsim.reduce(long, order=order, seed=3).bits)
    for order in ("torch-cpu", "gloo", "nccl", "nccl:algorithm=tree"):
        bits[f"reduce {order} along axis 0"] = digest(fpsim.reduce(a, axis=0, order=order).value)
    bits["scatter_add atomic"] = digest(
        fpsim.scatter_add(x, np.arange(len(x)) % 7, size=7, order="atomic", seed=3).value
    )
    for kernel in (kernels.histogram, kernels.in_place, kernels.counting_loop):
        options = {"grid": 5, "block": 100, "arithmetic": Arithmetic("binary32", "stochastic"), "seed": 3}
        bits[f"launch {kernel.__name__}"] = digest(*fpsim.launch(kernel, a.ravel(), np.zeros(4), **options).outputs)
    bits["train"] = digest(synthetic_temperatures(1461), fpsim.train(seed=(1, 2), steps=10).weights)
    return bits | _operation_bits() | _schedule_bits()


def _library(entry):
    """The optional library that an entry needs, or None."""
    if entry.startswith(("fpsim.torch", "json audit", "torch.simulate")):
        return "torch"
    if entry.startswith(("fpsim.jax", "jax.")):
        return "jax"
    return "triton" if entry.startswith("triton.simulate") else None


def _stored(name):
    return json.loads((SAMPLES / f"{name}.json").read_text())


def pinned(name, library=None):
    return {entry: value for entry, value in _stored(name).items() if _library(entry) == library}


if __name__ == "__main__":
    from tests.pinned_extras import PARTS

    for name, current in {"surface": surface(), "golden": golden()}.items():
        for (library, file), part in PARTS.items():
            if file == name and importlib.util.find_spec(library):
                current |= part()
        (SAMPLES / f"{name}.json").write_text(json.dumps(current | _stored(name), indent=0) + "\n")
