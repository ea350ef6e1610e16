"""A result cannot be changed through the arrays that it hands out, or through its input."""

import dataclasses

import numpy as np
import pytest

import fpsim
from tests.oracles import normal


def doubling(w, x):
    w.store(x, w.lane, w.load(x, w.lane) * 2)


CALLS = {
    "axis": lambda x: fpsim.reduce(x, axis=0, arithmetic="binary16"),
    "whole": lambda x: fpsim.reduce(x, order="atomic"),
    "one term": lambda x: fpsim.reduce(x[:1], axis=0),
    "text": lambda x: fpsim.reduce(x.astype(object), axis=1),
    "matmul": lambda x: fpsim.matmul(x, x.T, x[:, :1]),
    "scatter": lambda x: fpsim.scatter_add(x, [0, 1, 0, 1], size=2),
    "ensemble": lambda x: fpsim.ensemble(fpsim.reduce, x, axis=1, order="random", seeds=3),
    "launch": lambda x: fpsim.launch(doubling, x.ravel(), grid=1, block=32),
    "launches": lambda x: fpsim.ensemble(fpsim.launch, doubling, x.ravel(), grid=1, block=32, seeds=2),
    "diagnosis": lambda x: fpsim.diagnose("matmul", x, x.T, got=x @ x.T),
    "training": lambda x: fpsim.train(x.ravel(), steps=2),
}


def arrays_in(item, path):
    """Every array that public attributes lead to, under its path."""
    if isinstance(item, np.ndarray):
        yield path, item
    elif isinstance(item, tuple | list):
        for i, part in enumerate(item):
            yield from arrays_in(part, f"{path}[{i}]")
    elif type(item).__module__.startswith(("fpsim.compute", "fpsim.studies", "fpsim.gpu")):
        names = {*dir(item), *(f.name for f in (dataclasses.fields(item) if dataclasses.is_dataclass(item) else ()))}
        for name in sorted(name for name in names if not name.startswith("_")):
            try:
                value = getattr(item, name)
            except fpsim.FpsimError:
                continue
            yield from arrays_in(value, f"{path}.{name}")


@pytest.mark.parametrize("name", CALLS)
def test_arrays_are_read_only_or_copies(name):
    result = CALLS[name](normal((4, 8)))
    first, second = (dict(arrays_in(result, name)) for _ in range(2))
    shared = [path for path, x in first.items() if x.flags.writeable and np.shares_memory(x, second[path])]
    assert [path for path in shared if ".outputs[" not in path] == []


def test_a_launch_s_outputs_are_the_caller_s_to_change():
    launch = CALLS["launch"](normal((4, 8)))
    before = launch.to_dict()
    launch.outputs[0][...] = 0
    assert launch.to_dict() == before


@pytest.mark.parametrize("name", CALLS)
def test_a_later_change_to_the_input_changes_nothing(name):
    x = normal((4, 8)).copy()
    expected, result = CALLS[name](x.copy()).to_dict(), CALLS[name](x)
    x[:] = 7
    assert result.to_dict() == expected


def test_writing_to_bits_is_refused():
    with pytest.raises(ValueError, match="read-only"):
        fpsim.reduce(normal((4, 8)), axis=0).bits[:] = 0
