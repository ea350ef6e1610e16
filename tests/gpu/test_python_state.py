"""Whatever holds a kernel's Python state, `auto` gives the stepped engine's result."""

import collections
import dataclasses
import enum
import functools
import itertools
import math
import random

import numpy as np
import pytest

import fpsim

TURNS = np.repeat([0, 1, 2, 3], 32)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Callable:
    def __call__(self):
        self.calls = getattr(self, "calls", 0) + 1
        return self.calls


def attribute_of(holder, first):
    holder.value = first
    return lambda: setattr(holder, "value", holder.value + 1), lambda: holder.value


def popped(container, pop):
    return lambda: pop(container), lambda: 9 - len(container)


def advanced(iterator):
    return lambda: next(iterator), lambda: next(iterator)


def in_a_cell(w):
    count = w.lane * 0

    def turn():
        nonlocal count
        count = count + 1

    return turn, lambda: count


def in_a_callable(w):
    counter = Callable()
    return counter, lambda: counter() - 1


def in_an_array(w):
    cell = np.zeros(1, int)
    return lambda: np.add(cell, 1, out=cell), lambda: int(cell[0])


def in_a_default(w):
    def turn(seen=[]):  # noqa: B006
        seen.append(None)
        return len(seen)

    return turn, lambda: turn() - 1


def in_a_generator_of_numbers(w):
    source, fresh = random.Random(0), random.Random(0)
    draws = [fresh.random() for _ in range(9)]
    return source.random, lambda: draws.index(source.random())


HOLDERS = {
    "slots holding a register": lambda w: attribute_of(Slotted(None), w.lane * 0),
    "slots holding an int": lambda w: attribute_of(Slotted(None), 0),
    "a function's attribute": lambda w: attribute_of(lambda: None, w.lane * 0),
    "a class attribute": lambda w: attribute_of(type("Holder", (), {}), 0),
    "an attribute of w": lambda w: attribute_of(w, 0),
    "a list": lambda w: popped([w.lane] * 9, list.pop),
    "a deque": lambda w: popped(collections.deque(range(9)), collections.deque.popleft),
    "a set": lambda w: popped(set(range(9)), set.pop),
    "a dict": lambda w: popped(dict.fromkeys(range(9)), dict.popitem),
    "a bytearray": lambda w: popped(bytearray(9), bytearray.pop),
    "an iterator": lambda w: advanced(iter(range(9))),
    "a counter": lambda w: advanced(itertools.count()),
    "a generator": lambda w: advanced(i for i in range(9)),
    **{f.__name__: f for f in (in_a_cell, in_a_callable, in_an_array, in_a_default, in_a_generator_of_numbers)},
}


def run(kernel, engine="auto"):
    return fpsim.launch(kernel, np.zeros(128, int), grid=2, block=64, engine=engine)


@pytest.mark.parametrize("engine", ["auto", "lockstep", "stepped"])
@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_each_warp_counts_its_own_turns(holder, engine):
    def kernel(w, out):
        turn, turns = holder(w)
        todo = w.global_id // 32
        while w.any(todo > 0):
            todo = todo - 1
            turn()
        w.store(out, w.global_id, turns())

    assert run(kernel, engine).outputs[0].tolist() == TURNS.tolist()


