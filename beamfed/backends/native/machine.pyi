from typing import Any

VERSION: int

class Program:
    def __init__(
        self,
        slots: int,
        is_donated: bytes,
        results: bytes,
        constants: list[Any],
        nodes: tuple[Any, ...],
        /,
    ) -> None: ...
    def __call__(self, *arguments: Any) -> list[Any]: ...

def allow_avx512(is_allowed: bool, /) -> bool:
    """Allows or forbids AVX-512 in products, and returns whether they now use it.

    The tests turn it off, to show that it changes no bit of the results.
    """
