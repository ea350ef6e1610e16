"""RNN, GRU and LSTM, as cells and as whole networks on padded or packed sequences.

16-bit data is computed in float32, and rounded once at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear

from fpsim.torch.reproducing.primitives.casts import wide
from fpsim.torch.reproducing.primitives.floats import Tensor
from fpsim.torch.schemas import mapped

States = Sequence[Tensor]
# From the input's and the hidden state's shares of the gates, and the states, to the next states.
Cell = Callable[[Tensor, Tensor, States], States]


def _lstm(from_input: Tensor, from_hidden: Tensor, states: States) -> States:
    i, f, g, o = (from_input + from_hidden).chunk(4, -1)
    c = f.sigmoid() * states[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru(from_input: Tensor, from_hidden: Tensor, states: States) -> States:
    width = states[0].shape[-1]
    (input_gates, input_new), (hidden_gates, hidden_new) = (x.split(2 * width, -1) for x in (from_input, from_hidden))
    reset, update = (input_gates + hidden_gates).sigmoid().chunk(2, -1)
    new = (input_new + reset * hidden_new).tanh()
    return ((states[0] - new) * update + new,)


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, states: ((from_input + from_hidden).tanh(),),
    "rnn_relu": lambda from_input, from_hidden, states: ((from_input + from_hidden).relu(),),
}


def _wide(values: Any) -> Any:
    return mapped(wide, values)


def _states(hx: Any) -> Any:
    """An LSTM's two states come as a list."""
    return _wide(hx if isinstance(hx, list | tuple) else [hx])


def _one_step(
    cell: Cell, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    states = _states(hx)
    states = cell(linear(*_wide([input, w_ih, b_ih])), linear(states[0], *_wide([w_hh, b_hh])), states)
    results = tuple(x.to(input.dtype) for x in states)
    return results if len(results) > 1 else results[0]


def _layer(
    cell: Cell, data: Tensor, sizes: list[int], states: States, weights: States, reverse: bool
) -> tuple[Tensor, States]:
    """One direction of one layer. At time t the first sizes[t] sequences run, and the rest keep their states."""
    biases: Any = weights[2:4] if len(weights) >= 4 else (None, None)
    steps, outputs = linear(data, weights[0], biases[0]).split(sizes), []
    for from_input in reversed(steps) if reverse else steps:
        count, is_whole = len(from_input), len(from_input) == len(states[0])
        running = states if is_whole else [x[:count] for x in states]
        h, *others = cell(from_input, linear(running[0], weights[1], biases[1]), running)
        outputs.append(linear(h, weights[-1]) if len(weights) % 2 else h)
        new = [outputs[-1], *others]
        states = new if is_whole else [torch.cat((x, old[count:])) for x, old in zip(new, states, strict=True)]
    return torch.cat(outputs[::-1] if reverse else outputs), states


def _packed(
    cell: Cell,
    data: Tensor,
    batch_sizes: Any,
    hx: Any,
    params: States,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """The output, and the last states of every layer and direction."""
    sizes = batch_sizes if isinstance(batch_sizes, list) else batch_sizes.tolist()
    x, first, weights = _wide(data), _states(hx), _wide(params)
    last: list[States] = []
    each = len(params) // len(first[0])
    for layer in range(num_layers):
        x, outputs = torch.dropout(x, dropout, train and layer > 0), []
        for reverse in (False, True)[: 1 + bidirectional]:
            n = len(last)
            output, states = _layer(cell, x, sizes, [s[n] for s in first], weights[n * each : (n + 1) * each], reverse)
            outputs.append(output)
            last.append(states)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return tuple(result.to(data.dtype) for result in (x, *map(torch.stack, zip(*last, strict=True))))


def _padded(cell: Cell, input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """The arguments are `_packed`'s from `hx` on, and then `batch_first`."""
    x = input.transpose(0, 1) if arguments[-1] else input
    if not len(x):
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    output, *states = _packed(cell, x.flatten(0, 1), [x.shape[1]] * len(x), *arguments[:-1])
    output = output.unflatten(0, x.shape[:2])
    return output.transpose(0, 1) if arguments[-1] else output, *states


COMPOSITES: dict[str, Callable[..., Any]] = {
    f"{name}{form}": partial(function, cell)
    for name, cell in _CELLS.items()
    for form, function in ((".input", _padded), (".data", _packed), ("_cell", _one_step))
}
