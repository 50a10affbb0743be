"""What Dataflow runs when the Flex Template is launched.

Dataflow passes this program the parameters in metadata.json, and its own flags for Beam. One of
those flags is --template_location, where Dataflow expects to find the job after this program exits.
"""

import argparse
import datetime
import shlex
import sys

from beamfed.cli.main import main
from beamfed.runners.switches import known_flags


def apply_command(words: list[str], today: datetime.date) -> list[str]:
    """Converts Dataflow's arguments into those of `beamfed apply`."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--job_file", required=True)
    parser.add_argument("--job_parameters", type=shlex.split, default=[])
    parser.add_argument("--today")
    parser.add_argument("--yesterday")
    given, others = parser.parse_known_args(words)
    # A scheduler sends the same request every night, so the date is filled in here.
    dates = {given.today: today, given.yesterday: today - datetime.timedelta(days=1)}
    settings = [f"{name}={date}" for name, date in dates.items() if name] + given.job_parameters
    sets = [f"--set={setting}" for setting in settings]
    # The service may pass flags that this version of Beam does not have.
    return ["apply", given.job_file, *sets, "--log=json", *known_flags(others)]


if __name__ == "__main__":
    sys.argv[1:] = apply_command(sys.argv[1:], datetime.datetime.now(datetime.UTC).date())
    main()
