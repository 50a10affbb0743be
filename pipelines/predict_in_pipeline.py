"""A trained model inside your own Beam pipeline: it keeps the rows that the model is sure of.

    python pipelines/predict_in_pipeline.py runs/visits new.jsonl --out sure.jsonl

Each line of the file is a row, as a JSON object. Beam's flags, such as --runner, pass through.
"""

import argparse
import json

import apache_beam as beam
from apache_beam.ml.inference.base import RunInference
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import beamfed as bf


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a run that predicts classes, or its exported model")
    parser.add_argument("rows", help="a JSON Lines file, or a glob")
    parser.add_argument("--out", required=True, help="the JSON Lines file to write")
    parser.add_argument(
        "--at-least", type=float, default=0.8, help="the lowest probability to keep"
    )
    args, beam_flags = parser.parse_known_args(argv)
    options = PipelineOptions(beam_flags)
    # Beam's default runner would first try to download Prism.
    runner = options.view_as(StandardOptions).runner or FnApiRunner()

    with beam.Pipeline(runner, options) as pipeline:
        (
            pipeline
            | beam.io.ReadFromText(args.rows)
            | beam.Map(json.loads)
            | RunInference(bf.ModelHandler(args.model))
            | beam.Filter(lambda result: result.inference["probability"] >= args.at_least)
            | beam.Map(lambda result: json.dumps(result.example | result.inference))
            | beam.io.WriteToText(args.out, shard_name_template="")
        )


if __name__ == "__main__":
    main()
