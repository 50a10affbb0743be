"""Partitioning as one step of a larger job, with no driver. This module imports Beam."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from beamfed.data.dataset import Dataset, files_of, order_for
from beamfed.data.ingest import messages, orders
from beamfed.data.ingest.stages import BuildStore, Errors
from beamfed.data.store import Column, is_store
from beamfed.records import files
from beamfed.runners import Runner, reporting


@dataclass(frozen=True)
class StoreOrder:
    """The arguments of `build_store`, in a form that can be pickled."""

    data: Dataset
    out: files.PathLike
    like: Mapping[str, Column] | None = None
    labelled: bool = True

    def __post_init__(self) -> None:
        # Workers have another working directory.
        object.__setattr__(self, "out", files.absolute(self.out))

    def check(self, runner: Runner | None = None) -> bool:
        """Returns whether there is a store to build. It writes nothing, and reads little data.

        Raises InputError if `out` holds another store or a user's files, if the runner's workers
        cannot reach a path, or if the data's first rows lack a column that the settings name.
        """
        order = self._resolved()
        if order is None:
            return False
        if is_store(order.folder):
            orders.open_store(order)
            return False
        if runner:
            runner.check_paths(order.folder, *(file.path for file in files_of(self.data)))
        orders.check_new(order)
        return True

    def _resolved(self) -> orders.Order | None:
        return order_for(self.data, self.out, self.like, self.labelled)


class Partition(beam.PTransform):
    """Takes one element, builds the store that `order` describes, and then emits that element.

    `order` may be a function of the element. It then runs on a worker, and may return None to build
    nothing. Nothing is built either if the data is a store that can be used as it is, or if `out`
    already holds the same store. A different store at `out` fails the job. A later step opens the
    store with `build_store`, which then runs no pipeline.

    Pass `located` as `errors` in a pipeline that no beamfed driver waits for.
    """

    def __init__(
        self,
        order: StoreOrder | Callable[[Any], StoreOrder | None],
        errors: Errors = reporting,
    ) -> None:
        super().__init__()
        self._order, self._errors = order, errors

    def expand(self, start: Any) -> Any:
        known = self._order._resolved() if isinstance(self._order, StoreOrder) else None
        shown = orders.display_data(known) if known else {}
        return start | BuildStore(functools.partial(_begin, self._order), self._errors, shown)


def _begin(
    order: StoreOrder | Callable[[Any], StoreOrder | None], element: Any
) -> Iterator[messages.Message]:
    given = order if isinstance(order, StoreOrder) else order(element)
    return messages.begin(given._resolved() if given else None, element)
