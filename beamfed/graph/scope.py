"""The keys that the running round gives to the code of a client or of the server."""

import contextlib
import contextvars
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Scope:
    seed: int = 0
    round: int = 0
    # None at the server; several ids when clients are computed as one batch.
    client: str | tuple[str, ...] | None = None
    # Fetches the run's secret. Only the server of a private run has one.
    secret: Callable[[], bytes] | None = None

    def at(self, client: str | tuple[str, ...]) -> "Scope":
        return replace(self, client=client, secret=None)

    def key(self, client: str | None) -> int:
        return hash_text(f"{self.seed}/{self.round}" + ("" if client is None else f"/{client}"))

    def keys(self, clients: Iterable[str]) -> bytes:
        """Each client's `key` in eight bytes, with the start of their texts hashed only once."""
        start, digests = hashlib.blake2b(f"{self.seed}/{self.round}/".encode(), digest_size=8), []
        for client in clients:
            digest = start.copy()
            digest.update(client.encode(errors="surrogatepass"))
            digests.append(digest.digest())
        return b"".join(digests)


_current = contextvars.ContextVar("scope", default=Scope())  # noqa: B039 - it is frozen


def current_scope() -> Scope:
    return _current.get()


@contextlib.contextmanager
def scoped(scope: Scope) -> Iterator[None]:
    token = _current.set(scope)
    try:
        yield
    finally:
        _current.reset(token)


def hash_text(text: str) -> int:
    """64 bits that are the same in every process, unlike `hash`."""
    content = text.encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
