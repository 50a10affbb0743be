"""Matches column names regardless of their letter case and spacing."""

import functools
import itertools
import numbers
import re
import unicodedata
from collections.abc import Collection, Iterable

from beamfed.errors import InputError, suggest


@functools.lru_cache(maxsize=1 << 16)
def fold(name: str) -> str:
    """Returns the common spelling of names such as `User ID`, `user_id` and ` USER-ID `."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def column_name(key: object) -> str:
    """Returns a table's key as a column name. The number 0 gives `c0`, as in a headerless file."""
    return f"c{key}" if isinstance(key, numbers.Integral) else str(key)


def respell(names: Collection[str], wanted: Iterable[str]) -> dict[str, str]:
    """Maps each name to its spelling in `wanted`, or to itself if it has no unambiguous match."""
    spelling = {name: name for name in names}
    wanted = dict.fromkeys(wanted)
    alike: dict[str, list[str]] = {}
    for name in spelling.keys() - wanted:
        alike.setdefault(fold(name), []).append(name)
    for name in wanted:
        if name not in spelling and len(found := alike.pop(fold(name), [])) == 1:
            spelling[found[0]] = name
    return spelling


def require(name: str, names: Collection[str], where: str = "") -> str:
    """Returns the column among `names` that `name` refers to, or raises InputError.

    To look up many names, `require_all` is faster.
    """
    if name in names:
        return name
    for found, spelling in respell(names, [name]).items():
        if spelling == name:
            return found
    start = f"{where} has" if where else "There is"
    raise InputError(
        f"{start} no column {name!r}.{suggest(name, names)} The columns are: {listing(names)}."
    )


def require_all(wanted: Iterable[str], names: Collection[str], where: str = "") -> list[str]:
    """Applies `require` to each wanted name, in time that is linear in the number of names."""
    known = set(names)
    alike: dict[str, list[str]] = {}
    for name in known:
        alike.setdefault(fold(name), []).append(name)

    def meant(name: str) -> str:
        found = [name] if name in known else alike.get(fold(name), [])
        return found[0] if len(found) == 1 else require(name, names, where)

    return list(map(meant, wanted))


def with_fields(wanted: Iterable[str], names: Collection[str]) -> tuple[str, ...]:
    """Returns the wanted names, with each nested column `a` replaced by `a.x`, `a.y` and so on.

    A name that is a column itself is kept.
    """
    fields: dict[str, list[str]] = {}
    for name in names:
        for parent in parents(name):
            fields.setdefault(fold(parent), []).append(name)
    if fields:
        for name in names:
            fields.pop(fold(name), None)
    return tuple(field for name in wanted for field in fields.get(fold(name), [name]))


def parents(name: str) -> list[str]:
    """Returns the names that enclose a nested name: `a` and `a.b` for `a.b.c`."""
    return list(itertools.accumulate(name.split(".")[:-1], "{}.{}".format))


def listing(names: Collection[str], most: int = 30) -> str:
    """Joins names with commas for a message, and counts those beyond the first `most`."""
    shown = (n if n.isprintable() and len(n) <= 60 else quote(n) for n in names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(itertools.islice(shown, most)) + rest


def quote(text: str, most: int = 40) -> str:
    """Quotes text from the data for a message, shortened and with control characters escaped."""
    return repr(text if len(text) <= most else text[:most] + "...")
