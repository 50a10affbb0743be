"""Partitioning at scale, and the cost of a round as the population grows.

    python benchmarks/partition.py [--clients 1000000] [--format csv|parquet] [--folder DIR]

Each client has ten rows, spread over the whole file, which is the hardest order to group. Every
figure is of the real command in a process of its own, and every store is checked against the
formula that made its rows.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import measure
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from beamfed.data.store import Store

ROWS_IN_A_CLIENT = 10
ROWS_IN_A_BLOCK = 500_000
CITIES = np.array(["Lagos", "Lima", "Oslo", "Pune", "Rome", "Seoul", "Tunis"], object)
BEAMFED = [sys.executable, "-m", "beamfed"]


def values_of(rows):
    """The columns of the rows with these numbers."""
    mixed = rows * 2_654_435_761 % 2**32
    return {
        "visit": rows,
        "age": 18 + mixed % 70,
        "amount": mixed % 100_003 / 100,
        "minutes": mixed % 6007 / 10,
        "city": CITIES[mixed % len(CITIES)],
        "bought": (mixed % 100_003 > 60_000).astype(np.int64),
    }


def write_table(path, rows, clients):
    def block(start):
        numbers = np.arange(start, min(start + ROWS_IN_A_BLOCK, rows))
        return pa.table(
            {"user": [f"u{n}" for n in (numbers % clients).tolist()]} | values_of(numbers)
        )

    writer = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
    with writer(path, block(0).schema) as file:
        for start in range(0, rows, ROWS_IN_A_BLOCK):
            file.write_table(block(start))


def check(store, rows, clients):
    """Every client has exactly its own rows, in order."""
    assert (store.clients, store.examples) == (clients, rows)
    seen = set()
    for start in range(0, clients, 50_000):
        found = store.read(range(start, min(start + 50_000, clients)))
        seen.update(found.ids)
        firsts = np.array([int(client[1:]) for client in found.ids])
        numbers = (firsts[:, None] + np.arange(rows // clients) * clients).reshape(-1)
        for name, expected in values_of(numbers).items():
            assert np.array_equal(found.columns[name], expected), name
    assert len(seen) == clients


def partition(folder, suffix, rows, clients):
    """Returns the store and the seconds that it took."""
    source, out = folder / f"rows.{suffix}", folder / f"store-{rows}-{clients}"
    write_table(source, rows, clients)
    flags = ["--client", "user", "--label", "bought", "--out", out]
    measured = measure.run([*BEAMFED, "partition", source, *flags])
    seconds = time.time() - measured.started
    check(Store(out), rows, clients)
    print(
        f"{rows:>11,} rows {clients:>10,} clients {source.stat().st_size / 1e6:5.0f} MB of "
        f"{suffix}: {seconds:5.1f} s, peak {(measured.peak_bytes or 0) / 1e6:,.0f} MB"
    )
    return out, seconds


def round_seconds(store, run, cohort):
    # A run keeps a small store in memory once it has read a quarter of it. Twenty rounds read only
    # a fifth of the middle store, so it is read from disk throughout, as the largest one is.
    flags = ["--model", "linear", "--rounds", "20", "--cohort", str(cohort), "--eval-every", "20"]
    output = measure.run([*BEAMFED, "train", store, *flags, "--out", run, "--json"]).output
    return statistics.median(entry["seconds"] for entry in json.loads(output)["history"][1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=1_000_000)
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    parser.add_argument("--folder", help="for temporary files: 2 GB at the default size")
    parser.add_argument("--no-rounds", action="store_true", help="only partition")
    options = parser.parse_args()
    print(measure.processor())
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder, most = Path(name), options.clients
        (small, _), (middle, tenth), (large, whole) = (
            partition(folder, options.format, clients * ROWS_IN_A_CLIENT, clients)
            for clients in (most // 100, most // 10, most)
        )
        print(f"Ten times the rows took {whole / tenth:.1f} times as long.")
        partition(folder, options.format, most, 1)
        if options.no_rounds:
            return
        cohort = max(1, most // 1000)
        # In turns, so that a busy moment of the machine falls on both.
        stores = small, middle, large
        turns = [
            [round_seconds(store, f"{store}-run-{turn}", cohort) for store in stores]
            for turn in range(3)
        ]
        in_memory, few, many = np.median(turns, axis=0)
        print(
            f"A round of {cohort:,} clients: {few:.4f} s among {most // 10:,}, {many:.4f} s among "
            f"{most:,}, which is {many / few:.2f} times as long. Among {most // 100:,}, who are "
            f"kept in memory, it takes {in_memory:.4f} s."
        )


if __name__ == "__main__":
    main()
