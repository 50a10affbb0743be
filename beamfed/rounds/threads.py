"""A worker's threads: a pool that computes groups of clients, and a limit of one for BLAS."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import threadpoolctl


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_of_this_thread = threading.local()


def thread_pool(threads: int) -> ThreadPoolExecutor:
    """Returns the calling thread's own pool, since a worker may run several bundles at once."""
    pools: dict[int, ThreadPoolExecutor] = vars(_of_this_thread).setdefault("pools", {})
    if threads not in pools:
        # Freeing one large block teaches glibc to keep blocks of that size, where it would
        # otherwise hand each temporary array back to the system and fault its pages in again.
        np.empty(30 << 20, np.uint8)
        pools[threads] = ThreadPoolExecutor(threads, thread_name_prefix="beamfed")
    return pools[threads]


@functools.cache
def _blas_libraries(set_for_each_thread: bool) -> Any:
    """Returns the loaded BLAS libraries whose number of threads is set per thread, or the others.

    MKL and OpenMP builds of OpenBLAS have a setting for each thread. The others have one setting
    for the process.
    """
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    openmp = blas.select(internal_api="openblas").select(threading_layer="openmp")
    own = {each["filepath"] for each in openmp.info() + blas.select(internal_api="mkl").info()}
    shared = {each["filepath"] for each in blas.info()} - own
    return blas.select(filepath=list(own if set_for_each_thread else shared))


class _BlasLimit:
    """Holds BLAS at one thread while any caller needs it, for libraries with one setting."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._holders = 0
        self._limit: Any = None

    def hold(self) -> None:
        with self.lock:
            blas = _blas_libraries(set_for_each_thread=False)
            # Reading the setting is much quicker than changing it. We read it every time, since the
            # host program may have raised it meanwhile.
            if not self._holders or any(each.num_threads > 1 for each in blas.lib_controllers):
                with _from_any_thread():
                    limit = blas.limit(limits=1)
                self._limit = self._limit if self._holders else limit
            self._holders += 1

    def release(self) -> None:
        with self.lock:
            self._holders -= 1
            if not self._holders:
                with _from_any_thread():
                    self._limit.restore_original_limits()


@contextlib.contextmanager
def _from_any_thread() -> Iterator[None]:
    """Lets this thread change the limit. threadpoolctl obeys only the first thread that did."""
    threadpoolctl.OpenBLASController.clear_controlling_thread(force=True)
    try:
        yield
    finally:
        threadpoolctl.OpenBLASController.clear_controlling_thread()


_blas_limit = _BlasLimit()


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limits BLAS to one thread during the block.

    The groups of clients already use the cores, and a product that is split over threads could
    round differently. The host program gets its own setting back when the last such block ends.
    """
    _blas_limit.hold()
    try:
        own = _blas_libraries(set_for_each_thread=True)
        with own.limit(limits=1) if own.lib_controllers else contextlib.nullcontext():
            yield
    finally:
        _blas_limit.release()


def _forget_parents_threads() -> None:
    """Resets the pools in a forked child, which would wait for ever for its parent's threads."""
    vars(_of_this_thread).clear()
    _blas_limit.lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_parents_threads)
