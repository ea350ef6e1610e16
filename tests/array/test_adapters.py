"""No container loses its mask or its width on the way in."""

from collections import deque

import numpy as np
import pytest

import fpsim
from fpsim import InputError

ONES = np.ones(2)


def copy(w, out, x):
    w.store(out, 0, w.load(x, 0))


def boxed(item):
    array = np.ones(2, dtype=object)
    array[1] = item
    return array


def simulated():
    return fpsim.asarray(ONES, arithmetic="fp32")


ENTRANCES = {
    "reduce": fpsim.reduce,
    "after a list": lambda x: fpsim.reduce([[1.0, 2.0], x]),
    "deep": lambda x: fpsim.reduce([[[1.0, 2.0]], (x,)]),
    "deque": lambda x: fpsim.reduce(deque([[1.0, 2.0], x])),
    "iterator": lambda x: fpsim.reduce(iter([[1.0, 2.0], x])),
    "elements": lambda x: fpsim.reduce(list(x)),
    "objects": lambda x: fpsim.reduce(boxed(x[1:].reshape(()))),
    "dot": lambda x: fpsim.dot(ONES, x),
    "addend": lambda x: fpsim.matmul(np.ones((1, 2)), np.eye(2), c=[x]),
    "scatter values": lambda x: fpsim.scatter_add(x, [0, 1], size=2),
    "scatter index": lambda x: fpsim.scatter_add(ONES, x.astype(int), size=2),
    "scatter index elements": lambda x: fpsim.scatter_add(ONES, list(x.astype(int)), size=2),
    "quantize": lambda x: fpsim.quantize(x, arithmetic="bf16"),
    "elementwise": lambda x: fpsim.array.add(ONES, x, arithmetic="bf16"),
    "asarray": lambda x: fpsim.asarray(x, arithmetic="fp32"),
    "operand": lambda x: simulated() + x,
    "ufunc": lambda x: np.add(x, simulated()),
    "condition": lambda x: np.where(x > 0, simulated(), 0),
    "subscript": lambda x: simulated()[x.astype(int)],
    "got": lambda x: fpsim.diagnose("sum", np.eye(2), axis=0, got=x),
    "got in a list": lambda x: fpsim.diagnose("sum", ONES, got=list(x)),
    "buffer": lambda x: fpsim.launch(copy, np.zeros(1), x, grid=1, block=1),
    "nested buffer": lambda x: fpsim.launch(copy, np.zeros(1), [x], grid=1, block=1),
}


@pytest.mark.parametrize("dtype", [float, int])
@pytest.mark.parametrize("name", ENTRANCES)
def test_a_mask_is_refused_wherever_it_enters(name, dtype):
    with pytest.raises(InputError, match="masked"):
        ENTRANCES[name](np.ma.array([1, 1], dtype, mask=[0, 1]))


def test_a_mask_that_hides_nothing_is_harmless():
    assert fpsim.reduce([[1.0, 2.0], np.ma.array([1.0, 4.0], mask=[0, 0])]).value == 8


def test_dask_keeps_its_masks():
    array = pytest.importorskip("dask.array")
    with pytest.raises(InputError, match="masked"):
        fpsim.reduce(array.ma.masked_greater(array.arange(4.0), 2))


def test_a_list_that_holds_itself():
    items = []
    items.append(items)
    with pytest.raises(InputError, match="deep"):
        fpsim.reduce(items)


def test_lists_do_not_narrow_binary64_arrays():
    x = np.array([0.1, 0.2])
    for wide in ([x], [[0.0, 0.0], x], list(x), x.astype(np.longdouble)):
        assert float(fpsim.reduce(wide).value) == 0.1 + 0.2
    for plain in ([0.1, 0.2], [0.1, np.float64(0.2)], [x.astype(np.float32)]):
        assert fpsim.reduce(plain).format.width == 32


def test_pandas_columns_keep_their_types_and_masks():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": [0.1, 0.0], "b": [0.0, 0.2]})
    mixed = (frame.assign(c=False), frame.astype({"a": "Float64"}).assign(c=pd.array([0, 0], "Int64")))
    for wide in (frame.astype("Float64"), frame.astype("category"), frame.astype("Sparse[float64]"), *mixed):
        assert float(fpsim.reduce(wide).value) == 0.1 + 0.2
    assert fpsim.reduce(frame.astype("Float32")).format.width == 32
    gap = pd.array([1, None], "Float64")
    for masked in (gap, pd.Series(gap), pd.DataFrame({"a": gap, "b": gap}), [pd.Series(gap)]):
        with pytest.raises(InputError, match="masked"):
            fpsim.reduce(masked)
    assert np.isnan(fpsim.reduce(pd.Series([1, np.nan])).value)


@pytest.mark.slow
def test_tensors_that_need_gradients_in_lists():
    torch = pytest.importorskip("torch")
    x = torch.tensor([2.0, 4.0], requires_grad=True)
    for items in ([1.0, x[0], x[1]], [[1.0, 0.0], x], [[1.0, x[0]], (0, x[1].bfloat16())], [1.0, boxed(x.sum())[1]]):
        assert fpsim.reduce(items).value == 7
    assert fpsim.launch(copy, np.zeros(1), [x[0], 1.0], grid=1, block=1).outputs[0] == 2


def test_a_masked_array_on_the_left_of_a_simulated_one_is_refused():
    with pytest.raises(fpsim.InputError, match="mask"):
        np.ma.array([1.0, 1e9], mask=[0, 1]) + fpsim.asarray([1.0, 2.0], arithmetic="bf16")
