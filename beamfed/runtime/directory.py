"""The files of a run. All are written once and whole; a round's commit is written last."""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beamfed.errors import InputError, check_format_version
from beamfed.federated.computation import Computation, decode_computation, encode_computation
from beamfed.protos import run_pb2 as pb
from beamfed.protos.event_pb2 import Event
from beamfed.protos.tensor_pb2 import Tensor
from beamfed.records import files, summaries, tfrecord
from beamfed.records.events import FILE_VERSION
from beamfed.records.tensors import Array, decode_tensor, encode_tensor, sha256_of

FORMAT_VERSION = 1
_ROUND_FILE = re.compile(r"round-(\d+)\.tfrecord")


@dataclass(frozen=True)
class Commit:
    round: int
    state_sha256: str
    seconds: float
    metrics: dict[str, Any]


def is_run(path: files.PathLike) -> bool:
    return files.exists(files.join(files.absolute(path), "run.tfrecord"))


@dataclass(frozen=True)
class RunDirectory:
    path: str

    def file(self, *names: str) -> str:
        return files.join(self.path, *names)

    def round_file(self, folder: str, number: int) -> str:
        return self.file(folder, f"round-{number:06d}.tfrecord")

    def rounds_in(self, folder: str) -> list[int]:
        matches = map(_ROUND_FILE.fullmatch, files.list_names(self.file(folder)))
        return sorted(int(match[1]) for match in matches if match)

    def write_manifest(self, settings: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
        message = pb.RunManifest(
            format_version=FORMAT_VERSION, settings=json.dumps(settings), notes=json.dumps(notes)
        )
        tfrecord.write_message(self.file("run.tfrecord"), message)

    def read_manifest(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings and the notes."""
        if not is_run(self.path):
            raise InputError(f"{self.path} is not a run. Make one with `beamfed train`.")
        message = tfrecord.read_message(pb.RunManifest, self.file("run.tfrecord"))
        check_format_version(f"The run {self.path}", message.format_version, FORMAT_VERSION)
        return json.loads(message.settings), json.loads(message.notes)

    def write_plan(self, computations: Mapping[str, Computation]) -> None:
        encoded = {name: encode_computation(comp) for name, comp in computations.items()}
        plan = pb.Plan(format_version=FORMAT_VERSION, computations=encoded)
        tfrecord.write_message(self.file("plan.tfrecord"), plan)

    def read_computation(self, name: str) -> Computation:
        path = self.file("plan.tfrecord")
        plan = tfrecord.read_message(pb.Plan, path)
        check_format_version(f"The plan {path}", plan.format_version, FORMAT_VERSION)
        if name not in plan.computations:
            raise InputError(
                f"{self.path} has no '{name}' step: it was not made by `beamfed train`."
            )
        return decode_computation(plan.computations[name], f"The plan {path}")

    def write_state(self, number: int, leaves: Sequence[Any]) -> str:
        """The server update: a `Tensor` record for each leaf. Returns its digest."""
        arrays = [np.asarray(leaf) for leaf in leaves]
        payloads = (encode_tensor(array).SerializeToString() for array in arrays)
        tfrecord.write_records(self.round_file("states", number), payloads)
        return sha256_of(arrays)

    def read_state(self, number: int) -> list[Array]:
        path = self.round_file("states", number)
        return [decode_tensor(tfrecord.parse(Tensor, p, path)) for p in tfrecord.read_records(path)]

    def commit(self, commit: Commit) -> None:
        """Writes the round's events, then its commit. Doing so again replaces both."""
        events = [Event(wall_time=time.time(), file_version=FILE_VERSION)]
        events += _events_of({"seconds": commit.seconds, **commit.metrics}, commit.round)
        name = f"events.out.tfevents.{commit.round:010d}.beamfed"
        tfrecord.write_records(self.file("events", name), (e.SerializeToString() for e in events))
        message = pb.Commit(
            round=commit.round, state_sha256=commit.state_sha256, seconds=commit.seconds
        )
        for metric, value in commit.metrics.items():
            message.metrics.add(name=metric, value=json.dumps(value))
        tfrecord.write_message(self.round_file("history", commit.round), message)

    def read_commit(self, number: int) -> Commit | None:
        path = self.round_file("history", number)
        if not files.exists(path):
            return None
        message = tfrecord.read_message(pb.Commit, path)
        metrics = {metric.name: json.loads(metric.value) for metric in message.metrics}
        return Commit(message.round, message.state_sha256, message.seconds, metrics)

    def commits(self) -> list[Commit]:
        """The committed rounds, from round 1 on."""
        found: list[Commit] = []
        while commit := self.read_commit(len(found) + 1):
            found.append(commit)
        return found


def _events_of(metrics: Mapping[str, Any], step: int) -> Iterator[Event]:
    for tag, value in metrics.items():
        array = np.asarray(value)
        if array.dtype.kind in "OU":
            yield summaries.text(tag, value, step)
        else:
            yield (
                summaries.histogram(tag, array, step)
                if array.ndim
                else summaries.scalar(tag, value, step)
            )
