"""ONNX's own node tests, for every operator and dtype that the importer claims."""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from beamfed.backends import compile_function
from beamfed.interop.onnx.file import DTYPES
from beamfed.interop.onnx.graph import all_nodes, operator_name
from beamfed.interop.onnx.importing import convert
from beamfed.interop.onnx.operators import IMPORTERS
from beamfed.interop.onnx.operators.registry import OPSETS

pytestmark = pytest.mark.slow

# The cases that fall under an operator's stated limits. They must be refused, never misread.
BEYOND_LIMITS = {
    "AveragePool": "3d|dilations",
    "BatchNormalization": "training_mode",
    "ConvTranspose": "3d|output_shape|kernel_shape",
    "Dropout": "training_dropout(?!_zero)",
    "GRU": "gru",
    "LSTM": "peepholes",
    "MaxPool": "3d|dilations|argmax",
    "Resize": "cubic|antialias|not_larger|not_smaller|_symmetric|tf_crop",
    "Scan": "scan_sum",
}


def is_claimed(model):
    graph = model.graph
    codes = [info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)]
    operators = {operator_name(node) for node in all_nodes(graph)}
    return operators <= IMPORTERS.keys() and set(codes) <= DTYPES.keys()


@functools.cache
def cases_by_operator():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    grouped = {}
    for case in cases:
        # An "expanded" case spells out another operator, perhaps one that is not claimed.
        if "expanded" not in case.name and is_claimed(case.model):
            grouped.setdefault(case.model.graph.node[-1].op_type, []).append(case)
    return grouped


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def run_case(case, inputs):
    """Inputs that set shapes and axes become initializers, as they are in an exported model."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    # A case has the opset in which its operator last changed, which for Not is 1.
    model.opset_import[0].version = max(model.opset_import[0].version, OPSETS[0])
    feeds = {i.name: as_array(x) for i, x in zip(model.graph.input, inputs, strict=True)}
    for node in model.graph.node:
        importer = IMPORTERS[node.op_type]
        for position, name in enumerate(node.input):
            if name in feeds and importer.parameter(position) in importer.fixed + importer.sizes:
                model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
    saved = convert(model, "model.onnx")
    return compile_function(saved.function)(*saved.weights.values(), *feeds.values())


def check(case):
    for inputs, outputs in case.data_sets:
        for found, expected in zip(run_case(case, inputs), map(as_array, outputs), strict=True):
            np.testing.assert_allclose(
                found, expected, case.rtol, case.atol, err_msg=case.name, strict=True
            )


def test_onnx_node_tests_pass():
    """One test, since every process that ran a part would spend seconds making the cases."""
    failures, passed = [], set()
    for operator, cases in cases_by_operator().items():
        for case in cases:
            try:
                if re.search(BEYOND_LIMITS.get(operator, "$^"), case.name):
                    with pytest.raises(ValueError, match="not supported|it takes"):
                        check(case)
                else:
                    check(case)
                    passed.add(operator)
            except (Exception, pytest.fail.Exception) as error:
                failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    # ONNX has no case of the GRU that exporters write. test_onnx_import.py has.
    assert IMPORTERS.keys() - passed == {"GRU"}


def test_every_refused_case_has_a_stated_limit():
    assert all(IMPORTERS[operator].limits for operator in BEYOND_LIMITS)


def test_the_docs_list_the_registry():
    page = (Path(__file__).parents[3] / "docs" / "interop.md").read_text()
    text = " ".join(page.split())
    assert f"Operators: {', '.join(sorted(IMPORTERS))}." in text
    assert f"Dtypes: {', '.join(dtype.name for dtype in DTYPES.values())}." in text
    assert f"Opsets: {OPSETS[0]} to {OPSETS[-1]}." in text
    rows = []
    for name, importer in sorted(IMPORTERS.items()):
        constants = ", ".join(f"`{parameter}`" for parameter in importer.fixed)
        if constants or importer.limits:
            rows.append(f"| {name} | {constants} | {importer.limits} |")
    assert "\n".join(["|---|---|---|", *rows, "", ""]) in page
