"""Trains a classifier with differential privacy for each client, and exports it.

    python pipelines/private_training.py train.npz --client writer --labels 0,1,2,3,4,5,6,7,8,9 \\
        --epsilon 4 --out runs/private

The data has a column called `label`. Beam's flags, such as --runner, pass through.
"""

import argparse

import beamfed as bf


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("--client", required=True, help="the column that identifies each person")
    parser.add_argument("--labels", default="", help="the classes; by default they are estimated")
    parser.add_argument("--epsilon", type=float, required=True)
    parser.add_argument("--out", required=True, help="the run's folder")
    parser.add_argument("--export", default="private.tflite", help="the file that may be shared")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--cohort", type=int, default=100)
    args, beam_flags = parser.parse_known_args(argv)

    run = bf.train(
        bf.fedavg(bf.models.linear(), aggregators=[bf.aggregators.adaptive_clip(start=0.5)]),
        bf.load(args.data, client=args.client, label="label"),
        privacy=bf.Privacy(epsilon=args.epsilon),
        labels=args.labels.split(",") if args.labels else (),
        rounds=args.rounds,
        cohort=args.cohort,
        out=args.out,
        beam_flags=beam_flags,
    )
    run.export(args.export)
    spent = run.summary()["privacy"]
    print(f"Wrote {args.export}, at epsilon {spent['epsilon']:.3f} and delta {spent['delta']:g}.")
    print(f"{args.out}/privacy.txt says what that covers.")


if __name__ == "__main__":
    main()
