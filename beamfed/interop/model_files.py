"""Reads and writes model files in each format, which the file's suffix selects.

The TFLite and ONNX packages are slow to import, so each is imported where it is used.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import os
from collections import Counter
from typing import IO, Any

from beamfed.errors import InputError, import_extra
from beamfed.graph.net import Model
from beamfed.interop import saved as npz
from beamfed.interop.batching import with_free_batch
from beamfed.interop.imported import ImportedModel
from beamfed.interop.onnx import file as onnx_file
from beamfed.interop.saved import SavedModel
from beamfed.interop.trainable import as_model
from beamfed.records import files, ownership

MODEL_SUFFIXES = (".tflite", ".onnx", ".npz")


def export_model(saved: SavedModel, path: files.PathLike) -> tuple[list[str], bool]:
    """Writes the model, and its metadata beside it as `<path>.json`.

    It returns the paths of the two files, and whether they already had this content.
    """
    path = os.fspath(path)
    check_exportable(path)
    match _suffix(path):
        case ".tflite":
            from beamfed.interop.tflite import writer

            content = writer.to_tflite(saved)
        case ".onnx":
            from beamfed.interop.onnx.exporting import to_onnx

            content = to_onnx(saved)
        case _:
            content = npz.to_npz(saved)
    metadata = json.dumps(saved.metadata, indent=2) + "\n"
    contents = {path: content, f"{path}.json": metadata.encode()}
    # A repeated export leaves the files alone, since a server may reload them when they change.
    if not (unchanged := all(itertools.starmap(_holds, contents.items()))):
        files.write_together(contents)
    return list(contents), unchanged


def _holds(path: str, content: bytes) -> bool:
    if not files.exists(path) or files.size(path) != len(content):
        return False
    with files.open_read(path) as stream:
        return stream.read() == content


def check_suffix(path: files.PathLike) -> None:
    if _suffix(os.fspath(path)) not in MODEL_SUFFIXES:
        raise InputError(
            f"The name {path} does not tell the format. End it in .tflite, .onnx or .npz."
        )


def check_exportable(path: files.PathLike) -> None:
    check_suffix(path)
    check_replaceable(os.fspath(path))
    ownership.check_file(f"{os.fspath(path)}.json", "a model's description", _is_our_metadata)


def check_replaceable(path: str) -> None:
    """Raises an error if the file exists and is not a model that beamfed wrote."""

    def is_ours(stream: IO[bytes]) -> bool:
        match _suffix(path):
            case ".tflite":
                from beamfed.interop.tflite import flatbuffer

                return flatbuffer.is_ours(stream.read())
            case ".onnx":
                return onnx_file.is_ours(path)
        return npz.holds_model(stream)

    ownership.check_file(path, "a model", is_ours)


def _is_our_metadata(stream: IO[bytes]) -> bool:
    with contextlib.suppress(RecursionError, ValueError):
        match json.load(stream):
            case {"features": {"format_version": _, "columns": _, "as_written": _}}:
                return True
            case dict(found):
                return not found  # a model with no features has an empty description
    return False


def import_model(path: files.PathLike) -> Model:
    """Reads a model file, and returns it as a `model(net, x)` that can be trained.

    The model starts from the file's weights and gives logits: a final softmax is dropped.

    Args:
      path: A `.tflite` or `.onnx` file with float weights and one output.
    """
    return dataclasses.replace(_trainable(os.fspath(path)), file=files.absolute(path))


def _trainable(path: str) -> ImportedModel:
    from beamfed.interop.tflite import reader

    if _suffix(path) == ".onnx":
        from beamfed.interop.onnx.importing import load_with_statistics

        saved, statistics = load_with_statistics(path)
        _refuse_if_it_standardizes(_metadata(path) or saved.metadata, path)
        return as_model(saved, path, frozen=statistics)
    _refuse_if_it_standardizes(_metadata(path), path)
    content = npz.read_model_file(path)
    if _is_npz(content, path):
        raise InputError(
            f"{path} is beamfed's own saved model, which is not imported. To train it further, "
            "go on from its run with `init_from=RUN`."
        )
    return as_model(reader.float_model(content, path), path)


def load_model(path: files.PathLike) -> SavedModel:
    """Reads a model file or a run's folder, and returns a model that is ready to predict.

    A quantized model is wrapped so that it takes and gives floats.
    """
    from beamfed.interop.tflite import reader

    path = os.fspath(path)
    if _suffix(path) == ".onnx":
        from beamfed.interop.onnx.importing import load_onnx

        saved = load_onnx(path)
    else:
        content = npz.read_model_file(path)
        if _is_npz(content, path):
            return npz.from_npz(content, path)
        saved = with_free_batch(reader.real_model(content, path))
    return dataclasses.replace(saved, metadata=_metadata(path) or saved.metadata)


def describe_model(path: files.PathLike) -> dict[str, Any]:
    """Returns a model file's format, size, inputs, outputs, weights and op counts, as JSON."""
    from beamfed.interop import describe

    path = os.fspath(path)
    content, metadata = npz.read_model_file(path), _metadata(path)
    if _suffix(path) == ".onnx":
        found = {"format": "onnx", **_describe_onnx(content, path)}
    elif _is_npz(content, path):
        found = {"format": "npz", **describe.saved_model(saved := npz.from_npz(content, path))}
        metadata = saved.metadata
    else:
        found = {"format": "tflite", **describe.tflite_model(content, path)}
    parameters = sum(math.prod(weight["shape"]) for weight in found["weights"])
    privacy = {name: x for name, x in metadata.items() if name in ("guarantee", "privacy")}
    return {**found, "parameters": parameters, "bytes": len(content), **privacy}


def _describe_onnx(content: bytes, path: str) -> dict[str, Any]:
    from beamfed.interop import describe
    from beamfed.interop.onnx.importing import load_onnx

    found = describe.saved_model(load_onnx(path))
    nodes = import_extra("onnx", "onnx").ModelProto.FromString(content).graph.node
    return {**found, "operators": dict(Counter(node.op_type for node in nodes))}


def _refuse_if_it_standardizes(metadata: dict[str, Any], path: str) -> None:
    """Raises an error if the model standardizes its own input.

    beamfed's export of a model that was trained on number columns does that.
    """
    match metadata:
        case {"features": {"columns": [*columns]}}:
            if any(isinstance(c, dict) and c.get("kind") == "number" for c in columns):
                raise InputError(
                    f"{path} standardizes its own input, and training would do so a second time. "
                    "Go on from the run that it came from, with `init_from=RUN`."
                )


def _is_npz(content: bytes, path: str) -> bool:
    return npz.is_npz(content) or _suffix(path) == ".npz"


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _metadata(path: str) -> dict[str, Any]:
    beside = f"{path}.json"
    if not files.exists(beside):
        return {}
    with files.open_read(beside) as stream:
        try:
            metadata = json.load(stream)
        except (RecursionError, ValueError):
            metadata = None
    if not isinstance(metadata, dict):
        raise InputError(f"{beside} is damaged: it is not a JSON object. Export the model again.")
    return metadata
