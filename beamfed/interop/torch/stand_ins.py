"""Replacements for a few common PyTorch functions that `torch.export` cannot trace for any size."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

_BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)

# These custom ops are only traced, never run. Without them, PyTorch would unroll a recurrent layer
# for one length, and would spend most of an export on the shapes inside batch norm and hardswish.
torch.library.define(
    "beamfed::recurrent",
    "(str cell, Tensor x, Tensor[] start, Tensor[] weights, bool has_biases, int depth, "
    "float rate, bool training, bool bidirectional, bool batch_first) -> Tensor[]",
)
torch.library.define(
    "beamfed::whole_batch_norm",
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance, bool training, "
    "float momentum, float eps) -> Tensor[]",
)
torch.library.define("beamfed::whole_hardswish", "(Tensor x) -> Tensor")


def _recurrent_results(cell: str, x: Any, start: Sequence[Any], *settings: Any) -> list[Any]:
    *_, bidirectional, _ = settings
    every = x.new_empty((*x.shape[:2], start[0].shape[2] * (1 + bidirectional)))
    return [every, *(x.new_empty(part.shape) for part in start)]


def _batch_norm_results(x: Any, *_: Any) -> list[Any]:
    return [torch.empty_like(x), x.new_empty(x.shape[1]), x.new_empty(x.shape[1])]


torch.library.register_fake("beamfed::recurrent", _recurrent_results)
torch.library.register_fake("beamfed::whole_batch_norm", _batch_norm_results)
torch.library.register_fake("beamfed::whole_hardswish", lambda x: torch.empty_like(x))


def _recurrent(cell: str, x: Any, start: Any, *settings: Any) -> Any:
    start = [start] if isinstance(start, torch.Tensor) else list(start)
    return tuple(torch.ops.beamfed.recurrent(cell, x, start, *settings))


def _batch_norm(
    x: Any, mean: Any, variance: Any, weight: Any, bias: Any, training: bool, momentum: float,
    eps: float,
) -> Any:  # fmt: skip
    whole = torch.ops.beamfed.whole_batch_norm
    y, new_mean, new_variance = whole(x, weight, bias, mean, variance, training, momentum, eps)
    if training and mean is not None:
        mean.copy_(new_mean.detach())
        variance.copy_(new_variance.detach())
    return y


def _hardswish(x: Any, inplace: bool) -> Any:
    y = torch.ops.beamfed.whole_hardswish(x)
    return x.copy_(y) if inplace else y


_EQUIVALENTS: dict[Any, Any] = {
    torch.nn.functional.hardswish: _hardswish,
    torch.nn.functional.batch_norm: _batch_norm,
    **{
        getattr(torch, cell): functools.partial(_recurrent, cell)
        for cell in ("lstm", "gru", "rnn_relu", "rnn_tanh")
    },
}


class _Equivalents(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _EQUIVALENTS.get(function, function)(*args, **(kwargs or {}))


def _length(value: Any) -> Any:
    """Replaces `len`, which must return an int and so would fix the batch size."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """Replaces PyTorch's test, which reads the mask's values only to choose a faster kernel."""
    return bool(is_causal)


def _cumulative_batch_norm(layer: Any, x: Any) -> Any:
    """Replaces batch norm with `momentum=None`, which reads the batch count into Python."""
    running = layer.running_mean, layer.running_var
    before = [statistic.clone() for statistic in running]
    with mock.patch.object(layer, "momentum", 1.0):
        y = type(layer).forward(layer, x)
    for statistic, old in zip(running, before, strict=True):
        statistic.copy_(old + (statistic - old) / layer.num_batches_tracked)
    return y


class _Again(torch.nn.Module):
    """Calls a layer that is registered elsewhere in the module.

    It hides the layer's second name, because an export allows only one name for a buffer that
    changes.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.forward = layer.__call__


def _patches(root: Any) -> Iterator[Any]:
    usual = root.forward

    def forward(inputs: Any) -> Any:
        with _Equivalents():
            return usual(inputs)

    yield mock.patch.object(root, "forward", forward)
    transformer = torch.nn.modules.transformer
    yield mock.patch.object(transformer, "_detect_is_causal_mask", _is_said_to_be_causal)
    for home in {sys.modules.get(type(layer).__module__) for layer in root.modules()}:
        if home and not hasattr(home, "len"):
            yield mock.patch.object(home, "len", _length, create=True)
    seen = set()
    for parent in root.modules():
        for name, layer in parent._modules.items():
            if not (isinstance(layer, _BATCH_NORMS) and layer.training):
                continue
            if layer in seen:
                yield mock.patch.dict(parent._modules, {name: _Again(layer)})
            elif layer.track_running_stats and layer.momentum is None:
                own = functools.partial(_cumulative_batch_norm, layer)
                yield mock.patch.object(layer, "forward", own)
            seen.add(layer)


@contextlib.contextmanager
def traceable(root: Any) -> Iterator[None]:
    """Makes `root` use the replacements, within the context."""
    with contextlib.ExitStack() as stack:
        for patch in list(_patches(root)):
            stack.enter_context(patch)
        yield
