"""Rounds inside your own Beam pipeline: sensors fit one line, y = slope * x + intercept.

    python pipelines/round_in_pipeline.py readings.csv --out fit.json

Each line of the file is `sensor,x,y`, after a header. Beam's flags, such as --runner, pass through.
"""

import argparse
import json

import apache_beam as beam
import numpy as np
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import beamfed as bf

LINE = {"slope": np.float32, "intercept": np.float32}
READINGS = bf.SequenceType({"x": np.float32, "y": np.float32})


def squared_error(line, readings):
    batch = readings.stack()
    return ((line["slope"] * batch["x"] + line["intercept"] - batch["y"]) ** 2).mean()


@bf.federated_computation(bf.type_at_server(LINE), bf.type_at_clients(READINGS))
def step(line, data):
    each = bf.federated_map(bf.value_and_grad(squared_error), (bf.federated_broadcast(line), data))
    error, gradient = bf.federated_mean(each, weight=data.count())
    return line - 0.4 * gradient, error


def parse(text):
    sensor, x, y = text.split(",")
    return sensor, {"x": float(x), "y": float(y)}


def as_json(line):
    return json.dumps({name: float(value) for name, value in line.items()})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("readings", help="a CSV file, with x scaled to about [-1, 1]")
    parser.add_argument("--out", required=True, help="the JSON file to write")
    parser.add_argument("--rounds", type=int, default=10)
    args, beam_flags = parser.parse_known_args(argv)
    options = PipelineOptions(beam_flags)
    # Beam's default runner would first try to download Prism.
    runner = options.view_as(StandardOptions).runner or FnApiRunner()

    with beam.Pipeline(runner, options) as pipeline:
        clients = (
            pipeline
            | beam.io.ReadFromText(args.readings, skip_header_lines=1)
            | beam.Map(parse)
            | beam.GroupByKey()
        )
        line = {"slope": 0.0, "intercept": 0.0}
        for number in range(1, args.rounds + 1):
            results = clients | f"Round {number}" >> bf.RunRound(step, line, number=number)
            line = results | f"Line {number}" >> beam.Keys()
        line | beam.Map(as_json) | beam.io.WriteToText(args.out, shard_name_template="")


if __name__ == "__main__":
    main()
