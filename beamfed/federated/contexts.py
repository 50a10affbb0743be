"""Contexts, which decide what calling a computation does."""

import abc
import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from beamfed.federated import values
from beamfed.federated.evaluation import evaluate
from beamfed.graph.tree import Struct
from beamfed.graph.types import leaf_types


class FederatedContext(abc.ABC):
    """The base class of contexts. A context decides how a call of a computation is run."""

    @abc.abstractmethod
    def invoke(self, comp: Any, arg: Struct) -> Any:
        """Returns the result of calling `comp` with the positional and named arguments in `arg`."""


class InProcessContext(FederatedContext):
    """The default context. It evaluates one client after another in this process, without Beam."""

    def invoke(self, comp: Any, arg: Struct) -> Any:
        parts = values.pieces(comp.bind(arg), comp.type_signature.parameter)
        leaves, clients = values.argument_leaves(parts)
        results = evaluate(comp.function, leaves, clients)
        # A broadcast value that was zipped with others has one copy, but its declared type promises
        # one for each client.
        promised = leaf_types(comp.type_signature.result)
        for i, (leaf, actual) in enumerate(zip(promised, comp.function.result_types, strict=True)):
            if values.holds_each_client(leaf) and not values.holds_each_client(actual):
                results[i] = [results[i]] * (clients or 0)
        return values.from_leaves(comp.type_signature.result, iter(results), clients or 0)


IN_PROCESS = InProcessContext()


class ContextStack:
    """Holds the current context. Each thread starts with the in-process context."""

    def __init__(self) -> None:
        self._installed: contextvars.ContextVar[FederatedContext | None] = contextvars.ContextVar(
            "context", default=None
        )

    @property
    def current(self) -> FederatedContext:
        """The innermost installed context, or the default one."""
        installed = self._installed.get()
        return IN_PROCESS if installed is None else installed

    @contextlib.contextmanager
    def install(self, context: FederatedContext) -> Iterator[FederatedContext]:
        """Makes `context` the current context for the duration of a `with` block."""
        token = self._installed.set(context)
        try:
            yield context
        finally:
            self._installed.reset(token)


_STACK = ContextStack()


def context_stack() -> ContextStack:
    """Returns the stack of contexts, as in `with bf.context_stack().install(bf.BeamContext()):`."""
    return _STACK
