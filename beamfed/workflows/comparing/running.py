"""Runs or resumes a study. Each of its runs goes through `execute`, as any other run does."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from beamfed.errors import DivergedError, InputError
from beamfed.records import files
from beamfed.runners import Runner
from beamfed.runs.best import Choice
from beamfed.runs.stored import RunView, StoredRun
from beamfed.workflows.comparing import study
from beamfed.workflows.comparing.baselines import Try, tries_for
from beamfed.workflows.comparing.local import train_alone
from beamfed.workflows.comparing.narration import Narrator, each_message_once
from beamfed.workflows.comparing.partitions import Partition, partitioned
from beamfed.workflows.comparing.rows import Measure, Row, best_of, row_of
from beamfed.workflows.comparing.study import Study
from beamfed.workflows.comparing.trials import UPLOADED, Trial, trial_of
from beamfed.workflows.comparing.variants import StudySpec, digest, naming
from beamfed.workflows.execution import execute
from beamfed.workflows.keeping_best import TEST, main_metric
from beamfed.workflows.progress import Watchers
from beamfed.workflows.spec import TrainSpec
from beamfed.workflows.study_folder import RUNS, SCORES, STORES

_log = logging.getLogger(__name__)


def run_study(spec: StudySpec, progress: Watchers = None) -> Study:
    # The runner comes first, because its flags may say how to reach the bucket of the study.
    runner = Runner(spec.variants[0].spec.beam_flags)
    path, narrator = files.absolute(spec.out), Narrator(progress)
    with study.claimed(path), each_message_once():
        partitions = partitioned(spec.variants, files.join(path, STORES), runner)
        groups = [
            _Group(each, tries_for(each.variants, each.store.clients), path, runner, narrator)
            for each in partitions
        ]
        narrator.total = spec.seeds * sum(group.jobs for group in groups)
        # We run all variants with one seed before the next, so that a mistake in any shows early.
        for seed in spec.seed_list:
            for group in groups:
                group.run(seed)
            measure, choice = _measure_and_choice(groups)
        result = {
            "data": os.path.basename(spec.variants[0].spec.data.name.rstrip("/")),
            "metric": TEST + measure.name,
            "sign": measure.sign,
            "chosen_by": choice.metric,
            "seeds": spec.seed_list,
            "rows": [row for group in groups for row in group.rows(measure, choice)],
        }
        return study.write_study(path, result)


@dataclass
class _Group:
    """The variants that share a store, with their baselines.

    `federated`, `pooled` and `local` map the index of a variant or try to its trial for each seed.
    """

    partition: Partition
    tries: Sequence[Try]
    path: str
    runner: Runner
    narrator: Narrator
    federated: dict[int, list[Trial]] = field(default_factory=dict)
    pooled: dict[int, list[Trial]] = field(default_factory=dict)
    local: dict[int, list[Trial]] = field(default_factory=dict)

    @property
    def jobs(self) -> int:
        return len(self.partition.variants) + 2 * len(self.tries)

    def run(self, seed: int) -> None:
        store, scores = self.partition.store, files.join(self.path, SCORES)
        variants, trials = self.partition.variants, {}
        # Private runs go first. One may turn out to need more flags, such as the labels, and a run
        # that had already finished without those flags would refuse them.
        for variant in sorted(variants, key=lambda each: each.spec.privacy is None):
            with naming(variant.settings):
                trials[variant.name] = self._train(variant.spec, variant.name, variant.folder, seed)
        for at, variant in enumerate(variants):
            self.federated.setdefault(at, []).append(trials[variant.name])
        for at, tried in enumerate(self.tries):
            which = f" (try {at + 1} of {len(self.tries)})" if len(self.tries) > 1 else ""
            folder = f"pooled-{digest(store.fingerprint, self._reading, *tried.identity)}"
            trial = self._train(tried.pooled(store), self._named("pooled") + which, folder, seed)
            self.pooled.setdefault(at, []).append(trial)
            self.narrator.begin(self._named("local") + which, seed)
            alone = train_alone(tried, str(trial.run), store, scores, self.runner)
            self.local.setdefault(at, []).append(alone)

    @property
    def _reading(self) -> object:
        """The settings that distinguish two ways of reading the same store."""
        data = self.partition.variants[0].spec.data
        return data.label, data.features, data.exclude, data.task, dict(data.columns)

    def _train(self, spec: TrainSpec, name: str, folder: str, seed: int) -> Trial:
        out = files.join(self.path, RUNS, folder, f"seed-{seed}")
        with self.narrator.watching(name, seed, spec.rounds) as watchers:
            try:
                execute(replace(spec, out=out, seed=seed), watchers)
            except DivergedError:
                _log.warning("%s diverged with seed %d. The study goes on.", name, seed)
        run = RunView(out)
        if run.round > spec.rounds:
            raise InputError(
                f"{out} has {run.round:,} rounds already, so it cannot stand for {spec.rounds:,}. "
                "Ask for as many `rounds`, or choose another `out`."
            )
        scores = files.join(self.path, SCORES)
        return trial_of(run, self.partition.store, scores, self.runner, spec.threads)

    def _named(self, kind: str) -> str:
        return f"{kind} {self.partition.name}".strip()

    def rows(self, measure: Measure, choice: Choice) -> list[Row]:
        pooled, local = (best_of([*t.values()], choice) or 0 for t in (self.pooled, self.local))
        best, alone = best_of([*self.federated.values()], choice), self.local[local]
        turns = self.tries[local].local_turns(self.partition.store)

        def head(name: str, kind: str, settings: Any, is_best: bool = False) -> Row:
            about = {"kind": kind, "data": self.partition.name, "best": is_best}
            return {"name": name, "settings": dict(settings), **about}

        def baseline(kind: str, at: int, row: Row) -> Row:
            others = [each.settings for each in self.tries]
            chosen = {k: v for k, v in others[at].items() if any(o.get(k) != v for o in others)}
            more = {UPLOADED: None, "tries": len(self.tries)}  # A baseline uploads nothing.
            return head(self._named(kind), kind, chosen) | row | more

        return [
            *(
                head(variant.name, "federated", variant.settings, at == best)
                | row_of(self.federated[at], measure, alone)
                for at, variant in enumerate(self.partition.variants)
            ),
            baseline("pooled", pooled, row_of(self.pooled[pooled], measure, alone)),
            baseline("local", local, row_of(alone, measure, None) | {"turns": turns}),
        ]


def _measure_and_choice(groups: Sequence[_Group]) -> tuple[Measure, Choice]:
    """Returns the metric to report, and the rule to choose by.

    The rule is read from a pooled run, which always has one because it is never private.
    """
    rows = (row for group in groups for row in (group.pooled[0], *group.federated.values()))
    runs = [StoredRun(str(trials[-1].run)) for trials in rows]
    measures = sorted({Measure(*main_metric(run.features)) for run in runs})
    if len(measures) > 1:
        raise InputError(
            f"Some runs are scored by {measures[0].name} and others by {measures[1].name}, so one "
            "table cannot hold them. Give one `task`."
        )
    return measures[0], Choice.from_setting(runs[0].manifest.settings["keep_best"])
