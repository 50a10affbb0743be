"""HTML and SVG as values. Text is escaped unless it is already `Markup`."""

import html
from collections.abc import Iterable, Sequence

_MOST_CHARACTERS = 200


class Markup(str):
    """Text that is safe HTML. Only `tag` and the page's own constants may make it."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Returns an element, with its children and its attributes' values escaped.

    In an attribute's name, `_` stands for `-`. A final `_` is dropped, as in `class_`.
    """
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    if name == "meta":
        return Markup(f"<meta{listed}>")
    return Markup(f"<{name}{listed}>{''.join(map(_escaped, children))}</{name}>")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    """Returns a table in which the first cell of each row is that row's heading."""
    body = (
        tag("tr", tag("th", first, scope="row"), *(tag("td", shown(cell)) for cell in rest))
        for first, *rest in rows
    )
    head = tag("tr", *(tag("th", cell, scope="col") for cell in header))
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="scroll")


def shown(value: object) -> str:
    """Returns a value as short text for a cell or a label."""
    if isinstance(value, Markup):
        return value
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    if isinstance(value, dict):
        value = [f"{name}={shown(item)}" for name, item in value.items()]
    if isinstance(value, list):
        value = ", ".join(map(shown, value[:_MOST_CHARACTERS]))
    text = "" if value is None else str(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"


def _escaped(value: object) -> str:
    if isinstance(value, Markup):
        return value
    return html.escape("".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value)))
