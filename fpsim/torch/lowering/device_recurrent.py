"""The recurrent networks of cuDNN and MPS, and CUDA's fused cells, which have no CPU kernel.

They are written from PyTorch's schemas and source. What a whole network saves for its backward pass is in an
unpublished layout, so the backward program runs the network again.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from fpsim.errors import UnsupportedError
from fpsim.torch.lowering.recurrent import network, recurs, states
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
_CUDNN_IGNORES = (
    "weight_stride0 weight_buf hidden_size proj_size dropout train dropout_state output reserve batch_sizes"
)
_MPS_IGNORES = "has_biases dropout train z_state cell_state_fwd layersOutputs"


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
    stack.forward(x, *states(hx, cx))
    *grads, grad_weights = stack.backward(grad_output, grad_hy, grad_cy)
    return *grads, *grad_weights


_cudnn = partial(recurs, renames={"weight": "params"}, ignores=_CUDNN_IGNORES, from_source=True)
_cudnn("_cudnn_rnn", results=_cudnn_states)(network)
_cudnn("_cudnn_rnn_backward", results=_cudnn_gradients)(_network_backward)
_mps = partial(recurs, renames={"grad_y": "grad_output"}, ignores=_MPS_IGNORES, from_source=True)
_mps("_lstm_mps", results=(0, 1, 2))(partial(network, LSTM))
_mps("lstm_mps_backward", results=_mps_gradients)(partial(_network_backward, LSTM))


@lowers("_thnn_fused_lstm_cell", results=(0, 1, 2), **_TRAITS)
def _fused_lstm_cell(input_gates: Any, hidden_gates: Any, cx: Any, input_bias: Any, hidden_bias: Any) -> Any:
    h, c, gates = lstm_cell(plus(input_gates, input_bias), plus(hidden_gates, hidden_bias), cx)
    return h, c, np.concatenate(gates, -1)


def _fused_lstm_gradients(arguments: Arguments) -> Results:
    if arguments["grad_hy"] is None and arguments["grad_cy"] is None:
        raise UnsupportedError("the call has no gradient to pass back")
    return (0, 1, 2) if arguments["has_bias"] else (0, 1)


@lowers("_thnn_fused_lstm_cell_backward_impl", results=_fused_lstm_gradients, ignores="has_bias", **_TRAITS)
def _fused_lstm_cell_backward(grad_hy: Any, grad_cy: Any, cx: Any, cy: Any, workspace: Any) -> Any:
    grad_hy = np.zeros_like(cy) if grad_hy is None else grad_hy
    grad_gates, grad_cx = lstm_cell_backward(grad_hy, grad_cy, cx, cy, np.split(workspace, 4, -1))
    return grad_gates, grad_cx, lambda: grad_gates.sum(0)


@lowers("_thnn_fused_gru_cell", results=(0, 1), **_TRAITS)
def _fused_gru_cell(input_gates: Any, hidden_gates: Any, hx: Any, input_bias: Any, hidden_bias: Any) -> Any:
    h, saved = gru_cell(plus(input_gates, input_bias), plus(hidden_gates, hidden_bias), hx)
    return h, np.concatenate(saved, -1)


def _fused_gru_gradients(arguments: Arguments) -> Results:
    return (0, 1, 2, 3, 4) if arguments["has_bias"] else (0, 1, 2)


@lowers("_thnn_fused_gru_cell_backward", results=_fused_gru_gradients, ignores="has_bias", **_TRAITS)
def _fused_gru_cell_backward(grad_hy: Any, workspace: Any) -> Any:
    grads = gru_cell_backward(grad_hy, np.split(workspace, 5, -1))
    return *grads, lambda: grads[0].sum(0), lambda: grads[1].sum(0)
