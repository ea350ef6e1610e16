"""The tiny trainings with which `fpsim verify` confirms a device. Their digests are pinned, so none may change."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from fpsim.torch.reproducing.digests import digest
from fpsim.torch.reproducing.mode import reproducible

STEPS = 3
BATCH = 6
LENGTH = 5
WIDTH = 16
CLASSES = 7


class _Recurrent(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(3, WIDTH, batch_first=True)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.attention = nn.MultiheadAttention(WIDTH, 2, dropout=0.1, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(WIDTH, CLASSES))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        states = self.gru(self.lstm(x)[0])[0]
        return self.head((states + self.attention(states, states, states, need_weights=False)[0]).mean(1))


def _convolutional() -> nn.Module:
    """The first convolution's weight gradient adds 1,536 products, so the digit products take two chunks."""
    first = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(4, 8, 3, stride=2, groups=2), nn.SiLU(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32, CLASSES))


def _transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, activation="gelu", batch_first=True, norm_first=True)
    return nn.Sequential(nn.Embedding(CLASSES, WIDTH), layer, nn.Flatten(), nn.Linear(LENGTH * WIDTH, CLASSES))


class Training(NamedTuple):
    """A classifier of random data, how to draw a batch on a device, and the optimiser of its weights."""

    model: Callable[[], nn.Module]
    inputs: Callable[[torch.device], torch.Tensor]
    optimizer: Callable[[Any], torch.optim.Optimizer]
    autocast: bool = False


TRAININGS = {
    "recurrent": Training(
        _Recurrent,
        lambda device: torch.randn(BATCH, LENGTH, 3, device=device),
        lambda weights: torch.optim.Adam(weights, 0.01),
    ),
    "convolutional": Training(
        _convolutional,
        lambda device: torch.rand(BATCH, 3, 16, 16, device=device),
        lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9, weight_decay=0.01),
    ),
    "transformer": Training(
        _transformer,
        lambda device: torch.randint(CLASSES, (BATCH, LENGTH), device=device),
        lambda weights: torch.optim.AdamW(weights, 0.01),
        autocast=True,
    ),
}


def train(name: str, device: torch.device) -> list[str]:
    """The digests of a model's weights and buffers: as they are first drawn, and then after each step."""
    training = TRAININGS[name]
    torch.manual_seed(0)
    model = training.model().to(device)
    optimizer = training.optimizer(model.parameters())
    digests = [digest(model.state_dict().values())]
    for _ in range(STEPS):
        inputs, labels = training.inputs(device), torch.randint(CLASSES, (BATCH,), device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=training.autocast):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        digests.append(digest(model.state_dict().values()))
    return digests


def train_reproducibly(name: str, device: str, *, float64: bool) -> list[str]:
    """The same in the reproducible mode. Without `float64`, it takes the way of a device that has none."""
    with reproducible(float64=float64):
        return train(name, torch.device(device))
