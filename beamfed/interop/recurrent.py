"""Recurrent layers over [time, batch, features], with gates stacked in PyTorch's order."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from beamfed.graph import ops
from beamfed.graph.core import Value

# (the input's share of the gates, the hidden state's share, the state) -> the next state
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
    """Every hidden state, and the last state. Weights and biases are (input's, hidden state's)."""
    shape = ops.size(x, 1), weights[1].shape[1]
    state = [ops.zeros(shape, x.dtype) if s is None else ops.broadcast_to(s, shape) for s in start]
    recurrent = ops.transpose(weights[1])

    def step(state: list[Value], from_input: Value) -> tuple[list[Value], Value]:
        state = cell(from_input, ops.matmul(state[0], recurrent) + biases[1], state)
        return state, state[0]

    from_inputs = ops.matmul(x, ops.transpose(weights[0])) + biases[0]
    state, hidden = ops.scan(step, state, from_inputs, reverse)
    return ops.reshape(hidden, (ops.size(x, 0), *shape)), state
