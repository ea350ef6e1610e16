"""Triton kernels in the usual styles. `python -m tests.ptx.triton_ptx` stores their PTX in kernels/."""

import triton
import triton.language as tl


@triton.jit
def softmax(out, x, stride, width, TILE: tl.constexpr):
    """One program a row."""
    column = tl.arange(0, TILE)
    inside = column < width
    place = tl.program_id(0) * stride + column
    row = tl.load(x + place, mask=inside, other=float("-inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + place, weights / tl.sum(weights, 0), mask=inside)


@triton.jit
def layer_norm(out, x, gain, bias, width, epsilon, TILE: tl.constexpr):
    """One program a row, in three passes over its tiles."""
    x += tl.program_id(0) * width
    out += tl.program_id(0) * width
    lane = tl.arange(0, TILE)
    sums = tl.zeros((TILE,), tl.float32)
    for start in range(0, width, TILE):
        sums += tl.load(x + start + lane, mask=start + lane < width, other=0).to(tl.float32)
    mean = tl.sum(sums, 0) / width
    squares = tl.zeros((TILE,), tl.float32)
    for start in range(0, width, TILE):
        inside = start + lane < width
        centred = tl.where(inside, tl.load(x + start + lane, mask=inside, other=0).to(tl.float32) - mean, 0)
        squares += centred * centred
    scale = 1 / tl.sqrt(tl.sum(squares, 0) / width + epsilon)
    for start in range(0, width, TILE):
        column = start + lane
        inside = column < width
        normal = (tl.load(x + column, mask=inside).to(tl.float32) - mean) * scale
        scaled = normal * tl.load(gain + column, mask=inside) + tl.load(bias + column, mask=inside)
        tl.store(out + column, scaled, mask=inside)


@triton.jit
def matmul(out, a, b, m, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr):
    """One program a square tile of the product of two row-major matrices."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0.0)
        right = tl.load(b + inner[:, None] * n + columns, mask=(inner[:, None] < k) & (columns < n), other=0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * n + columns, total, mask=(rows < m) & (columns < n))


@triton.jit
def attention(out, q, k, v, length, scale, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """Causal attention with a running softmax: one program a tile of one head's queries."""
    first = tl.program_id(0) * TILE
    lane = tl.arange(0, TILE)
    tile = tl.program_id(1) * length * WIDTH + lane[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    queries = tl.load(q + first * WIDTH + tile)
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    mixed = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, first + TILE, TILE):
        scores = tl.dot(queries, tl.trans(tl.load(k + start * WIDTH + tile))) * scale
        scores = tl.where(start + lane[None, :] <= first + lane[:, None], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        decay = tl.exp(peak - higher)
        values = tl.load(v + start * WIDTH + tile)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None])
        mass = mass * decay + tl.sum(weights, 1)
        peak = higher
    tl.store(out + first * WIDTH + tile, mixed / mass[:, None])


@triton.jit
def atomic_sum(out, x, n, TILE: tl.constexpr):
    """Each program adds its tile's sum to the total."""
    place = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.atomic_add(out, tl.sum(tl.load(x + place, mask=place < n, other=0.0), 0))


@triton.jit
def scale_unmasked(out, x, factor, TILE: tl.constexpr):
    """Has no mask, so the arrays must be whole tiles."""
    place = tl.program_id(0) * TILE + tl.arange(0, TILE)
    values = tl.load(x + place)
    tl.store(out + place, values * factor)


@triton.jit
def racing_sum(out, x, TILE: tl.constexpr):
    """Like `atomic_sum`, but its programs race."""
    part = tl.sum(tl.load(x + tl.program_id(0) * TILE + tl.arange(0, TILE)), 0)
    total = tl.load(out)
    tl.store(out, total + part)
