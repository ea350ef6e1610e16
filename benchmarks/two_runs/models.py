"""The models, their data and the places where bugs go. For another set, add its subjects and a line to `SETS`.

Each model takes a batch as keywords and returns its loss under "loss", as Hugging Face's do. So the loss belongs to the
model itself, whose name is empty. A language model's first block is frozen, since the optimiser's work on each tensor
is much of an audit's time. Gradients still pass through it to the embedding.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, CLASSES = 32, 5
ADAMW = {"lr": 5e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
SGD = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def _only_branch(block, x):
    return nn.Sequential.forward(block, x)


@dataclass(frozen=True)
class Subject:
    """A model to train. `example` draws one example from a NumPy generator, and `switches` are those that reach it.

    `sites` names a module for each role that the model has, and a bug is planted only if its role is there:

    - `entry` is the first to read the batch, `first_product` the first that autocast changes, `first_dropout` the first
      to draw, and `first_training` the first that `eval()` changes.
    - `layer` has a weight, and `branch` has one and is bypassed by a residual connection.
    - `residual` adds its input to its result, and `without_residual` is its `forward` with that left out.
    - `norm`, `batch_norm`, `activation` and `attention` are what they say. `gelu` is an exact `nn.GELU`, and
      `tanh_gelu` is GELU's approximation, written out.
    """

    name: str
    build: Callable
    example: Callable
    batch: int
    loss: str
    switches: tuple[str, ...]
    sites: dict[str, str]
    without_residual: Callable = _only_branch
    optimizer: type = torch.optim.AdamW
    options: dict = field(default_factory=ADAMW.copy)

    @property
    def is_language_model(self):
        return self.example is tokens

    @property
    def is_forecaster(self):
        return self.example is series


def series(rng):
    walk = rng.normal(size=(4, 3)).cumsum(0) / 2
    return {"x": walk[:-1], "labels": walk[1:, :1]}


def image(rng):
    return {"x": rng.normal(size=(3, 8, 8)), "labels": rng.integers(CLASSES)}


def tokens(rng):
    text = rng.integers(VOCABULARY, size=6)
    return {"input_ids": text, "labels": text}


class CausalAttention(nn.MultiheadAttention):
    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype)
        return super().forward(x, x, x, attn_mask=mask, is_causal=True, need_weights=False)[0]


class AttentionForecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 16, batch_first=True)
        self.dropout = nn.Dropout(0.1)
        self.mixer = Residual(nn.LayerNorm(16), CausalAttention(16, 2, batch_first=True))
        self.refiner = Residual(nn.Linear(16, 16), nn.GELU())
        self.head = nn.Linear(16, 1)

    def forward(self, x, labels):
        # A dropout mask is drawn in memory order, and the kernels lay out an LSTM's result differently.
        states = self.dropout(self.lstm(x)[0].contiguous())
        return {"loss": functional.mse_loss(self.head(self.refiner(self.mixer(states))), labels)}


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()

        def convolved(channels):
            return nn.Conv2d(channels, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)

        self.stem = nn.Sequential(*convolved(3), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.block = Residual(*convolved(8), nn.ReLU(inplace=True), *convolved(8))
        self.head = nn.Sequential(
            nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(8, CLASSES)
        )

    def forward(self, x, labels):
        return {"loss": functional.cross_entropy(self.head(self.block(self.stem(x))), labels)}


def gpt2():
    import transformers

    sizes = {"n_positions": 8, "n_embd": 16, "n_inner": 32, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(VOCABULARY, attn_pdrop=0.0, resid_pdrop=0.0, use_cache=False, **sizes)
    model = transformers.GPT2LMHeadModel(config)
    model.transformer.h[0].requires_grad_(False)
    return model


def _gpt2_without_residual(block, x, _cache, _position, mask, *_, **__):
    x = block.attn(block.ln_1(x), attention_mask=mask)[0] + x
    return (block.mlp(block.ln_2(x)),)


class GatedForecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.LSTM(3, 6, num_layers=2, bidirectional=True)
        self.gate = Residual(nn.Linear(12, 12), nn.ELU(), nn.Dropout(0.25), nn.Linear(12, 24), nn.GLU())
        self.norm = nn.LayerNorm(12)
        self.readout = nn.Linear(12, 1, bias=False)

    def forward(self, x, labels):
        states, _ = self.encoder(x.transpose(0, 1))
        return {"loss": functional.huber_loss(self.readout(self.norm(self.gate(states.mean(0)))), labels[:, -1])}


class DepthwiseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 2, stride=2)
        depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.block = Residual(depthwise, nn.GroupNorm(2, 8), nn.Conv2d(8, 16, 1), nn.GELU(), nn.Conv2d(16, 8, 1))
        self.neck = nn.Sequential(nn.Dropout2d(0.2), nn.BatchNorm2d(8), nn.Hardswish())
        self.classifier = nn.Linear(8, CLASSES)

    def forward(self, x, labels):
        features = self.neck(self.block(self.patches(x))).mean((2, 3))
        return {"loss": functional.cross_entropy(self.classifier(features), labels)}


def llama():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(VOCABULARY, **sizes, **heads))
    model.model.layers[0].requires_grad_(False)
    return model


def _llama_without_residual(layer, x, **keywords):
    x = layer.self_attn(hidden_states=layer.input_layernorm(x), **keywords)[0]
    return x + layer.mlp(layer.post_attention_layernorm(x))


TUNING = (
    Subject(
        "lstm-attention",
        AttentionForecaster,
        series,
        batch=3,
        loss="mse_loss",
        switches=("no-onednn", "math"),
        sites={
            "entry": "lstm",
            "first_product": "lstm",
            "first_dropout": "dropout",
            "first_training": "dropout",
            "layer": "refiner.0",
            "branch": "refiner.0",
            "residual": "mixer",
            "norm": "mixer.0",
            "activation": "refiner.1",
            "gelu": "refiner.1",
            "attention": "mixer.1",
        },
    ),
    Subject(
        "resnet",
        ResNet,
        image,
        batch=4,
        loss="cross_entropy",
        switches=("no-onednn",),
        sites={
            "entry": "stem.0",
            "first_product": "stem.0",
            "first_dropout": "head.3",
            "first_training": "stem.1",
            "layer": "block.3",
            "branch": "block.3",
            "residual": "block",
            "norm": "block.4",
            "batch_norm": "block.1",
            "activation": "block.2",
        },
        optimizer=torch.optim.SGD,
        options=SGD,
    ),
    Subject(
        "gpt2",
        gpt2,
        tokens,
        batch=2,
        loss="cross_entropy",
        switches=("math", "eager"),
        sites={
            "entry": "transformer.wte",
            "first_product": "transformer.h.0.attn.c_attn",
            "first_dropout": "transformer.drop",
            "first_training": "transformer.drop",
            "layer": "transformer.h.1.attn.c_proj",
            "branch": "transformer.h.1.mlp.c_fc",
            "residual": "transformer.h.1",
            "norm": "transformer.h.1.ln_2",
            "activation": "transformer.h.1.mlp.act",
            "tanh_gelu": "transformer.h.1.mlp.act",
            "attention": "transformer.h.1.attn",
        },
        without_residual=_gpt2_without_residual,
    ),
)

HELD_OUT = (
    Subject(
        "gated-bilstm",
        GatedForecaster,
        series,
        batch=4,
        loss="huber_loss",
        switches=("no-onednn",),
        sites={
            "entry": "encoder",
            "first_product": "encoder",
            "first_dropout": "gate.2",
            "first_training": "gate.2",
            "layer": "gate.0",
            "branch": "gate.3",
            "residual": "gate",
            "norm": "norm",
            "activation": "gate.1",
        },
    ),
    Subject(
        "depthwise",
        DepthwiseNet,
        image,
        batch=3,
        loss="cross_entropy",
        switches=("no-onednn",),
        sites={
            "entry": "patches",
            "first_product": "patches",
            "first_dropout": "neck.0",
            "first_training": "neck.0",
            "layer": "block.0",
            "branch": "block.2",
            "residual": "block",
            "norm": "block.1",
            "batch_norm": "neck.1",
            "activation": "neck.2",
            "gelu": "block.3",
        },
        optimizer=torch.optim.SGD,
        options=SGD | {"nesterov": True},
    ),
    Subject(
        "llama",
        llama,
        tokens,
        batch=2,
        loss="cross_entropy",
        switches=("math", "eager"),
        sites={
            "entry": "model.embed_tokens",
            "first_product": "model.layers.0.self_attn.q_proj",
            "layer": "model.layers.1.self_attn.v_proj",
            "branch": "model.layers.1.mlp.down_proj",
            "residual": "model.layers.1",
            "norm": "model.layers.1.post_attention_layernorm",
            "activation": "model.layers.1.mlp.act_fn",
            "attention": "model.layers.1.self_attn",
        },
        without_residual=_llama_without_residual,
        options=ADAMW | {"betas": (0.9, 0.95)},
    ),
)

SETS = {"tuning": TUNING, "held-out": HELD_OUT}
SUBJECTS = {subject.name: subject for subjects in SETS.values() for subject in subjects}
