"""`Run`: a run's results, and what can be done with its model."""

from collections.abc import Sequence
from typing import Any, Self

from beamfed.records import files
from beamfed.runs import following
from beamfed.runs.stored import RunView
from beamfed.workflows.evaluation import evaluate
from beamfed.workflows.exporting import ExportSpec, export
from beamfed.workflows.kept_states import kept_state
from beamfed.workflows.model_file import write_model_of_stopped
from beamfed.workflows.prediction import predict
from beamfed.workflows.study_folder import refuse_study


class Run(RunView):
    """A run's results, and the things that can be done with its model.

    It shows the rounds that were committed when its rounds were first read. To see later rounds of
    a run that is still going, open it again.
    """

    def __init__(self, path: files.PathLike) -> None:
        refuse_study(path)
        super().__init__(path)

    def wait(self, *, beam_flags: Sequence[str] = ()) -> "Run":
        """Waits until the run has ended, and returns a new `Run` that has all its rounds.

        Raises `GateError` if drift stopped the run, and `JobError` if it ended unfinished for any
        other reason. `beam_flags` are needed only for credentials.
        """
        following.wait(self.path, beam_flags)
        return Run(self.path)

    def cancel(self, *, beam_flags: Sequence[str] = ()) -> bool:
        """Stops the run, so that no job can write to it.

        Returns whether the run's job is known to have ended too.
        """
        has_ended = following.cancel(self.path, beam_flags)
        write_model_of_stopped(self.path)
        return has_ended

    def at_round(self, round: int | str) -> Self:
        """Returns this run as it was after a round whose state it has kept, or after its `best`."""
        return kept_state(self, round)

    def export(
        self,
        path: files.PathLike,
        *,
        round: int | str | None = None,
        require: Sequence[str] | str = (),
        no_worse_than: files.PathLike | None = None,
        tolerance: float = ExportSpec.tolerance,
        test: Any = None,
        public_test: bool = False,
        epsilon: float | None = None,
        delta: float | None = None,
        budget: files.PathLike | None = None,
        beam_flags: Sequence[str] = (),
    ) -> list[str]:
        """Writes the model as `.tflite`, `.onnx` or `.npz`, by the suffix of `path`.

        `require` and `no_worse_than` form a gate: if the model fails it, nothing is written.

        Args:
          round: The number of a round whose state the run has kept, or `best`. By default the last.
          require: Conditions that must hold, such as `test/accuracy>=0.9`.
          no_worse_than: A run, or `latest:PATTERN`, whose model this one must match or beat. Both
            models are measured on the same data. With several labels this must hold for each, but
            with `epsilon` only the main metric is compared.
          tolerance: By how much the accuracy or the error may be worse than that run's.
          test: Data to measure on, in place of the data that the run was tested on.
          public_test: Declares that the test data is no secret. A private run needs this or
            `epsilon` to be judged by test metrics.
          epsilon: Makes the gate use private test metrics. `delta` and `budget` go with it, as in
            `evaluate`.

        Returns:
          The paths of the model's files.

        Raises:
          GateError: If the model fails the gate, or if there is a gate and the run is not finished.
        """
        spec = ExportSpec(
            file=path,
            round=round,
            require=require,
            no_worse_than=no_worse_than,
            tolerance=tolerance,
            test=test,
            public_test=public_test,
            epsilon=epsilon,
            delta=delta,
            budget=budget,
            beam_flags=beam_flags,
        )
        return export(self, spec).files

    def evaluate(
        self,
        data: Any,
        *,
        round: int | str | None = None,
        per_client: files.PathLike | None = None,
        shared: bool = False,
        finetune_epochs: int | None = None,
        finetune_lr: float | None = None,
        epsilon: float | None = None,
        delta: float | None = None,
        budget: files.PathLike | None = None,
        reproducible_noise: bool = False,
        threads: int | None = None,
        beam_flags: Sequence[str] = (),
    ) -> dict[str, Any]:
        """Returns the model's metrics on this data. The arguments are those of `bf.evaluate`."""
        return evaluate(
            self,
            data,
            round=round,
            per_client=per_client,
            shared=shared,
            finetune_epochs=finetune_epochs,
            finetune_lr=finetune_lr,
            epsilon=epsilon,
            delta=delta,
            budget=budget,
            reproducible_noise=reproducible_noise,
            threads=threads,
            beam_flags=beam_flags,
        )

    def predict(
        self,
        data: Any,
        out: files.PathLike | None = None,
        *,
        round: int | str | None = None,
        keep: Sequence[str] = (),
        probabilities: bool = False,
        beam_flags: Sequence[str] = (),
    ) -> Any:
        """Returns a prediction for each row, with the arguments and result of `bf.predict`."""
        return predict(
            self,
            data,
            out,
            round=round,
            keep=keep,
            probabilities=probabilities,
            beam_flags=beam_flags,
        )


def open_run(path: files.PathLike) -> Run:
    """Opens the run in the folder `path`, whether it has finished or not."""
    return Run(path)
