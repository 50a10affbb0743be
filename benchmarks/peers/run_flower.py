"""Flower's simulation on Ray, with one single-threaded worker for each core.

There is one node for each place in the cohort, and it plays a new client each round. That is
quicker than a node for each client, since the simulation polls every node.
"""

from flwr.app import ArrayRecord, Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from benchmarks.peers.flower_client import train_client
from benchmarks.peers.job import Job, cores
from benchmarks.peers.torch_model import Network


def train(job: Job) -> None:
    client_app, server_app = ClientApp(), ServerApp()
    cohort = job.workload.cohort

    @client_app.train()
    def work(message: Message, context: Context) -> Message:
        return train_client(job, message, context)

    class CheckedFedAvg(FedAvg):
        def aggregate_train(self, server_round, replies):
            replies = list(replies)
            # Flower carries on without failed clients, which would pass for speed.
            if sum(reply.has_content() for reply in replies) != cohort:
                raise RuntimeError(f"Some clients failed in round {server_round}.")
            result = super().aggregate_train(server_round, replies)
            job.end_round()
            return result

    @server_app.main()
    def serve(grid: Grid, _: Context) -> None:
        network = Network(job.workload.model)
        strategy = CheckedFedAvg(
            fraction_evaluate=0.0, min_train_nodes=cohort, min_available_nodes=cohort
        )
        result = strategy.start(grid, ArrayRecord(network.state_dict()), num_rounds=job.rounds)
        network.load_state_dict(result.arrays.to_torch_state_dict())
        job.save_weights(network.to_numpy())

    backend_config = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
        "init_args": {"num_cpus": cores(), "log_to_driver": False},
    }
    run_simulation(server_app, client_app, num_supernodes=cohort, backend_config=backend_config)


if __name__ == "__main__":
    train(Job.from_arguments())
