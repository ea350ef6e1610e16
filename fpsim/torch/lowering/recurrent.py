"""Recurrent layers: LSTM with its gradients, GRU and the plain RNN. Time is the first axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fpsim.compute.operations.linear import Linear
from fpsim.errors import UnsupportedError
from fpsim.torch.lowering.pointwise import sigmoid
from fpsim.torch.lowering.table import lowers

# oneDNN's layer op is given these, though it always runs one direction of one LSTM layer.
_ABOUT_THE_STACK = "mode hidden_size num_layers bidirectional batch_first train batch_sizes"


def _lstm_gates(gates: Any) -> tuple[Any, Any, Any, Any]:
    """The input gate, the forget gate, the candidate and the output gate."""
    i, f, g, o = np.split(gates, 4, -1)
    return sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)


def lstm_cell(gates: Any, c: Any) -> tuple[Any, Any]:
    i, f, g, o = _lstm_gates(gates)
    c = f * c + i * g
    return o * np.tanh(c), c


def gru_cell(input_gates: Any, hidden_gates: Any, h: Any) -> Any:
    input_reset, input_update, input_new = np.split(input_gates, 3, -1)
    hidden_reset, hidden_update, hidden_new = np.split(hidden_gates, 3, -1)
    new = np.tanh(input_new + sigmoid(input_reset + hidden_reset) * hidden_new)
    return (h - new) * sigmoid(input_update + hidden_update) + new


# From the input's gates, the hidden state's gates and the states, to the next states. The first state is the output.
_CELLS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "lstm": lambda from_x, from_h, h, c: lstm_cell(from_x + from_h, c),
    "gru": lambda from_x, from_h, h: (gru_cell(from_x, from_h, h),),
    "rnn_tanh": lambda from_x, from_h, h: (np.tanh(from_x + from_h),),
    "rnn_relu": lambda from_x, from_h, h: (np.maximum(from_x + from_h, 0),),
}


def _times(x: Any, reverse: bool) -> range:
    return range(len(x))[:: -1 if reverse else 1]


def _layer(
    cell: str, x: Any, states: Sequence[Any], reverse: bool, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> tuple[Any, ...]:
    """The outputs, and then the last states."""
    from_x = Linear.program(x.mixed(), w_ih, b_ih)
    outputs = [None] * len(x)
    for t in _times(x, reverse):
        states = _CELLS[cell](from_x[t], Linear.program(states[0].mixed(), w_hh, b_hh), *states)
        outputs[t] = states[0]
    return np.stack(outputs), *states  # type: ignore[arg-type]


def lstm_layer(x: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any, h: Any, c: Any, reverse: bool) -> tuple[Any, ...]:
    return _layer("lstm", x, (h, c), reverse, w_ih, w_hh, b_ih, b_hh)


def lstm_layer_backward(
    x: Any,
    w_ih: Any,
    w_hh: Any,
    b_ih: Any,
    b_hh: Any,
    h: Any,
    c: Any,
    reverse: bool,
    grad_y: Any,
    grad_h: Any,
    grad_c: Any,
) -> tuple[Any, ...]:
    """The gradients of x, both weights, either bias, h and c. The forward pass is run again."""
    from_x = Linear.program(x, w_ih, b_ih)
    earlier_h, steps = np.zeros_like(h, shape=(len(x), *h.shape)), []
    for t in _times(x, reverse):
        i, f, g, o = _lstm_gates(from_x[t] + Linear.program(h.mixed(), w_hh, b_hh))
        earlier_h[t], earlier_c = h, c
        c = f * c + i * g
        squashed = np.tanh(c)
        h = o * squashed
        steps.append((t, i, f, g, o, earlier_c, squashed))

    grad_h, grad_c = (np.zeros_like(h) if grad is None else grad.reshape(h.shape) for grad in (grad_h, grad_c))
    of_gates: Any = np.zeros_like(from_x)
    for t, i, f, g, o, earlier_c, squashed in reversed(steps):
        grad_h = grad_h if grad_y is None else grad_h + grad_y[t]
        grad_c = grad_c + grad_h * o * (1 - squashed * squashed)
        of_cell = (g * i * (1 - i), earlier_c * f * (1 - f), i * (1 - g * g))
        of_gates[t] = np.concatenate([*(grad_c * each for each in of_cell), grad_h * squashed * o * (1 - o)], -1)
        grad_h = of_gates[t].mixed() @ w_hh
        grad_c = grad_c * f
    of_gates = of_gates.mixed()
    rows = of_gates.reshape(-1, of_gates.shape[-1])
    of_weights = (rows.T @ each.reshape(len(rows), -1) for each in (x, earlier_h))
    return of_gates @ w_ih, *of_weights, rows.sum(0), grad_h, grad_c


def run_layers(
    cell: str,
    x: Any,
    hx: Any,
    params: Sequence[Any],
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Any, ...]:
    """A whole stack, as `nn.LSTM` and its kin run it: the output, and then each kind of last state."""
    states = hx if isinstance(hx, list | tuple) else [hx]
    directions = (False, True) if bidirectional else (False,)
    count = 4 if has_biases else 2
    if len(params) != count * num_layers * len(directions):
        raise UnsupportedError("fpsim has no model of an LSTM with projections")
    x = x.swapaxes(0, 1) if batch_first else x
    last: list[Any] = []
    for _ in range(num_layers):
        outputs = []
        for reverse in directions:
            n = len(last)
            y, *ends = _layer(cell, x, [state[n] for state in states], reverse, *params[n * count : (n + 1) * count])
            outputs.append(y)
            last.append(ends)
        x = np.concatenate(outputs, -1)
    return x.swapaxes(0, 1) if batch_first else x, *(np.stack(kind) for kind in zip(*last, strict=True))


for _cell in _CELLS:
    _results: tuple[int, ...] = (0, 1, 2) if _cell == "lstm" else (0, 1)
    lowers(_cell, results=_results, ignores="dropout train", rounds_intermediates=True)(partial(run_layers, _cell))


def _one_step(cell: str, x: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Any:
    return _layer(cell, x[None], hx if isinstance(hx, list) else [hx], False, w_ih, w_hh, b_ih, b_hh)[1:]


for _cell in _CELLS:
    _results = (0, 1) if _cell == "lstm" else (0,)
    lowers(f"{_cell}_cell", results=_results, rounds_intermediates=True)(partial(_one_step, _cell))


@lowers("mkldnn_rnn_layer", results=(0, 1, 2), ignores=_ABOUT_THE_STACK, rounds_intermediates=True)
def _onednn_layer(
    x: Any, weight0: Any, weight1: Any, weight2: Any, weight3: Any, hx_: Any, cx_: Any, reverse: bool, has_biases: bool
) -> Any:
    b_ih, b_hh = (weight2, weight3) if has_biases else (None, None)
    return lstm_layer(x, weight0, weight1, b_ih, b_hh, hx_, cx_, reverse)


@lowers(
    "mkldnn_rnn_layer_backward",
    results=lambda given: (0, 1, 2, 5, 6, 3, 4) if given["has_biases"] else (0, 1, 2, 5, 6),
    ignores=f"{_ABOUT_THE_STACK} output hy_ cy_ workspace",
    rounds_intermediates=True,
)
def _onednn_layer_backward(
    x: Any,
    weight1: Any,
    weight2: Any,
    weight3: Any,
    weight4: Any,
    hx_: Any,
    cx_tmp: Any,
    grad_output: Any,
    grad_hy: Any,
    grad_cy: Any,
    reverse: bool,
    has_biases: bool,
) -> Any:
    b_ih, b_hh = (weight3, weight4) if has_biases else (None, None)
    of_x, of_w_ih, of_w_hh, of_bias, of_h, of_c = lstm_layer_backward(
        x, weight1, weight2, b_ih, b_hh, hx_, cx_tmp, reverse, grad_output, grad_hy, grad_cy
    )
    return of_x, of_w_ih, of_w_hh, of_h, of_c, of_bias, of_bias
