"""Reads and writes the files of a run. Each file is written atomically, and only once."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from beamfed import builtin_ops  # noqa: F401 - a plan may name any of them
from beamfed.errors import InputError, check_format_version
from beamfed.federated.computation import Computation, decode_computation, encode_computation
from beamfed.graph.frozen import FrozenWeights
from beamfed.protos import run_pb2 as pb
from beamfed.protos.tensor_pb2 import Tensor
from beamfed.records import files, tfrecord
from beamfed.records.tensors import Array, decode_tensor, serialize_tensor, sha256_of
from beamfed.runs import client_states, frozen_file
from beamfed.runs.client_states import ClientStates
from beamfed.runs.event_log import EventLog
from beamfed.runs.frozen_file import FROZEN_FILE
from beamfed.runs.history import SINGLE_ROUNDS, Commit, History
from beamfed.runs.manifest import FORMAT_VERSION, Manifest
from beamfed.runs.names import Names

__all__ = ["Commit", "RunDirectory", "is_run"]

PLAN_VERSION = 1
MANIFEST = "run.tfrecord"
PLAN_FILE = "plan.tfrecord"
KEY_FILE = "secret.key"
STATEMENT_FILE = "privacy.txt"
OUTCOME_FILE = "status.json"
REACHED_FILE = "privacy.rounds"
# A larger state is hashed on another thread. For a smaller one, starting the thread costs more.
_HASHED_ASIDE_BYTES = 1 << 21
KEPT_STATES = 3
_log = logging.getLogger(__name__)


def is_run(path: files.PathLike) -> bool:
    return files.exists(files.join(files.absolute(path), MANIFEST))


class RunDirectory:
    """A run's folder, or a scratch folder with the same layout."""

    def __init__(self, path: str, run_id: str | None = None) -> None:
        """Reads the run's id from the manifest unless it is given. A scratch folder has no id."""
        self.path = path
        if run_id is None:
            run_id = self._read_manifest().run_id if is_run(path) else ""
        self.run_id, self._names = run_id, Names(run_id)
        self.history = History(self.file("history"), self._names)
        self.clients = ClientStates(self.file(client_states.FOLDER), run_id)
        self.events = EventLog(self.file("events"), self.history)

    def file(self, *names: str) -> str:
        return files.join(self.path, *names)

    def state_file(self, number: int) -> str:
        return self.file("states", self._names.round(number))

    def stored_states(self) -> list[int]:
        return self._names.rounds_among(files.list_names(self.file("states")))

    def records_folder(self, name: str, number: int) -> str:
        """Returns the folder for the clients' records that a computation writes in a round."""
        return self.file("records", f"{name}-{number:06d}.{self.run_id}".rstrip("."))

    def write_manifest(self, manifest: Manifest) -> None:
        tfrecord.write_message(self.file(MANIFEST), manifest.to_proto(), exclusive=True)

    def read_manifest(self) -> Manifest:
        return Manifest.from_proto(self._read_manifest())

    def _read_manifest(self) -> pb.RunManifest:
        if not is_run(self.path):
            raise InputError(f"{self.path} is not a run. Make one with `beamfed train`.")
        message = tfrecord.read_message(pb.RunManifest, self.file(MANIFEST))
        check_format_version(f"The run {self.path}", message.format_version, FORMAT_VERSION)
        return message

    def write_plan(
        self, computations: Mapping[str, Computation], work_units: int | None = None
    ) -> None:
        encoded = {name: encode_computation(comp) for name, comp in computations.items()}
        plan = pb.Plan(
            format_version=PLAN_VERSION, computations=encoded, work_units=work_units or 0
        )
        tfrecord.write_message(self.file(PLAN_FILE), plan, exclusive=True)

    def read_computation(self, name: str) -> Computation:
        plan = self._read_plan()
        if name not in plan.computations:
            raise InputError(
                f"{self.path} has no '{name}' step: it was not made by `beamfed train`."
            )
        comp = decode_computation(plan.computations[name], f"The plan {self.file(PLAN_FILE)}")
        self.frozen().supply(comp.function)
        return comp

    def write_frozen(self, weights: FrozenWeights) -> None:
        frozen_file.write(self.file(FROZEN_FILE), self.run_id, weights)

    def frozen(self) -> FrozenWeights:
        """Returns the frozen weights, which are stored apart from the plan and the states.

        A run of release 1 keeps them in its states instead.
        """
        return frozen_file.shared(self.file(FROZEN_FILE), self.run_id)

    def read_work_units(self) -> int | None:
        return self._read_plan().work_units or None

    def _read_plan(self) -> pb.Plan:
        path = self.file(PLAN_FILE)
        plan = tfrecord.read_message(pb.Plan, path)
        check_format_version(f"The plan {path}", plan.format_version, PLAN_VERSION)
        return plan

    def write_state(self, number: int, leaves: Sequence[Any]) -> str:
        """Writes the server's state as one `Tensor` record a leaf, and returns the stored digest.

        If an earlier try of this round wrote a readable state, that state is kept, because it may
        already be committed.
        """
        arrays, path = [np.asarray(leaf) for leaf in leaves], self.state_file(number)
        with ThreadPoolExecutor(1) as aside:  # the other cores are idle while the server writes
            is_large = sum(array.nbytes for array in arrays) > _HASHED_ASIDE_BYTES
            digest = aside.submit(sha256_of, arrays) if is_large else None
            try:
                tfrecord.write_records(path, map(serialize_tensor, arrays), exclusive=True)
            except FileExistsError:
                with contextlib.suppress(InputError):
                    if len(stored := self.read_state(number)) == len(arrays):
                        return sha256_of(stored)
                # The existing file is damaged, so it is replaced.
                tfrecord.write_records(path, map(serialize_tensor, arrays))
        return digest.result() if digest else sha256_of(arrays)

    def read_state(self, number: int) -> list[Array]:
        path = self.state_file(number)
        return [decode_tensor(tfrecord.parse(Tensor, p, path)) for p in tfrecord.read_records(path)]

    def has_state_of(self, commit: Commit) -> bool:
        try:
            return sha256_of(self.read_state(commit.round)) == commit.state_sha256
        except (FileNotFoundError, InputError):
            return False

    def prune_states(self, latest: int, best: int = 0) -> None:
        """Deletes old states, except the initial one, the best round's, and the last few."""
        if old := [n for n in self.stored_states() if 0 < n <= latest - KEPT_STATES]:
            self.sync()
            has_client_states = self.clients.has_round(latest)
            for number in old:
                if has_client_states:
                    self.clients.prune(number + 1)
                if number != best:
                    files.delete([self.state_file(number)])

    def sync(self) -> None:
        for folder in ("states", "history", ""):
            files.sync_folder(self.file(folder))

    def commits(self) -> list[Commit]:
        """Returns the commits from round 1 to the last round that the run can resume from."""
        return self.survey()[0]

    def survey(self) -> tuple[list[Commit], int]:
        """Returns the usable commits, and how many rounds were committed before any damage.

        If a recent commit or the last state is damaged, and a stored state allows those rounds to
        be computed again, they are left out. An older damaged commit is kept, without its metrics.
        """
        states = self.stored_states()  # listed first, since a live run may go on meanwhile
        found, last = self.history.read()
        if not states and not last:
            raise InputError(
                f"{self.file('states')} and the history hold nothing of this run. Restore both "
                "from a copy, or start a new run in another `out`."
            )
        self._check_history_reaches(max(states, default=0), last)
        recent = range(max(last - SINGLE_ROUNDS, 0), last + 1)
        stored = [number for number in self.stored_states() if number in recent]
        lost = [number for number in range(1, last + 1) if number not in found]
        # Only a short run may fall back to the initial state. A long one would lose its whole
        # history.
        usable = [n for n in stored if n or last <= KEPT_STATES]
        limit = min((n - 1 for n in lost if n - 1 in usable), default=last)
        sound = (
            n
            for n in reversed(usable)
            if n <= limit and (n == 0 or (n in found and self.has_state_of(found[n])))
        )
        end = next(sound, last)
        if end < last:
            _log.warning(
                "%s is damaged or missing, so the run falls back to round %d.",
                self.state_file(last) if limit == last else f"The commit of round {limit + 1}",
                end,
            )
        if lost := [number for number in lost if number <= end]:
            which = f"{lost[0]} and {len(lost) - 1:,} more" if lost[1:] else lost[0]
            history = self.file("history")
            _log.warning("%s is damaged: the metrics of round %s are lost.", history, which)
        return [found.get(n) or Commit.lost(n) for n in range(1, end + 1)], last

    def reached(self) -> int:
        """Returns the last round that was ever committed, even if its commit is now lost."""
        _, committed = self.history.read(range(0))
        if files.exists(path := self.file(REACHED_FILE)):
            with files.open_read(path) as stream, contextlib.suppress(ValueError):
                return max(int(stream.read(32)), committed)
        # Release 1 has no such file. Its model may come from a round whose commit is lost, so the
        # stored states count too.
        return max(
            [committed, *(self.stored_states() if files.exists(self.file("model.npz")) else ())]
        )

    def cut(self, last: int) -> None:
        """Removes every round after `last`. States go first, so that none outlives its commit."""
        later = [number for number in self.stored_states() if number > last]
        files.delete(map(self.state_file, reversed(later)))
        self.history.cut(last)

    def _check_history_reaches(self, last_state: int, last_commit: int) -> None:
        """Refuses states that run ahead of the history by more than one interrupted round."""
        has_model = not last_commit and last_state and files.exists(self.file("model.npz"))
        if last_state > last_commit + 1 or has_model:
            found = f"ends at round {last_commit}" if last_commit else "is missing or empty"
            raise InputError(
                f"{self.file('history')} {found}, but the run has the state of round "
                f"{last_state}. Restore the history from a copy, or start a new run in another "
                "`out`."
            )
