"""A Triton matmul that splits k over programs and adds with atomics gives a different result on each run."""

import torch
import triton
import triton.language as tl

import fpsim.triton


@triton.jit
def split_k(out, a, b, k, TILE: tl.constexpr):
    side = tl.arange(0, TILE)
    inner = tl.program_id(0) * TILE + side
    left = tl.load(a + side[:, None] * k + inner[None, :])
    right = tl.load(b + inner[:, None] * TILE + side[None, :])
    tl.atomic_add(out + side[:, None] * TILE + side[None, :], tl.dot(left, right), sem="relaxed")


torch.manual_seed(0)
a, b = torch.randn(32, 512).half(), torch.randn(512, 32).half()
results = set()
for seed in range(8):
    out = torch.zeros(32, 32)
    with fpsim.triton.simulate(device="a100", seed=seed) as launches:
        split_k[(16,)](out, a, b, 512, TILE=32)
    results.add(out.numpy().tobytes())
print(f"{len(results)} distinct results in 8 runs\n")
print(launches[0])
