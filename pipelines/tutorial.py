"""The experiment of TensorFlow Federated's tutorial "Custom Federated Algorithms, Part 2".

    python pipelines/tutorial.py train.npz test.npz

Ten clients each hold the first 1,000 MNIST images of one digit, and train a softmax regression
by federated averaging. The files hold `image` and `label`. Beam's flags pass through.
"""

import argparse
import tempfile

import numpy as np

import beamfed as bf

MODEL = {"weights": bf.TensorType(np.float32, [784, 10]), "bias": bf.TensorType(np.float32, [10])}
ROWS = bf.SequenceType({"image": bf.TensorType(np.uint8, [28, 28]), "label": np.int32})
SERVER_MODEL, CLIENT_ROWS = bf.type_at_server(MODEL), bf.type_at_clients(ROWS)


def batch_loss(model, batch):
    pixels = batch["image"].reshape(-1, 784).astype(np.float32) / 255
    logits = pixels @ model["weights"] + model["bias"]
    return bf.ops.softmax_cross_entropy(logits, batch["label"]).mean()


def local_train(model, rate, rows):
    def step(model, batch):
        gradient = bf.grad(batch_loss)(model, batch)
        return bf.map_structure(lambda w, g: w - rate * g, model, gradient)

    return rows.batch(100).reduce(model, step)


def local_loss(model, rows):
    return rows.batch(100).map(lambda batch: batch_loss(model, batch)).sum()


@bf.federated_computation(SERVER_MODEL, bf.type_at_server(np.float32), CLIENT_ROWS)
def train(model, rate, data):
    sent = bf.federated_broadcast(model), bf.federated_broadcast(rate)
    return bf.federated_mean(bf.federated_map(local_train, (*sent, data)))


@bf.federated_computation(SERVER_MODEL, CLIENT_ROWS)
def loss(model, data):
    return bf.federated_mean(bf.federated_map(local_loss, (bf.federated_broadcast(model), data)))


def a_client_for_each_digit(path):
    with np.load(path) as arrays:
        images, labels = arrays["image"], arrays["label"]
    rows = np.concatenate([np.flatnonzero(labels == digit)[:1000] for digit in range(10)])
    columns = {"image": images[rows], "label": labels[rows], "digit": labels[rows]}
    return bf.load(columns, client="digit")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument(
        "--stores",
        help="a folder for the data, which the workers can read  [default: a temporary one]",
    )
    args, beam_flags = parser.parse_known_args(argv)

    context = bf.BeamContext(beam_flags)
    with tempfile.TemporaryDirectory() as temporary, bf.context_stack().install(context):
        folder = args.stores or temporary
        train_data = a_client_for_each_digit(args.train).partition(f"{folder}/train")
        test_data = a_client_for_each_digit(args.test).partition(f"{folder}/test")
        model = {name: np.zeros(kind.shape, np.float32) for name, kind in MODEL.items()}
        for number in range(5):
            model = train(model, 0.1 * 0.9**number, train_data)
            print(f"round {number + 1}: loss {loss(model, train_data):.6f}")
        print(f"test clients: loss {loss(model, test_data):.6f}")


if __name__ == "__main__":
    main()
