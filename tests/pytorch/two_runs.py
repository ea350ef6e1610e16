"""A small model, and ways to capture it twice. Import this only after `pytest.importorskip("torch")`."""

import contextlib

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fpsim
from fpsim.torch.captures.reading import Capture
from fpsim.torch.comparison.comparing import Comparison


class Apply(nn.Module):
    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def attend(x, **options):
    return nn.functional.scaled_dot_product_attention(x, x, x, **options)


class Net(nn.Module):
    def __init__(self, eps=1e-5, dropout=0.0, extra=lambda x: x, attention=attend):
        super().__init__()
        self.lstm = nn.LSTM(3, 8, batch_first=True)
        self.norm = nn.LayerNorm(8, eps=eps)
        self.attention = Apply(attention)
        self.extra = Apply(extra)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        attended = self.attention(self.norm(self.lstm(x)[0])[:, None])
        return self.head(self.dropout(self.extra(attended[:, 0])))


@contextlib.contextmanager
def other_kernels():
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), sdpa_kernel(SDPBackend.MATH):
        yield


def plain_step(model, x, optimizer):
    optimizer.zero_grad()
    model(x).float().square().mean().backward()
    optimizer.step()


def record(
    path, *, kernels=contextlib.nullcontext, change=None, seed=1, steps=0, step=plain_step, dtype=torch.float32,
    optimizer=torch.optim.AdamW, adam=(), limits=(), build=Net, shape=(2, 4, 3), rows=slice(None), **options,
):  # fmt: skip
    """Capture a forward pass, or some steps of training. `change` may alter the model and the batch."""
    torch.manual_seed(0)
    model, x = build(**options).to(dtype), torch.randn(shape).to(dtype)[rows]
    with torch.no_grad():
        change and change(model, x)
    optimizer = optimizer(model.parameters(), **dict(adam))
    torch.manual_seed(seed)
    with kernels(), fpsim.torch.capture(path, model, **dict(limits)):
        if not steps:
            model(x)
        for _ in range(steps):
            step(model, x, optimizer)
    return path


def compared(first, second):
    """A comparison without the audits, which take most of the time."""
    run = {"versions": {}, "flags": {}, "torch": "", "device": ""}
    blank = fpsim.torch.Audit((), (), (), (), None, {}, run)
    return Comparison(Capture(first), Capture(second)).result((blank, blank))
