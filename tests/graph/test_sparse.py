"""`sparse_to_dense`, at once on arrays and on each backend, with its inputs constant or fed."""

import re

import numpy as np
import pytest

from beamfed.graph import Graph, Session, ops
from beamfed.graph.arrays import as_array


@pytest.fixture(params=["arrays", "constants", "numpy", "xla", "numpy, any rank", "xla, any rank"])
def dense(request):
    backend, _, any_rank = request.param.partition(",")

    def run(indices, shape, values, default=None, **options):
        arguments = [indices, shape, values, *([] if default is None else [default])]
        if backend == "arrays":
            return ops.sparse_to_dense(*arguments, **options)
        graph, feeds = Graph(), {}
        for at, array in enumerate(map(as_array, arguments)):
            if backend == "constants" or (at == 1 and not any_rank):
                builder = graph.op_builder("Const", f"x{at}").set_attr("value", array)
                arguments[at] = builder.build().output(0)
                continue
            builder = graph.op_builder("Placeholder", f"x{at}").set_attr("dtype", array.dtype)
            arguments[at] = (
                builder.set_attr("shape", None if any_rank else array.shape).build().output(0)
            )
            feeds[arguments[at]] = array
        session = Session(graph, "xla" if backend == "xla" else "numpy")
        return session.run(ops.sparse_to_dense(*arguments, **options), feeds)

    return run


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((2, [4], 7), np.int32([0, 0, 7, 0])),
        (([1, 3], [5], [1.5, 2.0], -1.0), np.float32([-1, 1.5, -1, 2, -1])),
        (([[1], [3]], [4], True), np.array([False, True, False, True])),
        (
            ([[0, 1], [1, 2]], [2, 3], np.int64(1), np.int64(-1)),
            np.int64([[-1, 1, -1], [-1, -1, 1]]),
        ),
        (([1], [2], "a", "b"), np.array(["b", "a"], object)),
    ],
)
def test_values_and_dtype(dense, arguments, expected):
    np.testing.assert_array_equal(dense(*arguments), expected, strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 3], [[5], [3]], 1), "must be rank 1"),
        (([1, 3], 5, 1), "must be rank 1"),
        (([1, 3], [5], [[5], [3]]), "sparse_values has incorrect shape [2,1], should be [] or [2]"),
        (([1, 3], [5], [1, 2, 3]), "sparse_values has incorrect shape [3], should be [] or [2]"),
        (([1, 3], [5], [1, 2], [0]), "default_value should be a scalar"),
        (([[1, 3]], [5], 1), "output_shape has 1 elements, and each index has 2"),
        (([1], [-5], 1), "has a negative dimension"),
        (([[1], [10]], [5], 1), "indices[1] = [10] is out of bounds: need 0 <= index < [5]"),
        (([[1], [1]], [5], 1), "indices[1] = [1] is repeated"),
        (([[0, 2], [0, 1]], [2, 3], 1), "indices[1] = [0,1] is out of order"),
    ],
)
def test_errors_are_alike_everywhere(dense, arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        dense(*arguments)


def test_without_validation_the_last_value_wins_and_bounds_still_hold(dense):
    assert dense([2, 0, 2], [3], [1, 2, 3], validate_indices=False).tolist() == [2, 0, 3]
    with pytest.raises(ValueError, match=re.escape("indices[1] = [-1] is out of bounds")):
        dense([2, -1, 2], [3], [1, 2, 3], validate_indices=False)


def test_one_hot_with_labels_counted_from_one_drops_nothing(dense):
    message = "indices[2] = [2,3] is out of bounds: need 0 <= index < [3,3]"
    with pytest.raises(ValueError, match=re.escape(message)):
        dense(list(enumerate([1, 2, 3])), [3, 3], 1.0)


def test_an_integer_default_takes_the_values_dtype_and_no_indices_give_only_defaults():
    found = ops.sparse_to_dense([], [2], np.float64(1), 3)
    np.testing.assert_array_equal(found, np.float64([3, 3]), strict=True)


def test_the_builder_takes_tensorflows_argument_names():
    with Graph() as g:
        inputs = {"sparse_indices": 1, "output_shape": [2], "sparse_values": 5, "default_value": 0}
        builder = g.op_builder("SparseToDense", "dense").set_attr("validate_indices", False)
        for name, value in inputs.items():
            builder.add_input(
                g.op_builder("Const", name).set_attr("value", value).build().output(0)
            )
        op = builder.build()
        assert [*map(op.input_list_length, inputs), op.output_list_length("dense")] == [1] * 5
        assert op.output(0).shape == (2,)
        assert Session(g).run(op.output(0)).tolist() == [0, 5]
