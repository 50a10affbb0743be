"""The runner of a user's own pipeline."""

from typing import Any

from beamfed.runners.runner import Runner


class RunnerOf(Runner):
    """Describes a user's pipeline as a `Runner`. The user submits it, so no flag is refused."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__()
        self._given = pipeline.options.get_all_options(retain_unknown_options=False)
        self.name = type(pipeline.runner).__name__.lower().removesuffix("runner")
        self.name = self.name.removeprefix("bundlebased").removeprefix("test")
