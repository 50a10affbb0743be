"""Works on structures: nested dicts, tuples, lists, named tuples, dataclasses and `Struct`s.

A leaf is any value in a structure that is not itself one of these containers.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

Field = tuple[str | None, Any]


class Struct:
    """An immutable tuple whose values may have names. Read a value as `s[0]`, `s["k"]` or `s.k`."""

    __slots__ = ("_fields",)

    def __init__(self, fields: Iterable[Field] = ()) -> None:
        self._fields = tuple((name, value) for name, value in fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._fields)

    def __getitem__(self, key: int | str) -> Any:
        if not isinstance(key, str):
            return self._fields[key][1]
        for name, value in self._fields:
            if name == key:
                return value
        raise KeyError(f"There is no field '{key}' among {[name for name, _ in self._fields]}.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __eq__(self, other: object) -> bool:
        return self._fields == other._fields if isinstance(other, Struct) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._fields)

    def __repr__(self) -> str:
        return f"Struct({list(self._fields)!r})"


def is_container(value: Any) -> bool:
    return isinstance(value, Mapping | tuple | list | Struct) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type)
    )


def container_of(value: Any) -> type:
    return dict if isinstance(value, Mapping) else type(value)


def fields_of(value: Any) -> list[Field]:
    if isinstance(value, Struct):
        return list(value._fields)
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise TypeError(f"A structure's keys must be strings, but they are {list(value)}.")
        return list(value.items())
    if dataclasses.is_dataclass(value):
        return [(f.name, getattr(value, f.name)) for f in dataclasses.fields(value)]
    return list(zip(getattr(value, "_fields", [None] * len(value)), value, strict=True))


def build(container: type, fields: Iterable[Field]) -> Any:
    if container in (Struct, dict):
        return container(fields)
    if container in (tuple, list):
        return container(value for _, value in fields)
    return container(**{str(name): value for name, value in fields})


def align(value: Any, names: Sequence[str | None]) -> list[Any] | None:
    """Returns a container's values in the order of `names`, or None if its fields do not match.

    Fields are matched by name where both sides have a name, and otherwise by position.
    """
    if not is_container(value) or len(fields := fields_of(value)) != len(names):
        return None
    by_name = {name: item for name, item in fields if name is not None}
    aligned = []
    for wanted, (name, item) in zip(names, fields, strict=True):
        if wanted in by_name:
            aligned.append(by_name[wanted])
        elif name is None or (wanted is None and name not in names):
            aligned.append(item)
        else:
            return None
    return aligned


def leaves(value: Any) -> list[Any]:
    """Returns the leaves of a structure, in order."""
    if not is_container(value):
        return [value]
    return [leaf for _, item in fields_of(value) for leaf in leaves(item)]


def map_structure(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Applies a function to the corresponding leaves of one or more structures of the same form.

    The result has the structure of `first`. Fields are matched by name where they have names.
    """
    if not is_container(first):
        return function(first, *others)
    fields = fields_of(first)
    names = [name for name, _ in fields]
    columns = []
    for other in others:
        if (aligned := align(other, names)) is None:
            raise TypeError(f"These structures differ: {first!r} and {other!r}.")
        columns.append(aligned)
    rows = zip(fields, *columns, strict=True)
    mapped = [(name, map_structure(function, item, *rest)) for (name, item), *rest in rows]
    return build(container_of(first), mapped)


def unflatten(like: Any, values: Iterable[Any]) -> Any:
    """Returns a structure of the same form as `like`, with `values` as its leaves."""
    remaining = iter(values)
    return map_structure(lambda _: next(remaining), like)
