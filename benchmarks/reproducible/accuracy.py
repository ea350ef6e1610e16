"""Measure errors against float64, beside those of native float32.

An error is the 2-norm of the difference over that of the float64 result. The targets are 3 times the native error on
models, and 10 times on badly scaled products.
"""

import copy
from functools import partial

import torch
from torch.overrides import TorchFunctionMode

from benchmarks.reproducible.common import DISTILGPT2, NATIVE, REPRODUCIBLE, SMOLLM2, WAYS, language_model, print_table
from examples import reproducible_forecaster as example

MODEL_TARGET = 3
PRODUCT_TARGET = 10
TOKENS = 64
DEPTH = 512


class StayingInFloat64(TorchFunctionMode):
    """Hugging Face models cast to float32 for norms, rotations and the loss, which would spoil the reference."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, args), **{name: widened(value) for name, value in (kwargs or {}).items()})


def error(results, references):
    pairs = list(zip(results, references, strict=True))
    return (
        (sum((x - exact).square().sum() for x, exact in pairs) / sum(x.square().sum() for _, x in pairs)).sqrt().item()
    )


def model_errors(name, model, forward):
    """`forward` takes the model in either type, and returns its outputs and a loss."""

    def results(model):
        outputs, loss = forward(model)
        return {"outputs": [outputs.detach()], "gradients": torch.autograd.grad(loss, list(model.parameters()))}

    wide = copy.deepcopy(model).double()
    with StayingInFloat64():
        references = results(wide)
    errors = {kind: {} for kind in references}
    for way, mode in WAYS.items():
        with mode():
            found = results(model)
        for kind in references:
            errors[kind][way] = error(found[kind], references[kind])
    return [(f"{name}, {kind}", errors[kind], MODEL_TARGET) for kind in references]


def language_model_errors(name):
    model, ids = language_model(name, TOKENS)

    def forward(model):
        logits = model(ids).logits
        return logits, torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:])

    return model_errors(f"{name.partition('/')[2]} on {TOKENS} tokens", model, forward)


def fix_the_relus(model):
    """Every run, and every copy of the model, then switches off the units that the first run does.

    Otherwise one input that rounds across zero decides the gradients' error, natively too, and it is a matter of luck.
    """

    def hook(first):
        def gated(_module, inputs, _output):
            return inputs[0] * first.setdefault("on", inputs[0] > 0)

        return gated

    for module in model.modules():
        if isinstance(module, torch.nn.ReLU):
            module.register_forward_hook(hook({}))


def resnet_errors():
    from matplotlib import cbook, image
    from transformers import AutoModelForImageClassification

    photograph = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    pixels = torch.nn.functional.interpolate(photograph.permute(2, 0, 1)[None] / 64 - 2, (128, 128), mode="area")

    def forward(model):
        output = model(pixels.to(model.dtype), labels=torch.tensor([0]))
        return output.logits, output.loss

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    fix_the_relus(model)
    return model_errors("ResNet-50 on a photograph with its ReLUs fixed", model, forward)


def forecaster_errors():
    model, optimizer, batches = example.build(example.load_windows(), width=64)
    for _ in range(30):
        example.train_step(model, optimizer, next(batches))
    days, months, targets = next(batches)

    def forward(model):
        forecasts = model(days.to(model.head.weight.dtype), months)
        return forecasts, example.quantile_loss(forecasts, targets)

    return model_errors("The forecaster at width 64, after 30 steps", model.eval(), forward)


def product_errors():
    """Each channel of A is multiplied by a scale, and its row of B is divided by it."""
    scales = {
        f"One channel 10^{k} too large": torch.ones(DEPTH).put(torch.tensor(7), torch.tensor(10.0**k))
        for k in range(1, 9)
    }
    scales |= {f"Log-uniform channels, 10^-{k} to 10^{k}": 10 ** (k * (2 * torch.rand(DEPTH) - 1)) for k in (1, 2, 4)}
    rows = []
    for name, scale in scales.items():
        a, b = torch.randn(128, DEPTH) * scale, torch.randn(DEPTH, 128) / scale[:, None]
        errors = {}
        for way, mode in WAYS.items():
            with mode():
                product = a @ b
            errors[way] = error([product], [a.double() @ b.double()])
        rows.append((name, errors, PRODUCT_TARGET))
    return rows


WORKS = {
    "distilgpt2": partial(language_model_errors, DISTILGPT2),
    "smollm2": partial(language_model_errors, SMOLLM2),
    "resnet": resnet_errors,
    "forecaster": forecaster_errors,
    "products": product_errors,
}


def measure(options):
    rows, missed = [], []
    for work in options.works or WORKS:
        torch.manual_seed(0)
        for name, errors, target in WORKS[work]():
            ratios = {way: errors[way] / errors[NATIVE] for way in REPRODUCIBLE}
            cells = [f"{errors[way]:.1e} ({ratio:.2f}x)" for way, ratio in ratios.items()]
            rows.append([name, f"{errors[NATIVE]:.1e}", *cells, f"{target}x"])
            missed += [f"{name}, {way}" for way, ratio in ratios.items() if not ratio <= target]
    print_table(["Relative error", *map(str.capitalize, WAYS), "Target"], rows)
    return missed
