"""What the first pass finds in a column of pictures or sound."""

from dataclasses import dataclass, field
from typing import Any


class UnreadableError(Exception):
    """A file cannot be decoded. The message is a phrase that follows the file's name."""


@dataclass
class Files:
    first: str
    count: int = 0


@dataclass
class Seen:
    kind: str
    count: int = 0  # of the cells that are not null
    # Maps a subject, such as "sizes", to each value that it takes and the files with that value.
    facts: dict[str, dict[Any, Files]] = field(default_factory=dict)
    # Reading goes on after a bad file, so that one error can name several of them.
    failures: list[str] = field(default_factory=list)

    def note(self, subject: str, value: Any, where: str, count: int = 1) -> None:
        self.facts.setdefault(subject, {}).setdefault(value, Files(where)).count += count

    def add(self, other: "Seen") -> None:
        self.count += other.count
        self.failures += other.failures
        for subject, values in other.facts.items():
            for value, files in values.items():
                self.note(subject, value, files.first, files.count)
