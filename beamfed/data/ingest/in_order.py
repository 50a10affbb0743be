"""Reads typed rows in the order of their files, without a store. No row is left out."""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from beamfed.data import client_ids
from beamfed.data.ingest import converting, schema
from beamfed.data.ingest.survey import Survey, surveyed
from beamfed.data.rows import Part, Request, Rows
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.records.tensors import Array

Block = dict[str, Array]
# The survey keeps up to this many bytes of tidy rows. Parts that do not fit are read again.
_BYTES_KEPT = 2**27


class Reader:
    """Iterates over blocks of typed rows.

    The constructor surveys the parts. `decided` then has the columns' types and notes for the user.
    """

    def __init__(self, parts: Sequence[Part], request: Request, name: str) -> None:
        self._parts, self._request = parts, request
        surveys = [Survey(part.name) for part in parts]
        self._kept: dict[int, list[Rows]] = {}
        size = 0
        for number, (part, survey) in enumerate(zip(parts, surveys, strict=True)):
            self._kept[number] = []
            for rows in surveyed(part, request, survey, skip=False):
                size += sum(values.nbytes for values in rows.columns.values())
                if size <= _BYTES_KEPT:
                    self._kept[number].append(rows)
            if size > _BYTES_KEPT:
                del self._kept[number]
        self.decided = decide(surveys, request, name)
        self.names_clients = any(survey.names_clients for survey in surveys)

    def __iter__(self) -> Iterator[Block]:
        request, columns = self._request, self.decided.columns
        for number, (part, recipe) in enumerate(
            zip(self._parts, self.decided.recipes, strict=True)
        ):
            again = surveyed(part, request, Survey(part.name), skip=False)
            for rows in self._kept.pop(number, again):
                yield typed(rows, columns, recipe, request)


def decide(surveys: Sequence[Survey], request: Request, name: str) -> schema.Schema:
    if not any(survey.rows for survey in surveys):
        raise InputError(f"{name} has no rows.")
    return schema.decide(surveys, request)


def typed(
    rows: Rows, columns: Mapping[str, Column], recipe: schema.Recipe, request: Request
) -> Block:
    """Converts tidy rows to NumPy arrays of the decided types.

    If `client` names columns that the files have, the client ids are given under those names.
    """
    found = converting.convert(rows.columns, len(rows.places), columns, recipe)
    if (naming := request.client_columns) and rows.clients is not None:
        cells = client_ids.split(rows.clients.fill_null(""), len(naming))
        found.update(zip(naming, cells, strict=False))
    return {
        name: values.to_numpy(False) if isinstance(values, pa.Array) else values
        for name, values in found.items()
    }
