"""Training bugs, each with its right answer. The answers follow from the causes in the guide "Two machines differ"."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

# A place is the fields that a difference must have. The empty module is the model itself, or outside any module.
SITE = {"module": "{site}"}
OUTSIDE = {"module": ""}
OPTIMIZER = {"phase": "optimizer"}
BACKWARD = {"phase": "backward"}


@dataclass(frozen=True)
class Bug:
    """`plant(training, module)` puts it in, where the module has the role `site` in `Subject.sites`.

    An answer is right if it has one of the `causes` and one of the `places`. `fits(subject, dtype, loop)` says whether
    it can be planted. A name is the kind of bug, and then its size after a colon.
    """

    name: str
    plant: Callable
    causes: tuple[str, ...]
    places: tuple[dict, ...] = (SITE,)
    site: str | None = None
    fits: Callable = lambda subject, dtype, loop: True


def option(name, change):
    def plant(training, _):
        training.options[name] = change(training.options[name])

    return plant


def recipe(name, change):
    return lambda training, _: setattr(training, name, change(getattr(training, name)))


def attribute(name, value):
    return lambda _, module: setattr(module, name, value)


def _overriding(name, **keywords):
    """A patch that makes a function of `torch.nn.functional` take these keywords, whatever its caller says."""
    function = getattr(functional, name)
    return mock.patch.object(functional, name, lambda *args, **given: function(*args, **given | keywords))


def loss_with(**keywords):
    return lambda training, _: training.patches.enter_context(_overriding(training.subject.loss, **keywords))


def attention_with(*, causal=True, scaled_by=1):
    attention = functional.scaled_dot_product_attention

    def faulty(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **keywords):
        if scaled_by != 1:
            scale = scaled_by * (scale or query.shape[-1] ** -0.5)
        if not causal:
            attn_mask, is_causal = None, False
        return attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **keywords)

    def plant(_, module):
        module.forward = mock.patch.object(functional, "scaled_dot_product_attention", faulty)(module.forward)

    return plant


def no_zero_grad(training, _):
    training.model.zero_grad = lambda *_, **__: None
    training.on_optimizer.append(lambda optimizer: setattr(optimizer, "zero_grad", lambda *_, **__: None))


def skipped_step(training, _):
    def skip_second(optimizer):
        step, calls = optimizer.step, itertools.count()
        # Lightning runs the forward and backward passes in the closure.
        optimizer.step = lambda closure=None: step(closure) if next(calls) != 1 else closure and closure()

    training.on_optimizer.append(skip_second)


def gradient_hook(hook):
    return lambda _, module: module.weight.register_hook(hook)


def shifted_labels(training, _):
    """Along the sequence if they have one, and otherwise along the data set."""
    labels = [example["labels"] for example in training.examples]
    shifted = [label.roll(1, 0) for label in labels] if labels[0].ndim else labels[1:] + labels[:1]
    for example, label in zip(training.examples, shifted, strict=True):
        example["labels"] = label


def later_batches_reversed(training, _):
    training.examples[training.subject.batch :] = training.examples[training.subject.batch :][::-1]


def inputs(change):
    def plant(training, _):
        for example in training.examples + training.validation:
            example["x"] = change(example["x"])

    return plant


def stuck_in_eval(training, _):
    model = training.model.eval()
    model.train = lambda mode=True: model


def dropout_rate(_, module):
    module.p += 0.05


def norm_eps(factor):
    def plant(_, module):
        name = "eps" if hasattr(module, "eps") else "variance_epsilon"
        setattr(module, name, factor * getattr(module, name))

    return plant


def replaced(activation):
    def plant(training, module):
        name = next(name for name, part in training.model.named_modules() if part is module)
        training.model.set_submodule(name, activation())

    return plant


def no_residual(training, module):
    module.forward = partial(training.subject.without_residual, module)


def detached_input(_, module):
    module.register_forward_pre_hook(lambda _, args: (args[0].detach(),))


def weight(change):
    return lambda _, module: change(module.weight.data)


def has(name):
    return lambda subject, dtype, loop: name in subject.options


def reads_numbers(subject, dtype, loop):
    return not subject.is_language_model


def classifies(subject, dtype, loop):
    return subject.loss == "cross_entropy"


def takes_mean(subject, dtype, loop):
    """The Trainer has a language model sum its loss already, and divides afterwards."""
    return not (subject.is_language_model and loop == "trainer")


def in_float32(subject, dtype, loop):
    return dtype == "float32"


WEIGHTS, INPUTS, RANDOM, ARGUMENTS, PROGRAM = ("weights",), ("inputs",), ("random",), ("arguments",), ("program",)
# The loop calls these, and no one module is at fault. Lightning clips inside the optimiser's step.
LOOP = (OUTSIDE, OPTIMIZER)
# The data loader copies the examples into a batch, outside any module, and the first layer then reads it.
BATCH = (OUTSIDE, SITE)

_BUGS = (
    # An optimiser's option reaches every module, so the phase is what counts.
    Bug("lr:x100", option("lr", lambda lr: 100 * lr), ARGUMENTS, (OPTIMIZER,)),
    Bug("lr:x1.02", option("lr", lambda lr: 1.02 * lr), ARGUMENTS, (OPTIMIZER,)),
    Bug("betas", option("betas", lambda betas: (betas[0], 0.99)), ARGUMENTS, (OPTIMIZER,), fits=has("betas")),
    Bug("adam-eps", option("eps", lambda _: 1e-6), ARGUMENTS, (OPTIMIZER,), fits=has("eps")),
    Bug("sgd-momentum", option("momentum", lambda _: 0.95), ARGUMENTS, (OPTIMIZER,), fits=has("momentum")),
    Bug("weight-decay", option("weight_decay", lambda _: 0.1), ARGUMENTS, (OPTIMIZER,)),
    Bug("schedule-off-by-one", recipe("schedule_start", lambda _: 1), ARGUMENTS, (OPTIMIZER,)),
    # Other operations run, and yet AdamW is Adam with the option `decoupled_weight_decay`.
    Bug(
        "adam-for-adamw",
        recipe("optimizer", lambda _: torch.optim.Adam),
        PROGRAM + ARGUMENTS,
        (OPTIMIZER,),
        fits=has("betas"),
    ),
    Bug("skipped-step", skipped_step, PROGRAM, LOOP),
    # The backward pass adds to the old gradient of every module.
    Bug("no-zero-grad", no_zero_grad, PROGRAM, (BACKWARD,)),
    Bug("clipping:none", recipe("clip", lambda _: None), PROGRAM, LOOP),
    Bug("clipping:x0.8", recipe("clip", lambda norm: 0.8 * norm), ARGUMENTS, LOOP),
    Bug("gradient-hook:negated", gradient_hook(torch.neg), PROGRAM, site="layer"),
    Bug("gradient-hook:x1.03", gradient_hook(lambda gradient: 1.03 * gradient), PROGRAM, site="layer"),
    Bug("loss-sum", loss_with(reduction="sum"), ARGUMENTS, (OUTSIDE,), fits=takes_mean),
    # It is an option of `cross_entropy`, which PyTorch carries out with more operations.
    Bug("label-smoothing", loss_with(label_smoothing=0.05), ARGUMENTS + PROGRAM, (OUTSIDE,), fits=classifies),
    Bug("shifted-labels", shifted_labels, INPUTS, (OUTSIDE,)),
    Bug("batch-order", later_batches_reversed, INPUTS, BATCH, "entry"),
    Bug("normalisation:none", inputs(lambda x: 8 * x + 15), INPUTS, BATCH, "entry", reads_numbers),
    Bug("normalisation:x1.02", inputs(lambda x: 1.02 * x), INPUTS, BATCH, "entry", reads_numbers),
    Bug("autocast", recipe("autocast", lambda _: True), ARGUMENTS, site="first_product", fits=in_float32),
    Bug("eval-mode", stuck_in_eval, PROGRAM, site="first_training"),
    Bug("dropout-rate", dropout_rate, ARGUMENTS, site="first_dropout"),
    Bug("dropout-seed", recipe("seed", lambda seed: seed + 1), RANDOM, site="first_dropout"),
    Bug("norm-eps", norm_eps(100), ARGUMENTS, site="norm"),
    Bug("batch-norm-momentum", attribute("momentum", 0.01), ARGUMENTS, site="batch_norm"),
    Bug("attention-not-causal", attention_with(causal=False), ARGUMENTS, site="attention"),
    Bug("attention-scale:x2", attention_with(scaled_by=2), ARGUMENTS, site="attention"),
    Bug("attention-scale:x1.1", attention_with(scaled_by=1.1), ARGUMENTS, site="attention"),
    Bug("activation:leaky-relu", replaced(nn.LeakyReLU), PROGRAM, site="activation"),
    Bug("activation:tanh-gelu", attribute("approximate", "tanh"), ARGUMENTS, site="gelu"),
    # The two differ by less than bfloat16's rounding, and here no argument tells them apart.
    Bug("activation:exact-gelu", replaced(nn.GELU), PROGRAM, site="tanh_gelu", fits=in_float32),
    Bug("no-residual", no_residual, PROGRAM, site="residual"),
    Bug("detach", detached_input, PROGRAM, site="branch"),
    Bug("frozen-layer", lambda _, module: module.requires_grad_(False), PROGRAM, site="layer"),
    Bug("initialisation:halved", weight(lambda values: values.mul_(0.5)), WEIGHTS, site="layer"),
    Bug("initialisation:one-element", weight(lambda values: values.view(-1)[7].add_(0.02)), WEIGHTS, site="layer"),
)
BUGS = {bug.name: bug for bug in _BUGS}
