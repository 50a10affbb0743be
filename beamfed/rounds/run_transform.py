"""A run's rounds as one Beam transform, with their commits and the run's end."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import apache_beam as beam

from beamfed.rounds.course import course_of
from beamfed.rounds.stages import Stage, Ticket
from beamfed.rounds.tally import Tally
from beamfed.rounds.threads import single_threaded_blas
from beamfed.rounds.transforms import COUNTERS, Aggregate
from beamfed.runners.host import allow_long_pipeline

_LABELS = ("Next", "Evaluate", "Validate")


class Rounds(beam.PTransform):
    """Runs consecutive rounds, from the first one's ticket to the ticket after the last.

    There is one round for each entry of `evaluated`, and each is committed before the next begins.
    Everything else comes with the ticket, so the pipeline can be built before the run is planned.
    """

    def __init__(
        self,
        evaluated: Sequence[bool],
        distributed: bool,
        about: Mapping[str, Any] | None = None,
        validates: bool = False,
    ) -> None:
        super().__init__()
        self._evaluations = 2 if validates else 1  # the stages that an evaluated round adds
        self._evaluated, self._distributed, self._about = evaluated, distributed, about or {}

    def display_data(self) -> dict[str, Any]:
        return {**self._about, "rounds_in_job": len(self._evaluated)}

    def expand(self, tickets: Any) -> Any:
        allow_long_pipeline(len(self._evaluated) + self._evaluations * sum(self._evaluated))
        for offset, is_evaluated in enumerate(self._evaluated):
            prefix = f"Round+{offset}/" if len(self._evaluated) > 1 else ""
            tickets |= f"{prefix}Enter" >> beam.Map(_enter)
            for index in range(1 + self._evaluations * is_evaluated):
                label = prefix + _LABELS[index]
                stage_of = functools.partial(_stage_of, index=index)
                tickets = (
                    tickets
                    | label >> Aggregate(stage_of, self._distributed)
                    | f"{label}OnServer" >> beam.Map(_on_server, index)
                )
            tickets |= f"{prefix}Commit" >> beam.Map(_commit)
        return tickets | "Finish" >> beam.Map(_finish)


def _stage_of(ticket: Ticket, index: int) -> Stage | None:
    stages = course_of(ticket).stages
    return stages[index] if index < len(stages) and not ticket.is_committed else None


def _enter(ticket: Ticket) -> Ticket:
    course = course_of(ticket)
    with course.permit.working(f"Round {ticket.round}"):
        return course.enter(ticket)


def _on_server(tally: Tally, index: int) -> Ticket:
    ticket: Ticket = tally.ticket
    if (stage := _stage_of(ticket, index)) is None:
        return ticket
    with stage.working(ticket.round, ", at the server"), single_threaded_blas():
        try:
            return stage.finish(ticket, tally)
        except (FileNotFoundError, RuntimeError):
            # The runner has repeated a step of an old round, whose states are pruned by now.
            if course_of(ticket).read_commit(ticket.round):
                return dataclasses.replace(ticket, is_committed=True)
            raise


def _commit(ticket: Ticket) -> Ticket:
    course = course_of(ticket)
    if ticket.is_past_end:
        return ticket
    if not ticket.is_committed:
        with course.permit.working(f"Round {ticket.round}"):
            commit = course.commit(ticket)
        beam.metrics.Metrics.counter(COUNTERS, "rounds").inc()
        if not course.stages[0].is_private:
            dropped = ticket.metrics.get("train/dropped", 0)
            beam.metrics.Metrics.counter(COUNTERS, "dropped").inc(int(dropped))
        with course.permit.working():
            course.check(commit, course.directory.history)
    return Ticket(ticket.round + 1, ticket.course)


def _finish(ticket: Ticket) -> Ticket:
    course = course_of(ticket)
    with course.permit.working():
        if ticket.round > course.rounds:
            course.finish(course.rounds)
        elif course.stops_after(ticket.round - 1):
            course.finish(ticket.round - 1)
        elif course.permit.keeper != "driver":  # the job held fewer rounds than the run needs
            course.permit.end("stopped")
    return ticket
