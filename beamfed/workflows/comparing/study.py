"""Writes a study's results to its folder, and reads them back as a `Study`."""

import contextlib
import functools
import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from beamfed.errors import InputError, check_format_version
from beamfed.records import files, ownership
from beamfed.terminal import json_text, show, table_lines
from beamfed.workflows import study_folder, tables
from beamfed.workflows.comparing import wording
from beamfed.workflows.study_folder import RESULTS, RUNS, SCORES, STORES

TABLE, PAGE = "table.csv", "report.html"
_VERSION = 1
_WIDTH = 100
_FOLDER = ownership.Folder("a study", RESULTS, {STORES, RUNS, SCORES, TABLE}.__contains__)


@contextlib.contextmanager
def claimed(path: str) -> Iterator[None]:
    """Locks the study's folder, and refuses a folder that holds someone else's files."""
    if files.exists(files.join(path, RESULTS)) and not study_folder.has_results(path):
        raise InputError(
            f"{path} has a {RESULTS} that beamfed did not write. Choose another `out`."
        )
    with ownership.claimed(path, _FOLDER):
        yield


def write_study(path: str, result: Mapping[str, Any]) -> "Study":
    """Writes the results and the table. The runs' paths are relative, so the study can be moved."""
    inside = files.join(path, "")
    rows = [r | {"runs": [run.removeprefix(inside) for run in r["runs"]]} for r in result["rows"]]
    text = json_text({"beamfed_study": _VERSION, **result, "rows": rows})
    files.write_atomic(files.join(path, RESULTS), text.encode())
    study = Study(path)
    files.delete([files.join(path, TABLE)])
    tables.write_table(files.join(path, TABLE), [study.table()])
    return study


class Study:
    """The results of a finished study, read from its folder `path`.

    Printing it shows the table, and the answer to whether federating is worth it.
    """

    def __init__(self, path: files.PathLike) -> None:
        self.path = files.absolute(path)
        if not study_folder.has_results(self.path):
            if study_folder.is_study(self.path):
                raise study_folder.unfinished(path)
            raise InputError(f"{path} is not a study. Make one with `beamfed compare`.")
        try:
            with files.open_read(files.join(self.path, RESULTS)) as stream:
                self._result: dict[str, Any] = json.load(stream)
        except ValueError:
            raise InputError(f"{path} has a damaged {RESULTS}. Run the study again.") from None
        check_format_version(f"The study {path}", self._result.pop("beamfed_study"), _VERSION)
        for row in self.rows:
            row["runs"] = [files.join(self.path, run) for run in row["runs"]]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The table's rows. Each has a `name`, `settings`, and `metrics` with `mean` and `std`."""
        return list(self._result["rows"])

    def summary(self) -> dict[str, Any]:
        """Returns the rows, the answer and the notes, as JSON."""
        words = {"answer": wording.answers, "notes": wording.notes}
        return self._result | {name: list(say(self._result)) for name, say in words.items()}

    def table(self) -> pa.Table:
        """Returns the rows as an Arrow table."""
        flat = list(map(_flat, self.rows))
        names = dict.fromkeys(name for row in flat for name in row)
        return pa.table({name: _column([row.get(name) for row in flat]) for name in names})

    def __str__(self) -> str:
        summary = self.summary()
        table = table_lines(wording.table_of(summary))
        wrap = functools.partial(textwrap.fill, width=_WIDTH, break_on_hyphens=False)
        notes = (wrap(f"- {show(note)}", subsequent_indent="  ") for note in summary["notes"])
        return "\n".join(
            [*table, "", *(wrap(show(text)) for text in summary["answer"]), "", *notes]
        )

    def __repr__(self) -> str:
        return f"Study({self.path!r}, rows={len(self.rows)})"


def _flat(row: Mapping[str, Any]) -> dict[str, Any]:
    clients, privacy, rounds = row["clients"] or {}, row["privacy"] or {}, row["rounds"]
    metrics = row["metrics"].items()
    return {
        "name": row["name"],
        **(row["settings"] if row["kind"] == "federated" else {}),
        **{f"{name} {part}": found[part] for name, found in metrics for part in ("mean", "std")},
        "seeds": len(rounds),
        "diverged": row["diverged"],
        "round mean": sum(rounds) / len(rounds) if all(rounds) else None,
        "epsilon spent": privacy.get("epsilon"),
        "upload bytes": row["upload_bytes"],
        "clients": clients.get("count"),
        "clients that gain": clients.get("gain"),
        "clients that lose": clients.get("lose"),
    }


def _column(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # A setting's values may have several types.
        return pa.array([None if value is None else str(value) for value in values])
