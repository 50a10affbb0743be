"""The accuracy figures of docs/training.md and docs/privacy.md. They do not depend on load.

    python -m benchmarks.accuracy MNIST [--seeds N] [--only 2nn|privacy]

MNIST is a folder with train.npz and test.npz, which hold `image`, `label` and `writer`.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import beamfed as bf

TARGET, PUBLISHED_ROUNDS = 0.97, 87  # McMahan et al. (2017): the 2NN on IID clients
EPSILONS = (1, 2, 4, 8)


def rounds_to_target(mnist: Path, seed: int, scratch: Path) -> int | None:
    data = bf.load(mnist / "train.npz", label="label", features="image", split_into=100, seed=seed)
    settings = {"cohort": 10, "eval_every": 1, "seed": seed, "out": scratch / f"2nn-{seed}"}
    test = bf.load(mnist / "test.npz", label="label")
    for rounds in (*range(40, PUBLISHED_ROUNDS, 10), PUBLISHED_ROUNDS):
        run = bf.train(bf.fedavg(bf.models.mlp()), data, test=test, rounds=rounds, **settings)
        for row in run.history:
            if row["test/accuracy"] >= TARGET:
                return row["round"]
    return None


def privacy_table(mnist: Path, seeds: range, scratch: Path) -> None:
    train, test = (
        bf.load(mnist / f"{name}.npz", client="writer", label="label").partition(scratch / name)
        for name in ("train", "test")
    )
    print("| Epsilon | Noise multiplier | Mean test accuracy | Range |\n|---|---|---|---|")
    for epsilon in (*EPSILONS, None):
        runs = [
            bf.train(
                bf.fedavg(bf.models.linear()),
                bf.load(train),
                test=bf.load(test),
                privacy=epsilon and bf.Privacy(epsilon=epsilon, reproducible=True),
                labels=range(10),
                rounds=50,
                cohort=100,
                eval_every=50,
                seed=seed,
                out=scratch / f"epsilon-{epsilon}-{seed}",
            )
            for seed in seeds
        ]
        noise = runs[0].summary()["privacy"]["noise_multiplier"] if epsilon else ""
        found = [run.history[-1]["test/accuracy"] for run in runs]
        print(
            f"| {epsilon or 'No privacy'} | {noise} | {statistics.mean(found):.3f} "
            f"| {min(found):.3f} to {max(found):.3f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mnist", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=["2nn", "privacy"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.only != "privacy":
            for seed in range(args.seeds):
                found = rounds_to_target(args.mnist, seed, Path(scratch))
                when = f"in round {found}" if found else f"not within {PUBLISHED_ROUNDS} rounds"
                print(f"2NN, seed {seed}: {TARGET:.0%} {when}", flush=True)
        if args.only != "2nn":
            privacy_table(args.mnist, range(args.seeds), Path(scratch))


if __name__ == "__main__":
    main()
