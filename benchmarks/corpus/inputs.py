"""Where a case's inputs come from: distributions, awkward patterns, and a real language model."""

import ml_dtypes
import numpy as np

DTYPES = {"binary32": np.float32, "bfloat16": ml_dtypes.bfloat16, "binary16": np.float16}
DISTRIBUTIONS = {
    "uniform": lambda random, shape: random.uniform(size=shape),
    "log-normal": lambda random, shape: random.lognormal(0, 1, shape),
    "offset": lambda random, shape: 10 + random.standard_normal(shape),
    "heavy-tailed": lambda random, shape: random.standard_t(3, shape),
    "sparse": lambda random, shape: np.maximum(random.standard_normal(shape) - 0.5, 0),
    "prices": lambda random, shape: np.round(random.uniform(1, 5, shape), 1),
}
SYNTHETIC = ("normal", "sorted", "constant", "subnormal", "other")
OFFSET = "large offset"
REAL = "distilgpt2"
SENTENCES = (
    "The river rose through the night, and by morning the lower fields were under a foot of brown water.",
    "To add two numbers, line up their exponents, add the significands, and round what does not fit.",
    "She bought three tickets for the 9:40 train to Lyon, then remembered that her brother hated trains.",
    "Prices fell by 2.5% in March, the largest drop since records began, according to the central bank.",
    "def mean(values): return sum(values) / len(values)  # fails on an empty list",
    "Whisk the eggs with the sugar until pale, fold in the flour, and bake for twenty-five minutes.",
    "Nobody on the committee could say who had ordered the second piano, or where it was meant to go.",
    "A cell divides when it has copied its chromosomes and checked the copies for damage.",
)


def record_model(seed):
    """distilgpt2's tensors on a text drawn from the seed, as lists by role. This downloads the model."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).eval()
    text = " ".join(np.random.RandomState(seed).permutation(SENTENCES))
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :128]
    tensors = {role: [] for role in ("norm", "linear", "attention", "hidden")}

    def keep(role):
        def hook(module, inputs, output):
            tensors[role].append([t.detach().numpy() for t in (inputs[0][0], module.weight, module.bias)])

        return hook

    def keep_heads(module, inputs, output):
        tensors["attention"].append(output[0].numpy().reshape(-1, 3, 12, 64).transpose(1, 2, 0, 3))

    for block in model.transformer.h:
        for layer in (block.ln_1, block.ln_2):
            layer.register_forward_hook(keep("norm"))
        for layer in (block.attn.c_attn, block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj):
            layer.register_forward_hook(keep("linear"))
        block.attn.c_attn.register_forward_hook(keep_heads)
        block.mlp.c_fc.register_forward_hook(lambda module, inputs, output: tensors["hidden"].append(output[0].numpy()))
    with torch.no_grad():
        tensors["logits"] = [model(tokens).logits[0].numpy()]
    return tensors


class Draw:
    """One case's source of inputs. Every array is float32, and holds values of the case's format."""

    def __init__(self, kind, fmt, random, model=None):
        self.kind = kind
        self.format = fmt
        self.random = random
        self.model = model
        self.real = kind == REAL
        self.half = fmt != "binary32"

    def round(self, x):
        """`x` rounded to the format, by ml_dtypes or NumPy."""
        return np.asarray(x).astype(DTYPES[self.format]).astype(np.float32)

    def choice(self, options):
        return options[self.random.randint(len(options))]

    def data(self, *shape):
        """Activations of this kind. Sorted ones ascend along the last axis."""
        values = self.random.standard_normal(shape)
        if self.kind == "sorted":
            values = np.sort(values)
        elif self.kind == "constant":
            values = np.full(shape, self.random.uniform(0.05, 2))
        elif self.kind == "subnormal":
            values = values * float(ml_dtypes.finfo(DTYPES[self.format]).smallest_normal) / 4
        elif self.kind == OFFSET:
            values = values + self.choice([-1, 1]) * 10 ** self.random.uniform(*((1, 2) if self.half else (2, 7)))
        elif self.kind == "other":
            values = self.choice(list(DISTRIBUTIONS.values()))(self.random, shape)
        return self.round(values)

    def weights(self, *shape):
        """As `data`, but with no large offset, and never subnormal, since a product of two such is zero."""
        plain = self.kind in ("subnormal", OFFSET)
        return self.round(self.random.standard_normal(shape)) if plain else self.data(*shape)

    def _some_rows(self, x, count):
        """Half the time they include the first token's, which holds the model's largest outliers."""
        start = self.choice([0, self.random.randint(len(x) - count)])
        return self.round(x[start : start + count])

    def rows(self, role, count):
        """Rows such as a layer takes: `hidden` activations, `logits`, or the input of a `norm`."""
        if not self.real:
            return self.data(count, self.choice([10, 100, 768, 4096]))
        recorded = self.choice(self.model[role])
        return self._some_rows(recorded[0] if role == "norm" else recorded, 2 if role == "logits" else count)

    def norm_layer(self):
        """x, weight and bias."""
        if self.real:
            x, weight, bias = self.choice(self.model["norm"])
            return self._some_rows(x, 8), self.round(weight), self.round(bias)
        x = self.rows("norm", 8)
        return x, self.weights(x.shape[1]), self.data(x.shape[1])

    def linear_layer(self, rows, columns):
        """x, a weight with a row for each output, and bias."""
        if self.real:
            x, weight, bias = self.choice(self.model["linear"])
            chosen = self.random.choice(len(bias), columns, replace=False)
            return self._some_rows(x, rows), self.round(weight.T[chosen]), self.round(bias[chosen])
        n = self.choice([32, 200, 768, 2048])
        return self.data(rows, n), self.weights(columns, n), self.data(columns)

    def heads(self):
        """q, k and v for two heads."""
        length = self.choice([16, 48, 128])
        if self.real:
            first = self.random.randint(11)
            return [self.round(x[first : first + 2, :length]) for x in self.choice(self.model["attention"])]
        return [self.weights(2, length, 32), self.weights(2, length, 32), self.data(2, length, 32)]
