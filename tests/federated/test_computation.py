import collections
import dataclasses
import functools
import pickle
import threading
from unittest import mock

import numpy as np
import pytest

import beamfed as bf

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Point:
    x: object
    y: object


@bf.tensor_computation(np.int32, np.int32)
def minus(x, y):
    """The first less the second."""
    return x - y


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (bf.TensorType(np.float32, [None, 784]), "float32[?,784]"),
        (bf.TensorType(np.str_), "str"),
        (bf.StructType([("a", np.float32), np.int32]), "<a=float32,int32>"),
        (bf.StructType(collections.OrderedDict(b=np.bool_, a=())), "<b=bool,a=<>>"),
        (bf.SequenceType(np.int32), "int32*"),
        (bf.type_at_clients(np.float32), "{float32}@CLIENTS"),
        (bf.FederatedType(np.float32, bf.CLIENTS, all_equal=True), "float32@CLIENTS"),
        (bf.FederatedType(np.float32, bf.SERVER), "float32@SERVER"),
        (bf.FunctionType(np.int32, (np.int32, np.float32)), "(int32 -> <int32,float32>)"),
        (bf.FunctionType(None, np.int32), "( -> int32)"),
    ],
)
def test_types_print_in_the_fields_notation(kind, text):
    assert str(kind) == text


def test_python_numbers_are_int32_and_float32():
    constants = bf.tensor_computation(lambda: (1, 2.0, "three", True))
    assert str(constants.type_signature) == "( -> <int32,float32,str,bool>)"
    assert constants() == (1, 2.0, "three", True)


def test_a_computation_has_its_type_and_docstring():
    assert str(minus.type_signature) == "(<x=int32,y=int32> -> int32)"
    assert minus.__doc__ == "The first less the second."


@pytest.mark.parametrize(
    "comp",
    [
        minus,
        bf.tensor_computation(lambda x, y: x - y, np.int32, np.int32),
        bf.tensor_computation((np.int32, np.int32))(lambda x, y: x - y),
        bf.tensor_computation({"y": np.int32, "x": np.int32})(lambda y, x: x - y),
        bf.tensor_computation(int, "int32")(lambda x, y=0: x - y),
        bf.tensor_computation(lambda x, y: x - y),
        bf.tensor_computation()(lambda x, *, y: x - y),
        bf.federated_computation(lambda x, y: minus(y=y, x=x), np.int32, np.int32),
        bf.federated_computation(*[bf.type_at_server(np.int32)] * 2)(lambda x, y: x - y),
        pickle.loads(pickle.dumps(minus)),
    ],
)
def test_keywords_reach_their_parameters_in_any_order(comp):
    assert comp(x=5, y=3) == comp(y=3, x=5) == 2


@pytest.mark.parametrize("argument", [(5, 3), [5, 3], {"y": 3, "x": 5}, Pair(5, 3), Point(5, 3)])
def test_several_arguments_may_come_as_one_structure(argument):
    assert minus(argument) == minus(5, y=3) == 2


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [((), {}), ((1, 2, 3), {}), ((1,), {"z": 2}), ((1,), {"x": 2}), ((), {"x": 1})],
)
def test_other_arguments_are_refused(args, kwargs):
    with pytest.raises(TypeError, match="minus takes <x=int32,y=int32>"):
        minus(*args, **kwargs)


def test_a_lone_parameter_takes_only_its_own_keyword():
    double = bf.tensor_computation(lambda x: 2 * x, np.int32)
    assert double(x=2) == 4
    with pytest.raises(TypeError, match=r"called with \(z\)"):
        double(z=2)


def test_without_types_it_is_traced_at_each_use():
    scale = bf.tensor_computation(lambda x, by=2: x * by)
    assert scale(3).dtype == np.int32
    assert scale(1.5, by=3.0) == np.float32(4.5)
    assert scale(np.ones((2, 3))).shape == (2, 3)
    with pytest.raises(AttributeError, match="no one type"):
        _ = scale.type_signature


@pytest.mark.parametrize("container", [Pair, Point, dict, collections.OrderedDict])
def test_structures_come_back_in_their_class(container):
    kind = container(x=np.int32, y=container(x=(), y=bf.TensorType(np.str_)))
    value = container(x=1, y=container(x=(), y="ü"))
    for placed in (kind, bf.type_at_server(kind)):
        identity = bf.federated_computation(lambda same: same, placed)
        assert identity(value) == value
    assert bf.federated_computation(lambda same: same, bf.type_at_clients(kind))([value]) == [value]


