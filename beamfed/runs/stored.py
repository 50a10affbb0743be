"""Read-only views of a run, whether or not it has finished."""

import functools
import logging
from typing import TYPE_CHECKING, Any, Self

from beamfed.errors import InputError
from beamfed.features import spread
from beamfed.features.fitted import Features
from beamfed.federated import values
from beamfed.federated.rounds import client_state_type, round_types
from beamfed.graph.types import StructType, Type
from beamfed.interop.saved import SavedModel
from beamfed.learning.client_parts.personal import PERSONAL
from beamfed.privacy import ledger
from beamfed.records import files
from beamfed.records.locks import has_driver
from beamfed.records.tensors import Array, sha256_of
from beamfed.runs import outcome
from beamfed.runs.best import Standing
from beamfed.runs.directory import Commit, RunDirectory, is_run
from beamfed.runs.outcome import Status

if TYPE_CHECKING:
    import pyarrow as pa

_log = logging.getLogger(__name__)


class StoredRun:
    """beamfed's internal view of a run. It reads the commits once, on first use."""

    def __init__(self, path: files.PathLike) -> None:
        self.directory = RunDirectory(files.absolute(path))
        self.path = self.directory.path
        self.manifest = self.directory.read_manifest()

    @functools.cached_property
    def commits(self) -> list[Commit]:
        return self.directory.commits()

    @property
    def round(self) -> int:
        return len(self.commits)

    @property
    def rounds_spent(self) -> int:
        """The number of rounds that have cost privacy, including any that were lost to damage."""
        return max(self.round, self.directory.reached())

    @property
    def standing(self) -> Standing:
        return Standing.of(self.commits[-1].metrics) if self.commits else Standing()

    @property
    def features(self) -> Features:
        if self.manifest.facts.features is None:
            raise InputError(f"{self.path} has no model: it was not made by `beamfed train`.")
        return self.manifest.facts.features

    def state_leaves(self) -> list[Array]:
        leaves = self.directory.read_state(self.round)
        if self.commits and sha256_of(leaves) != self.commits[-1].state_sha256:
            raise InputError(
                f"{self.directory.state_file(self.round)} is not the state that the run's "
                "history committed. Restore both from one copy of the run."
            )
        return leaves[:-1] if self.manifest.has_client_states else leaves

    def state_type(self) -> Type:
        return round_types(self.directory.read_computation("next"), allow_client_state=True).state

    def state(self) -> Any:
        return values.from_leaves(self.state_type(), iter(self.state_leaves()))

    @property
    def is_personal(self) -> bool:
        """Whether each client has a model of its own, in a run of a built-in algorithm."""
        if not (self.manifest.has_client_states and "client_parts" in self.manifest.settings):
            return False
        return isinstance(kept := self.client_state_type, StructType) and PERSONAL in kept.names

    @functools.cached_property
    def client_state_type(self) -> Type | None:
        return client_state_type(self.directory.read_computation("next"))

    def weights(self) -> dict[str, Array]:
        """Returns the trained and the frozen weights, in the order that the model takes them."""
        parameter = self.directory.read_computation("predict").type_signature.parameter
        assert isinstance(parameter, StructType) and isinstance(parameter[0], StructType)
        names, found = list(map(str, parameter[0].names)), dict(self.state()["weights"])
        if len(found) >= len(names):
            return found
        found |= self.directory.frozen().arrays
        return {name: found[name] for name in names}

    def last_spread(self) -> tuple[int, dict[str, Any]]:
        """Returns the last evaluated round, and the result of `spread.gather` in that round."""
        prefix = f"{spread.PREFIX}/"
        for commit in reversed(self.commits):
            if names := [name for name in commit.metrics if name.startswith(prefix)]:
                return commit.round, {n.removeprefix(prefix): commit.metrics[n] for n in names}
        return 0, {}


