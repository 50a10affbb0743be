"""Backends turn a graph's `Function` into a callable from arrays to a list of arrays."""

import importlib
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from beamfed.errors import InputError, suggest
from beamfed.graph.function import Function

Compiled: TypeAlias = Callable[..., list[Any]]

BACKENDS = {
    "native": "beamfed.backends.native.program",
    "numpy": "beamfed.backends.numpy_backend",
    "xla": "beamfed.backends.xla",
}


def compile_function(
    function: Function, backend: str = "numpy", donate: Collection[int] = ()
) -> Compiled:
    """The callable is safe to share between threads, and fails with a `KernelError`.

    It never changes its arguments, except those numbered in `donate`: for each of those the caller
    gives up a writable array, and gets one of its own back as the result of the same number. XLA
    leaves that one on its device, so it serves only to be donated again or for `np.asarray`.
    """
    if backend not in BACKENDS:
        raise InputError(f"There is no backend '{backend}'.{suggest(backend, BACKENDS)}")
    compiled: Compiled = importlib.import_module(BACKENDS[backend]).compile_function(
        function, donate
    )
    return compiled
