"""Contexts, which decide what calling a computation does."""

import abc
import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from beamfed.graph.tree import Struct


class FederatedContext(abc.ABC):
    @abc.abstractmethod
    def invoke(self, comp: Any, arg: Struct) -> Any:
        """The result of calling `comp` with these positional and named arguments."""


class ContextStack:
    """Each thread starts with the default context, which evaluates in process."""

    def __init__(self) -> None:
        self._installed: contextvars.ContextVar[FederatedContext | None] = contextvars.ContextVar(
            "context", default=None
        )

    @property
    def current(self) -> FederatedContext:
        from beamfed.federated.evaluation import IN_PROCESS

        installed = self._installed.get()
        return IN_PROCESS if installed is None else installed

    @contextlib.contextmanager
    def install(self, context: FederatedContext) -> Iterator[FederatedContext]:
        token = self._installed.set(context)
        try:
            yield context
        finally:
            self._installed.reset(token)


_STACK = ContextStack()


def context_stack() -> ContextStack:
    return _STACK
