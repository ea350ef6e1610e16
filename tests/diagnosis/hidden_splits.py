"""Products whose split and merge are drawn from a seed, for `diagnose` to find."""

import random

import fpsim
from tests.oracles import same

KINDS = [
    ("h100", "bfloat16", "bfloat16"),
    ("a100", "bfloat16", "bfloat16"),
    ("l40s", "binary16", "binary16"),
    ("v100", "binary16", "binary16"),
    ("b200", "binary16", "binary32"),
    ("h100", "binary16", "binary16"),
    ("h100", "e4m3", "bfloat16"),
    ("b200", "e4m3", "binary32"),
]


def hidden(seed, longest=2500, side=16):
    """The inputs, the formats, and the result of a product in an order that only its settings give away."""
    draw = random.Random(seed)
    device, storage, output = KINDS[seed % len(KINDS)]
    depth = draw.randrange(300, longest)
    depth -= depth % draw.choice([1, 8, 64])
    order = f"tensor-core:splits={draw.randint(2, 24)},merge={draw.choice(['wide', 'partials', 'running'])}"
    if storage != "e4m3" and draw.random() < 0.4:
        order += f",tile_depth={draw.choice([32, 64, 128])}"
    data = draw.choice(["normal", "normal", "uniform"])
    a = fpsim.generate(data, (side, depth), seed=2 * seed, format=storage)
    b = fpsim.generate("normal", (depth, side), seed=2 * seed + 1, format=storage)
    formats = {"storage": storage, "result_format": output}
    return (a, b), formats, fpsim.matmul(a, b, order=order, device=device, **formats)


def names_it(finding, inputs, result):
    """Whether a match is the hidden order under any name: it must also agree on data that `diagnose` never saw."""
    a, b = inputs[0][:8, ::-1], inputs[1][:, :8]
    options = {key: result.settings[key] for key in ("storage", "result_format", "device")}
    expected = fpsim.matmul(a, b, order=result.settings["order"], **options).value
    return any(
        match.device == options["device"]
        and match.order.startswith("tensor-core:splits")
        and same(fpsim.matmul(a, b, order=match.order, **options).value, expected)
        for match in finding.matches
    )
