"""Measure what `capture`, `audit` and `simulate` cost, as multiples of the native training step.

    python -m benchmarks.pytorch_speed [capture] [audit] [simulate] [distilgpt2] [growth]

The small model is an LSTM and one encoder layer of width 32, on 32 x 30 x 8, with Adam and without oneDNN. distilgpt2
runs forward and backward on 64 tokens, and needs transformers and a download. Each time is the CPU's, on one thread,
and the best of several that alternate with native steps. It covers the whole `with` block, or the whole call of
`audit`. `growth` runs each mode on ten times the batch and on ten times the steps, and checks that time and memory
grow no faster than that. The exit status is 1 if a target is missed.
"""

import os

os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))

import argparse
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import torch
from torch import nn

import fpsim.torch
from benchmarks.corpus.torch_networks import prepared

BATCH, WIDTH, TOKENS = 32, 32, 64
GROWTH = 10
# Ten times the work may take this many times the time, or the memory.
MOST_GROWTH = 12


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, WIDTH, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.head(self.encoder(self.lstm(x)[0])[:, -1])


def small(batch=BATCH, steps=1):
    """The model, and a function that trains it for so many steps."""
    torch.manual_seed(0)
    model, x, y = Small(), torch.randn(batch, 30, 8), torch.randn(batch, 1)
    optimizer = torch.optim.Adam(model.parameters())

    def train(steps=steps):
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()

    train(1)
    return model, train


def distilgpt2():
    model, _ = prepared("distilgpt2", torch.float32, 0)
    tokens = torch.randint(1000, 20000, (1, TOKENS))

    def train():
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()

    return model, train


def within(block, train):
    def run():
        with block():
            train()

    return run


def capturing(path, model, train):
    return within(lambda: fpsim.torch.capture(path, model), train)


def auditing(path, model, train):
    capturing(path, model, train)()

    def run():
        audit = fpsim.torch.audit(path)
        assert audit.verdict == "rounding", audit

    return run


def simulating(path, model, train):
    return within(fpsim.torch.simulate, train)


def reproducing(path, model, train):
    return within(fpsim.torch.reproducible, train)


# What is measured, on which model, how often, and the target.
ROWS = {
    "capture": ("Capture a step of the small model", capturing, small, 15, 12),
    "audit": ("Audit all of it", auditing, small, 7, 60),
    "simulate": ("Simulate it, without tables=", simulating, small, 15, 25),
    "distilgpt2": (f"Audit all of distilgpt2 on {TOKENS} tokens", auditing, distilgpt2, 2, 12),
}


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def ratio(path, label, mode, network, rounds, target):
    model, train = network()
    run = mode(path, model, train)
    times = [(min(seconds(train) for _ in range(3)), seconds(run)) for _ in range(rounds)]
    native, ours = map(min, zip(*times, strict=True))
    met = ours <= target * native
    print(
        f"{label}: {1e3 * ours:,.0f} ms against {1e3 * native:,.1f} ms, {ours / native:.1f}x; "
        f"target {target}x{'' if met else ': MISSED'}",
        flush=True,
    )
    return met


def cost(run):
    """The time, and the peak of what Python and NumPy allocate."""
    best = min(seconds(run) for _ in range(3))
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return best, peak


def growth(path):
    met = True
    for mode in (capturing, auditing, simulating, reproducing):
        usual = cost(mode(path, *small()))
        print(f"{mode.__name__}: {usual[0]:.2f} s and {usual[1] / 1e6:.1f} MB", flush=True)
        for name, size in (("batch", GROWTH * BATCH), ("steps", GROWTH)):
            time_growth, memory_growth = (
                now / before for now, before in zip(cost(mode(path, *small(**{name: size}))), usual, strict=True)
            )
            follows = max(time_growth, memory_growth) <= MOST_GROWTH
            print(
                f"    {GROWTH}x the {name}: {time_growth:.1f}x the time and {memory_growth:.1f}x the memory; "
                f"target {MOST_GROWTH}x{'' if follows else ': MISSED'}",
                flush=True,
            )
            met &= follows
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(ROWS), help=", ".join([*ROWS, "growth"]))
    parts = parser.parse_args().parts
    if unknown := set(parts) - {*ROWS, "growth"}:
        parser.error(f"there is no part {unknown.pop()}")
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.fpsim")
        met = [growth(path) if part == "growth" else ratio(path, *ROWS[part]) for part in parts]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
