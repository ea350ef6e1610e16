"""The recurrent ops: whole networks, single cells, and the kernels of oneDNN, cuDNN, MPS and CUDA with their gradients.

Their arithmetic is in `recurrent_layers.py`. Those that have no CPU kernel are written from PyTorch's schemas and
source. What a library saves for its backward pass is in a layout of its own, so a backward program runs forward again.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from fpsim.errors import UnsupportedError
from fpsim.torch import tf32
from fpsim.torch.lowering import recurrent_layers as cells
from fpsim.torch.lowering.recurrent_layers import GRU, LSTM, RELU, TANH, Layer, Network, plus
from fpsim.torch.lowering.table import Arguments, Results, lowers

# oneDNN's layer op is given these, though it always runs one direction of one LSTM layer.
_ABOUT_THE_STACK = "mode hidden_size num_layers bidirectional batch_first train batch_sizes"
_CUDNN_IGNORES = (
    "weight_stride0 weight_buf hidden_size proj_size dropout train dropout_state output reserve batch_sizes"
)
_MPS_IGNORES = "has_biases dropout train z_state cell_state_fwd layersOutputs"


def _network(
    mode: int, x: Any, hx: Any, params: Any, num_layers: int, bidirectional: bool, batch_first: bool, cx: Any = None
) -> tuple[Any, ...]:
    """A whole stack, as `nn.RNN`, `nn.GRU` or `nn.LSTM` runs it: the output, and the last hidden and cell states."""
    return Network(mode, params, num_layers, bidirectional, batch_first).forward(x, *_states(hx, cx))


def _states(hx: Any, cx: Any = None) -> Any:
    """The first hidden and cell states. Some ops take an LSTM's two as one list."""
    return hx if isinstance(hx, list) else (hx, cx)


