"""pfl with PyTorch, as one single-threaded process for each core.

The workers are named in PFL_WORKER_ADDRESSES, as in pfl's guide to fast distributed simulations.
That spares pfl the start-up time and memory of a `torchrun` parent.
"""

import dataclasses
import os
import socket
import subprocess
import sys

from benchmarks.peers.job import Job, cores
from benchmarks.workloads import CLIENT_LR


def train(job: Job) -> None:
    # Importing pfl's PyTorch model joins the workers, so it must follow `start_other_workers`.
    import torch
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.hyperparam import NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    from benchmarks.peers.torch_model import Network

    leads = os.environ["PFL_WORKER_RANK"] == "0"

    class TrainOnly(FederatedAveraging):
        """pfl evaluates every client in round 1, whatever the evaluation frequency."""

        def get_next_central_contexts(self, *args):
            contexts, model, metrics = super().get_next_central_contexts(*args)
            if contexts:
                contexts = tuple(dataclasses.replace(c, do_evaluation=False) for c in contexts)
            return contexts, model, metrics

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            job.end_round()
            return False, Metrics()

    def dataset(client: int) -> Dataset:
        return Dataset([torch.from_numpy(array) for array in job.examples(client)])

    clients = (client for n in range(1, job.rounds + 1) for client in job.cohort(n))
    network = Network(job.workload.model)
    # Clients of equal size spare the mean its weighting step.
    steps = [WeightByDatapoints()] if job.workload.clients is None else []
    TrainOnly().run(
        NNAlgorithmParams(job.rounds, job.rounds, job.workload.cohort, val_cohort_size=None),
        SimulatedBackend(FederatedDataset(dataset, clients.__next__), None, steps),
        PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.weights, lr=1.0)),
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=CLIENT_LR,
            local_batch_size=job.workload.batch_size,
        ),
        callbacks=[Clock()] if leads else [],
        send_metrics_to_platform=False,
    )
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    if leads:
        job.save_weights(network.to_numpy())


def start_other_workers() -> list[subprocess.Popen[bytes]]:
    """Makes this process the first worker, and starts the rest as copies of it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(
        PFL_WORKER_RANK="0",
        # Only the first address is listened on. The others give the number of workers.
        PFL_WORKER_ADDRESSES=",".join([f"127.0.0.1:{port}"] * cores()),
        PFL_PYTORCH_DEVICE="cpu",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        OMP_NUM_THREADS="1",
    )
    return [
        subprocess.Popen(sys.orig_argv, env={**os.environ, "PFL_WORKER_RANK": str(rank)})
        for rank in range(1, cores())
    ]


if __name__ == "__main__":
    workers = [] if "PFL_WORKER_RANK" in os.environ else start_other_workers()
    train(Job.from_arguments())
    # Gloo's threads sometimes abort the interpreter while it shuts down, so skip that.
    os._exit(any(worker.wait() for worker in workers))
