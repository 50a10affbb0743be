import gzip
import io
import struct

import numpy as np
import pytest
from apache_beam.io.tfrecordio import _TFRecordUtil
from tensorboard.summary.writer.record_writer import RecordWriter

from beamfed.errors import InputError
from beamfed.records import tfrecord

PAYLOADS = [b"secret one", b"", b"secret two"]


def framed(payloads):
    """As TensorBoard frames them."""
    stream = io.BytesIO()
    for payload in payloads:
        RecordWriter(stream).write(payload)
    return stream.getvalue()


def read(tmp_path, content):
    (tmp_path / "records").write_bytes(content)
    return list(tfrecord.read_records(str(tmp_path / "records")))


def test_the_framing_is_that_of_tensorboard_and_beam(tmp_path):
    tfrecord.write_records(str(tmp_path / "ours"), PAYLOADS)
    content = (tmp_path / "ours").read_bytes()
    assert content == framed(PAYLOADS)
    stream = io.BytesIO(content)
    assert [_TFRecordUtil.read_record(stream) for _ in PAYLOADS] == PAYLOADS
    assert tfrecord.split_records(content, "ours", 0) == PAYLOADS


def test_a_gzip_file_with_one_record_of_several_megabytes(tmp_path):
    payload = np.random.default_rng(0).bytes(5_000_000)
    assert read(tmp_path, gzip.compress(b"".join(tfrecord.frame(payload)), 1)) == [payload]


def test_short_reads():
    class Trickle(io.BytesIO):
        def read(self, size):
            return super().read(min(size, 3))

    assert list(tfrecord.read_stream(Trickle(framed(PAYLOADS)), "trickle")) == PAYLOADS


def test_a_length_that_looks_like_gzip(tmp_path):
    content = b"".join(tfrecord.frame(bytes(0x8B1F)))
    assert content.startswith(b"\x1f\x8b") and read(tmp_path, content) == [bytes(0x8B1F)]


def test_every_flipped_byte_and_every_cut_within_a_record_is_caught(tmp_path):
    content = framed(PAYLOADS)
    ends = {len(framed(PAYLOADS[:count])) for count in range(4)}
    damaged = [
        content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :] for at in range(len(content))
    ]
    damaged += [content[:at] for at in range(len(content)) if at not in ends]
    damaged += [gzip.compress(content)[:-cut] for cut in range(1, 30)]
    for bad in damaged:
        with pytest.raises(InputError, match="records is damaged") as error:
            read(tmp_path, bad)
        assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("length", "cause"), [(2**31 - 1, "ends inside"), (2**60, "over the limit")]
)
def test_a_false_length_with_a_true_checksum(length, cause, tmp_path):
    claim = struct.pack("<Q", length)
    with pytest.raises(InputError, match=cause):
        read(tmp_path, claim + framed([claim])[-4:] + b"short")


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        tfrecord.write_records(str(tmp_path / "records"), (bytes(1 // n) for n in (1, 0)))
    assert not list(tmp_path.iterdir())
