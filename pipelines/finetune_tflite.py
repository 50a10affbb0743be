"""Fine-tunes a .tflite classifier on data that is split by writer, and exports it again.

    python pipelines/finetune_tflite.py conv_fc_mnist.tflite train.npz test.npz --out runs/tuned

The data files hold `image`, `label` and `writer`. Beam's flags, such as --runner, pass through.
"""

import argparse

import beamfed as bf


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a float .tflite or .onnx file")
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--out", required=True, help="the run's folder; tuned.tflite goes there")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--cohort", type=int, default=20)
    args, beam_flags = parser.parse_known_args(argv)

    # Plain averaging hardly moves a model that is already trained. Adam on the server does.
    algorithm = bf.fedavg(
        bf.import_model(args.model),
        client=bf.sgd(0.02),
        server=bf.adam(0.005, tau=1e-5),
        batch_size=20,
    )
    run = bf.train(
        algorithm,
        bf.load(args.train, client="writer", label="label"),
        test=bf.load(args.test, client="writer", label="label"),
        rounds=args.rounds,
        cohort=args.cohort,
        out=args.out,
        beam_flags=beam_flags,
    )
    written = run.export(f"{args.out}/tuned.tflite")
    print(f"Test accuracy {run.history[-1]['test/accuracy']:.4f}. Wrote {written[0]}")


if __name__ == "__main__":
    main()
