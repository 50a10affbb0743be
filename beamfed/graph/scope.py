"""Tells running ops which seed, round and client they compute for, and derives random keys."""

import contextlib
import contextvars
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Scope:
    """The round, and the client or server, for which a function is being computed."""

    seed: int = 0
    round: int = 0
    # The client's id. It is None at the server, and a tuple when several clients are computed
    # together.
    client: str | tuple[str, ...] | None = None
    # A function that fetches the run's secret key. Only the server of a private run has it.
    secret: Callable[[], bytes] | None = None

    def at(self, client: str | tuple[str, ...]) -> "Scope":
        """Returns the scope of one or several clients, which has no access to the secret."""
        return replace(self, client=client, secret=None)

    def key(self, client: str | None) -> int:
        """Returns the 64-bit random key of a client in this round, or the server's key for None."""
        return hash_text(f"{self.seed}/{self.round}" + ("" if client is None else f"/{client}"))

    def keys(self, clients: Iterable[str]) -> bytes:
        """Returns each client's `key` as eight bytes. It hashes the shared prefix only once."""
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
    """Returns a 64-bit hash that is the same in every process, unlike Python's `hash`."""
    content = text.encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
