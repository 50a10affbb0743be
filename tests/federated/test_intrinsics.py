import numpy as np
import pytest

import beamfed as bf

INTS, FLOATS = bf.type_at_clients(np.int32), bf.type_at_clients(np.float32)
SERVER_INT = bf.type_at_server(np.int32)


def comp(function, *types):
    return bf.federated_computation(function, *types)


def result_type(computation):
    return str(computation.type_signature.result)


def test_broadcast_value_and_eval():
    def place(x, _clients):
        return (
            bf.federated_broadcast(x),
            bf.federated_value("a", bf.CLIENTS),
            bf.federated_value((), bf.SERVER),
            bf.federated_eval(bf.tensor_computation(lambda: 7), bf.CLIENTS),
            bf.federated_eval(lambda: 8, bf.SERVER),
            bf.federated_eval(lambda: (), bf.CLIENTS),
        )

    placed = comp(place, SERVER_INT, bf.type_at_clients(()))
    assert result_type(placed) == (
        "<int32@CLIENTS,str@CLIENTS,<>@SERVER,{int32}@CLIENTS,int32@SERVER,{<>}@CLIENTS>"
    )
    assert placed(1, [(), ()]) == (1, "a", (), [7, 7], 8, [(), ()])


def test_each_client_draws_its_own_random_numbers():
    def draw(_clients):
        return bf.federated_eval(lambda: bf.ops.random_uniform(bf.ops.random_key()), bf.CLIENTS)

    assert len(set(comp(draw, INTS)([0, 0, 0]))) == 3


def test_zip_joins_nested_structures_and_gives_fields_back():
    def zipped(x, y):
        return bf.federated_zip({"sum": y, "inner": (bf.federated_broadcast(x), [y])})

    whole = comp(zipped, SERVER_INT, INTS)
    assert result_type(whole) == "{<sum=int32,inner=<int32,<int32>>>}@CLIENTS"
    assert whole(9, [1, 2]) == [{"sum": 1, "inner": (9, [1])}, {"sum": 2, "inner": (9, [2])}]

    def fields(x, y):
        value = zipped(x, y)
        _, (first, _) = value
        assert len(value) == 2
        return value.sum, value["inner"][1:][0][0], first

    assert comp(fields, SERVER_INT, INTS)(9, [1, 2]) == ([1, 2], [1, 2], [9, 9])


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: x + y,
        lambda x, y: 1 - x * y / 4,
        lambda x, y: -(x**2) // y % 5,
        lambda x, y: (x > y) | (x == 2),
        lambda x, y: np.float32(2) * np.maximum(abs(x), y),
        lambda x, y: np.where(x != y, x, 0).astype(np.int64),
        lambda x, y: np.stack([x, y], axis=0)[1],
    ],
)
def test_operators_work_within_one_placement(formula):
    xs, ys = np.float32([2, -3, 4]), np.float32([1, 5, 4])
    assert comp(formula, FLOATS, FLOATS)(xs, ys) == formula(xs, ys).tolist()
    at_server = comp(formula, *[bf.type_at_server(np.float32)] * 2)
    assert at_server(xs[0], ys[0]) == formula(xs, ys)[0]


def test_operators_work_leaf_by_leaf_and_with_unplaced_values():
    weights = bf.type_at_server({"w": (np.float32, [2]), "b": np.float32})
    step = comp(lambda w, g, rate: w - rate * g, weights, weights, np.float32)
    found = step({"w": [1, 2], "b": 3}, {"w": [2, 2], "b": 4}, 0.5)
    assert (found["w"].tolist(), found["b"]) == ([0, 1], 1)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("name", ["sum", "min", "max"])
def test_sum_min_and_max_match_numpy(name, dtype):
    data = np.random.default_rng(0).integers(0, 20, (5, 2, 3)).astype(dtype)
    kind = bf.type_at_clients({"matrix": (dtype, [2, 3]), "more": ((), dtype)})
    found = comp(getattr(bf, f"federated_{name}"), kind)([(x, ((), x[0, 0])) for x in data])
    expected = getattr(data, name)(0)
    assert found["matrix"].dtype == found["more"][1].dtype == dtype
    assert (found["matrix"].tolist(), found["more"]) == (expected.tolist(), ((), expected[0, 0]))


def test_an_integer_sum_never_wraps_silently():
    with pytest.raises(ValueError, match="does not fit in int32"):
        comp(bf.federated_sum, INTS)([2**31 - 1, 1])


@pytest.mark.parametrize("weights", [[1.0, 0.0, 3.0], [1, 0, 3]])
def test_mean_with_and_without_weights(weights):
    values = [1.0, 2.0, 6.0]
    assert comp(lambda x: bf.federated_mean(x), FLOATS)(values) == 3
    kind = bf.type_at_clients(type(weights[0]))
    weighted = comp(lambda x, w: bf.federated_mean({"x": x}, weight=w), FLOATS, kind)
    assert weighted(values, weights) == {"x": np.average(values, weights=weights)}
    assert weighted(values, [0, 0, 0]) == {"x": 0}


