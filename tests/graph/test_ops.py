"""One suite for every op: type rule, values, gradient and serialization, on every backend."""

import dataclasses
import functools

import pytest

from beamfed.backends import xla
from beamfed.graph import definitions, encoding, ops, serialization
from beamfed.graph.types import is_assignable
from beamfed.protos import graph_pb2
from tests.graph import checks
from tests.graph.op_cases import CASES, INPUT_OPS, KNOWLEDGE

BUILT_IN = {
    name: op
    for name, op in definitions.OPS.items()
    if op.type_rule.__module__.startswith("beamfed.graph.")
}
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


quick_options = functools.cache(xla._known_options.__wrapped__)


def has_gradient(case):
    return case.smooth and checks.floats(case.inputs) and checks.floats(case.results())


def check_case(case, knowledge, evaluators):
    plain, expected = case.trace(knowledge), case.results()
    weights = checks.weights_for(expected)
    function = checks.with_gradient(plain, weights) if has_gradient(case) else plain
    checks.assert_types_hold(function, case.inputs)
    reference = function(*case.inputs)
    if has_gradient(case):
        checks.assert_gradient_holds(plain, case.inputs, weights, reference[len(expected) :])
        # All that is known of an input's shape is known of its gradient's.
        sources = [plain.parameter_types[at] for at in checks.floats(case.inputs)]
        assert all(map(is_assignable, sources, function.result_types[len(expected) :]))
    for name in evaluators:
        found = checks.evaluator(function, name)(*case.inputs)
        checks.assert_all_same(found, [*expected, *reference[len(expected) :]])


@pytest.mark.parametrize("name", sorted(BUILT_IN.keys() - INPUT_OPS))
def test_every_op_has_cases_that_use_it(name):
    cases = [case for case in CASES if case.op == name]
    assert cases, f"Add cases for {name} to op_cases.py."
    for case in cases:
        assert name in {op.type for op in case.trace().walk()}, case.name


@every_case
def test_types_values_and_gradient(case):
    for knowledge in KNOWLEDGE:
        check_case(case, knowledge, ["reference", *checks.HOST_BACKENDS])


@every_case
def test_xla(case, monkeypatch):
    # Unoptimized machine code halves the time of these many compilations.
    quick = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    monkeypatch.setattr(xla, "_OPTIONS", xla._OPTIONS | quick)
    monkeypatch.setattr(xla, "_known_options", quick_options)
    check_case(case, "static", ["xla"])


@every_case
def test_serialization(case):
    function = case.trace("open batch")
    content = encoding.encode_function(function).SerializeToString()
    restored = serialization.decode_function(graph_pb2.Function.FromString(content))
    assert restored == function
    assert restored.result_types == function.result_types
    checks.assert_all_same(restored(*case.inputs), case.results())


@pytest.mark.parametrize(
    "gradient",
    [
        lambda g, y, x: g * (1 - y * y) * 1.0001,
        lambda g, y, x: ops.flip(g * (1 - y * y)),
        lambda g, y, x: 1 - y * y,
        lambda g, y, x: None,
    ],
)
def test_a_wrong_gradient_fails_the_suite(gradient):
    (case,) = (case for case in CASES if case.op == "Tanh")
    tanh = BUILT_IN["Tanh"]
    right = dataclasses.replace(tanh, gradient=lambda g, y, x: g * (1 - y * y))
    check_case(dataclasses.replace(case, function=right), "static", ["reference"])
    wrong = dataclasses.replace(case, function=dataclasses.replace(tanh, gradient=gradient))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_case(wrong, "static", ["reference"])


def test_a_wrong_type_rule_fails_the_suite():
    (case,) = (case for case in CASES if case.op == "Tanh")
    rule = BUILT_IN["Transpose"].type_rule
    wrong = dataclasses.replace(BUILT_IN["Tanh"], type_rule=lambda x: rule(x, perm=(1, 0)))
    with pytest.raises(AssertionError, match="Tanh"):
        check_case(dataclasses.replace(case, function=wrong, smooth=False), "static", [])
