"""Train a forecaster in the style of the Temporal Fusion Transformer on daily weather. Needs PyTorch.

From 30 past days, it predicts three quantiles of the daily high for each of the next 7. It is an ordinary training
script, with random weights, a shuffled DataLoader, dropout, activation checkpointing and gradient clipping.
"""

import argparse
import csv
import datetime
import itertools
import os
import statistics
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from fpsim.data.generators import synthetic_temperatures

PAST = 30
HORIZON = 7
BATCH = 64
HEADS = 4
DROPOUT = 0.1
QUANTILES = (0.1, 0.5, 0.9)
REFERENCE_DATA = Path(os.environ.get("FPSIM_REFERENCE_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
WEATHER = REFERENCE_DATA / "weather" / "nyc_daily_weather_2012_2015.csv"


class Windows(Dataset):
    """Each run of PAST days, their months, and the HORIZON values of the first column that follow."""

    def __init__(self, source, dates, columns):
        self.source = source
        self.variables = len(columns)
        self.months = torch.tensor([date.month - 1 for date in dates])
        self.values = torch.tensor([standardised(column) for column in columns]).T.contiguous()

    def __len__(self):
        return max(len(self.values) - PAST - HORIZON + 1, 0)

    def __getitem__(self, first):
        past = slice(first, first + PAST)
        return self.values[past], self.months[past], self.values[past.stop : past.stop + HORIZON, 0]


def standardised(column):
    mean, deviation = statistics.mean(column), statistics.pstdev(column) or 1.0
    return [(value - mean) / deviation for value in column]


def load_windows(path=None):
    """The days of a CSV file: a header, then a date and numbers. By default New York's, or else made-up ones."""
    if path is None and not WEATHER.exists():
        highs = synthetic_temperatures(4 * 365).tolist()
        dates = [datetime.date(2012, 1, 1) + datetime.timedelta(day) for day in range(len(highs))]
        changes = [today - yesterday for yesterday, today in itertools.pairwise([highs[0], *highs])]
        return Windows("synthetic temperatures", dates, [highs, changes])
    path = Path(path or WEATHER)
    _, *rows = filter(None, csv.reader(path.read_text().splitlines()))
    dates, *columns = zip(*rows, strict=True)
    numbers = [list(map(float, column)) for column in columns]
    return Windows(path.name, list(map(datetime.date.fromisoformat, dates)), numbers)


class GateAndNorm(nn.Module):
    """Add a gated linear unit's output to a residual, and normalise."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.dropout = nn.Dropout(DROPOUT)
        self.linear = nn.Linear(inputs, 2 * outputs)
        self.norm = nn.LayerNorm(outputs)

    def forward(self, x, residual):
        return self.norm(residual + nn.functional.glu(self.linear(self.dropout(x))))


class GatedResidualNetwork(nn.Module):
    def __init__(self, inputs, width, outputs):
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(inputs, width), nn.ELU(), nn.Linear(width, width))
        self.skip = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs)
        self.gate = GateAndNorm(width, outputs)

    def forward(self, x):
        return self.gate(self.hidden(x), self.skip(x))


class VariableSelection(nn.Module):
    """Mix the embeddings of a day's variables, with weights that depend on all of them."""

    def __init__(self, variables, width):
        super().__init__()
        self.scores = GatedResidualNetwork(variables * width, width, variables)
        self.networks = nn.ModuleList(GatedResidualNetwork(width, width, width) for _ in range(variables))

    def forward(self, embeddings):
        weights = self.scores(torch.cat(embeddings, -1)).softmax(-1)
        features = torch.stack([network(x) for network, x in zip(self.networks, embeddings, strict=True)], -2)
        return (weights[..., None] * features).sum(-2)


class Forecaster(nn.Module):
    def __init__(self, variables, width):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Linear(1, width) for _ in range(variables))
        self.month = nn.Embedding(12, width)
        self.selection = VariableSelection(variables + 1, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.after_lstm = GateAndNorm(width, width)
        self.enrichment = GatedResidualNetwork(width, width, width)
        self.attention = nn.MultiheadAttention(width, HEADS, dropout=DROPOUT, batch_first=True)
        self.after_attention = GateAndNorm(width, width)
        self.feed_forward = GatedResidualNetwork(width, width, width)
        self.head = nn.Linear(width, HORIZON * len(QUANTILES))

    def attend(self, states):
        enriched = self.enrichment(states)
        later = torch.ones(PAST, PAST, dtype=torch.bool, device=states.device).triu(1)
        attended, _ = self.attention(enriched, enriched, enriched, attn_mask=later, need_weights=False)
        return self.after_attention(attended, enriched)

    def forward(self, days, months):
        embeddings = [embed(x) for embed, x in zip(self.embeddings, days.split(1, -1), strict=True)]
        selected = self.selection([*embeddings, self.month(months)])
        states = self.after_lstm(self.lstm(selected)[0], selected)
        attended = checkpoint(self.attend, states, use_reentrant=False)
        return self.head(self.feed_forward(attended[:, -1])).unflatten(-1, (HORIZON, len(QUANTILES)))


def quantile_loss(forecasts, targets):
    quantiles = forecasts.new_tensor(QUANTILES)
    errors = targets[..., None] - forecasts
    return torch.maximum(quantiles * errors, (quantiles - 1) * errors).mean()


def build(windows, width, device="cpu"):
    """A new model, its optimiser, and an endless stream of shuffled batches."""
    model = Forecaster(windows.variables, width).to(device)
    loader = DataLoader(windows, BATCH, shuffle=True, drop_last=True)
    batches = ([part.to(device) for part in batch] for _ in itertools.count() for batch in loader)
    return model, torch.optim.Adam(model.parameters(), lr=3e-3), batches


def train_step(model, optimizer, batch):
    days, months, targets = batch
    optimizer.zero_grad()
    loss = quantile_loss(model(days, months), targets)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=16, help=f"the hidden width, a multiple of {HEADS}")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cpu", help="such as cpu, cuda or mps")
    parser.add_argument(
        "--data", metavar="CSV", help="a header, then a date, the target and other numbers for each day"
    )
    options = parser.parse_args()
    if options.width <= 0 or options.width % HEADS:
        parser.error(f"--width must be a positive multiple of {HEADS}")
    try:
        windows = load_windows(options.data)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the data: {error}")
    if len(windows) < BATCH or not windows.variables:
        parser.error(f"the data needs a column of numbers, and at least {BATCH + PAST + HORIZON - 1} days")
    print(f"Training on {windows.source}: {len(windows):,} windows of {windows.variables} variables")

    torch.manual_seed(0)
    model, optimizer, batches = build(windows, options.width, options.device)
    for step in range(options.steps):
        loss = train_step(model, optimizer, next(batches))
        if step % 10 == 0 or step == options.steps - 1:
            print(f"step {step}: quantile loss {loss.item():.9g}")


if __name__ == "__main__":
    main()
