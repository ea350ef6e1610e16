"""Measure `fpsim.torch.audit` on real models: false alarms, planted faults, and speed.

    python -m benchmarks.audit [alarms] [faults] [speed] [--model NAME] [--dtype NAME] [--seed 0]

It needs PyTorch and transformers, and downloads the pretrained models. The targets are that every operation is
judged, with no false alarm in float32 and under 0.1% in the half types; that 90% of the planted faults are flagged in
float32 and 80% in the half types, first in the right module; that a whole training step of distilgpt2 is audited
in 2 GB, and one wrong element in its largest product is found; and that `--sample` takes under 10 s of CPU for its
forward and backward pass on 16 tokens. The exit status is 1 if one is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter, namedtuple
from pathlib import Path

import torch

import fpsim.torch
from benchmarks.corpus import torch_faults
from benchmarks.corpus.torch_networks import NETWORKS, TUNED_ON, prepared

DTYPES = ("float32", "bfloat16", "float16")
ALARMS = ("undecided", "lower-precision", "not-rounding")
MOST_HALF_ALARMS = 0.001
LEAST_FLAGGED = {"float32": 0.9, "bfloat16": 0.8, "float16": 0.8}
MOST_SAMPLE_SECONDS, MOST_BYTES = 10, 2e9
# Each fault is planted in up to this many modules of a model, spread from the first to the last.
SITES = 3
Cost = namedtuple("Cost", "verdict seconds peak")
# A new process's own peak is in /proc. getrusage would count its parent's too.
TIMED_AUDIT = """
import re, sys, time
import fpsim.torch
print(fpsim.torch.audit(sys.argv[1], whole=sys.argv[2] == "whole").verdict)
print(time.process_time(), 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""


def alarms(path, names, dtypes, seed):
    """Forward, backward and an Adam step on PyTorch's own kernels, where every flag is a false alarm."""
    totals = {dtype: Counter() for dtype in dtypes}
    for name in names:
        for dtype in dtypes:
            model, loss = prepared(name, getattr(torch, dtype), seed)
            optimizer = torch.optim.Adam(model.parameters(), eps=1e-4 if dtype == "float16" else 1e-8)
            with fpsim.torch.capture(path, model):
                loss().backward()
                optimizer.step()
            del model, loss, optimizer
            audit = fpsim.torch.audit(path)
            totals[dtype].update(audit.counts)
            print(name, dtype, sum(audit.counts.values()), audit.counts, flush=True)
            flagged = [f"{f.verdict} {f.op} {f.output} {f.module}" for f in audit.findings if f.verdict != "rounding"]
            for line in flagged + sorted({f"unjudged {u.op}: {u.reason}" for u in audit.unjudged if not u.share}):
                print("   ", line)
    met = True
    for dtype, counts in totals.items():
        flagged = sum(counts[verdict] for verdict in ALARMS)
        print(f"{dtype}: {flagged} false alarms and {counts['unjudged']} unjudged in {counts.total():,} operations")
        met &= not counts["unjudged"] and flagged <= (dtype != "float32") * MOST_HALF_ALARMS * counts.total()
    return met


def sites(model, loss, fault):
    """Some of the modules in whose own code the fault changes a result."""
    running, changed = [], {}
    planted = torch_faults.Planted(fault, harmless=True)

    def leave(*_):
        name, before = running.pop()
        if planted.changed > before:
            changed[name] = None
        planted.changed = before

    hooks = []
    for name, module in model.named_modules():
        hooks.append(module.register_forward_pre_hook(lambda *_, name=name: running.append((name, planted.changed))))
        hooks.append(module.register_forward_hook(leave))
    with planted:
        loss()
    for hook in hooks:
        hook.remove()
    names = list(changed)
    return list(dict.fromkeys(names[i * (len(names) - 1) // (SITES - 1)] for i in range(SITES))) if names else []


def first_flag(path, model, loss, fault, site):
    """The first finding when the fault is in one module. Only that module's parent is captured, for speed."""
    with (
        torch_faults.inside(model.get_submodule(site)) as armed,
        torch_faults.Planted(fault, armed),
        fpsim.torch.capture(path, model, modules=[site.rpartition(".")[0] or site]),
    ):
        loss()
    return fpsim.torch.audit(path).first


def faults(path, names, dtypes, seed):
    met = True
    for dtype in dtypes:
        planted, flagged, named = Counter(), Counter(), Counter()
        for name in names:
            model, loss = prepared(name, getattr(torch, dtype), seed)
            for fault in torch_faults.FAULTS:
                for site in sites(model, loss, fault):
                    first = first_flag(path, model, loss, fault, site)
                    planted[fault.__name__] += 1
                    flagged[fault.__name__] += first is not None
                    named[fault.__name__] += first is not None and first.module == site
                    if first is None or first.module != site:
                        print(f"    missed {fault.__name__} in {name} {dtype} {site}: {first and first.module}")
        print(dtype, ", ".join(f"{fault} {flagged[fault]}/{count}" for fault, count in planted.items()))
        print(
            f"{dtype}: {flagged.total()} of {planted.total()} flagged, {named.total()} in the right module", flush=True
        )
        met &= named == flagged and flagged.total() >= LEAST_FLAGGED[dtype] * planted.total()
    return met


def timed(path, label, extent="whole"):
    """The verdict on a capture, the CPU time and the peak memory, from a process of its own."""
    # A pool's idle threads spin, which counts as CPU time.
    one_thread = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    command = [sys.executable, "-c", TIMED_AUDIT, path, extent]
    done = subprocess.run(command, env=one_thread, check=True, capture_output=True, text=True)
    verdict, seconds, peak = done.stdout.split()
    costs = f"{float(seconds):.1f} s of CPU with imports, {int(peak) / 1e6:,.0f} MB at most"
    print(
        f"distilgpt2, {label}, {path.stat().st_size / 1e6:,.0f} MB captured, {extent}: {verdict}, {costs}", flush=True
    )
    return Cost(verdict, float(seconds), int(peak))


def one_wrong_element(op, args, kwargs):
    """One sign flipped in the gradient of the output layer's weights, the product with the most results."""
    if op is not torch.ops.aten.mm.default or len(args[0]) * args[1].shape[1] < 10**7:
        return None
    wrong = op(*args, **kwargs)
    wrong.view(-1)[12_345_678] *= -1
    return wrong


def speed(path, names, dtypes, seed):
    model, loss = prepared("distilgpt2", torch.float32, seed)
    optimizer = torch.optim.AdamW(model.parameters())
    with torch_faults.Planted(one_wrong_element), fpsim.torch.capture(path, model):
        loss().backward()
    planted = timed(path, "forward and backward with one wrong element")
    sampled = timed(path, "the same", "sample")
    optimizer.zero_grad()
    with fpsim.torch.capture(path, model):
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    correct = timed(path, "a step with clipping and AdamW")
    right = (planted.verdict, correct.verdict) == ("not-rounding", "rounding")
    peak = max(planted.peak, sampled.peak, correct.peak)
    return right and sampled.seconds < MOST_SAMPLE_SECONDS and peak < MOST_BYTES


def main():
    parts = {part.__name__: part for part in (alarms, faults, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--model", action="append", choices=list(NETWORKS))
    parser.add_argument("--dtype", action="append", choices=DTYPES)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments = Path(folder, "run.fpsim"), given.model or TUNED_ON, given.dtype or DTYPES, given.seed
        met = [parts[name](*arguments) for name in given.parts or parts]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
