"""Recurrent cells, layers and networks, forward and backward. Time is the first axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.torch.lowering.pointwise import sigmoid

# The kinds of cell, as cuDNN numbers them.
RELU, TANH, LSTM, GRU = range(4)


def plus(x: Any, other: Any) -> Any:
    """A sum in which None, a missing bias or gradient, is zero."""
    return x if other is None else other if x is None else x + other


def lstm_cell(from_input: Any, from_hidden: Any, c: Any) -> tuple[Any, Any, Any]:
    """The next hidden and cell states, and the input, forget, candidate and output gates."""
    i, f, g, o = np.split(from_input + from_hidden, 4, -1)
    i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
    c = f * c + i * g
    return o * np.tanh(c), c, (i, f, g, o)


def lstm_cell_backward(grad_h: Any, grad_c: Any, c: Any, next_c: Any, gates: Any) -> tuple[Any, Any]:
    """The gradients of the gates' arguments and of the previous cell state."""
    i, f, g, o = gates
    squashed = np.tanh(next_c)
    grad_c = plus(grad_h * o * (1 - squashed * squashed), grad_c)
    grad_i = grad_c * g * (1 - i) * i
    grad_f = grad_c * c * (1 - f) * f
    grad_g = grad_c * i * (1 - g * g)
    grad_o = grad_h * squashed * (1 - o) * o
    return np.concatenate([grad_i, grad_f, grad_g, grad_o], -1), grad_c * f


def gru_cell(from_input: Any, from_hidden: Any, h: Any) -> tuple[Any, Any]:
    """The next hidden state, and what the backward pass needs."""
    input_r, input_z, input_n = np.split(from_input, 3, -1)
    hidden_r, hidden_z, hidden_n = np.split(from_hidden, 3, -1)
    reset = sigmoid(input_r + hidden_r)
    update = sigmoid(input_z + hidden_z)
    new = np.tanh(input_n + reset * hidden_n)
    return (h - new) * update + new, (reset, update, new, h, hidden_n)


def gru_cell_backward(grad_h: Any, saved: Any) -> tuple[Any, Any, Any]:
    """The gradients of `gru_cell`'s three arguments."""
    reset, update, new, h, hidden_n = saved
    grad_z = grad_h * (h - new) * (1 - update) * update
    grad_n = grad_h * (1 - update) * (1 - new * new)
    grad_r = grad_n * hidden_n * (1 - reset) * reset
    grad_input = np.concatenate([grad_r, grad_z, grad_n], -1)
    return grad_input, np.concatenate([grad_r, grad_z, grad_n * reset], -1), grad_h * update


@dataclass(frozen=True)
class _Step:
    """One time step of one layer: the states before it, and what its cell made."""

    h: Any
    c: Any
    output: Any
    next_c: Any = None
    saved: Any = None


