"""The threads that a worker computes on: a pool for groups of clients, and BLAS on one."""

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
    """The calling thread's own, since one worker process may run several bundles at once."""
    pools: dict[int, ThreadPoolExecutor] = vars(_of_this_thread).setdefault("pools", {})
    if threads not in pools:
        # Freeing one large block teaches glibc to keep blocks of that size, where it would
        # otherwise hand each temporary array back to the system and fault its pages in again.
        np.empty(30 << 20, np.uint8)
        pools[threads] = ThreadPoolExecutor(threads, thread_name_prefix="beamfed")
    return pools[threads]


@functools.cache
def _blas_libraries(set_for_each_thread: bool) -> Any:
    """MKL and OpenMP builds of OpenBLAS keep a setting for each thread, and others just one."""
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    openmp = blas.select(internal_api="openblas").select(threading_layer="openmp")
    own = {each["filepath"] for each in openmp.info() + blas.select(internal_api="mkl").info()}
    shared = {each["filepath"] for each in blas.info()} - own
    return blas.select(filepath=list(own if set_for_each_thread else shared))


class _BlasLimit:
    """One limit for all blocks that overlap, where BLAS has one setting for the process."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._holders = 0
        self._limit: Any = None

    def hold(self) -> None:
        with self.lock:
            blas = _blas_libraries(set_for_each_thread=False)
            # Asking is much quicker than setting. The host may have raised its number meanwhile.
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
    """threadpoolctl obeys only the first thread that set a limit, unless told to forget it."""
    threadpoolctl.OpenBLASController.clear_controlling_thread(force=True)
    try:
        yield
    finally:
        threadpoolctl.OpenBLASController.clear_controlling_thread()


_blas_limit = _BlasLimit()


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Groups use the cores, and a product split over threads could round differently.

    The host program gets its own number of threads back when the last such block ends.
    """
    _blas_limit.hold()
    try:
        own = _blas_libraries(set_for_each_thread=True)
        with own.limit(limits=1) if own.lib_controllers else contextlib.nullcontext():
            yield
    finally:
        _blas_limit.release()


def _forget_parents_threads() -> None:
    """A forked child has none of its parent's threads, and would wait for them for ever."""
    vars(_of_this_thread).clear()
    _blas_limit.lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_parents_threads)
