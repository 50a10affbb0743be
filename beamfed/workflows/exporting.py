"""`export`: chooses one of a run's states, checks it, and writes its model.

The checks are called the gate. They are the conditions of `require` and `no_worse_than`.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from beamfed.data.names import fold, listing, quote
from beamfed.errors import GateError, InputError, check_not_negative, suggest
from beamfed.interop.model_files import check_exportable, check_suffix, export_model
from beamfed.interop.saved import FILE_IN_RUN
from beamfed.privacy.answers import Spending
from beamfed.privacy.budget import USUAL_DELTA
from beamfed.records import files
from beamfed.runs.directory import is_run
from beamfed.runs.stored import RunView, stored
from beamfed.workflows import conditions, latest
from beamfed.workflows.conditions import Condition
from beamfed.workflows.kept_states import at_round, check_round, kept_rounds, kept_state
from beamfed.workflows.ledgers import warn_if_not_charged
from beamfed.workflows.model_file import with_guarantee
from beamfed.workflows.scores import TEST, PrivateScores, Scores, main_metric, metric_of_each_label

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ExportSpec:
    """The arguments of an export. `Run.export` describes the fields."""

    file: files.PathLike
    round: int | str | None = None
    require: Sequence[str] | str = ()
    no_worse_than: files.PathLike | None = None
    tolerance: float = 0.0
    test: Any = None
    public_test: bool = False
    epsilon: float | None = None
    delta: float | None = None
    budget: files.PathLike | None = None
    as_client: str | None = None  # For the command line. Python uses `Run.as_client`.
    beam_flags: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_suffix(self.file)
        _ = self.conditions  # Parsing refuses a malformed condition.
        if self.round is not None:
            check_round(self.round)
        check_not_negative("`tolerance`", self.tolerance)
        if self.tolerance and self.no_worse_than is None:
            raise InputError("`tolerance` goes with `no_worse_than`.")
        is_private = self.spending.epsilon is not None
        if is_private and (self.public_test or self.round == "best"):
            raise InputError("`epsilon` goes with neither `public_test=True` nor `round='best'`.")
        if not self.needs_test_metrics and (
            self.test is not None or self.public_test or is_private
        ):
            raise InputError(
                "Test data is for `no_worse_than`, for `round='best'`, or for `require` with a "
                "metric such as test/accuracy. Give one of those, or leave it out."
            )

    @property
    def conditions(self) -> list[Condition]:
        texts = [self.require] if isinstance(self.require, str) else self.require
        return list(map(Condition.parse, texts))

    @property
    def spending(self) -> Spending:
        budget = None if self.budget is None else files.absolute(self.budget)
        return Spending(epsilon=self.epsilon, delta=self.delta, budget=budget)

    @property
    def is_gate(self) -> bool:
        return bool(self.conditions) or self.no_worse_than is not None

    @property
    def needs_test_metrics(self) -> bool:
        is_asked = any(condition.metric.startswith(TEST) for condition in self.conditions)
        return is_asked or self.no_worse_than is not None or self.round == "best"


class Exported(NamedTuple):
    """What an export wrote. `unchanged` says that the files already held this model."""

    files: list[str]
    round: int
    conditions: list[dict[str, Any]]
    unchanged: bool


def export(run: RunView, spec: ExportSpec) -> Exported:
    """Writes the chosen state's model, or raises `GateError` if it does not pass the gate."""
    run = run if spec.as_client is None else run.as_client(spec.as_client)
    folder, _, name = files.absolute(spec.file).rpartition("/")
    if name == FILE_IN_RUN and is_run(folder) and (folder != run.path or spec.round or run._client):
        whose = "this run's own last model" if folder == run.path else "the model of another run"
        raise InputError(f"{spec.file} is {whose}. Choose another name.")
    check_exportable(spec.file)
    is_numbered = spec.round not in (None, "best")
    if spec.is_gate and not is_numbered and (status := run.status) != "finished":
        raise GateError(
            f"{run.path} has the status {status}, not finished, so nothing was written. To judge "
            "one of its states all the same, name the round with `round=N`.",
            {"status": status},
        )
    scores, gate = Scores(run, spec.test, spec.beam_flags), None
    if spec.epsilon is not None:
        warn_if_not_charged(run, spec.budget)
        models = 1 if spec.no_worse_than is None else 2
        scores = PrivateScores(run, spec.test, spec.beam_flags, spec.spending, models)
        gate = {"epsilon": spec.epsilon, "delta": spec.delta or USUAL_DELTA}
    if stored(run).manifest.facts.ledger:
        _check_privacy(run, spec, scores)
    state = _chosen(run, spec.round, scores)
    model = with_guarantee(state, gate)
    checked = [*_required(run, state, spec, scores), *_compared(state, spec, scores)]
    if state._client is not None and spec.needs_test_metrics and spec.test is None:
        _log.warning(
            "The gate measures this client's model on all clients' test rows. To measure it on "
            "the client's own rows, give those as `test`."
        )
    if failed := [conditions.describe(found) for found in checked if not found["holds"]]:
        if not scores.has_data and spec.needs_test_metrics:
            failed.append("The run was tested on no data. Give some with `test`.")
        start = f"Round {state.round} of {run.path} does not pass, so nothing was written."
        findings = {"round": state.round, "conditions": checked}
        raise GateError("\n  ".join([start, *failed]), findings)
    if stored(state).is_personal and state._client is None:
        _log.warning(
            "This is the shared model, and the run's test metrics are those of the clients' own. "
            "Evaluate with `shared` to measure this one."
        )
    paths, unchanged = export_model(model, spec.file)
    return Exported(paths, state.round, checked, unchanged)