def test_every_aggregation_of_no_clients_is_defined():
    def everything(x, n):
        return (
            *(f(x) for f in (bf.federated_sum, bf.federated_mean, bf.federated_min)),
            bf.federated_max(n),
            bf.federated_secure_sum(n, 5),
            bf.federated_secure_sum_bitwidth(n, 5),
            bf.federated_secure_modular_sum(n, 5),
            bf.federated_aggregate(n, 1, np.multiply, np.multiply, lambda x: x + 1),
        )

    assert comp(everything, FLOATS, INTS)([], []) == (0, 0, np.inf, -(2**31), 0, 0, 0, 2)


def test_aggregate_with_typed_or_plain_functions():
    total = bf.StructType([("sum", np.float32), ("count", np.int32)])
    typed = (
        bf.tensor_computation(lambda a, x: (a.sum + x, a.count + 1), total, np.float32),
        bf.tensor_computation(lambda a, b: (a.sum + b.sum, a.count + b.count), total, total),
        bf.tensor_computation(lambda a: a.sum / a.count, total),
    )
    plain = (
        lambda a, x: (a[0] + x, a[1] + 1),
        lambda a, b: (a[0] + b[0], a[1] + b[1]),
        lambda total, count: total / count,
    )
    for parts in (typed, plain):
        mean = comp(lambda x, parts=parts: bf.federated_aggregate(x, (0, 0), *parts), FLOATS)
        assert mean([1.5, 2.5, 5.0]) == 3


def test_an_empty_zero_grows_with_each_client():
    def collect(x):
        return bf.federated_aggregate(
            x,
            (0, np.zeros(0, np.float32)),
            lambda a, x: (a[0] + x, np.concatenate([a[1], x[None]])),
            lambda a, b: (a[0] + b[0], np.concatenate([a[1], b[1]])),
            lambda total, each: each / total,
        )

    assert comp(collect, FLOATS)([1, 1, 2]).tolist() == [0.25, 0.25, 0.5]


def test_an_accumulator_of_text_may_grow():
    def collect(texts):
        def join(a, b):
            return bf.ops.concatenate([a, b])

        return bf.federated_aggregate(texts, np.array([], str), join, join, bf.ops.unique)

    found = comp(collect, bf.type_at_clients((np.str_, [None])))([["b", "a"], [], [b"b", "c"]])
    assert found.tolist() == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("intrinsic", "bound", "good", "total", "bad"),
    [
        (bf.federated_secure_sum, 5, [5, 0, 5], 10, [[6], [-1]]),
        (bf.federated_secure_sum_bitwidth, 2, [3, 3, 3], 9, [[4], [-1]]),
        (bf.federated_secure_modular_sum, 5, [4, 13, -3], 4, []),
        (bf.federated_secure_modular_sum, 2**31 - 1, [2**31 - 2] * 3, 2**31 - 4, []),
    ],
)
def test_secure_sums_are_exact_and_check_each_input(intrinsic, bound, good, total, bad):
    constant = comp(lambda x: intrinsic(x, bound), INTS)
    from_state = comp(lambda state, x: intrinsic(x, state), SERVER_INT, INTS)
    assert constant(good) == from_state(bound, good) == total
    assert result_type(constant) == "int32@SERVER"
    for values in bad:
        with pytest.raises(ValueError, match=r"client '1'.*out of its range"):
            constant([0, *values])


def test_a_secure_sum_takes_a_bound_for_each_field():
    kind = bf.type_at_clients({"a": np.int32, "b": (np.int64, [2])})
    summed = comp(lambda x: bf.federated_secure_sum(x, {"b": 2**60, "a": 1}), kind)
    found = summed([(1, [2**60, 1]), (1, [2**60 - 1, 0])])
    assert (found["a"], found["b"].tolist()) == (2, [2**61 - 1, 1])
    with pytest.raises(ValueError, match="out of its range"):
        summed([(2, [0, 0])])
    nested = bf.type_at_clients((np.int32, (np.int32, np.int32)))
    assert comp(lambda x: bf.federated_secure_sum(x, (1, 2)), nested)([(1, (2, 2))]) == (1, (2, 2))


def test_a_failure_names_its_own_line_and_not_that_of_an_equal_computation():
    first = comp(lambda x: bf.federated_secure_sum(x, 1), INTS)
    second = comp(lambda x: bf.federated_secure_sum(x, 1), INTS)
    assert first == second
    messages = set()
    for each in (first, second):
        with pytest.raises(ValueError, match="out of its range") as caught:
            each([2])
        messages.add(str(caught.value))
    assert len(messages) == 2


