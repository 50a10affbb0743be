"""The unit of privacy, which says how rows were grouped into clients."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Unit:
    """How a run defined its clients. If no field is set, the data's format names the clients."""

    columns: tuple[str, ...] = ()
    per_file: bool = False
    split_into: int | None = None

    def describe(self) -> str:
        """Returns the unit in words. Budget files store and compare this text."""
        if self.split_into:
            return f"`split_into={self.split_into}`"
        if self.per_file:
            return "`client_per_file=True`"
        return " and ".join(f"`client={name!r}`" for name in self.columns) or "the data's own ids"

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any] | str) -> "Unit":
        if not isinstance(saved, str):
            return cls(tuple(saved["columns"]), saved["per_file"], saved["split_into"])
        match saved.split(" ", 1):  # release 1 stored the flag that named the clients
            case ["--split-into", count]:
                return cls(split_into=int(count))
            case ["--client-per-file"]:
                return cls(per_file=True)
            case ["--client", column]:
                return cls(columns=(column,))
        return cls()
