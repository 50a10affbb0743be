"""The workloads: FedAvg on MNIST in float32, one epoch a round, with no evaluation.

Every peer's environment imports this module, so it needs NumPy alone.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CLIENT_LR = 0.05

# Kernel shapes, layer by layer. A kernel of rank 4 is [height, width, in, out], for a convolution
# that keeps the image's size and is followed by 2x2 max pooling. ReLU comes between layers.
KERNELS: dict[str, list[tuple[int, ...]]] = {
    "linear": [(784, 10)],
    "mlp": [(784, 200), (200, 200), (200, 10)],
    "cnn": [(5, 5, 1, 32), (5, 5, 32, 64), (3136, 512), (512, 10)],
}


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    clients: int | None  # None keeps MNIST's own writers, who differ in size.
    cohort: int
    batch_size: int
    rounds: int


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("mlp", "mlp", clients=600, cohort=100, batch_size=20, rounds=8),
        Workload("cnn", "cnn", clients=600, cohort=10, batch_size=20, rounds=4),
        Workload("tiny", "linear", clients=6000, cohort=1000, batch_size=10, rounds=8),
        Workload("writers", "mlp", clients=None, cohort=100, batch_size=20, rounds=8),
    ]
}


def write_split(workload: Workload, mnist: Path, out: Path) -> float:
    """Writes `image`, `label` and `client` in order of client; returns examples a round.

    For clients of unequal size, the count is the mean over all possible cohorts.
    """
    rng = np.random.default_rng(0)
    with np.load(mnist) as data:
        image, label = data["image"], data["label"]
        client = data["writer"] if workload.clients is None else deal(label, workload.clients, rng)
    # Shuffled within each client, so that systems that do not shuffle learn as well as the rest.
    order = np.lexsort((rng.random(len(client)), client))
    np.savez(out, image=image[order], label=label[order], client=client[order])
    return workload.cohort * len(client) / len(np.unique(client))


def deal(label: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
    """Returns each example's client, when each client gets two shards of the sorted labels."""
    shards = np.argsort(label, kind="stable").reshape(2 * clients, -1)
    client = np.empty(len(label), np.int32)
    client[shards] = rng.permutation(2 * clients)[:, None] // 2
    return client


def multiply_adds(model: str) -> list[int]:
    """Each layer's multiply-adds for one example, in the forward pass."""
    counts, pixels = [], 28 * 28
    for shape in KERNELS[model]:
        if len(shape) == 4:
            counts.append(math.prod(shape) * pixels)
            pixels //= 4
        else:
            counts.append(math.prod(shape))
    return counts


def flops_an_example(model: str) -> int:
    """The matrix products of training: three a layer, less the gradient of the input."""
    counts = multiply_adds(model)
    return 2 * (3 * sum(counts) - counts[0])


def initial_weights(model: str) -> list[np.ndarray]:
    """Glorot-uniform kernels and zero biases, as [kernel, bias, kernel, bias, ...]."""
    rng = np.random.default_rng(0)
    weights = []
    for shape in KERNELS[model]:
        limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
        weights.append(rng.uniform(-limit, limit, shape).astype(np.float32))
        weights.append(np.zeros(shape[-1], np.float32))
    return weights


def to_floats(images: np.ndarray) -> np.ndarray:
    """uint8[n,28,28] as float32[n,28,28,1], from 0 to 1."""
    return np.multiply(images[..., None], np.float32(1 / 255), dtype=np.float32)
