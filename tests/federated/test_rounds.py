import dataclasses
import pickle
import re

import numpy as np
import pytest

import beamfed as bf
from tests.federated.rounds import STATE, TEXTS, add, count_clients, modular, rebuilt, tally

NOTHING = bf.type_at_server(())


def test_a_wrapped_round_keeps_what_it_wraps():
    wrapped = bf.FederatedComputation(tally, name="words/count_1")
    assert (wrapped.name, wrapped.type_signature) == ("words/count_1", tally.type_signature)
    assert str(tally.type_signature) == (
        "(<total=int32@SERVER,data={str*}@CLIENTS> -> <int32@SERVER,<>@SERVER>)"
    )
    assert wrapped.wrapped_computation is tally
    assert wrapped.map_reduce_form is wrapped.map_reduce_form
    assert wrapped.distribute_aggregate_form is wrapped.distribute_aggregate_form
    assert wrapped(0, [["a", "b"], ["c"]]) == tally(data=[["a", "b"], ["c"]], total=0) == (3, ())


@pytest.mark.parametrize("name", ["", "a b", "/a", "a/", "a//b", "a-b", "a\n"])
def test_a_name_must_match_in_full(name):
    with pytest.raises(ValueError, match=re.escape(r'name must match "\w+(/\w+)*"')):
        bf.FederatedComputation(tally, name=name)


@pytest.mark.parametrize(
    "comp",
    [
        add,
        lambda state, data: (state, state),
        bf.federated_computation(lambda state, data: (state, state)),
        bf.federated_computation(lambda state: (state, state), STATE),
        bf.federated_computation(lambda data, state: (state, state), TEXTS, STATE),
        bf.federated_computation(lambda s, d, extra: (s, s), STATE, TEXTS, STATE),
        *(
            bf.federated_computation(function, STATE, TEXTS)
            for function in (
                lambda s, d: s,
                lambda s, d: (s, s, s),
                lambda s, d: (s, d),
                lambda s, d: (s, 1),
                lambda s, d: (s, ()),
                lambda s, d: (s * 0.5, s),
                lambda s, d: bf.federated_zip((s, s)),
            )
        ),
    ],
)
def test_any_other_signature_is_a_type_error(comp):
    with pytest.raises(TypeError, match="A round"):
        bf.FederatedComputation(comp, name="round")


def test_a_broadcast_of_an_aggregate_is_a_value_error():
    @bf.federated_computation(STATE, TEXTS)
    def twice(state, data):
        total = bf.federated_sum(data.count())
        return state, bf.federated_sum(bf.federated_broadcast(total + state))

    assert twice(1, [["a"], ["b"]]) == (1, 6)
    with pytest.raises(ValueError, match=f"broadcast depends on .*federated_sum at {__file__}"):
        bf.FederatedComputation(twice, name="twice")


def test_equality_and_hash_cover_the_computation_and_the_name():
    first, same = (bf.FederatedComputation(tally, name="a") for _ in range(2))
    renamed = bf.FederatedComputation(tally, name="b")
    other = bf.FederatedComputation(count_clients, name="a")
    assert first == same == pickle.loads(pickle.dumps(first))
    assert len({first, same, renamed, other, tally}) == 4
    assert len({hash(comp) for comp in (first, same, renamed, other)}) == 3
    for form in ("map_reduce_form", "distribute_aggregate_form"):
        assert getattr(first, form) == getattr(renamed, form) != getattr(other, form)


@pytest.mark.parametrize(
    ("comp", "state", "data", "expected"),
    [
        (tally, 1, [["a", "b"], [], ["c"]], (4, ())),
        (tally, 1, [], (1, ())),
        (count_clients, 1, [["a", "b"], [], ["c"]], (4, ())),
        (modular, 5, [[4, 4], [3]], (6, 1)),
        (bf.federated_computation(lambda s, d: (s, s), STATE, TEXTS), 1, [["a"]], (1, 1)),
        (
            bf.federated_computation(
                lambda s, d: (s, bf.federated_sum(bf.federated_value(1, bf.CLIENTS))),
                NOTHING,
                bf.type_at_clients(()),
            ),
            (),
            [(), ()],
            ((), 2),
        ),
    ],
)
def test_both_forms_rebuild_the_round(comp, state, data, expected):
    for each in rebuilt(comp):
        assert each(state, data) == expected
        assert each.type_signature == comp.type_signature


def test_the_map_reduce_forms_parts_run_a_round_by_hand():
    form = bf.FederatedComputation(modular, name="round").map_reduce_form
    sent = form.prepare(5)
    left, right = (form.accumulate(form.zero(), form.work(rows, sent)) for rows in ([4, 4], [3]))
    assert form.update(5, form.report(form.merge(left, right))) == (6, 1)
    assert not any("@" in str(part.type_signature) for part in vars(form).values())


def test_the_distribute_aggregate_forms_parts_run_a_round_by_hand():
    form = bf.FederatedComputation(modular, name="round").distribute_aggregate_form
    sent, kept = form.server_prepare(5)
    uploads = form.client_work([[4, 4], [3]], form.server_to_client_broadcast(sent))
    assert form.server_result(kept, form.client_to_server_aggregation(kept, uploads)) == (6, 1)
    listing = repr(form.client_to_server_aggregation.function)
    assert "federated_secure_modular_sum" in listing and "secure=True" in listing


def test_a_round_is_rebuilt_from_the_forms_parts_alone():
    wrapped, other = (bf.FederatedComputation(c, name="round") for c in (tally, count_clients))
    data = [["a", "b", "c"], ["d"]]
    form = dataclasses.replace(wrapped.map_reduce_form, work=other.map_reduce_form.work)
    assert bf.forms.get_computation_for_map_reduce_form(form)(0, data) == (2, ())
    work = other.distribute_aggregate_form.client_work
    form = dataclasses.replace(wrapped.distribute_aggregate_form, client_work=work)
    assert bf.forms.get_computation_for_distribute_aggregate_form(form)(0, data) == (2, ())


def test_process_infers_its_types_and_places_its_results():
    @bf.process({"rows": 0, "scale": np.ones(2, np.float32)})
    def growing(state, data):
        rows = bf.federated_sum(data.count())
        return {"scale": state.scale * 2, "rows": state.rows + rows}, {"rows": rows, "one": 1}

    initialize, next_round = growing(bf.SequenceType(np.str_))
    bf.FederatedComputation(next_round, name="growing")
    state, output = next_round(initialize(), [["a"], ["b", "c"]])
    assert (state["rows"], state["scale"].tolist(), output) == (3, [2, 2], {"rows": 3, "one": 1})


@pytest.mark.parametrize(
    ("one_round", "message"),
    [
        (lambda state, data: state, "returns a pair"),
        (lambda state, data: (state * 0.5, ()), "must be int32, but is float"),
        (lambda state, data: (state, data.count()), "got {int32}@CLIENTS"),
    ],
)
def test_process_says_what_is_wrong_with_a_round(one_round, message):
    with pytest.raises(TypeError, match=message):
        bf.process(0)(one_round)(bf.SequenceType(np.str_))
