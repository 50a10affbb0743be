"""Printing a run."""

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
    """The close of `train` and `run`: the last metrics, and what to do next."""
    if as_json:
        print_json(_summary(run))
        return
    _show_last_round(run, path)
    quoted = shlex.quote(path)
    steps = [
        (f"beamfed inspect {quoted}", "settings and history"),
        (f"beamfed report {quoted}", "curves, as one page"),
    ]
    if "model" in run.settings:
        steps += [
            (f"beamfed evaluate {quoted} DATA", "metrics, and their spread across clients"),
            (f"beamfed export {quoted} model.tflite", "or .onnx, or .npz"),
        ]
    steps.append((f"tensorboard --logdir {quoted}", "curves, live"))
    click.echo("Next")
    print_table(steps)


def show_run(run: "Run", path: str, as_json: bool) -> None:
    if as_json:
        print_json(_summary(run))
        return
    _show_last_round(run, path)
    click.echo("Settings")
    settings = {**run.settings, **_kernels(run)}
    print_table((name, _brief(x)) for name, x in settings.items() if x not in (None, []))
    if found := _drift(run):
        from beamfed.workflows.drifting import as_table

        click.echo("\n".join(["The data beside that of init_from", *as_table(found["drift"])]))
    if history := run.history:
        names = [name for name, value in history[-1].items() if isinstance(value, int | float)]
        full = [row for row in history if all(name in row for name in names)]
        rows = full if len(full) > 1 else history
        step = -(-len(rows) // _MOST_ROWS)
        click.echo("History")
        print_table(
            [names, *([row.get(name, "") for name in names] for row in rows[::-step][::-1])]
        )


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
    from beamfed.runs import outcome

    history = run.history
    # A run of release 1 recorded only the time inside its rounds.
    in_rounds = sum(row["seconds"] for row in history)
    seconds = max(outcome.seconds_taken(run.path, outcome.read(run.path)), in_rounds)
    click.echo(f"{show(path)}: {counted(run.round, 'round')} in {seconds:.1f} s")
    last = history[-1] if history else {}
    rows = [
        (name, _brief(value)) for name, value in last.items() if name not in ("round", "seconds")
    ]
    rows += [(f"privacy/{name}", value) for name, value in run.summary().get("privacy", {}).items()]
    rows += _small_state(run).items()
    print_table([*rows, ("state_sha256", run.state_sha256)])
    if baseline := _baseline(run):
        click.echo(baseline.describe())
    if run.best_round:
        _show_best_round(run, history[run.best_round - 1])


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
    """The state of a user's own process, which may be its whole result, if it is short."""
    from beamfed.runs.stored import stored

    if "initialize" not in run.settings:
        return {}
    size = sum(leaf.size for leaf in stored(run).state_leaves())
    return {"state": _plain(run.state)} if 0 < size <= _MOST_STATE_VALUES else {}


def _plain(value: Any) -> Any:
    from beamfed.graph import tree

    if not tree.is_container(value):
        return value.tolist() if hasattr(value, "tolist") else value
    fields = [(name, _plain(item)) for name, item in tree.fields_of(value)]
    return dict(fields) if all(name for name, _ in fields) else [item for _, item in fields]


def _brief(value: Any) -> str:
    text = ", ".join(map(_brief, value)) if isinstance(value, list) else show(value)
    return shortened(text, 72)
