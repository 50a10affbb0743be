"""Builds a store in a Beam job of its own, which this process waits for."""

from beamfed.data.ingest import attempts, messages, orders, steps
from beamfed.data.ingest.orders import Order
from beamfed.data.ingest.sources import InMemory
from beamfed.data.store import is_store
from beamfed.runners import Runner, reporting
from beamfed.runners.importing import import_beam


def build(order: Order, runner: Runner) -> None:
    """Runs the pipeline and waits, unless another process finishes the store first."""
    import_beam()
    from beamfed.data.ingest.stages import BuildStore

    with attempts.driven(order.folder) as attempt:
        if is_store(order.folder):
            return
        is_large = sum(part.size for part in order.parts) > steps.CHUNK_BYTES
        divide = is_large and not runner.is_direct  # a single worker would gain nothing
        work = messages.work_for(order, attempt, len(messages.RELAYS) if is_large else 0)
        # Read here, since sending it would make the job large.
        if isinstance(order.parts[0], InMemory):
            collected = steps.collect(steps.Collect(work, 0, order.parts))
            first = [messages.to("Decide", attempt, value) for value in (work, collected)]
        else:
            first = list(messages.tasks(work, order.parts, divide))
        # A stage takes time even when it has nothing to do.
        idle = ["Done", *(() if is_large else messages.RELAYS), *(() if divide else ["Divide"])]
        transform = BuildStore(iter, reporting, orders.display_data(order), idle)
        runner.run(lambda start: start | transform, first, name=order.folder)
