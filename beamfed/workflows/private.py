"""What privacy adds to a run's folder: a ledger in the manifest, a secret key and a statement."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from beamfed.errors import DivergedError
from beamfed.graph.scope import Scope
from beamfed.privacy import budget
from beamfed.privacy.ledger import Ledger
from beamfed.privacy.sampling import Poisson
from beamfed.privacy.secret import KeyFile, digest_of, new_key
from beamfed.privacy.settings import Privacy
from beamfed.privacy.statement import statement
from beamfed.records import files
from beamfed.runs.directory import (
    KEY_FILE,
    REACHED_FILE,
    STATEMENT_FILE,
    Commit,
    RunDirectory,
    is_run,
)
from beamfed.runs.permit import Permit
from beamfed.workflows.starting import Setup

_COHORTS_COMPARED = 10
_log = logging.getLogger(__name__)


def made_private(setup: Setup, privacy: Privacy, directory: RunDirectory, clip: str) -> Setup:
    """Returns the setup with a secret key, a privacy statement and a charge to any budget.

    `clip` describes the clipping in words, for the statement.
    """
    facts, ledger, is_new = setup.facts, setup.facts.ledger, not is_run(directory.path)
    assert ledger is not None
    # The earlier runs' rounds are part of the seed, so that a run with `init_from` gets a new key
    # even when its key is reproducible.
    key = new_key(f"{setup.spec.seed}/{_phases_text(ledger)}" if privacy.reproducible else None)
    if is_new:
        facts = replace(facts, key_digest=digest_of(key))
    key_file = KeyFile(directory.file(KEY_FILE), facts.key_digest)
    if not facts.key_digest and len(commits := directory.commits()) < setup.spec.rounds:
        _check_key_by_cohorts(key_file, commits, Poisson(ledger.sampling_rate), facts.clients)

    def on_start() -> None:
        key_file.write(key)
        text = statement(ledger, setup.spec.rounds, clip)
        files.write_atomic(directory.file(STATEMENT_FILE), text.encode())

    def before_rounds(rounds: int) -> None:
        if ledger.budget:
            what, unit = f"train {directory.path}", facts.unit.describe()
            use = budget.Use(id=directory.run_id, what=what, unit=unit, rounds=rounds)
            budget.charge(ledger.budget, use, partial(ledger.cost, rounds))
        # We record this before any damaged rounds are cut, because their privacy stays spent.
        if reached := directory.reached():
            files.write_atomic(directory.file(REACHED_FILE), b"%d\n" % reached)

    return replace(
        setup,
        facts=facts,
        secret=key_file,
        on_start=on_start,
        before_rounds=before_rounds,
        # To stop early because of unnoised metrics would reveal something of the data.
        check=Setup.check,
        on_finish=partial(_finish, ledger, clip, facts.public, setup.on_finish),
    )


def _finish(
    ledger: Ledger, clip: str, is_public: bool, then: Callable[[Permit], None], permit: Permit
) -> None:
    reached = RunDirectory(permit.run).reached()
    permit.write(files.join(permit.run, STATEMENT_FILE), statement(ledger, reached, clip).encode())
    try:
        then(permit)
    except DivergedError as error:
        if is_public:
            raise
        # Gates and `latest:` go by the status, so metrics with no noise must not decide it.
        _log.warning("%s", error)


def _phases_text(ledger: Ledger) -> str:
    """Returns the earlier runs' phases as text. It seeds a reproducible key, so never change it."""
    phases = [
        f"Phase(noise_multiplier={p.noise_multiplier!r}, sampling_rate={p.sampling_rate!r}, "
        f"rounds={p.rounds!r})"
        for p in ledger.earlier
    ]
    return f"({phases[0]},)" if len(phases) == 1 else f"({', '.join(phases)})"


def _check_key_by_cohorts(
    key: KeyFile, commits: Sequence[Commit], sampler: Poisson, population: int
) -> None:
    """Refuses a key that would not have drawn cohorts of the sizes in the history.

    This is for runs of release 1, which did not store a digest of their key.
    """
    for commit in commits[-_COHORTS_COMPARED:]:
        size = len(sampler(population, Scope(0, commit.round, secret=key)))
        if commit.metrics.get("train/clients", size) != size:
            key.refuse("is not the one that this run began with")