def counted_by_a_consumer(w, out):
    def turns(todo):
        while w.any(todo > 0):
            todo = todo - 1
            yield 1

    w.store(out, w.global_id, sum(turns(w.global_id // 32)))


def none_until_the_first_turn(w, out):
    todo, last = w.global_id // 32, None
    while w.any(todo > 0):
        todo = last = todo - 1
    w.store(out, w.global_id, 7 if last is None else 1)


def two_tests_on_one_line(w, out):
    todo, turns = w.global_id // 32, w.lane * 0
    while w.any(todo > 2) or w.any(todo > 0):
        todo, turns = todo - 1, turns + 1
    w.store(out, w.global_id, turns)


def leaves_by_break(w, out):
    todo, total = w.global_id // 32, w.lane * 0
    for _ in itertools.repeat(None, 5):
        extra = w.lane * 0
        while w.any(todo > 0):
            todo, extra = todo - 1, extra + 1
            break
        total = total + w.where(extra > 0, 0, 1)
    w.store(out, w.global_id, total)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (counted_by_a_consumer, TURNS),
        (none_until_the_first_turn, np.where(TURNS, 1, 7)),
        (two_tests_on_one_line, TURNS),
        (leaves_by_break, 5 - TURNS),
    ],
)
def test_loops_that_are_not_plain(kernel, expected):
    assert run(kernel).outputs[0].tolist() == expected.tolist()


calls = 0


def counts_in_a_global():
    global calls
    calls = 0

    def take():
        global calls
        calls += 1
        return calls - 1

    return take


def counts_in_a_log_that_it_reads():
    log = []
    return lambda: (len(log), log.append(None))[0]


def counts_in_an_object():
    turn, turns = attribute_of(Slotted(None), -1)
    return lambda: (turn(), turns())[1]


@pytest.mark.parametrize(
    "make",
    [
        counts_in_a_global,
        counts_in_a_log_that_it_reads,
        counts_in_an_object,
        lambda: itertools.count().__next__,
        lambda: [3, 2, 1, 0].pop,
    ],
)
def test_state_that_warps_share_changes_once_for_each_warp(make):
    take = make()
    assert run(lambda w, out: w.store(out, w.global_id, take())).outputs[0].tolist() == TURNS.tolist()


@pytest.mark.parametrize("engine", ["auto", "stepped"])
def test_a_list_is_appended_to_once_by_each_warp(engine):
    log = []
    assert run(lambda w, out: log.append(w.warp_size), engine).engine == "stepped"
    assert log == [32] * 4


class Mode(enum.Enum):
    UP = 1


@dataclasses.dataclass(frozen=True)
class Settings:
    step: int = 1
    mode: Mode = Mode.UP


Pair = collections.namedtuple("Pair", "low high")


def test_state_that_is_only_read_keeps_lockstep():
    settings, table, pair, arithmetic = Settings(), {"a": [np.float32(1), np.arange(3)]}, Pair(0, 1), fpsim.Arithmetic()
    smaller = functools.partial(min, pair.high)

    def kernel(w, out):
        todo, state = w.global_id // 32, Slotted(w.lane * 0)
        while w.any(todo > 0):
            step = w.lane * 0 + smaller(settings.step) * len(table) * math.ceil(arithmetic.format.epsilon)
            state.value = state.value + w.where(todo > 0, step, 0)
            todo = np.maximum(todo - 1, 0)
        w.store(out, w.global_id, state.value)

    launch = run(kernel)
    assert (launch.engine, launch.outputs[0].tolist()) == ("lockstep", TURNS.tolist())


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_a_loop_that_counts_in_python_is_no_deadlock(holder):
    def kernel(w, out):
        turn, _ = holder(w)
        state = Slotted(0)
        while w.any(state.value < 8):
            state.value += 1
            turn()
        w.store(out, w.lane, state.value)

    assert fpsim.launch(kernel, np.zeros(32, int), grid=1, block=32, engine="stepped").outputs[0].tolist() == [8] * 32


def test_lockstep_stops_a_loop_that_repeats_but_not_one_that_counts_in_memory():
    def wait(w, flag):
        while w.any(w.load(flag, 0) == 0):
            pass

    def count(w, cells):
        while w.any(w.load(cells, w.global_id) < 300):
            w.store(cells, w.global_id, w.load(cells, w.global_id) + 1)

    with pytest.raises(fpsim.KernelError, match="runaway"):
        fpsim.launch(wait, np.zeros(1, np.int32), grid=2, block=64, max_steps=10**9)
    counted = fpsim.launch(count, np.zeros(64, np.int32), grid=1, block=64)
    assert counted.engine == "lockstep" and (counted.outputs[0] == 300).all()
