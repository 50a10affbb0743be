"""A study's spec, and its variants: one run's spec for each combination of the varied settings."""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from beamfed.errors import InputError, check_count
from beamfed.workflows.spec import MAIN_METRIC, TrainSpec

if TYPE_CHECKING:
    from beamfed.records.files import PathLike

USUAL_SEEDS = 3
MOST_RUNS = 10_000
_LONGEST_FOLDER = 100
_FIXED = {
    "out": "A study has one folder.",
    "data": "A study has one source of data.",
    "seed": "Give `seeds`.",
    **dict.fromkeys(
        ("test", "hold_out", "validation"), "All of a study is scored on the same rows."
    ),
    "pooled": "Every study has a pooled baseline.",
    "detach": "A study needs its driver.",
}

Settings = Mapping[str, Any]  # The varied settings, under the names of their flags.


def combinations(vary: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Returns every combination of the values. The last setting changes fastest."""
    count = 1
    for key, values in vary.items():
        check_variable(key)
        if not values:
            raise InputError(f"`vary` gives no value for {key!r}.")
        count *= len(values)
    if count > MOST_RUNS:
        raise InputError(f"`vary` has {count:,} combinations, over the limit of {MOST_RUNS:,}.")
    return [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]


def check_variable(key: str) -> None:
    """Refuses a setting that cannot vary within a study."""
    if reason := _FIXED.get(key.replace("-", "_")):
        raise InputError(f"`vary` cannot take {key!r}. {reason}")


def name_of(settings: Settings) -> str:
    return " ".join(f"{key}={_spelt(value)}" for key, value in settings.items())


def _spelt(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@contextlib.contextmanager
def naming(settings: Settings) -> Iterator[None]:
    """Adds the combination's name to any `InputError` that is raised inside the block."""
    try:
        yield
    except InputError as error:
        if not settings:
            raise
        raise InputError(f"With {name_of(settings)}: {error}") from None


@dataclass(frozen=True)
class Variant:
    """One combination of the varied settings."""

    settings: Settings
    spec: TrainSpec  # Its `out` is the study's folder, and its `seed` is the first seed.
    plain: TrainSpec  # The same spec without privacy, from which the baselines are made.

    @classmethod
    def of(
        cls, settings: Settings, given: TrainSpec, keep_best: str | None, patience: int | None
    ) -> "Variant":
        """Returns the variant, with the test and validation rows that every run of a study uses."""
        _check_comparable(given)
        spec = replace(given, hold_out="rows", validation=True)
        plain = replace(spec, privacy=None, keep_best=keep_best or MAIN_METRIC, patience=patience)
        # A private run chooses no round, since its metrics have no noise.
        return cls(settings, plain if given.privacy is None else spec, plain)

    @property
    def name(self) -> str:
        return name_of(self.settings) or "federated"

    @property
    def folder(self) -> str:
        """The folder of its runs. The name depends on no other variant, so a study can grow."""
        pairs = (name_of({key: self.settings[key]}) for key in sorted(self.settings))
        exact = ",".join(pairs) or self.name
        safe = re.sub(r"[^a-z0-9=,._-]", "_", exact.lower())[:_LONGEST_FOLDER]
        return safe if safe == exact else f"{safe}-{digest(exact)}"


def _check_comparable(spec: TrainSpec) -> None:
    if not (spec.algorithm.labelled and hasattr(spec.algorithm, "model")):
        raise InputError("A study needs an algorithm with a model, which its baselines train too.")
    if spec.test is not None or spec.hold_out == "clients":
        raise InputError(
            "A study tests on a share of each client's rows, so that a client's own model can be "
            f"scored. Leave out `{'hold_out' if spec.test is None else 'test'}`."
        )
    if not spec.eval_every:
        raise InputError("With `eval_every=0` there would be nothing to compare. Raise it.")
    for name in ("pooled", "detach"):
        if getattr(spec, name):
            raise InputError(f"{_FIXED[name]} Leave out `{name}`.")


@dataclass(frozen=True)
class StudySpec:
    out: "PathLike"
    variants: Sequence[Variant]
    seeds: int = USUAL_SEEDS

    def __post_init__(self) -> None:
        check_count("`seeds`", self.seeds, 1)
        if (runs := self.seeds * len(self.variants)) > MOST_RUNS:
            raise InputError(f"This study has {runs:,} runs, over the limit of {MOST_RUNS:,}.")
        seen: set[str] = set()
        for variant in self.variants:
            if variant.name in seen:
                raise InputError(f"`vary` gives {variant.name} twice.")
            seen.add(variant.name)

    @property
    def seed_list(self) -> list[int]:
        first = int(self.variants[0].spec.seed)
        return list(range(first, first + self.seeds))
