"""The recurrent networks of cuDNN and MPS, and CUDA's fused cells, which have no CPU kernel.

They are written from PyTorch's schemas and source. What a whole network saves for its backward pass is the vendor's
secret, so the backward programs run the network again.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fpsim.errors import UnsupportedError
from fpsim.torch.lowering.recurrent_layers import (
    GRU,
    LSTM,
    RELU,
    TANH,
    Network,
    gru_cell,
    gru_cell_backward,
    lstm_cell,
    lstm_cell_backward,
    plus,
)
from fpsim.torch.lowering.table import Arguments, Results, lowers

_TRAITS: dict[str, Any] = {"rounds_intermediates": True, "from_source": True}
_CUDNN_IGNORES = "weight_stride0 weight_buf hidden_size proj_size dropout train dropout_state output reserve"
_MPS_IGNORES = "has_biases dropout train z_state cell_state_fwd layersOutputs"


def _cudnn_states(arguments: Arguments) -> Results:
    if arguments["batch_sizes"]:
        raise UnsupportedError("fpsim has no model of cuDNN's networks on packed sequences")
    if arguments["mode"] not in (RELU, TANH, LSTM, GRU):
        raise UnsupportedError("fpsim has no model of this kind of cuDNN cell")
    return (0, 1, 2) if arguments["mode"] == LSTM else (0, 1)


def _cudnn_gradients(arguments: Arguments) -> Results:
    weights = [(3, item) for item in range(len(arguments["weight"]))]
    return (*_cudnn_states(arguments), *(weights if arguments["output_mask"][3] else ()))


@lowers("_cudnn_rnn", results=_cudnn_states, ignores=_CUDNN_IGNORES, **_TRAITS)
def _cudnn_rnn(
    x: Any, weight: Any, hx: Any, cx: Any, mode: int, num_layers: int, batch_first: bool, bidirectional: bool,
    batch_sizes: Any,
) -> tuple[Any, ...]:  # fmt: skip
    results = Network(mode, weight, num_layers, bidirectional, batch_first).forward(x, hx, cx)
    return results if mode == LSTM else results[:2]


@lowers("_cudnn_rnn_backward", results=_cudnn_gradients, ignores=_CUDNN_IGNORES, **_TRAITS)
def _cudnn_rnn_backward(
    x: Any, weight: Any, hx: Any, cx: Any, grad_output: Any, grad_hy: Any, grad_cy: Any, mode: int, num_layers: int,
    batch_first: bool, bidirectional: bool, batch_sizes: Any, output_mask: Any,
) -> tuple[Any, ...]:  # fmt: skip
    network = Network(mode, weight, num_layers, bidirectional, batch_first)
    network.forward(x, hx, cx)
    grad_x, grad_hx, grad_cx, grad_weights = network.backward(grad_output, grad_hy, grad_cy)
    states = (grad_hx, grad_cx) if mode == LSTM else (grad_hx,)
    return grad_x, *states, *(grad_weights if output_mask[3] else ())


@lowers("_lstm_mps", results=(0, 1, 2), ignores=_MPS_IGNORES, **_TRAITS)
def _lstm_mps(x: Any, hx: Any, params: Any, num_layers: int, bidirectional: bool, batch_first: bool) -> Any:
    return Network(LSTM, params, num_layers, bidirectional, batch_first).forward(x, *hx)


def _mps_gradients(arguments: Arguments) -> Results:
    return (0, (1, 0), (1, 1), *((2, item) for item in range(len(arguments["params"]))))


@lowers("lstm_mps_backward", results=_mps_gradients, ignores=_MPS_IGNORES, **_TRAITS)
def _lstm_mps_backward(
    grad_y: Any, grad_hy: Any, grad_cy: Any, x: Any, hx: Any, params: Any, num_layers: int, bidirectional: bool,
    batch_first: bool,
) -> tuple[Any, ...]:  # fmt: skip
    network = Network(LSTM, params, num_layers, bidirectional, batch_first)
    network.forward(x, *hx)
    *grads, grad_weights = network.backward(grad_y, grad_hy, grad_cy)
    return *grads, *grad_weights


@lowers("_thnn_fused_lstm_cell", results=(0, 1, 2), **_TRAITS)
def _fused_lstm_cell(input_gates: Any, hidden_gates: Any, cx: Any, input_bias: Any, hidden_bias: Any) -> Any:
    h, c, gates = lstm_cell(plus(input_gates, input_bias), plus(hidden_gates, hidden_bias), cx)
    return h, c, np.concatenate(gates, -1)


def _fused_lstm_gradients(arguments: Arguments) -> Results:
    if arguments["grad_hy"] is None and arguments["grad_cy"] is None:
        raise UnsupportedError("the call has no gradient to pass back")
    return (0, 1, 2) if arguments["has_bias"] else (0, 1)


@lowers("_thnn_fused_lstm_cell_backward_impl", results=_fused_lstm_gradients, **_TRAITS)
def _fused_lstm_cell_backward(grad_hy: Any, grad_cy: Any, cx: Any, cy: Any, workspace: Any, has_bias: bool) -> Any:
    grad_hy = np.zeros_like(cy) if grad_hy is None else grad_hy
    grad_gates, grad_cx = lstm_cell_backward(grad_hy, grad_cy, cx, cy, np.split(workspace, 4, -1))
    return (grad_gates, grad_cx, grad_gates.sum(0)) if has_bias else (grad_gates, grad_cx)


@lowers("_thnn_fused_gru_cell", results=(0, 1), **_TRAITS)
def _fused_gru_cell(input_gates: Any, hidden_gates: Any, hx: Any, input_bias: Any, hidden_bias: Any) -> Any:
    h, saved = gru_cell(plus(input_gates, input_bias), plus(hidden_gates, hidden_bias), hx)
    return h, np.concatenate(saved, -1)


def _fused_gru_gradients(arguments: Arguments) -> Results:
    return (0, 1, 2, 3, 4) if arguments["has_bias"] else (0, 1, 2)


@lowers("_thnn_fused_gru_cell_backward", results=_fused_gru_gradients, **_TRAITS)
def _fused_gru_cell_backward(grad_hy: Any, workspace: Any, has_bias: bool) -> Any:
    grads = gru_cell_backward(grad_hy, np.split(workspace, 5, -1))
    return (*grads, grads[0].sum(0), grads[1].sum(0)) if has_bias else grads
