"""The elements of the pipeline that builds a store. Each is a message to a step of an attempt.

A stage of the pipeline groups the messages by address, runs those that are for its own step, and
passes the rest on. So a step can send to any later step, and the pipeline needs no side inputs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from beamfed.data import origin
from beamfed.data.ingest import attempts, pieces, steps
from beamfed.data.ingest.attempts import Attempt
from beamfed.data.ingest.orders import Order
from beamfed.data.ingest.pieces import Piece
from beamfed.data.ingest.steps import Collected, Gathered, Work
from beamfed.data.rows import Divisible, Part
from beamfed.data.store import is_store
from beamfed.errors import InputError, JobError
from beamfed.runners.importing import import_beam

RELAYS = ("LastRelay", "FirstRelay")  # indexed by the number of relays that follow each
COUNTERS = "beamfed.partition"  # the namespace of Beam's counters
_PARTS_IN_A_TASK = 256
# An address is the step's name, the attempt's folder and id, and two numbers that tell the step's
# tasks apart.
Address = tuple[str, str, str, int, int]
Message = tuple[Address, Any]
T = TypeVar("T")


class Failure(NamedTuple):
    """An error in the input, sent on to the last step, which cleans up and then raises it."""

    place: tuple[int, int]  # of several failures, the one with the lowest place is reported
    text: str  # empty if the attempt failed because its files were removed


class _Sorting(NamedTuple):
    order_by: tuple[str, ...]


def to(step: str, attempt: Attempt, value: Any, number: int = 0, batch: int = 0) -> Message:
    return (step, attempt.folder, attempt.id, number, batch), value


def begin(order: Order | None, result: Any, staging: Attempt | None = None) -> Iterator[Message]:
    """Yields the first messages of a job that has no driver. The transform will emit `result`."""
    yield to("Done", Attempt("", ""), (order, result))
    if order is None:
        return
    if not is_store(order.folder):
        work = work_for(order, attempts.begin(order.folder, staging), len(RELAYS))
        yield from tasks(work, order.parts, divide=True)
    elif staging:
        attempts.end(staging)
    else:
        attempts.tidy(order.folder)


def work_for(order: Order, attempt: Attempt, relays: int) -> Work:
    stamp = origin.stamp_of(order.parts)
    return Work(attempt, order.request, stamp, order.public, len(order.parts), relays)


def tasks(work: Work, parts: Sequence[Part], divide: bool) -> Iterator[Message]:
    yield to("Decide", work.attempt, work)
    for first, some, is_divided in grouped(parts, divide):
        task = steps.Collect(work, first, some)
        yield to("Divide" if is_divided else "Collect", work.attempt, task, first)


def grouped(parts: Sequence[Part], divide: bool) -> Iterator[tuple[int, list[Part], bool]]:
    """Groups the parts into tasks. A large part that is to be divided gets a task of its own.

    Each task is the number of its first part, its parts, and whether to divide it.
    """
    divided = [
        divide and p.size > 2 * steps.CHUNK_BYTES and isinstance(p, Divisible) for p in parts
    ]
    first, size = 0, 0
    for end, part in enumerate(parts, 1):
        size += part.size
        is_full = size >= steps.CHUNK_BYTES or end - first == _PARTS_IN_A_TASK
        if is_full or end == len(parts) or divided[end]:
            yield first, list(parts[first:end]), divided[first]
            first, size = end, 0


def run(address: Address, values: list[Any]) -> list[Message]:
    """Runs the step that these messages are for."""
    name, attempt = address[0], Attempt(*address[1:3])
    if name == "Commit":
        _commit(attempt, values)
        return []
    if failures := _of_type(Failure, values):
        return [to("Commit", attempt, min(failures))]
    try:
        return list(_STEPS[name](attempt, values))
    except Exception as error:
        is_wrong_input = isinstance(error, InputError)
        if (attempt.has_driver or not is_wrong_input) and attempt.is_open():
            raise  # for the driver to clean up, or for the runner to try again
        failure = Failure(address[3:], str(error) if is_wrong_input else "")
        return [to("Decide" if name in ("Divide", "Collect") else "Commit", attempt, failure)]


def _divide(attempt: Attempt, given: list[Any]) -> Iterator[Message]:
    for task in steps.divide(given[0]):
        yield to("Collect", attempt, task, task.first, task.share)


def _collect(attempt: Attempt, given: list[Any]) -> Iterator[Message]:
    collected = steps.collect(given[0])
    left_out = sum(survey.skipped.total() for survey in collected.surveys)
    rows = left_out + sum(survey.rows for survey in collected.surveys)
    _count(rows_read=rows, rows_left_out=left_out, bytes_read=given[0].size)
    yield to("Decide", attempt, collected)


def _decide(attempt: Attempt, values: list[Any]) -> Iterator[Message]:
    work = _of_type(Work, values)[0]
    collected = {(task.first, task.share): task for task in _of_type(Collected, values)}
    decided = list(steps.decide(work, _in_order(collected)))
    yield to("Commit", attempt, sum(rows for task in decided for _, rows in task.chunk.blocks))
    for task in decided:
        yield to("Scatter", attempt, task, task.position)
    if work.request.order_by is not None:
        for shard in range(decided[0].shards):
            yield to("Gather", attempt, _Sorting(work.request.order_by), shard)


def _scatter(attempt: Attempt, given: list[Any]) -> Iterator[Message]:
    return _onward(attempt, steps.scatter(attempt, given[0]))


def _relay(attempt: Attempt, given: list[Any]) -> Iterator[Message]:
    return _onward(attempt, pieces.relay(attempt, given))


def _onward(attempt: Attempt, given: Iterable[Piece]) -> Iterator[Message]:
    for piece in given:
        yield to(("Gather", *RELAYS)[piece.route.relays], attempt, piece, *piece.address)


def _gather(attempt: Attempt, values: list[Any]) -> Iterator[Message]:
    if given := _of_type(Piece, values):
        order_by = next((sorting.order_by for sorting in _of_type(_Sorting, values)), None)
        gathered = steps.gather(attempt, given[0].run, given, order_by)
        shard = gathered.shard
        _count(clients=shard.clients, rows_written=shard.examples, bytes_written=shard.bytes)
        yield to("Commit", attempt, gathered)


def _commit(attempt: Attempt, values: list[Any]) -> None:
    failures = _of_type(Failure, values)
    gathered = _in_order({part.number: part for part in _of_type(Gathered, values)})
    if not failures and attempt.is_open():
        try:
            steps.commit(attempt, gathered, max(_of_type(int, values), default=0))
        except FileNotFoundError:
            if attempt.is_open():  # otherwise another attempt finished first, and removed the files
                raise
    attempts.end(attempt, (part.shard.name for part in gathered))
    if is_store(attempt.folder):
        return
    if failures and min(failures).text:
        raise InputError(min(failures).text)
    raise JobError(f"{attempt.folder} was deleted while its store was being built.")


def _count(**amounts: int) -> None:
    for name, amount in amounts.items():
        import_beam().metrics.Metrics.counter(COUNTERS, name).inc(amount)


def _of_type(kind: type[T], values: Iterable[object]) -> list[T]:
    return [value for value in values if isinstance(value, kind)]


def _in_order(numbered: dict[Any, T]) -> list[T]:
    return [numbered[number] for number in sorted(numbered)]


_STEPS: dict[str, Callable[[Attempt, list[Any]], Iterator[Message]]] = {
    "Divide": _divide,
    "Collect": _collect,
    "Decide": _decide,
    "Scatter": _scatter,
    **dict.fromkeys(reversed(RELAYS), _relay),
    "Gather": _gather,
}
STAGES = (*_STEPS, "Commit")
