"""TensorBoard event files."""

from beamfed.protos.event_pb2 import Event
from beamfed.records.events import EventsWriter, read_events
from beamfed.records.summaries import histogram, scalar, text

__all__ = ["Event", "EventsWriter", "histogram", "read_events", "scalar", "text"]

# The class is generated from protos/event.proto, so it has no docstring of its own.
Event.__doc__ = "One record of an event file: a protobuf message that mirrors TensorFlow's `Event`."
