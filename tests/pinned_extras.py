"""The pinned entries that need PyTorch, Triton or JAX. No value here comes from the CPU's own kernels."""

import contextlib
import inspect
import tempfile

import numpy as np

import fpsim
from fpsim.torch.audits.results import OpFinding, Overflow, Underflow, Unjudged
from fpsim.torch.comparison.differences import FIXES, Difference, Gap, RunComparison
from tests.pinned import digest, json_keys, members, parameters, shown

REACHED = {
    "fpsim.torch.Audit.findings[]": OpFinding,
    "fpsim.torch.Audit.unjudged[]": Unjudged,
    "fpsim.torch.Audit.overflow": Overflow,
    "fpsim.torch.Audit.overflows[]": Overflow,
    "fpsim.torch.Audit.underflows[]": Underflow,
    "fpsim.torch.Audit.difference": Difference,
    "fpsim.torch.Audit.comparison": RunComparison,
    "fpsim.torch.Audit.comparison.gaps[]": Gap,
}
# The keys inside these name what a run happened to have: its outcomes, libraries, settings and operations.
_DATA = (".counts.", ".run.versions.", ".run.devices.", ".run.flags.", ".run.skipped.", ".exact.", ".outputs.")
# A finding's detail is a diagnosis's finding, whose keys are pinned with `diagnose`.
_LEFT_OUT = (*_DATA, ".detail.")


def _tensors(*shapes):
    import torch

    return [torch.from_numpy(fpsim.generate("normal", shape, seed=seed)) for seed, shape in enumerate(shapes)]


def torch_surface():
    import torch

    def step():
        """A product, an operation with no reference, an overflow and an underflow."""
        torch.special.bessel_j0(a @ a)
        (a.half() * 60000).sum()
        (a * 1e-9).half()

    (a,) = _tensors((16, 16))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with fpsim.torch.capture("tf32.fpsim"), fpsim.torch.simulate(tf32=True) as report:
            step()
        with fpsim.torch.capture("plain.fpsim"):
            step()
        audit = fpsim.torch.audit("tf32.fpsim", against="plain.fpsim")
    assert audit.first and audit.unjudged and audit.overflow and audit.underflows and audit.difference
    tolerance = fpsim.torch.tolerance(torch.tanh, a, dtype=torch.bfloat16)

    entries = {f"fpsim.torch.Audit.difference.cause {cause}" for cause in FIXES}
    for short in fpsim.torch.__all__:
        name, value = f"fpsim.torch.{short}", getattr(fpsim.torch, short)
        entries.update([name, *(members if inspect.isclass(value) else parameters)(name, value)])
    returned = {"fpsim.torch.simulate()": report, "fpsim.torch.tolerance()": tolerance}
    for name, cls in (REACHED | {name: type(value) for name, value in returned.items()}).items():
        entries.update(members(name, cls))
    for name, value in {"json audit": audit, **{f"{name} json": value for name, value in returned.items()}}.items():
        entries.update(key for key in json_keys(name, value.to_dict()) if not any(part in key for part in _LEFT_OUT))
    return shown(entries)


def torch_golden():
    import torch
    from torch.nn import functional

    bits = {}
    for dtype, tf32 in ((torch.float32, False), (torch.float32, True), (torch.bfloat16, False), (torch.float16, False)):
        x, weight, bias = (each.to(dtype).requires_grad_() for each in _tensors((600, 24), (8, 24), 8))
        with fpsim.torch.simulate("a100", tf32=tf32, seed=3) as report:
            hidden = functional.layer_norm(functional.gelu(functional.linear(x, weight, bias)), (8,))
            bins = torch.zeros(3, 8, dtype=dtype).index_add(0, torch.arange(600) % 3, hidden.softmax(-1))
            (bins * bins).mean().backward()
        assert not report.native
        results = (each.detach().double().numpy() for each in (hidden, bins, weight.grad, bias.grad))
        bits[f"torch.simulate {dtype}{' with tf32' * tf32}"] = digest(*results)
    return bits


def triton_golden():
    """These bits are those of the code that Triton 3.9 compiles."""
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def split_k(out, a, b, k, TILE: tl.constexpr):
        side = tl.arange(0, TILE)
        inner = tl.program_id(0) * TILE + side
        product = tl.dot(tl.load(a + side[:, None] * k + inner), tl.load(b + inner[:, None] * TILE + side))
        tl.atomic_add(out + side, tl.sum(product, axis=1), sem="relaxed")

    a, b = (each.half() for each in _tensors((32, 512), (512, 32)))
    outs = torch.zeros(2, 32)
    with fpsim.triton.simulate("a100", seed=3) as launches:
        for out in outs:
            split_k[(16,)](out, a, b, 512, TILE=32)
    assert not any(launch.approximate for launch in launches)
    return {f"triton.simulate launch {i}": digest(out.numpy()) for i, out in enumerate(outs)}


def _scatter(x, index):
    import jax

    return {"sums": jax.ops.segment_sum(x, index, 3)}


def jax_surface():
    given = fpsim.generate("normal", 500), np.arange(500) % 3
    entries = {f"fpsim.jax.{name}" for name in fpsim.jax.__all__}
    entries.update(members("fpsim.jax.nondeterministic()[]", type(fpsim.jax.nondeterministic(_scatter, *given)[0])))
    return shown(entries)


def jax_golden():
    given = fpsim.generate("normal", 500), np.arange(500) % 3
    return {
        "jax.deterministic": digest(np.asarray(fpsim.jax.deterministic(_scatter)(*given)["sums"])),
        "jax.evaluate": digest(fpsim.evaluate(_scatter, *given, seed=3).value["sums"]),
    }


PARTS = {
    ("torch", "surface"): torch_surface,
    ("torch", "golden"): torch_golden,
    ("triton", "golden"): triton_golden,
    ("jax", "surface"): jax_surface,
    ("jax", "golden"): jax_golden,
}
