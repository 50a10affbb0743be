"""Flower's client. Ray's workers import it once, and so keep the data and model between calls."""

import functools

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict

from benchmarks.peers.job import Job
from benchmarks.peers.torch_model import Network
from benchmarks.workloads import CLIENT_LR

cached_network = functools.cache(Network)


def train_client(job: Job, message: Message, context: Context) -> Message:
    cohort = job.cohort(message.content["config"]["server-round"])
    images, labels = map(
        torch.from_numpy, job.examples(cohort[context.node_config["partition-id"]])
    )
    network = cached_network(job.workload.model)
    optimizer = torch.optim.SGD(network.weights, lr=CLIENT_LR)
    job.start_first_round()  # Only now have Ray and this worker finished starting.
    network.load_state_dict(message.content["arrays"].to_torch_state_dict())
    size = job.workload.batch_size
    for batch in zip(images.split(size), labels.split(size), strict=True):
        optimizer.zero_grad()
        network.loss(*batch).backward()
        optimizer.step()
    reply = {
        "arrays": ArrayRecord(network.state_dict()),
        "metrics": MetricRecord({"num-examples": len(labels)}),
    }
    return Message(RecordDict(reply), reply_to=message)
