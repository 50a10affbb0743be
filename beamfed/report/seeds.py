"""Groups runs that differ only by their seed, which a report shows as one."""

import json
from collections.abc import Sequence

from beamfed.runs.stored import stored
from beamfed.workflows.run import Run


def by_seed(runs: Sequence[Run]) -> list[list[int]]:
    """Returns the runs' indexes, in groups that differ only by their seed.

    Two runs with the same seed never share a group, since they must differ in something else.
    """
    groups: list[tuple[str, dict[object, int]]] = []
    for at, run in enumerate(runs):
        key, seed = _apart_from_seed(run), run.settings.get("seed")
        group = next((seeds for k, seeds in groups if k == key and seed not in seeds), None)
        if group is None:
            groups.append((key, {seed: at}))
        else:
            group[seed] = at
    return [list(seeds.values()) for _, seeds in groups]


def _apart_from_seed(run: Run) -> str:
    manifest = stored(run).manifest
    settings, spec = {**manifest.settings, "seed": None}, manifest.spec or {}
    data = spec.get("data", {})
    if "settings" in data and (data["settings"]["split_into"] or manifest.facts.public):
        # The seed also dealt the rows to the clients, so the stores differ.
        settings["data"] = data["data"], {**data["settings"], "seed": None}
    # The settings have only the name of a user's model, so we add the spec, which has its module
    # too.
    return json.dumps([settings, spec.get("algorithm"), spec.get("process")], sort_keys=True)
