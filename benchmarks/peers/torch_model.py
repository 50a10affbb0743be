"""The workloads' models in PyTorch, for pfl and Flower."""

import numpy as np
import torch
from torch.nn import functional

from benchmarks.workloads import initial_weights


class Network(torch.nn.Module):
    def __init__(self, model: str) -> None:
        super().__init__()
        # A plain list, since indexing a ParameterList costs as much as a small layer does.
        self.weights = [torch.nn.Parameter(to_torch(w)) for w in initial_weights(model)]
        for index, weight in enumerate(self.weights):
            self.register_parameter(f"weight{index}", weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for index in range(0, len(self.weights), 2):
            kernel, bias = self.weights[index : index + 2]
            if index > 0:
                x = functional.relu(x)
            if kernel.ndim == 4:
                # The permutations copy nothing: channels stay last in memory, as oneDNN prefers.
                x = functional.conv2d(x.permute(0, 3, 1, 2), kernel, bias, padding=2)
                x = functional.max_pool2d(x, 2).permute(0, 2, 3, 1)
            else:
                x = functional.linear(x.flatten(1), kernel, bias)
        return x

    def loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self(images), labels)

    def metrics(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
        """pfl requires this method, though no workload evaluates."""
        return {}

    def to_numpy(self) -> list[np.ndarray]:
        """The weights, laid out as `initial_weights` gives them."""
        arrays = [weight.detach().numpy() for weight in self.weights]
        return [array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T for array in arrays]


def to_torch(weight: np.ndarray) -> torch.Tensor:
    if weight.ndim == 4:
        kernel = torch.from_numpy(weight.transpose(3, 2, 0, 1))
        return torch.empty(kernel.shape, memory_format=torch.channels_last).copy_(kernel)
    return torch.from_numpy(weight.T.copy())
