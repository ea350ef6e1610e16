"""What the parts share: the ways of computing, the pretrained models and their text, and the table."""

from contextlib import nullcontext
from pathlib import Path

import fpsim

ROOT = Path(__file__).resolve().parents[2]
NATIVE = "native"
WITH_FLOAT64 = "with float64"
WITHOUT_FLOAT64 = "without float64"
WAYS = {
    NATIVE: nullcontext,
    WITH_FLOAT64: lambda: fpsim.torch.reproducible(float64=True),
    WITHOUT_FLOAT64: lambda: fpsim.torch.reproducible(float64=False),
}
REPRODUCIBLE = (WITH_FLOAT64, WITHOUT_FLOAT64)
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "A computer keeps only so many digits of a number, and so it rounds after almost every step. Add the same numbers "
    "in another order, and the last digits of the total change. A graphics card splits a long sum among thousands of "
    "threads, while a laptop works through it a few terms at a time. Neither is wrong. But a network that is being "
    "trained feeds each small difference into the next step, and after an hour the two machines hold different "
    "weights. Their owners then spend a week looking for a bug that is not there. They compare versions, seeds and "
    "data, and find that all of them agree. What they need is arithmetic that leaves the machine no choice at all."
)


def language_model(name, tokens):
    """A pretrained model in float32, and one row with the first tokens of TEXT."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    assert ids.shape[1] >= tokens
    return AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval(), ids[:, :tokens]


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
