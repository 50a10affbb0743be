"""Reading from an object store while the workers' threads compute."""

import functools
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

GROUPS_AHEAD = 16  # how many groups are read in advance of those that are being computed

T = TypeVar("T")


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Starts on the first item at once, on another thread, and then stays one item ahead."""

    def follow(coming: Future[T | None]) -> Iterator[T]:
        while (item := coming.result()) is not None:
            coming = _readers().submit(next, items, None)
            yield item

    return follow(_readers().submit(next, items, None))


@functools.cache
def _readers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(4 * GROUPS_AHEAD, "beamfed-ahead")


os.register_at_fork(after_in_child=_readers.cache_clear)  # a child has none of the pool's threads
