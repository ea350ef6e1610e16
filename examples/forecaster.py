"""Train a temperature forecaster twice, and find why the two runs differ. Needs PyTorch.

Both runs are on this CPU. The second stands in for another machine: it has other LSTM and attention kernels, and
another stream of dropout masks, as a GPU would have even with the same seed.
"""

import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fpsim
from fpsim.data.generators import synthetic_temperatures

WINDOW = 7
WIDTH = 16
BATCH = 16
STEPS = 60


class Forecaster(nn.Module):
    """Tomorrow's temperature, from those of the last few days."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, WIDTH, batch_first=True)
        self.attention = nn.MultiheadAttention(WIDTH, num_heads=2, batch_first=True)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, days):
        states, _ = self.lstm(days)
        attended, _ = self.attention(states, states, states, need_weights=False)
        return self.head(self.dropout((states + attended)[:, -1]))


celsius = torch.tensor(synthetic_temperatures(4 * 365), dtype=torch.float32)
windows = ((celsius - celsius.mean()) / celsius.std()).unfold(0, WINDOW + 1, 1)
past, tomorrow = windows[:, :-1, None], windows[:, -1:]


def train(path, dropout_seed):
    """Train from fixed weights on fixed batches, capture the first step, and return every day's forecast."""
    torch.manual_seed(0)
    model = Forecaster()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    batches = [(past[days], tomorrow[days]) for days in torch.randint(len(past), (STEPS, BATCH))]
    torch.manual_seed(dropout_seed)

    def step(days, target):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(days), target).backward()
        optimizer.step()

    with fpsim.torch.capture(path, model):
        step(*batches[0])
    for batch in batches[1:]:
        step(*batch)
    with torch.no_grad():
        return model.eval()(past) * celsius.std() + celsius.mean()


def train_with_other_kernels(path, dropout_seed):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), sdpa_kernel(SDPBackend.MATH):
        return train(path, dropout_seed)


def apart(forecasts, others):
    return f"{(forecasts - others).square().mean().sqrt():.1g} degrees apart"


with tempfile.TemporaryDirectory() as folder:
    here, there = Path(folder, "here.fpsim"), Path(folder, "there.fpsim")
    forecasts = train(here, dropout_seed=1)

    print("The two runs' forecasts are", apart(forecasts, train_with_other_kernels(there, dropout_seed=2)), end="\n\n")
    print(fpsim.torch.audit(here, against=there), end="\n\n")

    print("With the same masks they are", apart(forecasts, train_with_other_kernels(there, dropout_seed=1)))
    print("What remains is", fpsim.torch.audit(here, against=there).difference.cause)