def _check_privacy(run: RunView, spec: ExportSpec, scores: Scores) -> None:
    """Refuses a private run's gate if it would decide by figures that have no noise.

    Whether a model is written, and which one, reveals something of the figures that decided it.
    """
    for condition in spec.conditions:
        is_known = condition.metric == "round" or condition.metric.startswith((TEST, "privacy/"))
        if not (is_known or stored(run).manifest.facts.public):
            raise InputError(
                f"{run.path} is private, and {quote(condition.metric)} has no noise. Its gate can "
                "require privacy/epsilon, round, and test metrics that are public or private."
            )
    if not spec.needs_test_metrics or spec.epsilon is not None or scores.is_built_in:
        return
    if not spec.public_test or scores.is_held_out:
        raise unnoised_gate_error(run.path)


def unnoised_gate_error(run: str) -> InputError:
    return InputError(
        f"{run} is private, and its test metrics have no noise, so they cannot decide what is "
        "released. Give `epsilon` for private ones, with any `budget`. Or give `test` data that "
        "is no secret, and say so with `public_test=True`."
    )


def _chosen(run: RunView, wanted: int | str | None, scores: Scores) -> RunView:
    if wanted is None or not run.round:
        return run
    if wanted == "best" and not run.best_round:
        return _best(run, kept_rounds(run), scores)
    return kept_state(run, wanted)


def _best(run: RunView, kept: Sequence[int], scores: Scores) -> RunView:
    """Returns the kept state with the best test metric, and the latest one if several tie.

    This is for a run that did not choose a best round on validation rows.
    """
    metric, sign = main_metric(run)
    found = {n: scores.of(at_round(run, n), [metric]).get(metric, math.nan) for n in kept}
    finite = [(sign * value, number) for number, value in found.items() if math.isfinite(value)]
    if not finite:
        raise InputError(
            f"`round='best'` goes by {metric}, which no kept state of {run.path} has. Give data "
            "to measure it on with `test`."
        )
    number, among = max(finite)[1], listing(list(map(str, kept)))
    _log.info("Round %d has the best %s of those that are kept: %s.", number, metric, among)
    return at_round(run, number)


def _required(
    run: RunView, state: RunView, spec: ExportSpec, scores: Scores
) -> list[dict[str, Any]]:
    """Returns the verdict on each condition of `require`."""
    if not (required := spec.conditions):
        return []
    # The privacy that the whole run has spent counts, whichever state is chosen.
    spent = {f"privacy/{name}": x for name, x in run.summary().get("privacy", {}).items()}
    found = scores.of(state, [condition.metric for condition in required]) | spent
    # A private gate cannot use the history's test metrics, which have no noise.
    history = [] if spec.epsilon is not None else run.history
    known = {name for row in history for name in row} | found.keys()
    for condition in required:
        # An unknown name is taken for a typing mistake. But if the run has no test metrics or no
        # privacy metrics at all, a condition on one of them simply fails.
        side = condition.metric.partition("/")[0]
        is_absent_side = side in ("test", "privacy") and not any(
            name.startswith(f"{side}/") for name in known
        )
        if condition.metric not in known and not is_absent_side:
            hint = suggest(condition.metric, known) or f" It has: {listing(sorted(known), 20)}."
            raise InputError(f"{run.path} has no metric {quote(condition.metric)}.{hint}")
    return [c.check(found.get(c.metric), scores.interval(state, c.metric)) for c in required]


def _compared(state: RunView, spec: ExportSpec, scores: Scores) -> list[dict[str, Any]]:
    """Returns the verdicts on `no_worse_than`, or an empty list if there is no run to compare."""
    if spec.no_worse_than is None:
        return []
    if (path := latest.named_run(spec.no_worse_than, beside=state.path)) is None:
        _log.warning("No other finished run matches %s, so none is compared.", spec.no_worse_than)
        return []
    other = RunView(path)
    _check_comparable(state, other)
    try:
        theirs = {fold(name): value for name, value in scores.measured(other).items()}
    except InputError as error:
        raise InputError(f"{other.path} cannot be measured on the same data. {error}") from None
    # Private metrics have no figures for each label.
    metrics = [main_metric(state)] if spec.epsilon is not None else metric_of_each_label(state)
    verdicts = []
    for metric, sign in metrics:
        bound = theirs.get(fold(metric), math.nan)
        source = f"{other.path} has {bound:.4g} on the same data"
        condition = Condition(
            metric, ">=" if sign > 0 else "<=", bound - sign * spec.tolerance, source
        )
        value = scores.measured(state).get(metric)
        verdicts.append(condition.check(value, scores.interval(state, metric)))
    return verdicts


def _check_comparable(run: RunView, other: RunView) -> None:
    def measured(run: RunView) -> object:
        features, (metric, _) = stored(run).features, main_metric(run)
        if metric == f"{TEST}loss":  # A loss depends on how the run scales its columns.
            return features.to_json()
        assert features.objective is not None
        return metric, features.objective.kind, sorted(map(fold, features.objective.reads))

    if measured(run) != measured(other):
        raise InputError(
            f"{other.path} has another label or task than {run.path}, or another scale for its "
            "loss, so the two cannot be compared."
        )
