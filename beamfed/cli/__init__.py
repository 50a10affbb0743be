"""The `beamfed` command: parsing and printing around the public API."""

# Each name is a module here that defines `command`. A command imports the library only when it
# runs, so that `--help` is quick.
COMMANDS = (
    "train",
    "compare",
    "partition",
    "forget",
    "evaluate",
    "predict",
    "analyze",
    "budget",
    "run",
    "export",
    "apply",
    "inspect",
    "report",
    "status",
    "wait",
    "cancel",
)
