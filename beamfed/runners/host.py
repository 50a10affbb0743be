"""Keeps Beam from changing the host program, which calls beamfed, and lets that program fork.

We give Beam its own generator in place of the `random` module. If we saved and restored the
module's state instead, the host's other threads would draw the same numbers twice.
"""

import contextlib
import functools
import os
import random
import signal
import sys
from collections.abc import Iterator

from apache_beam.runners.worker import opcounters
from apache_beam.transforms import util
from apache_beam.utils import thread_pool_executor

_FRAMES_A_SHUFFLE = 24
_OTHER_FRAMES = 400


@functools.cache
def adapt_beam() -> None:
    # A worker chooses at random which elements to measure.
    opcounters.random = random.Random()
    # A forked child has none of this pool's threads, and would hand its work to them.
    os.register_at_fork(after_in_child=thread_pool_executor.shared_unbounded_instance().__init__)


@contextlib.contextmanager
def own_shuffle_keys() -> Iterator[None]:
    """Makes any `Reshuffle` that is pickled during the block use a generator of its own."""
    util.random = random.Random()
    try:
        yield
    finally:
        util.random = random


@contextlib.contextmanager
def interrupt_handler_kept() -> Iterator[None]:
    """Restores the handler of SIGINT, which Beam replaces when it starts a job server.

    Beam's handler is not needed, since Beam also stops the server at exit.
    """
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if handler is not None and signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)


def allow_long_pipeline(shuffles: int) -> None:
    """Raises Python's recursion limit if a chain of this many shuffles would exceed it.

    Beam's local runner follows the chain by recursion after the pipeline is built, so the limit is
    never lowered again.
    """
    needed = _FRAMES_A_SHUFFLE * shuffles + _OTHER_FRAMES
    sys.setrecursionlimit(max(sys.getrecursionlimit(), needed))
