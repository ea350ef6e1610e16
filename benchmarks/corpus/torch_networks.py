"""Real networks on small inputs, for the audit's benchmark. The pretrained ones are downloaded."""

import torch
from torch import nn
from torch.nn import functional

TOKENS = 16


def _regression(model, output):
    """The squared error against a fixed random target."""

    def loss():
        y = output()
        target = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
        return functional.mse_loss(y, target.to(y.dtype))

    return model, loss


def _pretrained(kind, name, dtype):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name).to(dtype)


def _language_model(kind, name, dtype):
    model = _pretrained(kind, name, dtype)
    tokens = torch.randint(1000, 20000, (1, TOKENS))
    return model, lambda: model(tokens, labels=tokens).loss


def distilgpt2(dtype):
    return _language_model("AutoModelForCausalLM", "distilbert/distilgpt2", dtype)


def minilm(dtype):
    model = _pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", dtype)
    tokens = torch.randint(1000, 20000, (1, TOKENS))
    return _regression(model, lambda: model(tokens).last_hidden_state)


def resnet(dtype):
    """ResNet-18 at a quarter of its width, untrained."""
    import transformers

    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32, 64, 128], "depths": [2, 2, 2, 2], "num_labels": 10}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(layer_type="basic", **sizes)).to(dtype)
    images = torch.randn(2, 3, 64, 64).to(dtype)
    return model, lambda: model(images, labels=torch.arange(2)).loss


def lstm(dtype):
    model = nn.ModuleDict({"lstm": nn.LSTM(8, 64, 2, batch_first=True), "head": nn.Linear(64, 1)}).to(dtype)
    series = torch.randn(4, TOKENS, 8).to(dtype)
    return _regression(model, lambda: model.head(model.lstm(series)[0]))


def encoder(dtype):
    layer = nn.TransformerEncoderLayer(64, 4, 256, activation="gelu", batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to(dtype)
    x = torch.randn(2, TOKENS, 64).to(dtype)
    return _regression(model, lambda: model(x))


def t5(dtype):
    return _language_model("AutoModelForSeq2SeqLM", "google-t5/t5-small", dtype)


def dinov2(dtype):
    model = _pretrained("AutoModel", "facebook/dinov2-small", dtype)
    images = torch.randn(1, 3, 56, 56).to(dtype)
    return _regression(model, lambda: model(images).last_hidden_state)


NETWORKS = {network.__name__: network for network in (encoder, lstm, resnet, minilm, distilgpt2, t5, dinov2)}
# The audit's rules were settled on these. The others show how it does on a model that it has not seen.
TUNED_ON = ("encoder", "lstm", "resnet", "minilm", "distilgpt2")


def prepared(name, dtype, seed):
    """A model, and a function that runs it and returns a loss."""
    torch.manual_seed(seed)
    return NETWORKS[name](dtype)
