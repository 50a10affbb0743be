"""Decides whether a column holds numbers, dates or text."""

from collections.abc import Iterator, Sequence

from beamfed.data.ingest.evidence import STRAY_SHARE
from beamfed.data.ingest.readings import best_fit, fitting_readings
from beamfed.data.ingest.stored_types import common_dtype
from beamfed.data.ingest.survey import (
    Sightings,
    holds_id_lists,
    is_needed,
    wanted_kind,
)
from beamfed.data.rows import Request
from beamfed.data.settings import label_columns
from beamfed.errors import InputError


def decide_kind(name: str, seen: Sightings, request: Request, notes: list[str]) -> str:
    """Decides whether a column is read as "number", "date" or "text"."""
    shapes = {shape for _, evidence in seen for shape in evidence.shapes}
    is_odd = (() in shapes and len(shapes) > 1) or (None in shapes and seen[0][0].sparse)
    if request.by_rule and is_odd:
        return "text"
    if wanted := wanted_kind(name, request):
        if not (any(shapes) and holds_id_lists(name, request)):
            return wanted
        if () in shapes:
            raise InputError(f"Column {name!r} has both lists of ids and single ones. Use lists.")
        return "number"
    if not is_needed(name, request) and (None in shapes or len(shapes) > 1):
        return "text"
    texts = [(survey, evidence) for survey, evidence in seen if evidence.fits]
    typed = {evidence.dates for _, evidence in seen if evidence.dtypes and evidence.present}
    is_typed_text = any(evidence.typed_text for _, evidence in texts)
    for kind in ("number", "date"):
        hits = sum(fit.hits for _, evidence in texts for fit in evidence.fits.values())
        if typed <= {kind == "date"} and all(
            fitting_readings(evidence, kind) for _, evidence in texts
        ):
            # A label of 0, 1 and "none" has three classes.
            blanks = name in label_columns(request.settings) and any(e.gaps for _, e in texts)
            if blanks or not (hits or typed or not texts):
                return "text"
            is_clock = all("clock" in fitting_readings(evidence, kind) for _, evidence in texts)
            if kind == "number" and is_typed_text and not is_clock:
                notes += _notes_on_numbers_as_text(name, texts, request)
                return "text"
            return kind
    for kind in ("date",) if is_typed_text else ("number", "date"):
        best = [(survey, best_fit(evidence, kind)) for survey, evidence in texts]
        misses = sum(fit.misses for _, fit in best)
        total = sum(evidence.present for _, evidence in seen)
        most_strays = max(1 if total > 3 else 0, STRAY_SHARE * total)
        if 0 < misses <= most_strays and is_needed(name, request):
            survey, fit = next(pair for pair in best if pair[1].misses)
            notes.append(
                f"Column {name!r} is read as text, since {misses:,} of its {total:,} cells hold no "
                f"{kind} ({survey.name}, {fit.first_miss}). If it should be {kind}s, mend those."
            )
    return "text"


def number_or_code(
    name: str,
    seen: Sightings,
    readings: Sequence[str | None],
    rows: int,
    request: Request,
    notes: list[str],
) -> str:
    """Returns "text" for whole numbers that would lose digits as numbers, and else "number"."""
    settings = request.settings
    is_target = name in label_columns(settings) and settings.task == "regression"
    fits = [(s, e.fits[r]) for (s, e), r in zip(seen, readings, strict=True) if r is not None]
    is_plain = all(e.whole and set(e.shapes) <= {()} for _, e in seen)
    if is_target or not is_plain or any(fit.fractions for _, fit in fits):
        return "number"
    causes = [f"{s.name}, {f.first_padded} has a leading zero" for s, f in fits if f.first_padded]
    if common_dtype(seen, readings, rows).kind == "f":
        long = [f"{s.name}, {fit.first_long}" for s, fit in fits if fit.first_long]
        long += [
            f"{survey.name}, {extreme}"
            for survey, e in seen
            if any(dtype.kind in "iu" for dtype in e.dtypes)
            and abs(extreme := max(e.low, e.high, key=abs)) > 2**53
        ]
        causes += [f"{cell} has too many digits to be held exactly" for cell in long]
    if causes and is_needed(name, request):
        notes.append(
            f"Column {name!r} is read as text, since {causes[0]}. "
            f"If it holds amounts and not codes, give `columns={{{name!r}: 'number'}}`."
        )
    return "text" if causes else "number"


def has_name_lists(name: str, seen: Sightings, request: Request, notes: list[str]) -> bool:
    if like := (request.like or {}).get(name):
        return like.summary.name_lists
    if not any(name in survey.name_lists for survey, _ in seen):
        return False
    for survey, evidence in seen:
        if place := next((place for shape, place in evidence.shapes.items() if shape), None):
            raise InputError(
                f"{survey.name}, {place}: the label {name!r} looks like zeros and ones for each "
                "class here, and like a list of classes elsewhere. If all are lists of classes, "
                f"give `columns={{{name!r}: 'category'}}`."
            )
    if not request.settings.task and any(survey.skipped["no label"] for survey, _ in seen):
        notes.append(
            f"To be sure that a row with an empty list in {name!r} is kept, as one that has none "
            "of the classes, give `task='multilabel'`."
        )
    return True


def _notes_on_numbers_as_text(name: str, texts: Sightings, request: Request) -> Iterator[str]:
    """Yields a note on numbers that a typed file holds as text, unless they are clearly codes."""
    fits = [evidence.fits[fitting_readings(evidence, "number")[0]] for _, evidence in texts]
    is_label = name in label_columns(request.settings)
    are_classes = is_label and not any(fit.fractions for fit in fits)
    are_truths = all("truth" in fitting_readings(evidence, "number") for _, evidence in texts)
    are_codes = any(fit.first_padded or fit.first_long for fit in fits)
    if is_needed(name, request) and not (are_classes or are_truths or are_codes):
        yield (
            f"Column {name!r} holds numbers as text, and is read as text. Give "
            f"`columns={{{name!r}: 'number'}}` if they are amounts, or "
            f"`columns={{{name!r}: 'category'}}` if they are codes."
        )
