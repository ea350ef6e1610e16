"""Cases of softmax, log_softmax, layer_norm, rms_norm and attention."""

import numpy as np

from benchmarks.corpus.case import Case, adders, pytorch, simulated, welford

LOG2_E = np.float32(np.log2(np.e))


def online_sum(x, block=64, rescale=True):
    """Each row's maximum and its sum of exp(x - maximum), in one pass over blocks."""
    top = np.full((len(x), 1), -np.inf, np.float32)
    total = np.zeros_like(top)
    for start in range(0, x.shape[-1], block):
        part = x[:, start : start + block]
        new_top = np.maximum(top, part.max(axis=-1, keepdims=True))
        if rescale:
            total = total * np.exp(top - new_top)
        total = total + np.exp(part - new_top).sum(axis=-1, keepdims=True)
        top = new_top
    return top, total


def softmax(draw, op):
    x = draw.rows("logits", 4)
    shifted = x - x.max(axis=-1, keepdims=True)
    powers = np.exp(shifted)

    def finish(total, powers=powers):
        return powers / total if op == "softmax" else shifted - np.log(total)

    correct = {name: finish(add(powers)[:, None]) for name, add in adders(draw).items()}
    correct["online"] = finish(online_sum(x)[1])
    base_two = np.exp2(shifted * LOG2_E)
    correct["exp2"] = finish(base_two.sum(axis=-1, keepdims=True), base_two)
    correct |= pytorch(draw, lambda torch, x: getattr(x, op)(-1), x)
    correct |= simulated(draw, ["torch"] if x.size < 10_000 else [], op, x, axis=-1)
    total = powers.sum(axis=-1, keepdims=True)
    bugs = {
        "dropped term": finish(powers[:, :-1].sum(axis=-1, keepdims=True)),
        "doubled term": finish(total + powers[:, :1]),
        "padding not masked": finish(total + 8 * np.exp(-x.max(axis=-1, keepdims=True))),
        "sum not rescaled": finish(online_sum(x, rescale=False)[1]),
        "wrong epsilon": finish(total + np.float32(1e-3)),
    }
    return Case(op, (x,), {"axis": -1}, correct, bugs)


def layer_norm(draw, op):
    x, weight, bias = draw.norm_layer()
    n = np.float32(x.shape[-1])
    eps = np.float32(1e-5)

    def finish(mean, variance, eps=eps):
        return (x - mean[:, None]) / np.sqrt(variance + eps)[:, None] * weight + bias

    correct = {}
    for name, add in adders(draw).items():
        mean = add(x) / n
        correct[name] = finish(mean, add(np.square(x - mean[:, None])) / n)
    mean, squares = welford(x)
    scale = 1 / np.sqrt(squares / n + eps)
    correct["Welford, scale and shift"] = (x * scale[:, None] - (mean * scale)[:, None]) * weight + bias
    correct |= pytorch(draw, lambda torch, x, *rest: torch.layer_norm(x, x.shape[-1:], *rest), x, weight, bias)
    correct |= simulated(draw, ["torch"], op, x, weight, bias)
    mean, variance = x.mean(axis=-1), x.var(axis=-1)
    bugs = {
        "wrong epsilon": finish(mean, variance, np.float32(draw.choice([1e-12, 1e-6, 1e-3]))),
        "epsilon outside the root": finish(mean, np.square(np.sqrt(variance) + eps), 0),
        "wrong divisor": finish(mean, x.var(axis=-1, ddof=1)),
        "dropped term": finish(x[:, :-1].sum(axis=-1) / n, variance),
        "missing bias": finish(mean, variance) - bias,
    }
    return Case(op, (x, weight, bias), {}, correct, bugs)


