"""The workloads: FedAvg in float32, one epoch a round, with no evaluation.

Every peer's environment imports this module, so it needs NumPy alone.
"""

import math
import shutil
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
    clients: int | None  # None keeps the data's own writers or speakers, who differ in size.
    cohort: int
    batch_size: int
    rounds: int
    clip: float | None = None

    @property
    def is_mnist(self) -> bool:
        """The other data is Shakespeare's plays."""
        return self.model in KERNELS


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("mlp", "mlp", clients=600, cohort=100, batch_size=20, rounds=8),
        Workload("cnn", "cnn", clients=600, cohort=10, batch_size=20, rounds=6),
        Workload("tiny", "linear", clients=6000, cohort=1000, batch_size=10, rounds=16),
        Workload("writers", "mlp", clients=None, cohort=100, batch_size=20, rounds=8),
        Workload("lstm", "lstm", clients=None, cohort=20, batch_size=20, rounds=6),
        Workload("clipped", "mlp", clients=600, cohort=100, batch_size=20, rounds=8, clip=1.0),
        Workload("large", "mlp", clients=100, cohort=16, batch_size=20, rounds=8),
    ]
}


def write_split(workload: Workload, data: Path, folder: Path) -> Path:
    """The workload's rows. For MNIST they are `image`, `label` and `client`, in order of client."""
    if not workload.is_mnist:
        return Path(shutil.copytree(data / "shakespeare", folder / workload.name))
    rng, out = np.random.default_rng(0), folder / f"{workload.name}.npz"
    with np.load(data / "mnist" / "train.npz") as rows:
        image, label = rows["image"], rows["label"]
        client = rows["writer"] if workload.clients is None else deal(label, workload.clients, rng)
    # Shuffled within each client, so that systems that do not shuffle learn as well as the rest.
    order = np.lexsort((rng.random(len(client)), client))
    np.savez(out, image=image[order], label=label[order], client=client[order])
    return out


def deal(label: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
    """Returns each example's client, when each client gets two shards of the sorted labels."""
    shards = np.argsort(label, kind="stable").reshape(2 * clients, -1)
    client = np.empty(len(label), np.int32)
    client[shards] = rng.permutation(2 * clients)[:, None] // 2
    return client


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