class RunView:
    """The user's view of a run. `bf.Run` extends it with methods that start jobs."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = files.absolute(path)
        self._client: str | None = None  # set by `as_client`
        if is_run(self.path) or not (outcome.read(self.path) or has_driver(self.path)):
            _ = self._stored  # This raises if the folder is not a run.

    @functools.cached_property
    def _stored(self) -> StoredRun:
        if not is_run(self.path) and (outcome.read(self.path) or has_driver(self.path)):
            raise InputError(
                f"{self.path} is not planned yet, so it has no rounds. See `beamfed status`."
            )
        return StoredRun(self.path)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The settings that the run was started with, which a resumed run must match."""
        return dict(self._stored.manifest.settings)

    @property
    def round(self) -> int:
        """The number of committed rounds."""
        return self._stored.round

    @property
    def status(self) -> Status:
        """`running`, `finished`, `stopped` (interrupted or killed), `diverged` or `failed`."""
        return outcome.status_of(self.path)

    @property
    def history(self) -> list[dict[str, Any]]:
        """A dict for each round, with its number, its duration in seconds and its metrics."""
        commits = self._stored.commits
        return [{"round": c.round, "seconds": c.seconds, **c.shown_metrics} for c in commits]

    def history_table(self) -> "pa.Table":
        """Returns the history as an Arrow table, with nulls where a round lacks a metric."""
        import pyarrow as pa

        history = self.history
        names = dict.fromkeys(name for row in history for name in row)
        return pa.table({name: [row.get(name) for row in history] for name in names})

    @property
    def best_round(self) -> int | None:
        """The best round so far by validation, or None. It needs `keep_best` or `patience`."""
        return self._stored.standing.round or None

    @property
    def state_sha256(self) -> str:
        """The SHA-256 of the server's state after the last round, in hexadecimal."""
        if commits := self._stored.commits:
            return commits[-1].state_sha256
        return sha256_of(self._stored.state_leaves())

    @property
    def state(self) -> Any:
        """The server's state after the last round."""
        return self._stored.state()

    def client_state(self, client: str) -> Any:
        """Returns a client's state after the last round, or None if it has not taken part yet."""
        stored = self._stored
        if stored.client_state_type is None:
            raise InputError(f"The clients of {self.path} keep no state.")
        (leaves,) = stored.directory.clients.read(stored.round, [str(client)])
        return (
            None if leaves is None else values.from_leaves(stored.client_state_type, iter(leaves))
        )

    @property
    def weights(self) -> dict[str, Array]:
        """The model's weights after the last round, by name, including any frozen ones."""
        self._stored.directory.read_computation("predict")
        if not self.round:
            raise InputError(f"{self.path} has no committed round, so its model is untrained.")
        if (found := outcome.read(self.path)) and found.status == "diverged":
            _log.warning("%s diverged, so its model is likely to be useless.", self.path)
        return self._stored.weights() | self._own_weights

    def __fspath__(self) -> str:
        """Lets a run stand for its folder, as in `init_from=run`."""
        if self._client is not None or self.round < RunView(self.path).round:
            raise InputError(
                f"This is one client's model or an earlier round of {self.path}, and only a run's "
                "last shared model can be used here. Give the run's folder."
            )
        return self.path

    def as_client(self, client: str) -> Self:
        """Returns a view of this run with one client's personal model in place of the shared one.

        The view's `weights`, `export`, `predict` and `evaluate` use that model. A client that has
        not trained yet gets the shared model.
        """
        if not self._stored.is_personal:
            raise InputError(
                f"The clients of {self.path} have no models of their own. Train with `personal`, "
                "or with Ditto."
            )
        if self._stored.manifest.facts.ledger:
            raise InputError(
                f"{self.path} is private, and a client's own model has no noise, so the run's "
                "epsilon does not cover it. Use the shared model."
            )
        view = type(self)(self.path)
        view._stored, view._client = self._stored, str(client)
        return view

    @functools.cached_property
    def _own_weights(self) -> dict[str, Array]:
        if self._client is None:
            return {}
        if (kept := self.client_state(self._client)) and kept[PERSONAL]["trained"]:
            return dict(kept[PERSONAL]["weights"])
        _log.warning("The client %r has not trained, so it gets the shared model.", self._client)
        return {}

    def summary(self) -> dict[str, Any]:
        """Returns the status, the history and any privacy spent, as a dict that JSON can hold."""
        if not is_run(self.path):
            return {"status": self.status, "round": 0, "history": []}
        found: dict[str, Any] = {
            "status": self.status,
            "round": self.round,
            "state_sha256": self.state_sha256,
            "history": self.history,
        }
        if self.best_round:
            found["best_round"] = self.best_round
        if account := self._stored.manifest.facts.ledger:
            found["privacy"] = ledger.spent(account, self._stored.rounds_spent)
        return found

    def saved_model(self) -> SavedModel:
        """Returns the trained model, with its weights and features, ready for export."""
        predict = self._stored.directory.read_computation("predict")
        parameter, result = predict.type_signature.parameter, predict.type_signature.result
        assert isinstance(parameter, StructType) and isinstance(result, StructType)
        inputs = parameter[1]
        assert isinstance(inputs, StructType)
        takes, gives = (tuple(map(str, side.names)) for side in (inputs, result))
        metadata = {"features": self._stored.features.to_json()}
        return SavedModel(predict.function, self.weights, takes, gives, metadata)

    def __repr__(self) -> str:
        return f"Run({self.path!r}, round={self.round if is_run(self.path) else 0})"


def stored(run: RunView) -> StoredRun:
    return run._stored
