"""The HTML document around every page. It has no scripts, and loads no other file."""

import os
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import IO

from beamfed.errors import InputError
from beamfed.records import files, ownership
from beamfed.report.markup import Markup, tag

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def check_target(out: files.PathLike) -> None:
    """Refuses a name that does not end in .html, and an existing file that is not a report."""
    if not os.fspath(out).lower().endswith((".html", ".htm")):
        raise InputError(f"A report is a web page. End the name {out} in .html.")
    ownership.check_file(files.absolute(out), "a report", _is_report)


def _is_report(stream: IO[bytes]) -> bool:
    return b"<title>beamfed: " in stream.read(1024)


def write_page(out: files.PathLike, title: str, parts: Sequence[Markup]) -> None:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"beamfed: {title}"),
        tag("style", Markup(resources.files(__package__).joinpath("style.css").read_text())),
    )
    body = tag("body", tag("h1", title), *parts)
    page = f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"
    files.write_atomic(files.absolute(out), page.encode())


def section(title: str, charts: Sequence[Markup]) -> Iterator[Markup]:
    """Yields a heading and its charts, or nothing if all the charts are empty."""
    if any(charts):
        yield tag("h2", title)
        yield tag("div", *charts, class_="charts")
