"""Chooses the reading with which each part's text in a column is parsed."""

from collections.abc import Iterator, Sequence

from beamfed.data.by_rule import Rule
from beamfed.data.ingest.cells import READINGS, RIVALS
from beamfed.data.ingest.evidence import Evidence, Fit
from beamfed.data.ingest.survey import (
    Sightings,
    Survey,
    is_needed,
)
from beamfed.data.rows import Request
from beamfed.errors import InputError

_HOW_TO_SETTLE = {
    "decimal": (
        "has a decimal mark or a thousands mark. Say which with `decimal='.'` or `decimal=','`"
    ),
    "date_order": "starts with the day or the month. Say which with `date_order='dmy'` or mdy",
}


def choose_reading(
    name: str,
    kind: str,
    survey: Survey,
    evidence: Evidence,
    proven: set[str],
    seen: Sightings,
    request: Request,
) -> str | None:
    """Chooses the reading for one part's text in this column.

    Returns None if there is no text to parse, and "" if the whole column must stay text.
    """
    if kind == "text" or not evidence.fits:
        return None
    if request.by_rule:
        rule = Rule(request.settings.decimal, request.settings.date_order)
        return rule.reading_for(kind, evidence) or ""
    fits = fitting_readings(evidence, kind)
    if not fits and not is_needed(name, request):
        return ""
    if not fits:
        why = f"{request.like_name} has" if name in (request.like or ()) else "`columns` asks for"
        raise InputError(
            f"{survey.name}, {best_fit(evidence, kind).first_miss} is not a {kind}, which is "
            f"what {why} in column {name!r}. Mend the cell, or empty it."
        )
    option = "decimal" if kind == "number" else "date_order"
    pair = RIVALS[option]
    if option not in evidence.disputes or not set(pair) <= set(fits):
        return fits[0]
    if said := getattr(request.settings, option):
        return str(said)
    if len(known := proven.intersection(pair)) == 1:
        return known.pop()
    if option == "decimal" and "." in evidence.disputes[option] and not survey.semicolons:
        return "."
    elsewhere = {found[0] for _, other in seen if len(found := fitting_readings(other, kind)) == 1}
    if len(elsewhere) == 1 and elsewhere <= set(pair):
        return elsewhere.pop()
    if not is_needed(name, request):
        return ""
    raise InputError(
        f"{survey.name}, {evidence.disputes[option]} is ambiguous: nothing shows whether column "
        f"{name!r} {_HOW_TO_SETTLE[option]}"
    )


def proven_readings(survey: Survey) -> set[str]:
    """Returns the readings that this part is known to use.

    A reading is known if it fits some column of the part which its rival does not fit.
    """
    return {
        one
        for evidence in survey.columns.values()
        for pair in RIVALS.values()
        for one, other in (pair, pair[::-1])
        if evidence.fits and not evidence.fits[one].misses and evidence.fits[other].misses
    }


def fitting_readings(evidence: Evidence, kind: str) -> list[str]:
    fits = evidence.fits.items()
    return [name for name, fit in fits if READINGS[name].kind == kind and not fit.misses]


def best_fit(evidence: Evidence, kind: str) -> Fit:
    fits = (fit for name, fit in evidence.fits.items() if READINGS[name].kind == kind)
    return min(fits, key=lambda fit: fit.misses)


def notes_on_overruled_options(
    name: str, seen: Sightings, readings: Sequence[str | None], request: Request
) -> Iterator[str]:
    """Yields a note for each part where a cell rules out the user's `decimal` or `date_order`."""
    for (survey, evidence), reading in zip(seen, readings, strict=True):
        for option, pair in RIVALS.items():
            said = getattr(request.settings, option)
            if said and reading in pair and evidence.fits[said].misses and is_needed(name, request):
                yield (
                    f"Column {name!r} is read with `{option}={reading!r}` and not "
                    f"{said} because of {survey.name}, {evidence.fits[said].first_miss}. "
                    "If that cell is the mistake, mend it."
                )


def notes_on_decimal_points(name: str, seen: Sightings, request: Request) -> Iterator[str]:
    """Yields a note for each part whose semicolons suggest that a decimal point is misread."""
    if not is_needed(name, request):
        return
    for survey, evidence in seen:
        if survey.semicolons and "decimal" in evidence.disputes and not request.settings.decimal:
            yield (
                f"{survey.name}, {evidence.disputes['decimal']} in column {name!r} is read with a "
                "decimal point, as private work reads all numbers. Otherwise give `decimal=','`."
            )