def _one_step(mode: int, x: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> tuple[Any, ...]:
    return Layer(mode, (w_ih, w_hh, b_ih, b_hh)).forward(x[None], *_states(hx))[1:]


_recurs = partial(lowers, rounds_intermediates=True, tf32_flag=tf32.RNN)
for _name, _mode in {"rnn_relu": RELU, "rnn_tanh": TANH, "lstm": LSTM, "gru": GRU}.items():
    _results = (0, 1, 2) if _mode == LSTM else (0, 1)
    _recurs(_name, results=_results, ignores="has_biases dropout train")(partial(_network, _mode))
    lowers(f"{_name}_cell", results=_results[:-1], rounds_intermediates=True)(partial(_one_step, _mode))


@_recurs("mkldnn_rnn_layer", results=(0, 1, 2), ignores=_ABOUT_THE_STACK)
def _onednn_layer(
    x: Any, weight0: Any, weight1: Any, weight2: Any, weight3: Any, hx_: Any, cx_: Any, reverse: bool, has_biases: bool
) -> Any:
    return Layer(LSTM, (weight0, weight1, weight2, weight3)[: 4 if has_biases else 2], reverse).forward(x, hx_, cx_)


# On 16-bit data, oneDNN keeps the gates, the cell states and the gates' gradients in that format, and returns float32.
@_recurs(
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
    layer = Layer(LSTM, (weight1, weight2, weight3, weight4)[: 4 if has_biases else 2], reverse)
    y, h, c = layer.forward(x, hx_, cx_tmp)
    grad_y, grad_h, grad_c = (
        np.zeros_like(like) if grad is None else grad.reshape(like.shape)
        for grad, like in ((grad_output, y), (grad_hy, h), (grad_cy, c))
    )
    grad_x, grad_h, grad_c, grad_weights = layer.backward(grad_y, grad_h, grad_c)
    return grad_x, grad_h, grad_c, *grad_weights


# The networks of cuDNN and MPS


def _cudnn_states(arguments: Arguments) -> Results:
    if arguments["batch_sizes"]:
        raise UnsupportedError("fpsim has no model of cuDNN's networks on packed sequences")
    if arguments["mode"] not in (RELU, TANH, LSTM, GRU):
        raise UnsupportedError("fpsim has no model of this kind of cuDNN cell")
    return (0, 1, 2) if arguments["mode"] == LSTM else (0, 1)


def _cudnn_gradients(arguments: Arguments) -> Results:
    weights = [(3, item) for item in range(len(arguments["params"])) if arguments["output_mask"][3]]
    return (0, 1, 2 if 2 in _cudnn_states(arguments) else None, *weights)


def _mps_gradients(arguments: Arguments) -> Results:
    return (0, (1, 0), (1, 1), *((2, item) for item in range(len(arguments["params"]))))


def _network_backward(
    mode: int, x: Any, hx: Any, params: Any, num_layers: int, bidirectional: bool, batch_first: bool,
    grad_output: Any, grad_hy: Any, grad_cy: Any, cx: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    """The gradients of x, of the first hidden and cell states, and of each weight."""
    stack = Network(mode, params, num_layers, bidirectional, batch_first)
    stack.forward(x, *_states(hx, cx))
    *grads, grad_weights = stack.backward(grad_output, grad_hy, grad_cy)
    return *grads, *grad_weights


_cudnn = partial(_recurs, renames={"weight": "params"}, ignores=_CUDNN_IGNORES, from_source=True)
_cudnn("_cudnn_rnn", results=_cudnn_states)(_network)
_cudnn("_cudnn_rnn_backward", results=_cudnn_gradients)(_network_backward)
_mps = partial(_recurs, renames={"grad_y": "grad_output"}, ignores=_MPS_IGNORES, from_source=True)
_mps("_lstm_mps", results=(0, 1, 2))(partial(_network, LSTM))
_mps("lstm_mps_backward", results=_mps_gradients)(partial(_network_backward, LSTM))


# CUDA's fused cells

_fused = partial(lowers, rounds_intermediates=True, from_source=True)


@_fused("_thnn_fused_lstm_cell", results=(0, 1, 2))
def _fused_lstm_cell(input_gates: Any, hidden_gates: Any, cx: Any, input_bias: Any, hidden_bias: Any) -> Any:
    h, c, gates = cells.lstm_cell(plus(input_gates, input_bias), plus(hidden_gates, hidden_bias), cx)
    return h, c, np.concatenate(gates, -1)


def _fused_lstm_gradients(arguments: Arguments) -> Results:
    if arguments["grad_hy"] is None and arguments["grad_cy"] is None:
        raise UnsupportedError("the call has no gradient to pass back")
    return (0, 1, 2) if arguments["has_bias"] else (0, 1)


@_fused("_thnn_fused_lstm_cell_backward_impl", results=_fused_lstm_gradients, ignores="has_bias")
def _fused_lstm_cell_backward(grad_hy: Any, grad_cy: Any, cx: Any, cy: Any, workspace: Any) -> Any:
    grad_hy = np.zeros_like(cy) if grad_hy is None else grad_hy
    grad_gates, grad_cx = cells.lstm_cell_backward(grad_hy, grad_cy, cx, cy, np.split(workspace, 4, -1))
    return grad_gates, grad_cx, lambda: grad_gates.sum(0)


@_fused("_thnn_fused_gru_cell", results=(0, 1))
def _fused_gru_cell(input_gates: Any, hidden_gates: Any, hx: Any, input_bias: Any, hidden_bias: Any) -> Any:
    h, saved = cells.gru_cell(plus(input_gates, input_bias), plus(hidden_gates, hidden_bias), hx)
    return h, np.concatenate(saved, -1)


def _fused_gru_gradients(arguments: Arguments) -> Results:
    return (0, 1, 2, 3, 4) if arguments["has_bias"] else (0, 1, 2)


@_fused("_thnn_fused_gru_cell_backward", results=_fused_gru_gradients, ignores="has_bias")
def _fused_gru_cell_backward(grad_hy: Any, workspace: Any) -> Any:
    grads = cells.gru_cell_backward(grad_hy, np.split(workspace, 5, -1))
    return *grads, lambda: grads[0].sum(0), lambda: grads[1].sum(0)
