"""Every built-in op is known to any process, whatever else that has imported."""

import json
import subprocess
import sys

import pytest

# Each question is put to a fork of a process that has imported only `beamfed.graph`.
PROGRAM = """
import importlib, json, multiprocessing, pkgutil
import beamfed.graph
from beamfed.graph import definitions, registry


def all_ops():
    for module in pkgutil.walk_packages(beamfed.__path__, "beamfed."):
        # Some modules of `interop.torch` import PyTorch. None of them defines an op.
        if not module.name.startswith(("beamfed.__main__", "beamfed.interop.torch.")):
            importlib.import_module(module.name)
    return list(definitions.OPS)


def is_found(name):
    importlib.import_module("beamfed.runs.directory")  # which reads plans
    try:
        return definitions.find_op(name).name == name
    except ValueError:
        return False


def is_reserved(name):
    try:
        registry.register_op(name, "x -> y", type_rule=lambda x: x, kernel=abs)
    except ValueError:
        return True
    return False


def ask(question, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(question, arguments)


others = [name for name in ask(all_ops) if name not in definitions.OPS]
print(json.dumps({name: ask(is_found, name) and ask(is_reserved, name) for name in others}))
"""


@pytest.mark.slow
def test_an_op_from_outside_the_graph_package_is_found_and_its_name_reserved():
    known = json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM]))
    assert "SecretNormal" in known
    unknown = [name for name, is_known in known.items() if not is_known]
    assert not unknown, f"Add {unknown} to builtin_ops.py, and to RESERVED in graph/definitions.py."
