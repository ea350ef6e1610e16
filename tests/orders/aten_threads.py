"""PyTorch's CUDA kernels restated a thread at a time, on NumPy scalars and a flat memory, sharing no code."""

import itertools
import math

import gmpy2
import numpy as np

F = np.float32


def rounded(function, *operands):
    with gmpy2.ieee(32):
        return F(function(*(gmpy2.mpfr(float(x)) for x in operands)))


def fused(a, b, c):
    return rounded(gmpy2.fma, a, b, c)


def unfused(a, b, c):
    return a * b + c


def up(a, b):
    return (a + b - 1) // b


def floor_power(n):
    return 2 ** int(math.log2(n))


class Sum:
    def __init__(self, number=F):
        self.zero = number(0)

    def take(self, total, x):
        return total + x

    combine = take


class Welford:
    zero = (F(0), F(0), F(0))

    def __init__(self, mul_add):
        self.mul_add = mul_add

    def take(self, state, x):
        mean, m2, n = state
        new = mean + (x - mean) / (n + F(1))
        return new, self.mul_add(x - mean, x - new, m2), n + F(1)

    def combine(self, a, b):
        if not a[2] or not b[2]:
            return a if a[2] else b
        d, r = b[0] - a[0], b[2] / (a[2] + b[2])
        return self.mul_add(d, r, a[0]), self.mul_add(d * d * a[2], r, a[1] + b[1]), a[2] + b[2]


class LayerNormWelford(Welford):
    def take(self, state, x):
        mean, m2, n = state
        new = self.mul_add(x - mean, F(1) / (n + F(1)), mean)
        return new, self.mul_add(x - mean, x - new, m2), n + F(1)

    def combine(self, b, a):
        n = a[2] + b[2]
        if not n:
            return self.zero
        d, ra, rb = b[0] - a[0], a[2] * (F(1) / n), b[2] * (F(1) / n)
        return self.mul_add(ra, a[0], rb * b[0]), self.mul_add(d * d * a[2], rb, a[1] + b[1]), n


def chain(step, start, items):
    for item in items:
        start = step(start, item)
    return start


def halve(ops, values):
    values, offset = list(values), len(values) // 2
    while offset:
        for t in range(offset):
            values[t] = ops.combine(values[t], values[t + offset])
        offset //= 2
    return values[0]


def block_reduce(ops, threads):
    return halve(ops, [halve(ops, threads[w : w + 32]) for w in range(0, len(threads), 32)])


