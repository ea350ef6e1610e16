"""Carry out one run: a model, a dtype, a loop, a choice of kernels and perhaps a bug."""

import hashlib
import json
import warnings
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fpsim.torch
from benchmarks.two_runs.bugs import BUGS
from benchmarks.two_runs.loops import LOOPS, STEPS, Training
from benchmarks.two_runs.models import SUBJECTS

# The plain loop, with the model's random initialisation inside the capture. Other runs start from given weights.
FROM_SCRATCH = "from-scratch"
CONTEXTS = {
    "no-onednn": lambda: torch.backends.mkldnn.flags(enabled=False),
    "math": lambda: sdpa_kernel(SDPBackend.MATH),
    "simulate": lambda: fpsim.torch.simulate("a100", tf32=False),
}


class Run(NamedTuple):
    """With no `switches`, it has the best instruction set, oneDNN, flash attention and the plain optimiser.

    The switches are those of `CONTEXTS`, `eager` for Hugging Face's attention, `fused` or `foreach` for the optimiser,
    and `no-simd`, which needs a process started with ATEN_CPU_CAPABILITY=default.
    """

    model: str
    dtype: str
    loop: str
    seed: int
    switches: tuple[str, ...] = ()
    bug: str = ""

    @property
    def name(self):
        parts = self.model, self.dtype, self.loop, str(self.seed), "+".join(self.switches) or "stock", self.bug
        return "_".join(filter(None, parts)).replace(":", "-")


def _load_weights(model, rng):
    """These stand for a checkpoint. PyTorch's own draws depend on the instruction set."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            values = rng.normal(0, parameter[0].numel() ** -0.5, parameter.shape)
        else:
            values = rng.normal(float(name.endswith("weight")), 0.1, parameter.shape)
        parameter.data.copy_(torch.from_numpy(values))


def _examples(subject, count, dtype, rng):
    def tensor(values):
        values = torch.tensor(values)
        return values.to(dtype) if values.is_floating_point() else values

    return [{name: tensor(values) for name, values in subject.example(rng).items()} for _ in range(count)]


def _digest(tensors):
    data = b"".join(tensor.detach().double().numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(data).hexdigest()


def _train(run, path):
    """The loss of each call, and the weights, buffers and optimiser's state at the end."""
    subject, rng = SUBJECTS[run.model], np.random.default_rng(run.seed)
    dtype = torch.bfloat16 if run.dtype == "bfloat16" else torch.float32
    examples, validation = (_examples(subject, count * subject.batch, dtype, rng) for count in (STEPS, 1))
    options = subject.options | {name: True for name in ("fused", "foreach") if name in run.switches}
    losses, optimizers = [], []
    with ExitStack() as stack:
        torch.manual_seed(run.seed)
        if path and run.loop == FROM_SCRATCH:
            stack.enter_context(fpsim.torch.capture(path))
        model = subject.build()
        if run.loop != FROM_SCRATCH:
            _load_weights(model, rng)
        model.to(dtype).train()
        if subject.is_language_model:
            model.set_attn_implementation("eager" if "eager" in run.switches else "sdpa")
        model.register_forward_hook(lambda _, __, result: losses.append(result["loss"].detach()))
        autocast = run.dtype == "autocast"
        training = Training(subject, model, examples, validation, subject.optimizer, options, run.seed, autocast, stack)
        training.on_optimizer.append(optimizers.append)
        if bug := BUGS.get(run.bug):
            bug.plant(training, bug.site and model.get_submodule(subject.sites[bug.site]))
        for name in run.switches:
            if name in CONTEXTS:
                stack.enter_context(CONTEXTS[name]())
        if path and run.loop != FROM_SCRATCH:
            stack.enter_context(fpsim.torch.capture(path, model))
        LOOPS["plain" if run.loop == FROM_SCRATCH else run.loop](training)
    states = [value for state in optimizers[0].state.values() for _, value in sorted(state.items())]
    return losses, [*model.state_dict().values(), *states]


def capture_path(folder, run):
    return folder / f"{run.name}.fpsim"


def result_path(folder, run):
    return folder / f"{run.name}.json"


def carry_out(folder, run, captured):
    """Train, and save the losses and a digest of the results. These show whether two runs differ, without fpsim."""
    import transformers

    if ("no-simd" in run.switches) and torch.backends.cpu.get_cpu_capability() != "DEFAULT":
        raise RuntimeError(f"{run.name} needs a process with ATEN_CPU_CAPABILITY=default")
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        losses, tensors = _train(run, captured and capture_path(folder, run))
    if len(losses) != STEPS + (run.loop == "lightning"):
        raise RuntimeError(f"{run.name} called its model {len(losses)} times")
    result = {"losses": [loss.item() for loss in losses], "digest": _digest(losses + tensors)}
    result_path(folder, run).write_text(json.dumps(result))
