"""A trained model that stands apart from its run, and its `.npz` file. Exporters start from it."""

import io
import json
import os
import zipfile
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from beamfed.errors import InputError, check_format_version
from beamfed.graph import encoding, serialization
from beamfed.graph.function import Function
from beamfed.graph.tracing import trace_flat
from beamfed.graph.types import TensorType, is_assignable, tensor_within
from beamfed.protos import graph_pb2
from beamfed.records import files
from beamfed.records.tensors import Array

FORMAT_VERSION = 1
FILE_IN_RUN = "model.npz"
_HEADER, _GRAPH = "__beamfed_header__", "__beamfed_graph__"


@dataclass(frozen=True)
class SavedModel:
    """A model's graph, with its weights and the names of its inputs and outputs.

    `function` takes the weights and then the inputs, which are numeric and have a free batch size.
    `metadata` is JSON for what cannot be inside the graph, such as the names of categories and
    classes.
    """

    function: Function
    weights: dict[str, Array]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    metadata: dict[str, Any]

    @property
    def input_types(self) -> list[TensorType]:
        return [tensor_within(t) for t in self.function.parameter_types[len(self.weights) :]]

    def frozen(self) -> Function:
        """Returns a function of the inputs alone, with the weights folded in as constants."""
        weights = self.weights.values()
        return trace_flat(lambda *x: self.function.inline(*weights, *x), self.input_types)


def to_npz(saved: SavedModel) -> bytes:
    """Returns the content of the model's `.npz` file.

    Each weight is under its own name. The header and the graph are under two reserved names.
    """
    if reserved := saved.weights.keys() & {_HEADER, _GRAPH}:
        name = min(reserved)
        raise InputError(f"The name '{name}' is reserved in a saved model. Rename that weight.")
    header = {
        "format_version": FORMAT_VERSION,
        "weights": list(saved.weights),
        "inputs": saved.inputs,
        "outputs": saved.outputs,
        "metadata": saved.metadata,
    }
    graph = encoding.encode_function(saved.function, labelled=False)
    arrays = {
        **saved.weights,
        _HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8),
        _GRAPH: np.frombuffer(graph.SerializeToString(deterministic=True), np.uint8),
    }
    # Unlike `np.savez`, this allows any name for a weight, and gives equal bytes for equal models.
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)
    return content.getvalue()


def from_npz(content: bytes, path: str) -> SavedModel:
    with serialization.refusing_damage(path):
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                return _read_archive(archive, path)
        except (zipfile.BadZipFile, EOFError, MemoryError, OSError, RuntimeError) as error:
            raise ValueError(error) from None


def save_npz(saved: SavedModel, path: files.PathLike) -> None:
    files.write_atomic(os.fspath(path), to_npz(saved))


def is_npz(content: bytes) -> bool:
    return content.startswith(b"PK\x03\x04")


def holds_model(stream: IO[bytes]) -> bool:
    """Returns whether an `.npz` file holds a saved model, rather than other arrays."""
    try:
        with zipfile.ZipFile(stream) as archive:
            return f"{_HEADER}.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def read_model_file(path: files.PathLike) -> bytes:
    """Returns the content of a model file, or of the model in a run's folder."""
    path = os.fspath(path)
    if files.exists(in_run := files.join(path, FILE_IN_RUN)):
        path = in_run
    try:
        with files.open_read(path) as stream:
            return stream.read()
    except IsADirectoryError:
        raise InputError(
            f"The folder {path} holds no {FILE_IN_RUN}. Give a model file, or a trained run."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror or error}.") from None


def _read_archive(archive: zipfile.ZipFile, path: str) -> SavedModel:
    def read(name: str) -> Array:
        if archive.getinfo(f"{name}.npy").compress_type != zipfile.ZIP_STORED:
            raise ValueError("its arrays are compressed, which those of a saved model are not")
        # Reading the whole entry checks its CRC before anything is parsed.
        array: Array = np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
        return array

    if f"{_HEADER}.npy" not in archive.namelist():
        raise InputError(f"{path} holds arrays but no model. Make one with `beamfed export`.")
    header = json.loads(read(_HEADER).tobytes())
    check_format_version(path, header["format_version"], FORMAT_VERSION)
    function = serialization.decode_function(graph_pb2.Function.FromString(read(_GRAPH).tobytes()))
    weights = {name: read(name) for name in header["weights"]}
    inputs, outputs = tuple(header["inputs"]), tuple(header["outputs"])
    if (len(weights) + len(inputs), len(outputs)) != (
        len(function.parameters),
        len(function.results),
    ):
        raise ValueError("its names do not fit its graph")
    for (name, weight), expected in zip(weights.items(), function.parameter_types, strict=False):
        if not is_assignable(expected, found := TensorType(weight.dtype, weight.shape)):
            raise ValueError(f"the weight '{name}' is {found}, and its graph takes {expected}")
    return SavedModel(function, weights, inputs, outputs, header["metadata"])
