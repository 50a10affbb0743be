"""A private copy of a module, and its programs for each kind of input."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from beamfed.backends import compile_function
from beamfed.errors import InputError
from beamfed.graph import tracing
from beamfed.graph.core import Value
from beamfed.graph.net import Net
from beamfed.graph.types import Dims, TensorType, format_shape
from beamfed.interop.torch.exporting import Logits, as_array, export, first_names
from beamfed.interop.torch.operators.random import DRAWS
from beamfed.interop.torch.program import SOURCE, Program
from beamfed.records.tensors import Array

_PROBE_LENGTH = 32  # the length that a random test input has along an axis of free length


@dataclass(frozen=True)
class Inputs:
    """The batch types that `forward` is called with, by keyword or, if none, by position."""

    keywords: tuple[str, ...]
    types: tuple[TensorType, ...]


class Snapshot:
    def __init__(self, module: Any, input_shape: Sequence[int] | None) -> None:
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            raise InputError(f"{SOURCE} has lazy layers. Call it once on a batch first.")
        try:
            self._module = copy.deepcopy(module).cpu().float()
        except Exception as error:  # a module may hold anything
            raise InputError(f"{SOURCE} cannot be copied: {_first_line(error)}") from error
        self._input_shape = input_shape
        # In a module that trains, a layer that was put in eval mode is meant to stay there.
        self._trains = [layer.training or not module.training for layer in self._module.modules()]
        tensors, first = self._module.state_dict(keep_vars=True), first_names(self._module)
        self.first_names = {name: first[id(tensor)] for name, tensor in tensors.items()}
        self.weights = {name: as_array(tensors[name]) for name in self.first_names.values()}
        self.trainable = {name for name in self.weights if tensors[name].requires_grad}
        self._arranged: dict[Inputs, Inputs] = {}
        self._programs: dict[tuple[Inputs, bool], Program] = {}

    def arranged(self, given: Inputs) -> Inputs:
        """Returns the inputs, with the first one in the first shape that the module runs on."""
        if given not in self._arranged:
            self._arranged[given] = self._first_that_runs(given)
        return self._arranged[given]

    def runs_on(self, given: Inputs) -> bool:
        try:
            self.arranged(given)
        except InputError:
            return False
        return True

    def program(self, inputs: Inputs, training: bool) -> Program:
        if (inputs, training) not in self._programs:
            free = [[axis for axis, d in enumerate(t.dims) if d is None] for t in inputs.types]
            examples = list(map(torch.from_numpy, _probes(inputs, 2)))
            program = export(self._root(inputs, training), examples, free)
            if not training:
                self._compare(program, inputs)
            self._programs[inputs, training] = program
        return self._programs[inputs, training]

    def _root(self, inputs: Inputs, training: bool) -> Logits:
        for layer, trains in zip(self._module.modules(), self._trains, strict=True):
            layer.training = training and trains
        return Logits(self._module, inputs.keywords)

    def _first_that_runs(self, given: Inputs) -> Inputs:
        first, *others = given.types
        shapes = _arrangements(first.dims[1:])
        failures = []
        for shape in shapes if self._input_shape is None else [tuple(self._input_shape)]:
            inputs = Inputs(given.keywords, (TensorType(first.dtype, (None, *shape)), *others))
            try:
                self._in_pytorch(inputs, _probes(inputs, 2))
            except InputError:
                raise
            except Exception as error:
                failures.append(f"\n  As {format_shape(shape)}: {_first_line(error)}")
            else:
                return inputs
        what = f"these {first.dtype} examples"
        what += f" of {', '.join(given.keywords)}" if given.keywords else ""
        raise InputError(
            f"{SOURCE} does not run on {what}. Give the shape that it wants for one as "
            f"input_shape, or choose other features.{''.join(failures)}"
        )

    def _in_pytorch(self, inputs: Inputs, arrays: Sequence[Array]) -> Array:
        root = self._root(inputs, training=False)
        # The buffers are copies, since `forward` may change them.
        buffers = {name: buffer.clone() for name, buffer in root.named_buffers()}
        # Any function mode makes nn.Transformer skip its fast path, which gives different values at
        # padded steps.
        with torch.no_grad(), torch.random.fork_rng([]), torch.overrides.BaseTorchFunctionMode():
            y = torch.func.functional_call(root, buffers, (list(map(torch.tensor, arrays)),))
        if y.shape[:1] != (count := len(arrays[0]),):
            raise ValueError(f"it returns the shape {list(y.shape)} for {count} examples")
        return as_array(y.float())

    def _compare(self, program: Program, inputs: Inputs) -> None:
        """Raises an error if the program and PyTorch disagree on a random batch.

        The batch has another size than the one that was traced.
        """
        arrays = _probes(inputs, 3)
        expected = self._in_pytorch(inputs, arrays)

        def predict(weights: Mapping[str, Value], *batch: Value) -> Value:
            return program.run(Net({}, 0), weights, batch)

        traced = tracing.trace(predict, tracing.type_of(self.weights), *inputs.types)
        (found,) = compile_function(traced.function)(*self.weights.values(), *arrays)
        is_random = any(node.op.partition(".")[0] in DRAWS for node in program.nodes)
        tolerance = 1e-3 * np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
        if found.shape != expected.shape or not (
            is_random or np.allclose(found, expected, 0, tolerance, equal_nan=True)
        ):
            raise InputError(
                f"{SOURCE} gives other results once it is traced. The usual cause is a forward "
                "that changes the module, or that draws numbers outside PyTorch. Rewrite that part."
            )


def _probes(inputs: Inputs, count: int) -> list[Array]:
    """Returns a random batch of `count` examples for each input.

    Integers are 0 or 1, because every embedding has those rows and a mask takes those values.
    """
    rng, found = np.random.default_rng(0), []
    for kind in inputs.types:
        values = 2 * rng.random((count, *(d or _PROBE_LENGTH for d in kind.dims[1:])))
        values.reshape(count, -1)[:, 0] = 1  # so that no mask hides a whole row
        found.append(values.astype(kind.dtype))
    return found


def _arrangements(shape: tuple[Any, ...]) -> list[Dims]:
    options = [shape, (1, *shape)]
    if None not in shape:
        count = math.prod(shape)
        side = math.isqrt(count)
        options += [(shape[2], *shape[:2])] if len(shape) == 3 else []
        options += [(count,), (1, side, side)] if side * side == count else [(count,)]
    return list(dict.fromkeys(options))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
