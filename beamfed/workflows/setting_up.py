"""Chooses how a spec is set up: as a training run, or as a user's own process."""

import dataclasses

from beamfed.runs.directory import RunDirectory
from beamfed.workflows.planning import set_up_training
from beamfed.workflows.process import set_up_process
from beamfed.workflows.spec import ProcessSpec, RunSpec, TrainSpec
from beamfed.workflows.starting import GetStore, Setup


def set_up(spec: RunSpec, directory: RunDirectory, get_store: GetStore) -> Setup:
    """Works a spec out for its data. `get_store` builds or opens the stores that it needs."""
    if isinstance(spec, TrainSpec):
        return set_up_training(spec, directory, get_store)
    assert isinstance(spec, ProcessSpec)
    if hasattr(spec.process, "labelled"):  # A process with a model is an algorithm like any other.
        shared = {field.name: getattr(spec, field.name) for field in dataclasses.fields(RunSpec)}
        return set_up_training(TrainSpec(algorithm=spec.process, **shared), directory, get_store)
    return set_up_process(spec, directory, get_store)
