"""Prints a run: at the end of `train`, `run` and `wait`, and for `inspect`."""

import math
import shlex
from typing import TYPE_CHECKING, Any

import click

from beamfed.cli.common import print_json, shortened
from beamfed.terminal import counted, print_table, show

if TYPE_CHECKING:
    from beamfed.features.baseline import Baseline
    from beamfed.workflows.run import Run

_MOST_ROWS = 12
_MOST_STATE_VALUES = 20


def show_outcome(run: "Run", path: str, as_json: bool) -> None:
    """Prints the result of a run that has ended, and the commands to try next."""
    if as_json:
        print_json(_summary(run))
        return
    _show_last_round(run, path)
    if not _is_step_of_a_job():
        _show_next_commands(run, path)


def _is_step_of_a_job() -> bool:
    parent = click.get_current_context().parent
    return parent is not None and parent.command.name == "apply"


def _show_next_commands(run: "Run", path: str) -> None:
    quoted = shlex.quote(path)
    steps = [
        (f"beamfed inspect {quoted}", "show the settings and the history"),
        (f"beamfed report {quoted}", "write a page with the learning curves"),
    ]
    if "model" in run.settings:
        steps += [
            (f"beamfed evaluate {quoted} DATA", "measure the model on other data"),
            (f"beamfed export {quoted} model.tflite", "save the model as .tflite, .onnx or .npz"),
        ]
    steps.append((f"tensorboard --logdir {quoted}", "see the curves in TensorBoard"))
    click.echo("Next")
    print_table(steps)


def show_run(run: "Run", path: str, as_json: bool) -> None:
    """Prints a run's result, its settings, any drift in its data, and a sample of its history."""
    if as_json:
        print_json(_summary(run) | _kernels(run))
        return
    _show_last_round(run, path)
    click.echo("Settings")
    settings = {**run.settings, **_kernels(run)}
    print_table((name, _brief(x)) for name, x in settings.items() if x not in (None, []))
    if found := _drift(run):
        from beamfed.workflows.drifting import as_table

        click.echo(
            "\n".join(["How the data compares with that of init_from", *as_table(found["drift"])])
        )
    if history := run.history:
        names = [name for name, value in history[-1].items() if isinstance(value, int | float)]
        # The rounds that were evaluated are preferred, since only they fill every column.
        full = [row for row in history if all(name in row for name in names)]
        rows = full if len(full) > 1 else history
        step = math.ceil(len(rows) / _MOST_ROWS)
        sample = rows[::-step][::-1]  # Counting from the end keeps the last round.
        click.echo("History")
        print_table([names, *([row.get(name, "") for name in names] for row in sample)])


def _summary(run: "Run") -> dict[str, Any]:
    baseline = _baseline(run)
    compared = {"baseline": baseline.to_json()} if baseline else {}
    return run.summary() | compared | _small_state(run) | _drift(run)


def _kernels(run: "Run") -> dict[str, str]:
    from beamfed.runs.stored import stored

    return {"kernels": stored(run).manifest.provenance.built_in_kernels}


def _drift(run: "Run") -> dict[str, Any]:
    from beamfed.runs.stored import stored

    found = stored(run).manifest.facts.drift
    return {"drift": found} if found else {}


def _baseline(run: "Run") -> "Baseline | None":
    from beamfed.features.baseline import Baseline

    return Baseline.latest(run.history)


def _show_last_round(run: "Run", path: str) -> None:
    """Prints what the run achieved, and then its bookkeeping."""
    last = run.history[-1] if run.history else {}
    metrics = {name: _brief(x) for name, x in last.items() if name not in ("round", "seconds")}
    scores = {name: x for name, x in metrics.items() if name.startswith("test/")}
    others = {name: x for name, x in metrics.items() if name not in scores}
    privacy = {f"privacy/{name}": x for name, x in run.summary().get("privacy", {}).items()}

    if baseline := _baseline(run):
        click.echo(baseline.describe())
    if run.best_round:
        _show_best_round(run, run.history[run.best_round - 1])
    if results := scores | _small_state(run):
        click.echo(f"Result after round {run.round:,}")
        print_table(results.items())
    click.echo(f"{show(path)}: {counted(run.round, 'round')} in {_seconds_taken(run):.1f} s")
    print_table([*others.items(), *privacy.items(), ("state_sha256", run.state_sha256)])


def _seconds_taken(run: "Run") -> float:
    from beamfed.runs import outcome

    # A run of release 1 recorded only the time inside its rounds.
    in_rounds: float = sum(row["seconds"] for row in run.history)
    return max(outcome.seconds_taken(run.path, outcome.read(run.path)), in_rounds)


def _show_best_round(run: "Run", row: dict[str, Any]) -> None:
    from beamfed.runs.best import VALIDATION, Choice

    metric = Choice.from_setting(run.settings["keep_best"]).metric
    names = (metric, f"test/{metric.removeprefix(VALIDATION)}")
    scores = " and ".join(f"{show(name)} {show(row[name])}" for name in names if name in row)
    click.echo(
        f"The best round is {run.best_round:,}, with {scores}. Export or evaluate it with "
        "--round best."
    )


def _small_state(run: "Run") -> dict[str, Any]:
    """Returns the state of a user's own process if it is short, since it may be the result."""
    from beamfed.runs.stored import stored

    if "initialize" not in run.settings:
        return {}
    size = sum(leaf.size for leaf in stored(run).state_leaves())
    return {"state": _plain(run.state)} if 0 < size <= _MOST_STATE_VALUES else {}


def _plain(value: Any) -> Any:
    """Converts a state to dicts, lists and numbers, which JSON can hold."""
    from beamfed.graph import tree

    if not tree.is_container(value):
        return value.tolist() if hasattr(value, "tolist") else value
    fields = [(name, _plain(item)) for name, item in tree.fields_of(value)]
    return dict(fields) if all(name for name, _ in fields) else [item for _, item in fields]


def _brief(value: Any) -> str:
    text = ", ".join(map(_brief, value)) if isinstance(value, list) else show(value)
    return shortened(text, 72)
