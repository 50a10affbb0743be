"""The settings that the baselines try, and how much each baseline may train.

A baseline keeps the settings of a client's own training, and drops those of the federation. A turn
is one client's training in one round.
"""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from beamfed.data.sampling import Population
from beamfed.data.store import Store
from beamfed.learning import limits
from beamfed.learning.fedavg import FedAvg, fedavg
from beamfed.learning.local import Proximal
from beamfed.learning.optimizers import Adaptive, Sgd
from beamfed.learning.parts import setting_of
from beamfed.workflows import spec_json
from beamfed.workflows.comparing.variants import Variant
from beamfed.workflows.spec import TrainSpec
from beamfed.workflows.starting import cohort_size

TRAINING_ROWS = Population(1, "train", spares_validation=True)
# If a cohort is a small share of the clients, the average client has too few turns to learn
# anything alone. So the local baseline gets at least this many.
LEAST_LOCAL_TURNS = 30
_RATE_FACTORS = (1 / 3, 3, 1 / 10, 10)
_OF_A_CLIENT = (
    *("model", "client", "_automatic_rate", "penalty", "epochs", "batch_size", "local_steps"),
    *("freeze", "train_only", "loss", "metrics", "class_weight"),
)
# These settings are left out of a try's key. A try is shared among variants that differ in them,
# and it may get more rounds later.
_NOT_IN_KEY = (
    *("out", "seed", "rounds", "cohort", "patience", "work_units", "on_drift"),
    *("threads", "rounds_per_job", "retries", "beam_flags"),
)


@dataclass(frozen=True)
class Try:
    """One setting that both baselines are trained with."""

    spec: TrainSpec
    algorithm: FedAvg
    # The cohort and the spec's rounds are the largest among the variants that share this try.
    cohort: int
    key: str

    @property
    def settings(self) -> dict[str, Any]:
        own = {name: setting_of(getattr(self.algorithm, name)) for name in _OF_A_CLIENT}
        if own.pop("_automatic_rate"):
            own["client"] = "default"
        return {name.replace("_", "-"): value for name, value in own.items() if value}

    def local_turns(self, store: Store) -> int:
        """Returns the turns of a client that trains alone: its average in the federation.

        The result is at least `LEAST_LOCAL_TURNS`, but no more than the number of rounds.
        """
        turns = math.ceil(self.spec.rounds * self.cohort / store.clients)
        return min(max(turns, LEAST_LOCAL_TURNS), self.spec.rounds)

    def pooled(self, store: Store) -> TrainSpec:
        """Returns the pooled run's spec. Its rounds train on as many rows as a cohort does."""
        algorithm, sizes = self.algorithm, store.all_sizes()
        rows = np.cumsum(TRAINING_ROWS.has_rows(np.arange(1, sizes.max() + 1)))[sizes - 1]
        is_everyone = self.cohort == store.clients
        if not algorithm.batch_size:
            size = 0 if is_everyone else math.ceil(rows.mean() * self.cohort)
            steps = min(algorithm.epochs, algorithm.local_steps or algorithm.epochs)
            algorithm = replace(algorithm, batch_size=size, local_steps=steps)
        elif algorithm.local_steps or not is_everyone:
            most = (algorithm.local_steps or math.inf) * algorithm.batch_size
            trained = np.minimum(rows * algorithm.epochs, most).mean() * self.cohort
            steps = min(math.ceil(trained / algorithm.batch_size), limits.LOCAL_STEPS)
            algorithm = replace(algorithm, local_steps=steps)
        return replace(self.spec, algorithm=algorithm, pooled=True, cohort=None, work_units=None)

    @property
    def identity(self) -> tuple[object, ...]:
        """What the try's runs depend on, apart from the data, the seed and the number of rounds."""
        return self.key, self.cohort, self.spec.patience


def tries_for(variants: Sequence[Variant], clients: int) -> list[Try]:
    """Returns the settings that the baselines try.

    These are the variants' own settings, and then the same with other client rates, until the
    baselines have as many chances to do well as the federated runs have.
    """
    found: dict[tuple[str, object], Try] = {}
    for variant in variants:
        cohort = cohort_size(variant.plain.cohort, clients)
        new = _try(variant.plain, _alone(variant.plain.algorithm), cohort, variant.name)
        old = found.setdefault(_likeness(new), new)
        patiences = old.spec.patience, new.spec.patience
        spec = replace(
            old.spec,
            rounds=max(old.spec.rounds, new.spec.rounds),
            patience=None if None in patiences else max(filter(None, patiences)),
        )
        found[_likeness(new)] = replace(old, spec=spec, cohort=max(old.cohort, new.cohort))
    # Variants that differ only in their privacy are not chances to do better.
    chances = len({repr(_encoded(v.plain, ("out", "beam_flags"))) for v in variants})
    for other in _other_rates(list(found.values())):
        if len(found) < chances:
            found.setdefault(_likeness(other), other)
    return list(found.values())


def _alone(algorithm: Any) -> FedAvg:
    """Returns plain `fedavg` with the algorithm's settings for a client's own training.

    A user's own process has only some of those settings, and gets the defaults for the rest.
    """
    kept = {name: getattr(algorithm, name) for name in _OF_A_CLIENT if hasattr(algorithm, name)}
    if isinstance(kept.get("penalty"), Proximal):
        kept["penalty"] = None
    return replace(fedavg(algorithm.model), **kept)


def _other_rates(tries: Sequence[Try]) -> Iterator[Try]:
    for factor, each in itertools.product(_RATE_FACTORS, tries):
        client = each.algorithm.client
        if isinstance(client, Sgd | Adaptive) and client.rate:
            client = replace(client, rate=float(f"{client.rate * factor:.2g}"))
            algorithm = replace(each.algorithm, client=client, _automatic_rate=False)
            yield _try(each.spec, algorithm, each.cohort, each.key)


def _try(spec: TrainSpec, algorithm: FedAvg, cohort: int, origin: str) -> Try:
    spec = replace(spec, algorithm=algorithm)
    key = json.dumps(_encoded(spec, _NOT_IN_KEY))
    # All lambdas have the same description, so we add the variant's name to keep their folders
    # apart.
    return Try(spec, algorithm, cohort, key + origin if '{"described":' in key else key)


def _likeness(each: Try) -> tuple[str, object]:
    """Returns a value that is equal for tries that train alike. Lambdas compare by identity."""
    text = json.dumps(_encoded(each.spec, _NOT_IN_KEY))
    parts = (getattr(each.algorithm, name) for name in _OF_A_CLIENT)
    return text, tuple(id(p) for p in parts if '{"described":' in json.dumps(spec_json.encode(p)))


def _encoded(spec: TrainSpec, without: Sequence[str]) -> dict[str, Any]:
    """Returns the spec as JSON, without the data, whose path changes if the study is moved."""
    names = (field.name for field in dataclasses.fields(spec) if field.name != "data")
    values = {name: getattr(spec, name) for name in names if name not in without}
    # We leave out settings that are off, so that a try keeps its folder when a later version adds a
    # setting.
    return {name: spec_json.encode(value) for name, value in values.items() if value}
