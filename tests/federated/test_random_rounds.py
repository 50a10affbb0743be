"""Random valid rounds give one result directly, through both forms, and on Beam."""

import random

import numpy as np
import pytest

import beamfed as bf
from tests.federated.rounds import rebuilt

STATE = {"n": np.int32, "inner": ((np.float32, [2]), ()), "name": np.str_}
ROWS = bf.SequenceType({"n": np.int32, "x": (np.float32, [2]), "text": np.str_})


def whole(x):
    """Any of the generator's values as a small int32."""
    return bf.ops.sum(x * 4).astype(np.int32) % 7


# Floats stay small multiples of a quarter, so that their sums are exact in any order.
LOCAL = [
    lambda a, b: a + b,
    lambda a, b: bf.ops.maximum(a, b) - 1,
    lambda a, b: whole(a) * whole(b),
    lambda a, b: bf.ops.where(whole(a) > 2, b, -b),
    lambda a, b: whole(a).astype(np.float32) * np.float32([0.25, -0.5]),
    lambda a, b: (bf.ops.random_bits(bf.ops.random_key("draw")) % 5).astype(np.int32) + whole(b),
]
READS = [
    lambda rows, a: rows.count(),
    lambda rows, a: rows["x"].sum(),
    lambda rows, a: rows.reduce(whole(a), lambda n, row: (2 * n + row["n"]) % 11),
    lambda rows, a: bf.ops.string_hash(rows["text"].stack(), 9).sum(),
    lambda rows, a: rows.batch(2).map(lambda batch: batch["n"].max() + a).sum(),
]
AGGREGATIONS = [
    lambda x, y, s: bf.federated_sum(x),
    lambda x, y, s: bf.federated_sum({"a": (x, ()), "b": y}).b,
    lambda x, y, s: bf.federated_min(x).clip(-9, 9),
    lambda x, y, s: bf.federated_max(x).clip(-9, 9),
    lambda x, y, s: (bf.federated_mean(x.astype(np.float32)) * 4).round() / 4,
    lambda x, y, s: bf.federated_mean(x.astype(np.float32), bf.federated_map(whole, y)).round(),
    lambda x, y, s: bf.federated_secure_sum(bf.federated_map(whole, x), s + 6),
    lambda x, y, s: bf.federated_secure_sum_bitwidth(bf.federated_map(whole, x), 3),
    lambda x, y, s: bf.federated_secure_modular_sum(bf.federated_map(whole, x), s + 1),
    # Composing affine maps is associative and not commutative, so the clients' order shows.
    lambda x, y, s: bf.federated_aggregate(
        bf.federated_map(lambda x, y: (whole(x) + 1, whole(y)), (x, y)),
        (1, 0),
        *[lambda f, g: (f[0] * g[0] % 13, (f[1] * g[0] + g[1]) % 13)] * 2,
        lambda f: f[1],
    ),
]


def random_round(rng):
    def grown(values):
        for _ in range(rng.randrange(4)):
            values.append(bf.federated_map(rng.choice(LOCAL), rng.choices(values, k=2)))
        return values

    def nested(values, depth=2):
        if not depth or rng.random() < 0.3:
            return rng.choice(values)
        items = [nested(values, depth - 1) for _ in range(rng.randint(1, 3))]
        return rng.choice([tuple(items), {f"k{i}": item for i, item in enumerate(items)}])

    @bf.federated_computation(bf.type_at_server(STATE), bf.type_at_clients(ROWS))
    def one_round(state, data):
        length = bf.federated_map(bf.ops.string_length, state.name)
        before = grown([state.n, state.inner[0], length, bf.federated_value(3, bf.SERVER)])
        clients = [bf.federated_value(1, bf.CLIENTS), bf.federated_eval(lambda: 2, bf.CLIENTS)]
        clients += map(bf.federated_broadcast, rng.sample(before, rng.randrange(3)))
        for read in rng.sample(READS, rng.randrange(4)):
            clients.append(bf.federated_map(read, (data, rng.choice(clients))))
        grown(clients)
        reports = [
            aggregate(*rng.choices(clients[-4:], k=2), bf.federated_map(whole, rng.choice(before)))
            for aggregate in rng.choices(AGGREGATIONS, k=rng.randrange(5))
        ]
        after = grown(before + reports)
        new = {"n": bf.federated_map(whole, after[-1]), "inner": state.inner, "name": state.name}
        return bf.federated_zip(new), bf.federated_zip((nested(after), reports))

    return one_round


def random_arguments(rng):
    def vector():
        return [rng.randint(-8, 8) / 4 for _ in range(2)]

    def row():
        return {"n": rng.randint(-5, 5), "x": vector(), "text": rng.choice(["", "a", "ü b"])}

    data = [[row() for _ in range(rng.randrange(4))] for _ in range(rng.choice([0, 1, 3, 6, 40]))]
    return {"n": rng.randrange(9), "inner": (vector(), ()), "name": "name"}, data


def plain(result):
    return bf.map_structure(lambda x: (str(np.asarray(x).dtype), np.asarray(x).tolist()), result)


@pytest.mark.parametrize("seed", range(14))
def test_every_way_to_run_a_round_agrees(seed):
    rng = random.Random(seed)
    one_round, arguments = random_round(rng), random_arguments(rng)
    direct = plain(one_round(*arguments))
    for form in rebuilt(one_round):
        assert plain(form(*arguments)) == direct
    with bf.context_stack().install(bf.BeamContext()):
        assert plain(one_round(*arguments)) == direct
