"""Reads a YAML file as texts, lists and mappings, each with its line number.

No value is given a type here, so `no`, `007` and `2026-01-31` stay as they are written. The flag
that takes a value converts it, as it does on the command line.
"""

import os
from dataclasses import dataclass
from typing import NoReturn

import yaml

from beamfed.data.names import quote
from beamfed.errors import InputError
from beamfed.records import files

MOST_BYTES = 1 << 18
MOST_CHARACTERS = 1 << 20  # A job's limit, once its aliases or parameters are written out.
_MOST_VALUES = 100_000
_MOST_DEPTH = 20
_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map")}


@dataclass(frozen=True)
class Node:
    """A value in a YAML file, with its place there for error messages."""

    value: "str | list[Node] | dict[str, Node] | None"
    file: str
    line: int  # A value in a mapping has the line of its key.

    def refuse(self, message: str) -> NoReturn:
        """Raises an `InputError` that begins with this value's file and line."""
        raise InputError(f"{self.file}, line {self.line}: {message}") from None

    def mapping(self, what: str) -> "dict[str, Node]":
        """Returns this value as a mapping, or refuses it. `what` names it in the error."""
        if not isinstance(self.value, dict | None):
            self.refuse(f"{what} takes keys with values, as in {{key: value}}.")
        return self.value or {}

    def text(self, key: str) -> str:
        """Returns this value as one text, or refuses it. `key` names it in the error."""
        if self.value is None:
            self.refuse(
                f"{quote(key)} has no value. Give one, or leave the key out. A text such as "
                "'null' needs quotes."
            )
        if not isinstance(self.value, str):
            kind = "list" if isinstance(self.value, list) else "mapping"
            self.refuse(f"{quote(key)} takes one value here, not a {kind}.")
        return self.value

    def texts(self, key: str) -> list[str]:
        """Returns the texts of a list, or a list with this one text."""
        return [item.text(key) for item in (self.value if isinstance(self.value, list) else [self])]


def read_yaml(path: str) -> Node:
    """Reads a job file, and refuses one that is too large, too deep or not valid YAML."""
    if not files.exists(path) or os.path.isdir(path):
        raise InputError(f"There is no job file {path}.")
    with files.open_read(path) as stream:
        content = stream.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} is too large for a job file, which has at most 256 KiB.")
    try:
        # Unlike loading, composing builds no objects that the file names, and expands no aliases.
        root = yaml.compose(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        _refuse_syntax(path, content, error)
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        Node(None, path, line).refuse(f"This is not text in UTF-8: {error.reason}.")
    except RecursionError:
        raise InputError(f"{path} is nested over {_MOST_DEPTH} levels deep.") from None
    return Node(None, path, 1) if root is None else _Converter(path).convert(root, _line(root), 0)


def _refuse_syntax(path: str, content: bytes, error: yaml.MarkedYAMLError) -> NoReturn:
    """Reports a syntax error. It does not quote the line, which may hold a credential."""
    problem, context = str(error.problem), error.context or ""
    mark = (error.context_mark if "scanning" in context else None) or error.problem_mark
    hint = ""
    if "got '{'" in problem:
        hint = ' Inside {} or [], a value with a parameter needs quotes, as in "runs/${date}".'
    elif "alias" in context or "alias" in problem:
        hint = ' A value that starts with * needs quotes, as in "*.csv".'
    elif "'\\t'" in problem:
        hint = " Indent with spaces."
    elif "escape" in problem:
        hint = " Put a value that has a backslash in single quotes."
    elif (place := content.find(":\N{NO-BREAK SPACE}".encode())) >= 0:
        line = content.count(b"\n", 0, place) + 1
        hint = f" Line {line} has a no-break space after its colon."
    cause = f"{context}, {problem}" if context else problem
    Node(None, path, mark.line + 1 if mark else 1).refuse(f"This is not valid YAML: {cause}.{hint}")


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


class _Converter:
    """Turns PyYAML's nodes into ours, and counts them, since aliases can stand for billions."""

    def __init__(self, path: str) -> None:
        self._path, self._values, self._characters = path, 0, 0

    def convert(self, node: yaml.Node, line: int, depth: int) -> Node:
        here = Node(None, self._path, line)
        self._values += 1
        self._characters += len(node.value)
        if self._values > _MOST_VALUES or self._characters > MOST_CHARACTERS:
            here.refuse(
                f"With its aliases written out, a job has at most {_MOST_VALUES:,} values and "
                f"{MOST_CHARACTERS:,} characters."
            )
        if depth > _MOST_DEPTH:
            here.refuse(f"This is nested over {_MOST_DEPTH} levels deep, or contains itself.")
        if node.tag not in _PLAIN_TAGS:
            here.refuse(f"A job file takes no tag, and this has {quote(node.tag)}.")
        if isinstance(node, yaml.ScalarNode):
            is_null = node.style is None and node.value in _NULLS
            return here if is_null else Node(node.value, self._path, line)
        if isinstance(node, yaml.SequenceNode):
            items = [self.convert(item, _line(item), depth + 1) for item in node.value]
            return Node(items, self._path, line)
        return Node(self._entries(node, depth), self._path, line)

    def _entries(self, node: yaml.Node, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for key, value in node.value:
            entry = self.convert(value, _line(key), depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                entry.refuse("A key is one word, not a list or a mapping.")
            if earlier := own.get(key.value):
                entry.refuse(f"{quote(key.value)} is given twice, first on line {earlier.line}.")
            own[key.value] = entry
        if merged := own.pop("<<", None):
            for other in merged.value if isinstance(merged.value, list) else [merged]:
                own = other.mapping("'<<'") | own
        return own
