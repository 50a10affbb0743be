"""FedAvg as a plain NumPy loop on one thread: the arithmetic, with no framework around it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from threadpoolctl import threadpool_limits

from benchmarks.peers.job import Job
from benchmarks.workloads import CLIENT_LR, initial_weights

Weights = list[np.ndarray]


def to_patches(images: np.ndarray, size: int) -> np.ndarray:
    """One row for each pixel, holding the zero-padded window around it (im2col)."""
    margin = (size // 2, size // 2)
    padded = np.pad(images, [(0, 0), margin, margin, (0, 0)])
    windows = sliding_window_view(padded, (size, size), axis=(1, 2))
    return windows.transpose(0, 1, 2, 4, 5, 3).reshape(-1, size * size * images.shape[3])


def from_patches(patches: np.ndarray, shape: tuple[int, ...], size: int) -> np.ndarray:
    """The transpose of `to_patches`: adds each window back where it came from."""
    count, height, width, channels = shape
    windows = patches.reshape(count, height, width, size, size, channels)
    padded = np.zeros((count, height + size - 1, width + size - 1, channels), patches.dtype)
    for row, column in np.ndindex(size, size):
        padded[:, row : row + height, column : column + width] += windows[:, :, :, row, column]
    return padded[:, size // 2 : size // 2 + height, size // 2 : size // 2 + width]


def corners(images: np.ndarray) -> list[np.ndarray]:
    """Views of the four pixels of every 2x2 block."""
    return [images[:, row::2, column::2] for row, column in np.ndindex(2, 2)]


def pool(images: np.ndarray) -> np.ndarray:
    a, b, c, d = corners(images)
    return np.maximum(np.maximum(a, b), np.maximum(c, d))


def unpool(gradient: np.ndarray, images: np.ndarray) -> np.ndarray:
    """The gradient of `pool`. Ties are common on a blank background, and the first one wins."""
    largest, result = pool(images), np.empty_like(images)
    for corner, target in zip(corners(images), corners(result), strict=True):
        np.multiply(gradient, corner == largest, out=target)
        gradient = gradient - target
    return result


def forward(weights: Weights, x: np.ndarray) -> tuple[np.ndarray, list[tuple[np.ndarray, ...]]]:
    """Returns the logits, and each layer's input, that input as a matrix, and its product."""
    tape = []
    for kernel, bias in zip(weights[::2], weights[1::2], strict=True):
        if tape:
            x = np.maximum(x, 0)
        convolves = kernel.ndim == 4
        rows = to_patches(x, len(kernel)) if convolves else x.reshape(len(x), -1)
        y = rows @ kernel.reshape(-1, len(bias))
        y += bias
        if convolves:
            y = y.reshape(*x.shape[:3], -1)
        tape.append((x, rows, y))
        x = pool(y) if convolves else y
    return x, tape


def sgd_step(weights: Weights, images: np.ndarray, labels: np.ndarray) -> None:
    """One step down the mean cross-entropy, in place."""
    logits, tape = forward(weights, images)
    delta = np.exp(logits - logits.max(axis=1, keepdims=True))
    delta /= delta.sum(axis=1, keepdims=True)
    delta[np.arange(len(labels)), labels] -= 1
    delta *= CLIENT_LR / len(labels)  # Gradients are linear in it, so they come out as steps.
    for layer, (x, rows, y) in reversed(list(enumerate(tape))):
        kernel, bias = weights[2 * layer : 2 * layer + 2]
        convolves = kernel.ndim == 4
        step = unpool(delta, y).reshape(-1, len(bias)) if convolves else delta
        if layer > 0:
            delta = step @ kernel.reshape(-1, len(bias)).T
            if convolves:
                delta = from_patches(delta, x.shape, len(kernel))
            delta = delta.reshape(x.shape) * (x > 0)
        kernel -= (rows.T @ step).reshape(kernel.shape)
        bias -= step.sum(axis=0)


def accuracy(weights: Weights, images: np.ndarray, labels: np.ndarray) -> float:
    batches = np.array_split(images, -(-len(images) // 50))
    guesses = np.concatenate([forward(weights, batch)[0].argmax(axis=1) for batch in batches])
    return float(np.mean(guesses == labels))


def train(job: Job) -> None:
    server = initial_weights(job.workload.model)
    size = job.workload.batch_size
    for round_number in range(1, job.rounds + 1):
        totals, examples = [np.zeros_like(weight) for weight in server], 0
        for client in job.cohort(round_number):
            images, labels = job.examples(client)
            local = [weight.copy() for weight in server]
            for start in range(0, len(labels), size):
                sgd_step(local, images[start : start + size], labels[start : start + size])
            for total, weight in zip(totals, local, strict=True):
                weight *= len(labels)
                total += weight
            examples += len(labels)
        server = [total / examples for total in totals]
        job.end_round()
    job.save_weights(server)


if __name__ == "__main__":
    with threadpool_limits(1):
        train(Job.from_arguments())
