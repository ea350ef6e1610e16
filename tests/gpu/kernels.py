"""Kernels that the engine tests share."""

import types


def grid_stride(w, x, out):
    i, total = w.global_id, w.cast(0, float)
    while w.any(i < len(x)):
        total = total + w.load(x, i, mask=i < len(x))
        i = i + w.grid * w.block
    for bits in (16, 8, 4, 2, 1):
        total = total + w.shfl_xor(total, bits)
    w.atomic_add(out, 0, total, mask=w.lane == 0)


def histogram(w, x, out):
    bins = w.shared("bins", len(out))
    w.store(bins, w.thread_id, 0, mask=w.thread_id < len(out))
    w.barrier()
    value = w.load(x, w.global_id, mask=w.global_id < len(x))
    w.atomic_add(bins, w.cast(abs(value) * 8, int) % len(out), value)
    w.barrier()
    mine = w.thread_id < len(out)
    w.atomic_add(out, w.thread_id, w.load(bins, w.thread_id, mask=mine), mask=mine)


def in_place(w, x, out):
    inside = w.global_id < len(x)
    value = w.load(x, w.global_id, mask=inside)
    w.store(x, w.global_id, w.fma(value, value, 0.1) / 3 - w.shfl_up(value, 1), mask=inside)


def counting_loop(w, x, out):
    """Its counter changes in warps that have left the loop, which lockstep must notice."""
    todo, turns = w.global_id // 32 % 3, w.cast(0, float)
    while w.any(todo > 0):
        todo, turns = todo - 1, turns + 1
    w.atomic_add(out, 1, turns * w.load(x, 0))


def branch_by_warp(w, x, out):
    if w.any(w.warp_id == 0):
        w.atomic_add(out, 0, w.load(x, 0))
    else:
        w.atomic_add(out, 1, 0.1)


def early_exit(w, x, out):
    if w.any(w.block_id == 0):
        return
    w.atomic_add(out, w.lane % 2, 0.1)


def counting_in_an_object(w, x, out):
    """The same, with the counter inside an object that an outer frame holds."""
    state = types.SimpleNamespace(turns=[[w.cast(0, float)]])

    def loop(todo, count):
        while w.any(todo > 0):
            todo = todo - 1
            count()

    loop(w.global_id // 32 % 3, lambda: state.turns[0].__setitem__(0, state.turns[0][0] + 1))
    w.atomic_add(out, 1, state.turns[0][0])