def test_lists_of_different_lengths_are_three_sequences():
    @bf.federated_computation(bf.type_at_clients(bf.SequenceType(np.float32)))
    def sizes_and_sums(data):
        return data.count(), bf.sequence_sum(data), data

    data = [[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]]
    assert sizes_and_sums(data) == ([2, 1, 3], [3, 3, 15], data)


@pytest.mark.parametrize(
    "rows",
    [
        [{"x": [1, 2], "y": 3}, {"x": [4, 5], "y": 6}],
        [([1, 2], 3), Pair(np.array([4, 5]), 6)],
        {"y": [3, 6], "x": np.array([[1, 2], [4, 5]])},
    ],
)
def test_a_sequence_comes_as_rows_or_as_columns(rows):
    kind = bf.SequenceType({"x": (np.float32, [2]), "y": np.int32})
    dot = bf.tensor_computation(lambda rows: rows.map(lambda r: r["x"] * r["y"]).sum(), kind)
    assert dot(rows).tolist() == [27, 36]


def test_a_sequence_comes_as_a_data_frame():
    frame = pytest.importorskip("pandas").DataFrame({"y": [3, 6], "x": ["a", "b"]})
    same = bf.tensor_computation(lambda rows: rows, bf.SequenceType({"x": str, "y": np.int32}))
    assert same(frame) == [{"x": "a", "y": 3}, {"x": "b", "y": 6}]


def test_a_sequence_may_be_ragged_or_a_generator():
    batches = bf.SequenceType(bf.TensorType(np.int32, [None]))
    total = bf.tensor_computation(lambda rows: rows.reduce(0, lambda n, x: n + x.sum()), batches)
    assert total([[1], [], [2, 3]]) == total(range(n) for n in range(5)) - 4 == 6


def test_a_wrong_value_is_located():
    @bf.federated_computation(np.int32, bf.type_at_clients(bf.SequenceType({"age": np.int32})))
    def first(state, data):
        return state

    with pytest.raises(TypeError, match="In 'data', client 1, element 0, 'age': Expected int32"):
        first(0, [[{"age": 1}], [{"age": 1.5}]])
    with pytest.raises(TypeError, match=r"In 'data': Expected a list for .*, got int"):
        first(0, 1)


def test_arguments_must_agree_on_the_number_of_clients():
    add = bf.federated_computation(lambda x, y: x + y, *[bf.type_at_clients(np.int32)] * 2)
    with pytest.raises(ValueError, match=r"number of clients: \[1, 2\]"):
        add([1], [1, 2])


def test_an_inner_computation_may_use_unplaced_values_around_it():
    @bf.federated_computation(np.int32, bf.type_at_clients(np.int32))
    def shifted(by, values):
        shift = bf.tensor_computation(lambda x: x + by, np.int32)
        return bf.federated_map(shift, values)

    assert shifted(10, [1, 2]) == [11, 12]


@pytest.mark.parametrize(
    "function",
    [
        minus,
        bf.tensor_computation(lambda x, y: x - y),
        lambda y, x: x - y,
        lambda pair: pair["x"] - pair["y"],
        lambda *both: both[0] - both[1],
        functools.partial(lambda sign, x, y: sign * (y - x), -1),
        np.subtract,
        bf.ops.subtract,
    ],
)
def test_any_kind_of_function_is_mapped(function):
    @bf.federated_computation(*[bf.type_at_clients(np.int32)] * 2)
    def mapped(x, y):
        return bf.federated_map(function, {"x": x, "y": y})

    assert mapped([5, 1], [3, 1]) == [2, 0]


def test_the_current_context_gets_the_unchecked_arguments():
    context = mock.create_autospec(bf.FederatedContext, instance=True)
    context.invoke.return_value = 1234
    with bf.context_stack().install(context):
        assert minus(1, k="a", self=None) == 1234
    context.invoke.assert_called_once_with(
        minus, bf.Struct([(None, 1), ("k", "a"), ("self", None)])
    )
    assert minus(1, 1) == 0


def test_contexts_nest_unwind_and_belong_to_one_thread():
    class Constant(bf.FederatedContext):
        def __init__(self, value):
            self.value = value

        def invoke(self, comp, arg):
            return self.value

    seen = []
    with bf.context_stack().install(Constant("outer")):
        with pytest.raises(KeyError), bf.context_stack().install(Constant("inner")):
            raise KeyError(seen.append(minus(3, 1)))
        seen.append(minus(3, 1))
        thread = threading.Thread(target=lambda: seen.append(minus(3, 1)))
        thread.start()
        thread.join()
    assert seen == ["inner", "outer", 2]
