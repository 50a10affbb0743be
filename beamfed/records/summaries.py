"""Builds the events that hold a scalar, a histogram or text, and reads scalars back."""

import time

import numpy as np
from numpy.typing import ArrayLike

from beamfed.protos.event_pb2 import Event, Histogram, Summary, SummaryMetadata
from beamfed.records.tensors import decode_tensor, encode_tensor


def scalar(tag: str, value: float, step: int) -> Event:
    """Returns an event that TensorBoard plots as one point of the series `tag`, at `step`."""
    return _event(step, Summary.Value(tag=tag, simple_value=float(value)))


def histogram(tag: str, values: ArrayLike, step: int, bins: int = 30) -> Event:
    """Returns an event with a histogram of the finite values, in up to `bins` equal buckets.

    Any other values are counted in the scalar `<tag>/non_finite`.
    """
    numbers = np.asarray(values, np.float64).ravel()
    finite = numbers[np.isfinite(numbers)]
    message = Histogram(num=finite.size, bucket_limit=[0.0], bucket=[0.0])
    if finite.size:
        low, high = finite.min(), finite.max()
        share = np.linspace(0, 1, bins + 1)[1:]
        limits = np.unique(np.clip(low * (1 - share) + high * share, low, high))
        with np.errstate(over="ignore"):
            message = Histogram(
                min=low,
                max=high,
                num=finite.size,
                sum=finite.sum(),
                sum_squares=np.square(finite).sum(),
                bucket_limit=limits.tolist(),
                bucket=np.bincount(np.searchsorted(limits, finite), minlength=len(limits)).tolist(),
            )
    event = _event(step, Summary.Value(tag=tag, histo=message))
    if finite.size < numbers.size:
        event.summary.value.add(tag=f"{tag}/non_finite", simple_value=numbers.size - finite.size)
    return event


def text(tag: str, value: ArrayLike, step: int) -> Event:
    """Returns an event with text.

    TensorBoard shows a string as Markdown, and a list or a list of lists as a table.
    """
    plugin = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    tensor = encode_tensor(np.vectorize(str, [object])(np.array(value, object)))
    return _event(step, Summary.Value(tag=tag, tensor=tensor, metadata=plugin))


def scalars_of(event: Event) -> dict[str, float]:
    """Returns an event's scalars by tag, whether they were written as simple values or tensors."""
    found = {}
    for value in event.summary.value:
        if value.HasField("simple_value"):
            found[value.tag] = value.simple_value
        elif value.HasField("tensor") and not (
            value.tensor.tensor_shape.dim or value.tensor.string_val
        ):
            found[value.tag] = float(decode_tensor(value.tensor))
    return found


def _event(step: int, value: Summary.Value) -> Event:
    return Event(wall_time=time.time(), step=step, summary=Summary(value=[value]))
