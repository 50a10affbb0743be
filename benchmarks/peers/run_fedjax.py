"""FedJAX's own FedAvg, which compiles the clients' steps through `for_each_client`."""

import fedjax
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.peers.job import Job
from benchmarks.workloads import CLIENT_LR, initial_weights


def example_losses(
    weights: list[jax.Array], batch: dict[str, jax.Array], _: jax.Array
) -> jax.Array:
    x = batch["x"]
    for index in range(0, len(weights), 2):
        kernel, bias = weights[index : index + 2]
        if index > 0:
            x = jax.nn.relu(x)
        if kernel.ndim == 4:
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
            block = (1, 2, 2, 1)
            x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, block, block, "VALID") + bias
        else:
            x = x.reshape(len(x), -1) @ kernel + bias
    return fedjax.metrics.unreduced_cross_entropy_loss(batch["y"], x)


def train(job: Job) -> None:
    algorithm = fedjax.algorithms.fed_avg.federated_averaging(
        fedjax.grad(example_losses),
        client_optimizer=fedjax.optimizers.sgd(CLIENT_LR),
        server_optimizer=fedjax.optimizers.sgd(1.0),
        client_batch_hparams=fedjax.ShuffleRepeatBatchHParams(
            job.workload.batch_size, num_epochs=1, skip_shuffle=True
        ),
    )
    state = algorithm.init(jax.device_put(initial_weights(job.workload.model)))
    key = jax.random.PRNGKey(0)  # The models draw nothing, so one key serves every client.
    for round_number in range(1, job.rounds + 1):
        cohort = []
        for client in job.cohort(round_number):
            images, labels = job.examples(client)
            examples = {"x": images, "y": labels.astype(np.int32)}
            cohort.append((client, fedjax.ClientDataset(examples), key))
        state, _ = algorithm.apply(state, cohort)
        jax.block_until_ready(state.params)
        job.end_round()
    job.save_weights(state.params)


if __name__ == "__main__":
    train(Job.from_arguments())
