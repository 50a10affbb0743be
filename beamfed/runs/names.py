"""The names of a run's numbered files.

Each name contains the run's id. So a job that outlives its run can neither replace nor delete a
file of a later run at the same path, and the later run ignores whatever the job writes.
"""

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

_ID = "[0-9a-f]{16}"
_NUMBER = r"(\d{6}|[1-9]\d{6,})"


def new_run_id() -> str:
    return secrets.token_hex(8)


def has_run_id(name: str) -> bool:
    return (
        re.fullmatch(rf"((rounds?|index)-[\d-]+|events\.out\.tfevents[\d.]+)\.{_ID}\.\w+", name)
        is not None
    )


@dataclass(frozen=True)
class Names:
    run_id: str  # empty for a run of format 1

    def round(self, number: int) -> str:
        return f"round-{number:06d}{self._suffix}"

    def block(self, span: range) -> str:
        return f"rounds-{span[0]:06d}-{span[-1]:06d}{self._suffix}"

    def rounds_among(self, names: Iterable[str]) -> list[int]:
        pattern = re.compile(f"round-{_NUMBER}{re.escape(self._suffix)}")
        return sorted(int(match[1]) for match in map(pattern.fullmatch, names) if match)

    def blocks_among(self, names: Iterable[str]) -> list[range]:
        pattern = re.compile(f"rounds-{_NUMBER}-{_NUMBER}{re.escape(self._suffix)}")
        return [range(int(m[1]), int(m[2]) + 1) for m in map(pattern.fullmatch, names) if m]

    @property
    def _suffix(self) -> str:
        return f".{self.run_id}.tfrecord" if self.run_id else ".tfrecord"
