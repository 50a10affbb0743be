"""The built-in data sets, `digits` and `synthetic`, which need no files from the user."""

import importlib.resources
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from beamfed.data import limits
from beamfed.data.rows import Part, Request, Rows, from_numpy, numbered
from beamfed.errors import InputError
from beamfed.records.tensors import Array

_DIGITS_CLIENTS = 100
_SYNTHETIC = {"clients": 30, "alpha": 1.0, "beta": 1.0, "rows": 0}
_FEATURES, _CLASSES = 60, 10
_MEAN_ROWS = 450
_PART_ROWS = 50_000


def is_named(source: str) -> bool:
    return source in ("digits", "synthetic") or source.startswith("synthetic:")


def find(name: str, seed: int) -> tuple[list[Part], dict[str, Any]]:
    """Returns the parts of a built-in data set, and its default settings."""
    if name == "digits":
        return [Digits()], {"label": "label", "split_into": _DIGITS_CLIENTS}
    options = _synthetic_options(name)
    clients, rows = int(options["clients"]), int(options["rows"])
    step = max(1, _PART_ROWS // (rows or _MEAN_ROWS))
    parts: list[Part] = [
        Synthetic(
            name, range(at, min(at + step, clients)), options["alpha"], options["beta"], rows, seed
        )
        for at in range(0, clients, step)
    ]
    return parts, {"label": "label"}


class _Generated:
    """A part whose content is determined by its fields."""

    STORED_AS: ClassVar[str]

    def digest(self) -> str:
        """Describes the part by `STORED_AS`. Stores save this text, so it must never change."""
        return self.STORED_AS.format(self)

    def stamp(self) -> str:
        return self.digest()


@dataclass(frozen=True)
class Digits(_Generated):
    STORED_AS = "Digits(name={0.name!r}, size={0.size!r})"
    name: str = "digits"
    size: int = 2**19

    def read(self, request: Request) -> Iterator[Rows]:
        path = importlib.resources.files(__name__) / "digits.npz"
        with path.open("rb") as stream, np.load(stream) as saved:
            image, label = saved["image"] / np.float32(16), saved["label"].astype(np.int64)
        yield numbered({"image": from_numpy(image), "label": from_numpy(label)}, 0)


@dataclass(frozen=True)
class Synthetic(_Generated):
    """Synthetic(alpha, beta) of Li et al., "Federated Optimization in Heterogeneous Networks".

    Each client has its own inputs and its own linear classifier. Its rows depend on the seed and
    its number alone, so a larger population contains every smaller one.
    """

    STORED_AS = (
        "Synthetic(name={0.name!r}, clients={0.clients!r}, alpha={0.alpha!r}, "
        "beta={0.beta!r}, rows={0.rows!r}, seed={0.seed!r})"
    )
    name: str
    clients: range
    alpha: float
    beta: float
    rows: int  # of each client; 0 for the paper's heavy-tailed sizes
    seed: int

    @property
    def size(self) -> int:
        return len(self.clients) * (self.rows or _MEAN_ROWS) * _FEATURES * 4

    def read(self, request: Request) -> Iterator[Rows]:
        inputs, labels = zip(*map(self._client, self.clients), strict=True)
        owners = pa.array(np.repeat(self.clients, list(map(len, labels))))
        columns = {"x": np.concatenate(inputs), "label": np.concatenate(labels)}
        yield numbered({n: from_numpy(v) for n, v in columns.items()}, 0, clients=owners)

    def _client(self, number: int) -> tuple[Array, Array]:
        random = np.random.default_rng([self.seed, number])
        drawn = min(int(random.lognormal(4, 2)) + 50, 1_000_000)
        model = random.normal(random.normal(0, self.alpha), 1, (_FEATURES + 1, _CLASSES))
        centre = random.normal(random.normal(0, self.beta), 1, _FEATURES)
        deviation = np.arange(1, _FEATURES + 1) ** -0.6
        x = centre + deviation * random.standard_normal((self.rows or drawn, _FEATURES))
        return x.astype(np.float32), (x @ model[:-1] + model[-1]).argmax(axis=1)


def _synthetic_options(name: str) -> dict[str, float]:
    options = dict(_SYNTHETIC)
    for setting in filter(None, name.partition(":")[2].split(",")):
        key, _, text = setting.partition("=")
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        most = limits.CLIENTS_IN_A_SPLIT if key == "clients" else 1_000_000
        is_count = key in ("clients", "rows")
        least = 1 if is_count else 0
        if key not in options or not least <= value <= most or (is_count and value % 1):
            raise InputError(
                f"{setting!r} is not a setting of synthetic, or is out of range. "
                "Write it like synthetic:clients=1000,alpha=0.5,beta=0.5,rows=20."
            )
        options[key] = value
    return options
