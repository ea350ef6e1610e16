"""What each staged machine runs. A work yields a digest after each stage, so that a slow machine can stop early."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.reproducible.common import DISTILGPT2, language_model
from examples import reproducible_forecaster as example
from fpsim.torch.reproducing.digests import digest


def forecaster():
    """The example with its defaults, so these are the digests that `fpsim run` prints for it."""
    windows = example.load_windows()
    torch.manual_seed(0)
    model, optimizer, batches = example.build(windows, width=16)
    for step in range(100):
        example.train_step(model, optimizer, next(batches))
        yield f"step {step}", digest(model.parameters())


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=10)
    model = ResNetForImageClassification(config).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    for step in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 3, 32, 32), labels=torch.randint(10, (4,))).loss.backward()
        optimizer.step()
        yield f"step {step}", digest(model.state_dict().values())


def distilgpt2():
    model, ids = language_model(DISTILGPT2, tokens=8)
    torch.manual_seed(0)
    with torch.no_grad():
        yield "the forward pass", digest([model(ids).logits])
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.95, "max_new_tokens": 3}
    returning = {"return_dict_in_generate": True, "output_scores": True, "pad_token_id": model.config.eos_token_id}
    sampled = model.generate(ids, attention_mask=torch.ones_like(ids), **sampling, **returning)
    yield "sampling", digest([sampled.sequences, *sampled.scores])

    model.train().requires_grad_(False)
    weights = list(model.transformer.h[-1].requires_grad_().parameters())
    optimizer = torch.optim.AdamW(weights, 1e-4)
    model(ids.view(2, -1), labels=ids.view(2, -1)).loss.backward()
    optimizer.step()
    yield "a training step", digest([*weights, *(weight.grad for weight in weights)])


class Work(NamedTuple):
    """`short` is how many stages an emulated machine runs."""

    stages: Callable
    short: int
    description: str


WORKS = {
    "forecaster": Work(forecaster, 2, f"100 Adam steps at width 16, on {example.load_windows().source}"),
    "resnet": Work(resnet, 1, "ResNet-18 from random weights, 3 SGD steps on 4 random images of 32 by 32"),
    "distilgpt2": Work(distilgpt2, 1, "logits of 8 tokens, 3 sampled tokens, and an AdamW step of the last block"),
}