def reduction(ops, memory, offset, reduced, kept, *, unroll=4, vector=4, sms=132, first=None):
    """Each output's state. `reduced` and `kept` are the (size, stride) of merged loops, fastest first."""

    def addresses(loops):
        return [sum(at) for at in itertools.product(*([i * step for i in range(size)] for size, step in loops[::-1]))]

    inputs, outputs = addresses(reduced), addresses(kept)
    n, m = len(inputs), len(outputs)
    inner = not kept or reduced[0][1] < kept[0][1]
    vectorised = inner and n >= 128 and reduced == [(n, 1)]
    q = 4 if not inner and kept[0][1] == 1 else 1
    while q > 1 and any(x % q for x in (offset, kept[0][0], *(step for _, step in reduced + kept[1:]))):
        q //= 2
    dim0, dim1 = (n // vector if vectorised else n, m) if inner else (m // q, n)
    most = 512 // q
    height = min(floor_power(dim1), most // min(floor_power(dim0), 32))
    width = min(floor_power(dim0), most // height)
    step_in, step_out = (width, 1) if inner else (1, width)
    xs, ys, blocks = step_in, 1, 1
    if up(n, step_in) >= min(16 * height, 256):
        step_in, ys = step_in * height, height
        grid, target, each = up(m // q, step_out), sms * (2048 // (width * height)), up(n, step_in)
        if each >= 256 and grid <= target:
            blocks = max(min(up(target, grid), up(each, 16)), up(each, 256))
            step_in *= blocks

    def thread(base, x, y, block):
        index = x + xs * (y + ys * block)
        slots = [ops.zero] * (vector if vectorised else unroll)
        if not vectorised:
            for turn, i in enumerate(range(index, n, step_in)):
                slots[turn % unroll] = ops.take(slots[turn % unroll], memory[base + inputs[i]])
            return chain(ops.combine, slots[0], slots[1:])
        end, shift = n, base % vector
        if shift:
            if shift <= x < vector and y == block == 0:
                slots[0] = ops.take(slots[0], memory[base - shift + x])
            base, end = base - shift + vector, end + shift - vector
        while index * vector + vector - 1 < end:
            slots = [ops.take(slot, memory[base + index * vector + i]) for i, slot in enumerate(slots)]
            index += step_in
        if y == block == 0 and x < end % vector:
            slots[0] = ops.take(slots[0], memory[base + end - end % vector + x])
        return chain(ops.combine, slots[0], slots[1:])

    def output(base):
        staged = [
            halve(ops, [halve(ops, [thread(base, x, y, block) for x in range(xs)]) for y in range(ys)])
            for block in range(blocks)
        ]
        if blocks == 1:
            return staged[0]
        last = [[chain(ops.combine, ops.zero, staged[x + xs * y :: xs * ys]) for y in range(ys)] for x in range(xs)]
        return halve(ops, [halve(ops, column) for column in last])

    return [output(offset + start) for start in outputs[:first]]


def scan_row(row, rows):
    """In the type of the row's own scalars."""
    zero = row.dtype.type(0)
    log_x = (9 + math.ceil(math.log2(len(row))) - math.ceil(math.log2(rows))) % 2**32 // 2
    log_x = min(max(4, log_x), 9)
    threads, total, out = 2**log_x, zero, []
    for first in range(0, len(row), 2 * threads):
        shared = [row[i] if i < len(row) else zero for i in range(first, first + 2 * threads)]
        shared[0] = shared[0] + total
        for level in range(log_x + 1):
            for t in range(threads):
                half = 2**level
                upper = t // half * 2 * half + half
                shared[upper + t % half] = shared[upper + t % half] + shared[upper - 1]
        out, total = out + shared, shared[-1]
    return out[: len(row)]


def softmax_sum(powers, address, size, inner=1):
    """The sum of one row's exponentials. The row starts `address` elements of `size` bytes into memory."""
    ops, n, ilp = Sum(), len(powers), 16 // size

    def strided(lanes):
        return [chain(ops.take, F(0), powers[t::lanes]) for t in range(lanes)]

    if inner > 1:
        lanes = 1
        while inner <= 64 <= n and inner * lanes * 2 <= 1024 and lanes * 2 <= n:
            lanes *= 2
        return halve(ops, strided(lanes))
    if n <= 2048:
        return halve(ops, strided(min(32, 2 ** math.ceil(math.log2(n)))))
    if up(n, 1024) < 10:
        return block_reduce(ops, strided(1024))
    shared = n < (49152 - 128) // size and address % ilp == 0 and n % ilp == 0

    def thread(t):
        total, data, shift = F(0), powers, address % ilp
        if shift:
            total = total + powers[t - shift] if t >= shift else total
            data = powers[1024 - shift :]
        end = len(data) - (0 if shared else len(data) % (ilp * 1024))
        for first in range(t * ilp, end, 1024 * ilp):
            total = chain(ops.take, total, data[first : first + ilp])
        return chain(ops.take, total, data[end + t :: 1024])

    return block_reduce(ops, [thread(t) for t in range(1024)])


def layer_norm_row(row, weight, bias, aligned, mul_add):
    n = len(row)
    fast = aligned and n % 4 == 0
    ops = LayerNormWelford(mul_add) if fast else Welford(mul_add)
    shares = [row.reshape(-1, 4)[t::128].ravel() for t in range(128)] if fast else [row[t::512] for t in range(512)]
    mean, m2, _ = block_reduce(ops, [chain(ops.take, ops.zero, share) for share in shares])
    scale = rounded(gmpy2.rec_sqrt, m2 / F(n) + F(1e-5))
    if weight is None and bias is not None and fast:
        return [mul_add(scale, x - mean, b) for x, b in zip(row, bias, strict=True)]
    weight, bias = (np.full(n, default, F) if v is None else v for v, default in ((weight, 1), (bias, 0)))
    return [mul_add((x - mean) * scale, w, b) for x, w, b in zip(row, weight, bias, strict=True)]
