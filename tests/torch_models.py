"""Small PyTorch models, built in place from a seed. Import this only after `pytest.importorskip("torch")`."""

import math

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS, TOKENS, BATCH = 50, 32, 2, 8, 2


class Attention(nn.Module):
    """Causal self-attention, written out step by step."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        batch, tokens, _ = x.shape
        q, k, v = self.qkv(x).view(batch, tokens, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        future = torch.ones(tokens, tokens, dtype=torch.bool, device=x.device).triu(1)
        weights = scores.masked_fill(future, -math.inf).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).reshape(x.shape))


class Gpt(nn.Module):
    """One block of a language model."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.norm1 = nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = x + self.attention(self.norm1(x))
        return self.head(x + self.mlp(self.norm2(x)))


class ResNet(nn.Module):
    """A stem, one residual block and a classifier."""

    def __init__(self, channels=8):
        super().__init__()
        self.stem = nn.Sequential(*self._unit(3, channels), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(*self._unit(channels, channels), nn.ReLU(), *self._unit(channels, channels))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.head = nn.Linear(channels, 10)

    @staticmethod
    def _unit(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)

    def forward(self, images):
        x = self.stem(images)
        x = (x + self.block(x)).relu()
        return self.head(self.pool(x).flatten(1))


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 16, batch_first=True)
        self.head = nn.Linear(16, 1)

    def forward(self, series):
        return self.head(self.lstm(series)[0][:, -1])


def encoder(dropout=0.0):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, dropout=dropout, batch_first=True)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)


MODELS = {
    "gpt": (Gpt, lambda: torch.randint(VOCABULARY, (BATCH, TOKENS))),
    "resnet": (ResNet, lambda: torch.randn(BATCH, 3, 8, 8)),
    "lstm": (Lstm, lambda: torch.randn(BATCH, TOKENS, 4)),
    "encoder": (encoder, lambda: torch.randn(BATCH, TOKENS, WIDTH)),
}


def build(name, dtype=torch.float32, seed=0):
    """One of `MODELS` and an input for it. PyTorch's own generator is left as it was."""
    make_model, make_input = MODELS[name]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model, x = make_model(), make_input()
    return model.to(dtype), x.to(dtype) if x.is_floating_point() else x


def loss_of(model, x):
    """Cross-entropy against fixed labels, or the squared error where the model gives one number."""
    output = model(x)
    rows = output.reshape(-1, output.shape[-1])
    if rows.shape[-1] == 1:
        return functional.mse_loss(rows, torch.ones_like(rows))
    return functional.cross_entropy(rows, torch.arange(len(rows)) % rows.shape[-1])


def adam(model, **options):
    """Adam, with an epsilon that float16 can hold."""
    return torch.optim.Adam(model.parameters(), **{"eps": 1e-4, **options})


def train_step(model, x, optimizer=None):
    """Forward, backward and, given an optimizer, its step. Returns the loss."""
    model.zero_grad()
    loss = loss_of(model, x)
    loss.backward()
    if optimizer is not None:
        optimizer.step()
    return loss.detach()
