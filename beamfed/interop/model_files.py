"""Model files of every format, told apart by suffix."""

import dataclasses
import importlib
import json
import os
from collections import Counter
from typing import Any

from beamfed.errors import InputError
from beamfed.graph.net import Model
from beamfed.graph.types import Type, tensor_within
from beamfed.lite import saved as npz
from beamfed.lite.batching import with_free_batch
from beamfed.lite.saved import SavedModel
from beamfed.lite.trainable import as_model
from beamfed.records import files

SUFFIXES = (".tflite", ".onnx", ".npz")


def export_model(saved: SavedModel, path: files.PathLike) -> list[str]:
    """Writes the model, and its metadata beside it as `<path>.json`. Gives the files written."""
    path = os.fspath(path)
    match _suffix(path):
        case ".tflite":
            content = importlib.import_module("beamfed.lite.writer").to_tflite(saved)
        case ".onnx":
            content = importlib.import_module("beamfed.interop.onnx_export").to_onnx(saved)
        case ".npz":
            content = npz.to_npz(saved)
        case _:
            raise InputError(
                f"The name {path} does not tell the format. End it in .tflite, .onnx or .npz."
            )
    metadata = json.dumps(saved.metadata, indent=2) + "\n"
    files.write_atomic(path, content)
    files.write_atomic(f"{path}.json", metadata.encode())
    return [path, f"{path}.json"]


def import_model(path: files.PathLike) -> Model:
    """A float model's file as a trainable `model(net, x)`, which gives logits."""
    path = os.fspath(path)
    if _suffix(path) == ".onnx":
        model: Model = importlib.import_module("beamfed.interop.onnx_import").import_onnx(path)
        return model
    content = npz.read_model_file(path)
    if npz.is_npz(content):
        return as_model(npz.from_npz(content, path), path)
    return as_model(importlib.import_module("beamfed.lite.reader").float_model(content, path), path)


def load_model(path: files.PathLike) -> SavedModel:
    """A model file or a run's folder, ready to predict. A quantized one takes and gives floats."""
    path = os.fspath(path)
    saved: SavedModel
    if _suffix(path) == ".onnx":
        saved = importlib.import_module("beamfed.interop.onnx_import").load_onnx(path)
    else:
        content = npz.read_model_file(path)
        if npz.is_npz(content) or _suffix(path) == ".npz":
            return npz.from_npz(content, path)
        saved = importlib.import_module("beamfed.lite.reader").real_model(content, path)
    return dataclasses.replace(with_free_batch(saved), metadata=_metadata(path) or saved.metadata)


def describe_model(path: files.PathLike) -> dict[str, Any]:
    """Its format, inputs, outputs, operator counts, weights and size, as JSON."""
    path = os.fspath(path)
    content = npz.read_model_file(path)
    saved = load_model(path)
    return {
        "format": _suffix(path).lstrip("."),
        "bytes": len(content),
        "inputs": list(map(_describe, saved.inputs, saved.input_types)),
        "outputs": list(map(_describe, saved.outputs, saved.function.result_types)),
        "operators": dict(Counter(op.type for op in saved.function.walk())),
    }


def _describe(name: str, whole: Type) -> dict[str, Any]:
    tensor = tensor_within(whole)
    return {"name": name, "dtype": tensor.dtype.name, "shape": tensor.shape}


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