class Layer:
    """One direction of one layer. Its weights are for the input and the state, two biases, and a projection."""

    def __init__(self, mode: int, weights: Sequence[Any], reverse: bool = False) -> None:
        self.mode = mode
        self.input_weight, self.hidden_weight = weights[:2]
        biases: Sequence[Any] = weights[2:4] if len(weights) >= 4 else (None, None)
        self.input_bias, self.hidden_bias = biases
        self.projection = weights[-1] if len(weights) % 2 else None
        self.time = slice(None, None, -1 if reverse else 1)
        self.steps: list[_Step] = []

    def _step(self, from_input: Any, h: Any, c: Any) -> _Step:
        from_hidden = h.mixed().matmul(self.hidden_weight.T, self.hidden_bias)
        if self.mode == LSTM:
            return _Step(h, c, *lstm_cell(from_input, from_hidden, c))
        if self.mode == GRU:
            output, saved = gru_cell(from_input, from_hidden, h)
            return _Step(h, c, output, saved=saved)
        total = from_input + from_hidden
        return _Step(h, c, np.tanh(total) if self.mode == TANH else np.maximum(total, 0))

    def _step_backward(self, step: _Step, grad_h: Any, grad_c: Any) -> tuple[Any, Any, Any, Any]:
        """The gradients of the input's and the state's share of the gates, of h past the gates, and of c."""
        if self.mode == LSTM:
            grad, grad_c = lstm_cell_backward(grad_h, grad_c, step.c, step.next_c, step.saved)
            return grad, grad, None, grad_c
        if self.mode == GRU:
            return *gru_cell_backward(grad_h, step.saved), None
        grad = grad_h * (1 - step.output * step.output) if self.mode == TANH else np.where(step.output > 0, grad_h, 0)
        return grad, grad, None, None

    def forward(self, x: Any, h: Any, c: Any = None) -> tuple[Any, Any, Any]:
        """The outputs, and the last states. Only an LSTM has c."""
        self.x = x[self.time]
        from_inputs = self.x.mixed().matmul(self.input_weight.T, self.input_bias)
        outputs = []
        for t in range(x.shape[0]):
            step = self._step(from_inputs[t], h, c)
            h = step.output if self.projection is None else step.output.mixed() @ self.projection.T
            c = step.next_c
            self.steps.append(step)
            outputs.append(h)
        return np.stack(outputs)[self.time], h, c

    def backward(self, grad_outputs: Any, grad_h: Any, grad_c: Any) -> tuple[Any, Any, Any, list[Any]]:
        """The gradients of x, of the first states, and of the weights."""
        grad_outputs = grad_outputs[self.time]
        rows = []
        for t in reversed(range(len(self.steps))):
            grad_state = plus(grad_outputs[t], grad_h)
            grad_cell = grad_state if self.projection is None else grad_state.mixed() @ self.projection
            of_input, of_hidden, direct, grad_c = self._step_backward(self.steps[t], grad_cell, grad_c)
            grad_h = plus(of_hidden.mixed() @ self.hidden_weight, direct)
            rows.append((of_input, of_hidden, grad_state))
        of_inputs, of_hiddens, grad_states = (_mixed_stack(column) for column in zip(*reversed(rows), strict=True))
        grads = [_outer_sum(of_inputs, self.x), _outer_sum(of_hiddens, np.stack([step.h for step in self.steps]))]
        if self.input_bias is not None:
            grads += [of_inputs.sum((0, 1)), of_hiddens.sum((0, 1))]
        if self.projection is not None:
            grads.append(_outer_sum(grad_states, np.stack([step.output for step in self.steps])))
        return (of_inputs @ self.input_weight)[self.time], grad_h, grad_c, grads


def _mixed_stack(rows: Sequence[Any]) -> Any:
    stacked: Any = np.stack(rows)
    return stacked.mixed()


def _outer_sum(grads: Any, values: Any) -> Any:
    """A weight's gradient, summed over time and the batch."""
    return grads.reshape(-1, grads.shape[-1]).T @ values.mixed().reshape(-1, values.shape[-1])


def _row(states: Any, index: int) -> Any:
    return None if states is None else states[index]


def _stacked(states: Sequence[Any]) -> Any:
    return None if states[0] is None else np.stack(states)


class Network:
    """Layers in one or two directions, whose weights and states are listed a direction at a time."""

    def __init__(self, mode: int, weights: Sequence[Any], depth: int, bidirectional: bool, batch_first: bool) -> None:
        self.directions = 2 if bidirectional else 1
        count = depth * self.directions
        each = len(weights) // count
        self.layers = [Layer(mode, weights[i * each : (i + 1) * each], i % self.directions == 1) for i in range(count)]
        self.levels = [range(i, i + self.directions) for i in range(0, count, self.directions)]
        self.time_axis = int(batch_first)

    def forward(self, x: Any, hx: Any, cx: Any = None) -> tuple[Any, Any, Any]:
        x = np.swapaxes(x, 0, self.time_axis)
        results = []
        for level in self.levels:
            results += [self.layers[i].forward(x, hx[i], _row(cx, i)) for i in level]
            x = np.concatenate([results[i][0] for i in level], -1)
        _, hy, cy = zip(*results, strict=True)
        self.output = np.swapaxes(x, 0, self.time_axis)
        return self.output, np.stack(hy), _stacked(cy)

    def backward(self, grad: Any, grad_hy: Any, grad_cy: Any) -> tuple[Any, Any, Any, list[Any]]:
        grad = np.swapaxes(np.zeros_like(self.output) if grad is None else grad, 0, self.time_axis)
        results = {}
        for level in reversed(self.levels):
            shares = np.split(grad, self.directions, -1)
            grad = None
            for i, share in zip(level, shares, strict=True):
                results[i] = self.layers[i].backward(share, _row(grad_hy, i), _row(grad_cy, i))
                grad = plus(grad, results[i][0])
        _, grad_hx, grad_cx, weights = zip(*(results[i] for i in sorted(results)), strict=True)
        grad_weights = [each for layer in weights for each in layer]
        return np.swapaxes(grad, 0, self.time_axis), np.stack(grad_hx), _stacked(grad_cx), grad_weights
