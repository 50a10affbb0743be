"""Turns a `torch.nn.Module` into a model, and trained weights back into its `state_dict`.

The module is traced into the op graph on the driver, so workers need no PyTorch.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from beamfed.errors import InputError
from beamfed.graph.net import Model
from beamfed.interop.imported import ImportedModel
from beamfed.interop.torch.program import TIED
from beamfed.records.tensors import Array


def from_torch(module: Any, input_shape: Sequence[int] | None = None) -> Model:
    """Returns a model that starts from a PyTorch module's weights, under their `state_dict` names.

    If array columns are named like the parameters of `forward`, they are passed as they are.
    Otherwise `forward` gets the features as one tensor. It must return logits, or a result that has
    `.logits`. Parameters with `requires_grad=False` are frozen.

    Args:
      module: A `torch.nn.Module`. It is copied, and never changed.
      input_shape: The shape of one example as `forward` wants it, such as (1, 28, 28). By default
        it is the first of these on which the module runs: the data's own shape, that shape with a
        channel axis in front, channels first, flat, and a square image.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(module, torch.nn.Module):
        raise InputError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}.")
    from beamfed.interop.torch.model import ModuleAsModel  # it imports PyTorch

    model = ModuleAsModel(module, input_shape)
    return ImportedModel(model, choose_columns=model.choose_columns)


def to_state_dict(weights: Mapping[str, Array]) -> dict[str, Any]:
    """Converts the weights of a run of `from_torch(module)` for `module.load_state_dict`."""
    try:
        import torch
    except ImportError:
        raise InputError(
            "to_state_dict needs PyTorch. Install it with: pip install torch"
        ) from None

    tensors = {n: torch.from_numpy(np.array(w)) for n, w in weights.items()}
    for marker in [name for name in tensors if name.startswith(TIED)]:
        other, _, first = marker.removeprefix(TIED).partition("=")
        tensors[other] = tensors[first]
        del tensors[marker]
    return tensors