def rms_norm(draw, op):
    x, weight, _ = draw.norm_layer()
    n = np.float32(x.shape[-1])

    def normalised(squares, eps=1e-5):
        return x * (1 / np.sqrt(squares / n + np.float32(eps)))[:, None]

    squares = np.square(x).sum(axis=-1)
    correct = {name: normalised(add(x * x)) * weight for name, add in adders(draw).items()}
    correct["rounded before the weight"] = draw.round(normalised(squares)) * weight
    correct |= pytorch(draw, lambda torch, x, weight: torch.rms_norm(x, x.shape[-1:], weight, 1e-5), x, weight)
    bugs = {
        "wrong epsilon": normalised(squares, draw.choice([1e-12, 1e-6, 1e-3])) * weight,
        "wrong divisor": normalised(squares * n / (n - 1)) * weight,
        "dropped tail": normalised(np.square(x[:, :-8]).sum(axis=-1)) * weight,
        "off by one": normalised(squares) * np.roll(weight, 1),
    }
    return Case(op, (x, weight), {}, correct, bugs)


def _plain_attention(q, k, v, allowed, scale, rounded=np.asarray):
    scores = np.where(allowed, rounded(rounded(q @ k.swapaxes(-1, -2)) * scale), np.float32(-np.inf))
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return rounded(powers / powers.sum(axis=-1, keepdims=True)) @ v


def _flash_attention(q, k, v, allowed, scale, rounded, block=16, rescale=True):
    """Keys come in blocks, and probabilities are rounded to the inputs' format before they meet v."""
    top = np.full((*q.shape[:-1], 1), -np.inf, np.float32)
    total = np.zeros_like(top)
    output = np.zeros_like(q)
    for start in range(0, k.shape[-2], block):
        keys = slice(start, start + block)
        scores = np.where(allowed[:, keys], q @ k[:, keys].swapaxes(-1, -2) * (scale * LOG2_E), np.float32(-np.inf))
        new_top = np.maximum(top, scores.max(axis=-1, keepdims=True))
        powers = np.exp2(scores - new_top)
        shrink = np.exp2(top - new_top)
        total = total * shrink + powers.sum(axis=-1, keepdims=True)
        output = (output * shrink if rescale else output) + rounded(powers) @ v[:, keys]
        top = new_top
    return output / total


def attention(draw, op):
    q, k, v = draw.heads()
    length = q.shape[-2]
    causal = draw.choice([False, True])
    allowed = np.tri(length, dtype=bool) | (not causal)
    scale = np.float32(q.shape[-1] ** -0.5)
    correct = {
        "NumPy": _plain_attention(q, k, v, allowed, scale),
        "scaled queries": _plain_attention(q * scale, k, v, allowed, np.float32(1)),
        "rounded steps": _plain_attention(q, k, v, allowed, scale, draw.round),
        "flash": _flash_attention(q, k, v, allowed, scale, draw.round),
    }
    correct |= pytorch(
        draw,
        lambda torch, *x: torch.nn.functional.scaled_dot_product_attention(*x, is_causal=causal)[0],
        *(x[None] for x in (q, k, v)),
    )
    flipped = allowed.copy()
    flipped[draw.random.randint(1, length), draw.random.randint(length)] ^= True
    bugs = {
        "mask element": _plain_attention(q, k, v, flipped, scale),
        "off by one": _plain_attention(q, k, v, np.tri(length, k=1, dtype=bool) | (not causal), scale),
        "dropped term": _plain_attention(q, k[:, :-1], v[:, :-1], allowed[:, :-1], scale),
        "wrong divisor": _plain_attention(q, k, v, allowed, scale / np.float32(np.sqrt(2))),
        "sum not rescaled": _flash_attention(q, k, v, allowed, scale, draw.round, rescale=False),
    }

    def narrowed(narrow):
        return _plain_attention(narrow(q), narrow(k), narrow(v), allowed, scale)

    return Case(op, (q, k, v), {"causal": causal}, correct, bugs, narrowed)


CASES = {
    "softmax": softmax,
    "log_softmax": softmax,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "attention": attention,
}
