"""The recurrent ops that a CPU runs: whole networks, single cells, and oneDNN's LSTM layer with its gradients."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from fpsim.torch import tf32
from fpsim.torch.lowering.recurrent_layers import GRU, LSTM, RELU, TANH, Layer, Network
from fpsim.torch.lowering.table import lowers

# oneDNN's layer op is given these, though it always runs one direction of one LSTM layer.
_ABOUT_THE_STACK = "mode hidden_size num_layers bidirectional batch_first train batch_sizes"


def network(
    mode: int, x: Any, hx: Any, params: Any, num_layers: int, bidirectional: bool, batch_first: bool, cx: Any = None
) -> tuple[Any, ...]:
    """A whole stack, as `nn.RNN`, `nn.GRU` or `nn.LSTM` runs it: the output, and the last hidden and cell states."""
    return Network(mode, params, num_layers, bidirectional, batch_first).forward(x, *states(hx, cx))


def states(hx: Any, cx: Any = None) -> Any:
    """The first hidden and cell states. Some ops take an LSTM's two as one list."""
    return hx if isinstance(hx, list) else (hx, cx)


def _one_step(mode: int, x: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> tuple[Any, ...]:
    return Layer(mode, (w_ih, w_hh, b_ih, b_hh)).forward(x[None], *states(hx))[1:]


recurs = partial(lowers, rounds_intermediates=True, tf32_flag=tf32.RNN)
for _name, _mode in {"rnn_relu": RELU, "rnn_tanh": TANH, "lstm": LSTM, "gru": GRU}.items():
    _results = (0, 1, 2) if _mode == LSTM else (0, 1)
    recurs(_name, results=_results, ignores="has_biases dropout train")(partial(network, _mode))
    lowers(f"{_name}_cell", results=_results[:-1], rounds_intermediates=True)(partial(_one_step, _mode))


@recurs("mkldnn_rnn_layer", results=(0, 1, 2), ignores=_ABOUT_THE_STACK)
def _onednn_layer(
    x: Any, weight0: Any, weight1: Any, weight2: Any, weight3: Any, hx_: Any, cx_: Any, reverse: bool, has_biases: bool
) -> Any:
    return Layer(LSTM, (weight0, weight1, weight2, weight3)[: 4 if has_biases else 2], reverse).forward(x, hx_, cx_)


# On 16-bit data, oneDNN keeps the gates, the cell states and the gates' gradients in that format, and returns float32.
@recurs(
    "mkldnn_rnn_layer_backward",
    results=lambda given: (0, 5, 6, 1, 2, 3, 4) if given["has_biases"] else (0, 5, 6, 1, 2),
    ignores=f"{_ABOUT_THE_STACK} output hy_ cy_ workspace",
    widens_results=True,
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
    """The forward pass is run again, since what it saved is in a layout of oneDNN's own."""
    layer = Layer(LSTM, (weight1, weight2, weight3, weight4)[: 4 if has_biases else 2], reverse)
    y, h, c = layer.forward(x, hx_, cx_tmp)
    grad_y, grad_h, grad_c = (
        np.zeros_like(like) if grad is None else grad.reshape(like.shape)
        for grad, like in ((grad_output, y), (grad_hy, h), (grad_cy, c))
    )
    grad_x, grad_h, grad_c, grad_weights = layer.backward(grad_y, grad_h, grad_c)
    return grad_x, grad_h, grad_c, *grad_weights
