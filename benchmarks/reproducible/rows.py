"""Count the logits of SmolLM2-135M that change with the batch, with left padding, and with the KV cache.

The target is that none does, by either way.
"""

import torch

from benchmarks.reproducible.common import REPRODUCIBLE, SMOLLM2, WAYS, language_model, print_table

BATCH = 4
LENGTH = 12
PADDING = 5
PROMPT = 8


def alone(model, ids):
    return model(ids[:1]).logits[0]


def in_a_batch(model, ids):
    return model(ids.roll(1, 0)).logits[1]


def left_padded(model, ids):
    row = torch.nn.functional.pad(ids[:1], (PADDING, 0))
    mask = torch.nn.functional.pad(torch.ones_like(ids[:1]), (PADDING, 0))
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(row, attention_mask=mask, position_ids=positions).logits[0, PADDING:]


def decoded(model, ids):
    cache, logits = None, []
    for tokens in ids[:1].tensor_split(list(range(PROMPT, LENGTH)), 1):
        output = model(tokens, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits.append(output.logits[0])
    return torch.cat(logits)


# Each has the length of its rows, and another way to the first row's logits.
VARIANTS = {
    f"One token, in a batch of {BATCH}": (1, in_a_batch),
    f"{LENGTH} tokens, in a batch of {BATCH}": (LENGTH, in_a_batch),
    f"{LENGTH} tokens, after {PADDING} of left padding": (LENGTH, left_padded),
    f"{LENGTH} tokens, the last {LENGTH - PROMPT} decoded one by one": (LENGTH, decoded),
}


@torch.no_grad()
def measure(_options):
    model, ids = language_model(SMOLLM2, BATCH * LENGTH)
    ids = ids.view(BATCH, LENGTH)
    rows, missed = [], []
    for variant, (length, compute) in VARIANTS.items():
        changed = {}
        for way, mode in WAYS.items():
            with mode():
                expected, found = alone(model, ids[:, :length]), compute(model, ids[:, :length])
            changed[way] = int((expected.view(torch.int32) != found.view(torch.int32)).sum())
        rows.append([variant, *(f"{count:,}" for count in (expected.numel(), *changed.values()))])
        missed += [f"{variant}, {way}" for way in REPRODUCIBLE if changed[way]]
    print("Logits whose bits differ from those of the row alone, in one forward pass\n")
    print_table(["Row", "Logits", *map(str.capitalize, WAYS)], rows)
    return missed
