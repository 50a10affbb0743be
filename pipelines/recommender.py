"""A recommender that learns an embedding of the items, so as to rank each user's next item first.

    python pipelines/recommender.py views.jsonl --items 200 --out runs/recommender

A row is like {"user": "ann", "history": [3, 17, 8], "next": 5}, with items numbered from 0.
"""

import argparse

import beamfed as bf


def model(net, history, history_mask):
    items = net.weight("items", (net.outputs, 16))
    mask = bf.ops.cast(history_mask, "float32")[..., None]
    taste = (bf.ops.embedding(items, history) * mask).sum(1) / bf.ops.maximum(mask.sum(1), 1)
    return taste @ items.T


def margins(scores, chosen):
    return scores - bf.ops.take_along_axis(scores, chosen[:, None])


algorithm = bf.fedavg(
    model,
    client=bf.sgd(3.0),
    server=bf.adam(0.1),
    loss=lambda scores, chosen: bf.ops.softplus(margins(scores, chosen)).mean(1),
    metrics={"hit_at_10": lambda scores, chosen: (margins(scores, chosen) > 0).sum(1) < 10},
)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("--items", type=int, required=True, help="the number of different items")
    parser.add_argument("--out", required=True, help="the run's folder")
    parser.add_argument("--rounds", type=int, default=50)
    args = parser.parse_args(argv)

    data = bf.load(args.data, client="user", label="next")
    run = bf.train(algorithm, data, labels=range(args.items), rounds=args.rounds, out=args.out)
    print(
        f"For new users, {run.history[-1]['test/hit_at_10']:.0%} of next items are in the top 10."
    )


if __name__ == "__main__":
    main()
