"""The Beam transform that builds every store. This module imports Beam.

The functions that Beam calls have no annotations, since it would build coders from them.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import apache_beam as beam

from beamfed.data.ingest import messages, orders
from beamfed.data.ingest.messages import Message

Errors = Callable[[], Any]  # `reporting` or `located`
_MESSAGE = beam.typehints.Tuple[beam.typehints.Tuple[str, str, str, int, int], Any]


class BuildStore(beam.PTransform):
    """Builds a store by a fixed chain of stages, so it can be constructed before the data exists.

    Args:
      begin: Turns an input element into the first messages. If it sends one to the stage Done, the
        transform emits that message's result, once the store is complete and matches the order.
      errors: The context manager that reports errors from workers.
      shown: What a runner's page shows about the transform.
      idle: The stages to leave out. A driver that knows the data names those with nothing to do.
    """

    def __init__(
        self,
        begin: Callable[[Any], Iterable[Message]],
        errors: Errors,
        shown: dict[str, Any],
        idle: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._begin, self._errors, self._shown, self._idle = begin, errors, shown, idle

    def display_data(self) -> dict[str, Any]:
        return self._shown

    def expand(self, start: Any) -> Any:
        flow = start | "Begin" >> self._sending(_first, self._begin)
        for name in messages.STAGES:
            if name not in self._idle:
                grouped = flow | f"To{name}" >> beam.GroupByKey()
                flow = grouped | name >> self._sending(_run, name)
        if "Done" in self._idle:
            return flow
        return flow | "ToDone" >> beam.GroupByKey() | "Done" >> beam.Map(_done, self._errors)

    def _sending(self, function: Callable[..., Iterable[Message]], argument: Any) -> Any:
        return beam.FlatMap(function, argument, self._errors).with_output_types(_MESSAGE)


def _first(element, begin, errors):  # type: ignore[no-untyped-def]
    with errors():
        return list(begin(element))


def _run(group, name, errors):  # type: ignore[no-untyped-def]
    address, values = group
    if address[0] != name:
        return ((address, value) for value in values)
    with errors():
        return messages.run(address, list(values))


def _done(group, errors):  # type: ignore[no-untyped-def]
    order, result = next(iter(group[1]))
    if order is not None:
        with errors():
            orders.open_store(order)
    return result
