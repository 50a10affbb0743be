"""A bucket of S3 or Cloud Storage, through obstore."""

import errno
import itertools
import logging
import os
import random
import re
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import IO, Any, TypeVar

from obstore import exceptions

from beamfed.errors import InputError
from beamfed.records.file_system import About

# obstore retries a request for only a few seconds, since Ctrl-C cannot interrupt it. `_call` then
# starts again, which also covers errors that obstore never retries, such as a listing that is cut
# short.
RETRIES = {
    "max_retries": 6,
    "retry_timeout": timedelta(seconds=10),
    "backoff": {"init_backoff": timedelta(milliseconds=50), "base": 3},
}
PATIENCE_SECONDS = 120.0
_PART_BYTES = 8 << 20
_MOST_PARTS = 10_000
_WRITER = "beamfed-write"  # the metadata key whose random value identifies a conditional write
_REFUSALS = exceptions.AlreadyExistsError, exceptions.PreconditionError
_STATUS = re.compile(r"non-2xx status code: (\d{3})")
_TRANSIENT = re.compile(
    r"status code: (408|429|500|50[234])|HTTP error|<Code>(RequestTimeout|NoSuchUpload)<"
)
_log = logging.getLogger(__name__)

T = TypeVar("T")


class Bucket:
    """A `FileSystem` for one bucket. `kind` is obstore's class, and takes the `settings`."""

    def __init__(self, kind: Any, name: str, settings: dict[str, Any]) -> None:
        def store(**limits: str) -> Any:
            client = {**settings["client_options"], "allow_http": True, "timeout": "6h", **limits}
            return kind(name, **{**settings, "client_options": client}, retry_config=RETRIES)

        self._store = store(read_timeout="30s")
        # For large uploads, where no answer comes until the whole body is sent.
        self._slow_store = store(read_timeout="30min")
        self._has_answered = False

    def about(self, path: str) -> About:
        return _about(self._call(path, self._store.head))

    def read(self, path: str, offset: int, length: int | None) -> tuple[bytes, About]:
        def get(key: str) -> tuple[bytes, About]:
            span = {} if length is None else {"range": (offset, offset + length)}
            try:
                answer = self._store.get(key, options=span)
            except exceptions.GenericError as error:
                # A range that starts at the end is an error, which servers word in several ways.
                if _is_transient(error) or offset < (about := _about(self._store.head(key))).size:
                    raise
                return b"", about
            about = _about(answer.meta)
            return bytes(answer.bytes()), about

        return self._call(path, get)

    def list(self, folder: str, deep: bool) -> dict[str, int | None]:
        def get(key: str) -> dict[str, int | None]:
            if deep:
                found = {"objects": self._store.list(key).collect(), "common_prefixes": []}
            else:
                found = self._store.list_with_delimiter(key)
            sizes = {entry["path"]: entry["size"] for entry in found["objects"]}
            sizes |= dict.fromkeys(found["common_prefixes"])
            return {p.removeprefix(f"{key}/"): size for p, size in sizes.items() if p != key}

        return self._call(folder, get)

    def upload(self, path: str, content: IO[bytes]) -> None:
        self._call(path, lambda key: self._put(key, content))

    def upload_if(self, path: str, content: IO[bytes], before: About | None) -> bool:
        mode = {"e_tag": before.tag, "version": before.generation} if before else "create"
        writer = uuid.uuid4().hex

        def put(key: str) -> bool:
            try:
                self._put(key, content, mode=mode, attributes={_WRITER: writer})
            except exceptions.BaseError as error:
                if not (isinstance(error, _REFUSALS) or _is_transient(error)):
                    raise
                # A retried request may be refused because its own first try succeeded, and a server
                # that refuses a large request may just hang up. So we read the file's metadata to
                # learn whose write won.
                now, its_writer = self._look_at(key)
                if now != before or its_writer == writer:
                    return its_writer == writer
                if isinstance(error, _REFUSALS):
                    raise BlockingIOError("another write to it is under way") from error
                raise
            return True

        return self._call(path, put)

    def delete(self, path: str) -> None:
        self._call(path, self._store.delete)

    def _look_at(self, key: str) -> tuple[About | None, str | None]:
        try:
            answer = self._store.get(key, options={"head": True})
        except FileNotFoundError:
            return None, None
        return _about(answer.meta), answer.attributes.get(_WRITER)

    def _put(self, key: str, content: IO[bytes], **condition: Any) -> None:
        size = content.seek(0, os.SEEK_END)
        content.seek(0)
        store = self._slow_store if size > _PART_BYTES // 8 else self._store
        part = max(_PART_BYTES, size // _MOST_PARTS + 1)
        store.put(key, content, chunk_size=part, max_concurrency=4, **condition)

    def _call(self, path: str, request: Callable[[str], T]) -> T:
        """Calls `request` with this path's key, and retries transient errors for two minutes."""
        key = path.partition("://")[2].partition("/")[2].removesuffix("/")
        deadline = time.monotonic() + PATIENCE_SECONDS
        for attempt in itertools.count():
            try:
                answer = request(key)
            except (exceptions.BaseError, OSError, ValueError) as error:
                # A server that has never been reached is more likely mistyped than down.
                unreached = not self._has_answered and "kind: Connect" in str(error)
                self._has_answered |= isinstance(error, FileNotFoundError)
                if unreached or not _is_transient(error) or time.monotonic() > deadline:
                    raise _translated(error, path) from error
                if attempt == 2:
                    _log.warning("%s: %s. Trying again.", path, _cause(error))
                time.sleep(random.SystemRandom().uniform(0, min(0.1 * 2**attempt, 10)))
            else:
                self._has_answered = True
                return answer
        raise AssertionError("unreachable")


def _about(meta: Any) -> About:
    return About(meta["size"], meta["e_tag"] or "", meta["version"] or "")


def _is_transient(error: Exception) -> bool:
    """Returns whether a retry may succeed. obstore tells most errors apart only in their text."""
    return isinstance(error, BlockingIOError) or bool(_TRANSIENT.search(str(error)))


def _translated(error: Exception, path: str) -> Exception:
    if isinstance(error, exceptions.InvalidPathError) or "Could not parse path" in str(error):
        return InputError(
            f"{path} cannot be used, since a name in it is empty, is '.' or '..', or has a "
            f"control character ({str(error).splitlines()[0]})."
        )
    status = int(found[1]) if (found := _STATUS.search(str(error))) else None
    if not _is_transient(error) and (isinstance(error, FileNotFoundError) or status == 404):
        return FileNotFoundError(errno.ENOENT, "No such file or bucket", path)
    if status in (401, 403) or isinstance(error, exceptions.UnauthenticatedError):
        return PermissionError(errno.EACCES, f"{_cause(error)}. Check the credentials", path)
    advice = (
        ". Check the connection, and run the same command again" if _is_transient(error) else ""
    )
    return OSError(errno.EIO, _cause(error) + advice, path)


def _cause(error: Exception) -> str:
    """Returns one line from obstore's error, without the server's XML or Rust's debug output."""
    text = str(error).partition("\n\nDebug source:")[0]
    if status := re.search(r"non-2xx status code: ([^:]+)", text):
        message = re.search(r"<Message>([^<\n]+?)\.?</Message>", text)
        return f"the server answered {status[1]}" + (f" ({message[1]})" if message else "")
    if "HTTP error" in text:
        server = re.search(r"https?://[^/\s]+", text)
        return f"no whole answer came from {server[0] if server else 'the server'}"
    return text.partition("\n")[0]