@pytest.mark.parametrize("place", [lambda t: t, bf.type_at_server, bf.type_at_clients])
def test_sequence_intrinsics_work_unplaced_and_where_the_sequence_is(place):
    def all_three(rows):
        digits = bf.tensor_computation(lambda n, x: 10 * n + x, np.int32, np.int32)
        doubled = bf.sequence_map(fn=lambda x: 2 * x, arg=rows)
        return doubled, bf.sequence_reduce(rows, 9, digits), bf.sequence_sum(rows)

    computation = comp(all_three, place(bf.SequenceType(np.int32)))
    if place is bf.type_at_clients:
        assert computation([[1, 2, 3], []]) == ([[2, 4, 6], []], [9123, 9], [6, 0])
    else:
        assert computation([1, 2, 3]) == ([2, 4, 6], 9123, 6)
    assert "int64" not in result_type(computation)


def test_a_fold_may_start_from_a_broadcast_value():
    def fold(start, data):
        zero = bf.federated_broadcast(start), 0
        return bf.sequence_reduce(data, zero, lambda a, x: (a[0] - x, a[1] + 1))

    data = bf.type_at_clients(bf.SequenceType(np.int32))
    assert comp(fold, SERVER_INT, data)(10, [[1, 2], [5]]) == [(7, 2), (5, 1)]


MISTAKES = [
    (lambda s, c: s + c, "int32@SERVER and {int32}@CLIENTS"),
    (lambda s, c: bf.federated_zip([s, c]), "int32@SERVER and {int32}@CLIENTS"),
    (lambda s, c: bf.federated_map(np.add, (c, s)), "{int32}@CLIENTS and int32@SERVER"),
    (lambda s, c: bf.federated_sum(s), "takes {int32}@CLIENTS, but got int32@SERVER"),
    (lambda s, c: bf.federated_broadcast(c), "takes int32@SERVER, but got {int32}@CLIENTS"),
    (lambda s, c: bf.federated_sum(1), "federated_value"),
    (lambda s, c: bf.federated_value(s, bf.CLIENTS), "int32@SERVER cannot stand inside"),
    (lambda s, c: bf.federated_value(1, "SERVER"), "bf.SERVER or bf.CLIENTS"),
    (lambda s, c: bf.federated_mean(c), "takes floats of a known shape, not {int32}@CLIENTS"),
    (lambda s, c: bf.federated_mean(c * 1.0, s), "weight takes {int32}@CLIENTS"),
    (lambda s, c: bf.federated_sum(c > 0), "takes numbers"),
    (lambda s, c: bf.federated_secure_sum(c * 1.0, 1), "takes integers"),
    (lambda s, c: bf.federated_secure_sum(c, 1.5), "is an integer, not float32"),
    (lambda s, c: bf.federated_secure_sum(c, (1, 2)), "like int32, not <int32,int32>"),
    (lambda s, c: bf.federated_secure_sum(c, c), "the same for all clients"),
    (lambda s, c: bf.federated_map(lambda x: x + s, c), "int32@SERVER"),
    (lambda s, c: bf.federated_map(lambda x: s, c), "cannot use the placed int32@SERVER"),
    (lambda s, c: bf.federated_map(lambda x, y: x, c), "takes (x, y), but gets int32"),
    (lambda s, c: bf.federated_map(c, np.abs), "Expected a function"),
    (lambda s, c: bf.federated_map(HALF, c), "must be float32, but is int32"),
    (lambda s, c: HALF(s), "must be float32, but is int32@SERVER"),
    (lambda s, c: bf.ops.sqrt(s), "federated_map"),
    (lambda s, c: bf.federated_zip((s, s)) + bf.federated_zip((s,)), "<int32>@SERVER"),
    (lambda s, c: bf.federated_aggregate(c, s, np.add, np.add, abs), "zero must be unplaced"),
    (lambda s, c: bf.federated_aggregate(c, 0, HALF, np.add, abs), "(float32 -> float32)"),
    (lambda s, c: bf.federated_aggregate(c, 0, np.add, np.less, abs), "be int32, but is bool"),
    (lambda s, c: bf.sequence_sum(c), "Expected a sequence, got int32"),
    (lambda s, c: s if s > 0 else -s, "bf.ops.where"),
    (lambda s, c: bf.ops.random_key(), "needs a placement"),
    (lambda s, c: None, "returned nothing"),
]
HALF = bf.tensor_computation(lambda x: x / 2, np.float32)


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[text for _, text in MISTAKES])
def test_a_mistake_is_a_type_error_at_the_users_line(mistake, message):
    with pytest.raises(TypeError) as caught:
        comp(mistake, SERVER_INT, INTS)
    assert message in str(caught.value)
    line = mistake.__code__.co_firstlineno
    is_about_the_whole = message in ("needs a placement", "returned nothing")
    assert f"{__file__}:{'' if is_about_the_whole else line}" in str(caught.value)


def test_a_misspelt_field_gets_a_suggestion():
    with pytest.raises(AttributeError, match="Did you mean weights"):
        comp(lambda state: state.weight, bf.type_at_server({"weights": np.float32}))


def test_a_tensor_computation_refuses_placements():
    with pytest.raises(TypeError, match="cannot handle int32@SERVER"):
        bf.tensor_computation(lambda x: x, SERVER_INT)
