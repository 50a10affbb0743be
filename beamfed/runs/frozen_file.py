"""The file of a run's frozen weights: a JSON record of their names, then a `Tensor` for each."""

import itertools
import json
import threading
import weakref
from collections import deque
from collections.abc import Mapping

from beamfed.errors import InputError
from beamfed.graph.frozen import FrozenWeights
from beamfed.protos.tensor_pb2 import Tensor
from beamfed.records import tfrecord
from beamfed.records.tensors import Array, decode_tensor, serialize_tensor

FROZEN_FILE = "frozen.tfrecord"
# All the computations in a process share one copy of the weights, while any of them is alive.
_in_use: weakref.WeakValueDictionary[tuple[str, str], FrozenWeights] = weakref.WeakValueDictionary()
# The latest copy is kept alive, because a driver that resumes a run reads it before the rounds do.
_latest: deque[FrozenWeights] = deque(maxlen=1)
_lock = threading.Lock()


def write(path: str, run_id: str, weights: FrozenWeights) -> None:
    header = json.dumps({"run_id": run_id, "names": list(weights.arrays)}).encode()
    records = map(serialize_tensor, weights.arrays.values())
    tfrecord.write_records(path, itertools.chain([header], records), exclusive=True)
    with _lock:
        _in_use[path, run_id] = weights


def shared(path: str, run_id: str) -> FrozenWeights:
    """Returns this process's copy of the weights. The file is read when they are first needed."""
    with _lock:
        found = _in_use.setdefault((path, run_id), FrozenWeights(lambda: _read(path, run_id)))
        _latest.append(found)
    return found


def _read(path: str, run_id: str) -> Mapping[str, Array]:
    records = tfrecord.read_records(path)
    try:
        header = json.loads(next(records, b""))
        is_own, names = header["run_id"] == run_id, header["names"]
    except FileNotFoundError:
        raise InputError(
            f"{path} is missing. It holds the run's frozen weights. Restore it from a copy."
        ) from None
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeDecodeError):
        raise tfrecord.DamagedFileError(path, "it does not begin with the weights' names") from None
    if not is_own:
        raise InputError(f"{path} belongs to another run. Restore this run's own from a copy.")
    arrays = [decode_tensor(tfrecord.parse(Tensor, record, path)) for record in records]
    if len(arrays) != len(names):
        raise tfrecord.DamagedFileError(path, f"it has {len(arrays)} of {len(names)} weights")
    return dict(zip(names, arrays, strict=True))
