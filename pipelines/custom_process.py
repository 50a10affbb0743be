"""A custom algorithm: softmax regression on the built-in digits, by federated SGD.

    python pipelines/custom_process.py --out runs/fedsgd
    beamfed run pipelines/custom_process.py:fedsgd digits --rounds 30 --out runs/fedsgd

The two commands do the same. Beam's flags, such as --runner, pass through.
"""

import argparse

import numpy as np

import beamfed as bf


def loss(weights, rows):
    batch = rows.stack()
    logits = batch["image"].reshape(-1, 64) @ weights
    return bf.ops.softmax_cross_entropy(logits, batch["label"]).mean()


@bf.process(np.zeros((64, 10), np.float32))
def fedsgd(weights, data):
    each = bf.federated_map(bf.value_and_grad(loss), (bf.federated_broadcast(weights), data))
    mean_loss, gradient = bf.federated_mean(each, weight=data.count())
    return weights - 2.0 * gradient, {"loss": mean_loss}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", required=True, help="the run's folder")
    parser.add_argument("--rounds", type=int, default=30)
    args, beam_flags = parser.parse_known_args(argv)

    run = bf.run(fedsgd, bf.load("digits"), rounds=args.rounds, out=args.out, beam_flags=beam_flags)
    print(f"Loss {run.history[-1]['loss']:.4f} in round {run.round}.")


if __name__ == "__main__":
    main()
