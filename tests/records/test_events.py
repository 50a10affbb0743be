import gc
import os
import socket
import time

import numpy as np
import pytest
from tensorboard.backend.event_processing import event_accumulator, event_file_loader
from tensorboard.util import tensor_util

from beamfed import events
from beamfed.errors import InputError
from beamfed.events import Event, EventsWriter, read_events
from beamfed.records.summaries import scalars_of


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def stopped_clock(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1700000000.5)


def steps(path):
    return [event.step for event in read_events(path) if event.HasField("summary")]


def tensorboard_on(prefix, *written):
    with EventsWriter(prefix) as writer:
        for event in written:
            writer.write_event(event)
    everything = event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
    return event_accumulator.EventAccumulator(writer.filename, everything).Reload()


@pytest.mark.parametrize(
    "use", [EventsWriter.init, lambda w: w.filename, lambda w: w.write_event(Event(step=1))]
)
def test_the_file_is_made_on_first_use(prefix, use, stopped_clock):
    writer = EventsWriter(prefix)
    assert not os.listdir(prefix.parent)
    use(writer)
    assert os.listdir(prefix.parent) == [f"run.out.tfevents.1700000000.{socket.gethostname()}"]
    first = next(read_events(writer.filename))
    assert first == Event(wall_time=1700000000.5, file_version="brain.Event:2")


def test_init_keeps_an_open_file(prefix):
    writer = EventsWriter(prefix)
    name = writer.filename
    writer.init()
    assert [writer.filename] == [name] == [str(path) for path in prefix.parent.iterdir()]


def test_a_name_that_is_taken_gets_a_numeric_suffix(prefix, stopped_clock):
    first, second, third = (EventsWriter(prefix).filename for _ in range(3))
    assert (second, third) == (f"{first}.1", f"{first}.2")


@pytest.mark.parametrize("ending", ["flush", "close", "__exit__", "drop"])
def test_every_event_is_readable_after(prefix, ending):
    writer = EventsWriter(prefix)
    event = Event(wall_time=1234.0, step=34)
    event.summary.value.add(tag="foo", simple_value=3.25)
    for _ in range(2):
        writer.write_event(event)
    name = writer.filename
    if ending == "drop":
        gc.disable()
        del writer
        gc.enable()
    else:
        getattr(writer, ending)()
        assert writer.filename == name
    assert list(read_events(name))[1:] == [event, event]


def test_closing_with_no_events_leaves_a_valid_file(prefix):
    writer = EventsWriter(prefix)
    writer.close()
    writer.close()
    (path,) = prefix.parent.iterdir()
    assert [event.file_version for event in read_events(path)] == ["brain.Event:2"]


@pytest.mark.parametrize("ending", [EventsWriter.flush, EventsWriter.close])
def test_a_deleted_file_is_reported_and_init_starts_another(prefix, ending, stopped_clock):
    writer = EventsWriter(prefix)
    name = writer.filename
    os.remove(name)
    writer.write_event(events.scalar("lost", 1, 1))
    with pytest.raises(FileNotFoundError, match="init"):
        ending(writer)
    assert not os.listdir(prefix.parent)
    writer.init()
    writer.write_event(events.scalar("kept", 1, 2))
    writer.close()
    assert writer.filename == f"{name}.1"
    assert steps(prefix.parent) == [2]


def test_a_deleted_files_name_may_go_to_another_writer(prefix, stopped_clock):
    writer = EventsWriter(prefix)
    os.remove(writer.filename)
    assert EventsWriter(prefix).filename == writer.filename
    with pytest.raises(FileNotFoundError):
        writer.flush()


def test_a_relative_prefix_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with EventsWriter("logs/run") as writer:
        writer.write_event(events.scalar("loss", 1, 7))
        monkeypatch.chdir("logs")
    assert steps(tmp_path / "logs") == [7]


def test_wrong_use_is_refused(prefix):
    with pytest.raises(InputError, match="local path"):
        EventsWriter("gs://bucket/run")
    with pytest.raises(TypeError, match="Event, not dict"):
        EventsWriter(prefix).write_event({"step": 1})
    with pytest.raises(FileNotFoundError):
        steps(prefix)


def test_a_file_cut_short_gives_its_whole_events_and_then_an_error(prefix):
    with EventsWriter(prefix) as writer:
        for step in (1, 2):
            writer.write_event(events.scalar("loss", 1, step))
    os.truncate(writer.filename, os.path.getsize(writer.filename) - 3)
    found = read_events(writer.filename)
    assert [next(found).step, next(found).step] == [0, 1]
    with pytest.raises(InputError, match="ends inside the record"):
        next(found)


@pytest.mark.parametrize("kind", ["simple_values", "tensor_scalars"])
def test_read_events_agrees_with_tensorboards_loader(test_data, kind):
    (path,) = test_data.glob(f"tfevents/*.{kind}")
    expected = list(event_file_loader.LegacyEventFileLoader(str(path)).Load())
    found = list(read_events(path))
    assert [type(expected[0]).FromString(e.SerializeToString()) for e in found] == expected
    scalars = [
        (event.wall_time, event.step, value.tag, _number(value))
        for event in expected
        for value in event.summary.value
    ]
    assert scalars
    assert [
        (e.wall_time, e.step, *item) for e in found for item in scalars_of(e).items()
    ] == scalars


def _number(value):
    return (
        tensor_util.make_ndarray(value.tensor) if value.HasField("tensor") else value.simple_value
    )


def test_tensorboard_reads_scalars_and_text(prefix):
    board = tensorboard_on(
        prefix,
        events.scalar("train/loss", np.array(0.5), 1),
        events.scalar("train/loss", 0.25, np.int32(2)),
        events.text("notes", "café", 3),
        events.text("table", [["rate", 0.1]], 3),
    )
    assert [(s.step, s.value) for s in board.Scalars("train/loss")] == [(1, 0.5), (2, 0.25)]
    assert set(board.PluginTagToContent("text")) == {"notes", "table"}
    texts = [tensor_util.make_ndarray(board.Tensors(t)[0].tensor_proto) for t in ("notes", "table")]
    assert [text.tolist() for text in texts] == ["café".encode(), [[b"rate", b"0.1"]]]


def test_tensorboard_reads_histograms(prefix):
    values = np.random.default_rng(0).normal(size=500)
    (event,) = tensorboard_on(prefix, events.histogram("w", values, 4, bins=10)).Histograms("w")
    found, (counts, edges) = event.histogram_value, np.histogram(values, 10)
    assert (found.num, found.min, found.max) == (500, values.min(), values.max())
    np.testing.assert_allclose([found.sum, found.sum_squares], [values.sum(), values @ values])
    np.testing.assert_allclose(found.bucket_limit, edges[1:])
    assert found.bucket == counts.tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning:tensorboard")
def test_non_finite_values_are_counted_apart_and_spoil_no_step(prefix):
    rounds = [[1, 2], [1, np.nan, np.inf, 3], [np.nan], [], [5, 5], [-1e308, 1e308]]
    board = tensorboard_on(prefix, *(events.histogram("w", v, at) for at, v in enumerate(rounds)))
    histograms = [event.histogram_value for event in board.Histograms("w")]
    assert [h.num for h in histograms] == [sum(h.bucket) for h in histograms] == [2, 2, 0, 0, 2, 2]
    assert all(np.isfinite([h.min, h.max, *h.bucket_limit]).all() for h in histograms)
    assert [(s.step, s.value) for s in board.Scalars("w/non_finite")] == [(1, 2), (2, 1)]
