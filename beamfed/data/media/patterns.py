"""A pattern for file paths, such as `{client}/{label}/*.png`, whose fields become columns."""

import fnmatch
import re
import unicodedata
from collections.abc import Collection

from beamfed.data.names import fold, quote
from beamfed.errors import InputError

_TOKEN = re.compile(r"\{[^{}/]*\}|(?<![^/])\*\*/|\*+|\[!?[^]/!][^]/]*\]|.", re.S)
_SUFFIX = re.compile(r"\.(\w+|\{[^{}/]*,[^{}/]*\})$")
_WILDCARDS = {"**/": "(?:[^/]+/)*", "?": "[^/]"}
_MOST_WILDCARDS = 16


class Pattern:
    """A glob with fields.

    A field matches as little as it can, and the suffix may be in any case.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.fields: list[str] = []
        text = unicodedata.normalize("NFC", text).removeprefix("./")
        if not text or text.startswith("/") or "://" in text:
            raise self._wrong("must be a path within the folder of the data")
        if sum(map(text.count, "*{")) > _MOST_WILDCARDS:
            raise self._wrong(f"has over {_MOST_WILDCARDS} fields and stars")
        at = suffix.start() if (suffix := _SUFFIX.search(text)) else len(text)
        start, end = ("".join(map(self._regex, _TOKEN.findall(t))) for t in (text[:at], text[at:]))
        self._compiled = re.compile(f"{start}(?i:{end})", re.S)

    def match(self, path: str) -> tuple[str, ...] | None:
        """Returns the fields' values, or None if the path does not match.

        The path is normalized first, since macOS stores accents apart from their letters.
        """
        found = self._compiled.fullmatch(unicodedata.normalize("NFC", path))
        return None if found is None else found.groups()

    def without_folders(self, fields: Collection[str]) -> "Pattern":
        """Returns the pattern without each folder level that is just one of these fields."""
        gone = {f"{{{fold(name)}}}" for name in fields}
        *folders, name = self.text.split("/")
        return Pattern("/".join([*(level for level in folders if fold(level) not in gone), name]))

    def _regex(self, token: str) -> str:
        if token in ("{", "}", "{}"):
            raise self._wrong("has a brace with no field's name in it")
        if token in _WILDCARDS:
            return _WILDCARDS[token]
        if token.startswith("*"):
            return "[^/]*?"
        if token.startswith("[") and len(token) > 1:
            return "(?!/)" + fnmatch.translate(token)[: -len(r"\Z")]
        if not token.startswith("{"):
            return re.escape(token)
        if "," in (name := token[1:-1].strip()):
            return f"(?:{'|'.join(re.escape(choice.strip()) for choice in name.split(','))})"
        if name in self.fields:
            return f"(?P=field{self.fields.index(name)})"
        if fold(name) in ("image", "audio", *map(fold, self.fields)):
            raise self._wrong(f"cannot have a field {name!r}, since another column has that name")
        self.fields.append(name)
        return f"(?P<field{len(self.fields) - 1}>[^/]+?)"

    def _wrong(self, cause: str) -> InputError:
        return InputError(
            f"The `path` {quote(self.text, 80)} {cause}. An example of a valid pattern is "
            "'{client}/{label}/*.png'."
        )
