"""Recurrent layers over [time, batch, features], with gates stacked in PyTorch's order."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from beamfed.graph import ops
from beamfed.graph.core import Value

# A cell maps (the input's part of the gates, the hidden state's part, the state) to the next state.
Cell: TypeAlias = Callable[[Value, Value, Sequence[Value]], list[Value]]


def lstm_cell(from_input: Value, from_hidden: Value, state: Sequence[Value]) -> list[Value]:
    write, forget, candidate, read = ops.split(from_input + from_hidden, 4, -1)
    memory = ops.sigmoid(forget) * state[1] + ops.sigmoid(write) * ops.tanh(candidate)
    return [ops.sigmoid(read) * ops.tanh(memory), memory]


def gru_cell(from_input: Value, from_hidden: Value, state: Sequence[Value]) -> list[Value]:
    x, h = ops.split(from_input, 3, -1), ops.split(from_hidden, 3, -1)
    reset, keep = ops.sigmoid(x[0] + h[0]), ops.sigmoid(x[1] + h[1])
    return [(1 - keep) * ops.tanh(x[2] + reset * h[2]) + keep * state[0]]


def run(
    cell: Cell,
    x: Value,
    start: Sequence[Value | None],
    weights: Sequence[Value],
    biases: Sequence[Value],
    reverse: bool,
) -> tuple[Value, list[Value]]:
    """Runs a cell over the steps of `x`, and returns every hidden state and the last state.

    `weights` and `biases` are pairs: the first is for the input, and the second for the hidden
    state. A part of `start` that is None starts as zeros.
    """
    shape = ops.size(x, 1), weights[1].shape[1]
    state = [ops.zeros(shape, x.dtype) if s is None else ops.broadcast_to(s, shape) for s in start]
    recurrent = ops.transpose(weights[1])

    def step(state: list[Value], from_input: Value) -> tuple[list[Value], Value]:
        state = cell(from_input, ops.matmul(state[0], recurrent) + biases[1], state)
        return state, state[0]

    from_inputs = ops.matmul(x, ops.transpose(weights[0])) + biases[0]
    state, hidden = ops.scan(step, state, from_inputs, reverse)
    return ops.reshape(hidden, (ops.size(x, 0), *shape)), state
