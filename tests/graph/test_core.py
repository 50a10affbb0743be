"""Graphs built node by node, and the sessions that run them."""

import gc

import numpy as np
import pytest

from beamfed.graph import Graph, Session, ops
from beamfed.graph.gradients import grad


def const(g, name, value):
    return g.op_builder("Const", name).set_attr("value", value).build().output(0)


def placeholder(g, name, dtype=np.float32, **attrs):
    builder = g.op_builder("Placeholder", name).set_attr("dtype", dtype)
    for key, value in attrs.items():
        builder.set_attr(key, value)
    return builder.build().output(0)


def split(g, values, parts):
    builder = g.op_builder("Split", "split").add_input(const(g, "axis", 0))
    return builder.add_input(const(g, "values", values)).set_attr("num_split", parts).build()


@pytest.fixture
def g():
    with Graph() as graph:
        yield graph


@pytest.mark.parametrize("backend", ["numpy", "xla"])
def test_a_sum_built_by_hand(g, backend):
    x = const(g, "x", np.int32(1))
    op = g.op_builder("Add", "sum").add_input(x).add_input(x).build()
    found = Session(g, backend).run(op.output(0), feeds={})
    assert (found, found.dtype) == (2, np.int32)
    assert (op.name, op.type, op.num_outputs) == ("sum", "Add", 1)
    assert [op.input_list_length("x"), op.input_list_length("y")] == [1, 1]
    assert op.output_list_length("z") == 1


def test_split_has_a_list_of_outputs(g):
    op = split(g, [0, 1, 2, 3, 4, 5], 3)
    assert op.num_outputs == op.output_list_length("output") == 3
    assert op.input_list_length("split_dim") == op.input_list_length("value") == 1
    last_two = op.output_list(1, 2)
    assert last_two == [op.output(1), op.output(2)]
    assert [(o.op, o.index, o.dtype, o.shape) for o in last_two] == [
        (op, index, np.int32, (2,)) for index in (1, 2)
    ]
    assert [part.tolist() for part in Session(g).run(last_two)] == [[2, 3], [4, 5]]
    for start, length in [(3, 1), (-1, 1), (2, 2)]:
        with pytest.raises(IndexError, match="has 3 outputs"):
            op.output_list(start, length)


def test_add_input_list_feeds_a_list_argument(g):
    parts = split(g, [0, 1, 2], 3).output_list(0, 3)
    builder = g.op_builder("ConcatV2", "joined").add_input_list(parts[::-1])
    op = builder.add_input(const(g, "along", 0)).build()
    assert (op.input_list_length("values"), op.input_list_length("axis")) == (3, 1)
    assert Session(g).run(op.output(0)).tolist() == [2, 1, 0]


def test_an_unknown_argument_is_a_value_error(g):
    op = split(g, [0, 1], 2)
    with pytest.raises(ValueError, match="no output argument 'value'. It has: output"):
        op.output_list_length("value")
    with pytest.raises(ValueError, match="no input argument 'inputs'"):
        op.input_list_length("inputs")


@pytest.mark.parametrize("backend", ["numpy", "xla"])
def test_a_placeholder_with_no_shape_has_an_unknown_rank(g, backend):
    x, rows = placeholder(g, "x"), placeholder(g, "rows", shape=[-1, 2])
    assert (x.shape, rows.shape, placeholder(g, "one", shape=[]).shape) == (None, (None, 2), ())
    total, session = x + rows, Session(g, backend)
    assert total.shape is None
    assert session.run(total, {x: 1, rows: [[1, 2]]}).tolist() == [[2, 3]]
    assert session.run(total, {x: [[[1]]], rows: [[1, 2]]}).tolist() == [[[2, 3]]]


def test_names_are_unique(g):
    const(g, "x", 1)
    with pytest.raises(ValueError, match="already has an operation named 'x'"):
        const(g, "x", 2)
    assert Session(g).run(g.operation("x").output(0)) == 1


def test_handles_to_one_node_are_equal_and_hash_alike(g):
    op = split(g, [0, 1], 2)
    assert len({op, g.operation("split"), op.output(1).op}) == 1
    assert len({op.output(0), g.operation("split").output(0), op.output_list(0, 1)[0]}) == 1
    assert op.output(0) != op.output(1)
    assert op != g.operation("axis") and op != "split" and op.output(0) != op


