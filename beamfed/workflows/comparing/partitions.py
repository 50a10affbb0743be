"""A study's stores. There is one for each way of reading the data, so most studies have one."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, replace

from beamfed.data import origin
from beamfed.data.dataset import Dataset, build_store, load, order_for, source_of, store_of
from beamfed.data.holdout import hold_out_rows
from beamfed.data.settings import Settings
from beamfed.data.store import Store
from beamfed.errors import InputError
from beamfed.records import files
from beamfed.runners import Runner
from beamfed.workflows import spec_json
from beamfed.workflows.comparing.variants import Variant, digest, name_of


@dataclass(frozen=True)
class Partition:
    """One store, and the variants that read it."""

    name: str  # The varied settings that distinguish it, or empty if it is the only store.
    store: Store
    variants: Sequence[Variant]  # Their specs have the store as their data.


def partitioned(variants: Sequence[Variant], folder: str, runner: Runner) -> list[Partition]:
    """Groups the variants by how they read the data, and builds a store for each group."""
    groups: dict[str, list[Variant]] = {}
    for variant in variants:
        groups.setdefault(_key(variant.spec.data, folder), []).append(variant)
    telling = [
        name
        for name in variants[0].settings
        if len(_values(variants, name)) > 1
        and all(len(_values(group, name)) == 1 for group in groups.values())
    ]
    found = []
    for key, group in groups.items():
        data = group[0].spec.data
        store = build_store(data, files.join(folder, key), runner)
        if not hold_out_rows(store).test:
            raise InputError(
                "A study tests on a fifth of each client's rows, and no client has five. Name "
                "larger clients with `client`, or deal the rows with `split_into=N`."
            )
        data = data if store is store_of(data) else load(store)
        moved = [
            replace(v, spec=replace(v.spec, data=data), plain=replace(v.plain, data=data))
            for v in group
        ]
        name = name_of({name: group[0].settings[name] for name in telling})
        found.append(Partition(name or group[0].name if len(groups) > 1 else "", store, moved))
    return found


def _values(variants: Sequence[Variant], name: str) -> set[str]:
    return {repr(variant.settings[name]) for variant in variants}


def _key(data: Dataset, folder: str) -> str:
    settings = {field.name: getattr(data, field.name) for field in dataclasses.fields(Settings)}
    given = spec_json.encode({name: value for name, value in settings.items() if value})
    if source_of(data):
        return digest(given, spec_json.encode(data)["data"])
    order = order_for(data, folder, None, labelled=True)
    return digest(given, order and origin.stamp_of(order.parts))
