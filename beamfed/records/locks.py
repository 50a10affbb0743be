"""Gives a folder one writer at a time: by `flock` on a disk, and by a lease in an object store."""

import contextlib
import fcntl
import json
import logging
import os
import socket
import time
import uuid
from collections.abc import Iterator
from typing import Any

from beamfed.errors import InputError
from beamfed.records import conditional, files
from beamfed.runners.watch import repeating

LOCK = "lock"
RENEW_SECONDS = 3.0
_RENEWALS_MISSED = 5  # A driver that misses this many renewals is taken to be dead.
_log = logging.getLogger(__name__)


class Lock:
    """A folder's lock, whose file names the driver that holds it.

    A driver that loses the lock is not stopped here, but by the run's permit.
    """

    def __init__(self, run: str) -> None:
        self._run, self._path = run, files.join(run, LOCK)
        self._entry: dict[str, Any] = {"host": socket.gethostname(), "process": os.getpid()}

    def _refusal(self, holder: dict[str, Any]) -> InputError:
        who = (
            f" (process {holder['process']} on {holder.get('host')})" if "process" in holder else ""
        )
        return InputError(
            f"{self._run} is locked: another driver is running it{who}. "
            "Wait for it or stop it, or choose another `out`."
        )

    def holder(self) -> dict[str, Any]:
        return _entry_in(conditional.read(self._path))


class _FileLock(Lock):
    def __init__(self, run: str, wait: bool) -> None:
        super().__init__(run)
        self._how = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self._descriptor = self._acquire()
        try:
            self._write()
            yield
        finally:
            files.delete([self._path])
            os.close(self._descriptor)

    def _acquire(self) -> int:
        while True:
            os.makedirs(self._run, exist_ok=True)
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(descriptor, self._how)
            except BlockingIOError:
                os.close(descriptor)
                raise self._refusal(self.holder()) from None
            except OSError:
                _log.warning("%s cannot be locked, so a second driver is not kept out.", self._run)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(self._path)):
                    return descriptor
            os.close(descriptor)  # its last holder deleted this file meanwhile

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the lock holds on a full disk too
            os.ftruncate(self._descriptor, 0)
            os.pwrite(self._descriptor, json.dumps(self._entry).encode(), 0)


class _Lease(Lock):
    """A lock in an object store, which its driver renews by rewriting the file.

    The driver counts as alive while the file keeps changing, so we never compare two machines'
    clocks. Every write is conditional. So if several drivers find the run free, or its driver dead,
    exactly one of them gets it.
    """

    _lost = False

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self._entry |= {"token": uuid.uuid4().hex, "renewals": 0}
        dead = self._outwait(conditional.read(self._path))
        if not conditional.replace(self._path, json.dumps(self._entry).encode(), dead):
            raise self._refusal(self.holder())
        try:
            with repeating(self._renew, RENEW_SECONDS):
                yield
        finally:
            # A delete cannot be conditional. So we renew first, after which no other driver can
            # take the lease for a while.
            if self._renew():
                with contextlib.suppress(OSError):
                    files.delete([self._path])

    def _outwait(self, found: conditional.Versioned | None) -> conditional.Versioned | None:
        """Watches an existing lease, and raises if its driver renews it.

        Returns the lease if its driver is dead, or None if there is no lease any more.
        """
        if found is None:
            return None
        _log.info("%s is locked. Waiting to see whether its driver is alive.", self._run)
        for _ in range(_RENEWALS_MISSED * 3):
            time.sleep(RENEW_SECONDS / 3)
            if (now := conditional.read(self._path)) is None:
                return None
            if now != found:
                raise self._refusal(_entry_in(now))
        return found

    def _renew(self) -> bool:
        with contextlib.suppress(OSError):  # the next renewal may get through
            found = conditional.read(self._path)
            self._lost = self._lost or _entry_in(found).get("token") != self._entry["token"]
            self._entry["renewals"] += 1
            content = json.dumps(self._entry).encode()
            return not self._lost and conditional.replace(self._path, content, found)
        return False


def _entry_in(found: conditional.Versioned | None) -> dict[str, Any]:
    try:
        return dict(json.loads(found.content)) if found else {}
    except (ValueError, TypeError):
        return {}


@contextlib.contextmanager
def locked(run: str, wait: bool = False) -> Iterator[None]:
    """Holds a folder's lock during the block, taking it over from a dead driver if need be.

    If a live driver holds it, this raises `InputError`. On a disk, `wait` waits for it instead.
    """
    lock = _Lease(run) if files.is_remote(run) else _FileLock(run, wait)
    with lock.holding():
        yield


def has_driver(run: str) -> bool:
    """Returns whether a live driver holds the lock.

    A driver on another machine is assumed to be alive.
    """
    holder = Lock(run).holder()
    if holder.get("host") != socket.gethostname():
        return bool(holder)
    return is_alive(holder["process"])


def is_alive(process: int) -> bool:
    """Returns whether a local process is running.

    A zombie counts as dead. It keeps its id until its parent waits for it, which in a container may
    never happen.
    """
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    with contextlib.suppress(OSError), open(f"/proc/{process}/stat", "rb") as stream:
        return not stream.read().rpartition(b") ")[2].startswith(b"Z")
    return True