def test_nodes_of_different_graphs_differ_even_after_closing():
    outputs = []
    for _ in range(3):
        with Graph() as graph:
            outputs.append(const(graph, "x", 1))
        del graph
        gc.collect(1)
    assert len(set(outputs)) == len({output.op for output in outputs}) == 3
    assert outputs[0] != outputs[1] and outputs[0].op != outputs[1].op
    assert outputs[0] == outputs[0].op.output(0)


def test_nodes_print_usefully(g):
    op = split(g, [0, 1], 2)
    assert (str(op), str(op.output(1))) == ("<Split 'split'>", "<Split 'split:1' int32[1]>")
    assert "split:0: int32[1], split:1: int32[1] = Split(values, " in repr(g)


def test_a_closed_graph_refuses_new_work(g):
    x, session = const(g, "x", 1), Session(g)
    pending = g.op_builder("Neg", "y").add_input(x)
    g.close()
    for work in (lambda: const(g, "z", 1), pending.build, lambda: x + 1, lambda: session.run(x)):
        with pytest.raises(ValueError, match="closed"):
            work()
    assert (x.op.name, x.dtype, g.operation("x")) == ("x", np.int32, x.op)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: g.op_builder("Addd", "a"), "no op named 'Addd'. Did you mean Add"),
        (lambda g, x: g.op_builder("Add", "a").add_input(x).build(), r"takes the inputs \(x, y\)"),
        (lambda g, x: g.op_builder("Neg", "a").add_input(x).add_input(x), "no more inputs"),
        (lambda g, x: g.op_builder("Neg", "a").add_input_list([x]), "'x' by add_input"),
        (lambda g, x: g.op_builder("Neg", "a").add_input(x.op), r"Use .*output\(0\)"),
        (lambda g, x: g.op_builder("Const", "a").build(), "needs the attribute 'value'"),
        (lambda g, x: placeholder(g, "a", shap=[]), "no attribute 'shap'. Did you mean shape"),
        (lambda g, x: g.op_builder("Split", "a").add_input(x), "'split_dim' must be a Const"),
        (lambda g, x: Graph().op_builder("Neg", "a").add_input(x), "belongs to another graph"),
        (lambda g, x: split(g, [1, 2, 3], 2), "does not split into 2 equal parts"),
        (lambda g, x: Session(g).run(x + 1), "'x:0' .* needs a value in `feeds`"),
        (lambda g, x: Session(g).run(x, {x: [1]}), r"feed for .*'x:0' int32.* is int32\[1\]"),
        (lambda g, x: Session(g).run(x, {x: 1.5}), "Expected int32 values, got float"),
        (lambda g, x: Session(g).run(x, {x: 2**40}), "does not fit in int32"),
        (lambda g, x: Session(g).run(ops.take(const(g, "c", [1]), 4)), "index 4 is out of bounds"),
        (lambda g, x: Session(Graph()).run(x), "not an output of this session's graph"),
    ],
)
def test_mistakes_are_named(g, mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(g, placeholder(g, "x", np.int32, shape=[]))


def test_any_output_may_be_fed(g):
    first, second = split(g, [1, 2], 2).output_list(0, 2)
    values = g.operation("values").output(0)
    session = Session(g)
    assert session.run(first + second, {first: [10]}) == 12
    assert session.run(first + second, {values: [5, 6]}) == 11


def test_a_constant_is_its_own_copy(g):
    source = np.arange(3)
    x = const(g, "x", np.broadcast_to(source, (2, 3)))
    source[:] = 9
    Session(g).run(x)[:] = 7
    assert Session(g).run(x).tolist() == [[0, 1, 2]] * 2


def test_ops_and_gradients_extend_a_hand_built_graph(g):
    x = placeholder(g, "x", shape=[None])
    slope = grad(lambda x: ops.sum(x * x))(x)
    assert slope == slope.op.output(slope.index)
    assert Session(g).run(slope, {x: [1, 2]}).tolist() == [2, 4]
    assert Session(g).run(const(g, "text", "a\0") + "b") == "a\0b"
