import numpy as np
import pytest
from tensorboard.compat.proto import tensor_pb2 as theirs
from tensorboard.util import tensor_util

from beamfed.errors import InputError
from beamfed.protos import tensor_pb2 as pb
from beamfed.records.tensors import (
    canonical_dtype,
    decode_tensor,
    encode_tensor,
    serialize_tensor,
    sha256_of,
)

NUMBERS = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


def through_bytes(message, into=pb.Tensor):
    return into.FromString(message.SerializeToString())


@pytest.mark.parametrize("dtype", NUMBERS)
def test_numbers_round_trip_and_tensorboard_reads_them(dtype):
    for array in (np.arange(6).reshape(2, 3).T, np.array(1), np.zeros((0, 2))):
        array = array.astype(dtype)
        found = decode_tensor(through_bytes(encode_tensor(array)))
        np.testing.assert_array_equal(found, array, strict=True)
        if array.size:
            found = tensor_util.make_ndarray(
                through_bytes(encode_tensor(array), theirs.TensorProto)
            )
            np.testing.assert_array_equal(found, array, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int32", "int64", "uint8", "float32", "float64"])
def test_reads_tensorboards_lists_of_values(dtype):
    for array in (np.ones((), dtype), np.eye(2, dtype=dtype)):
        found = decode_tensor(through_bytes(tensor_util.make_tensor_proto(array)))
        np.testing.assert_array_equal(found, array, strict=True)


def test_text_keeps_every_character():
    texts = np.array([["", "a\0"], ["é😀", "\udc80"]], object)
    assert decode_tensor(through_bytes(encode_tensor(texts))).tolist() == texts.tolist()


def tensor(dtype, shape, **fields):
    dims = [pb.TensorShape.Dim(size=size) for size in shape]
    return pb.Tensor(dtype=dtype, tensor_shape=pb.TensorShape(dim=dims), **fields)


@pytest.mark.parametrize(
    "message",
    [
        tensor(pb.DT_FLOAT, [2], tensor_content=b"1234"),
        tensor(pb.DT_FLOAT, [1], tensor_content=b"12345"),
        tensor(pb.DT_FLOAT, [-1], tensor_content=b"1234"),
        tensor(pb.DT_FLOAT, [2**40]),
        tensor(pb.DT_FLOAT, [0, 2**62, 2**62]),
        tensor(pb.DT_INT8, [1], int_val=[300]),
        tensor(pb.DT_STRING, [1], string_val=[b"secret\xff"]),
        tensor(pb.DT_INVALID, []),
    ],
)
def test_damage_is_refused_without_showing_content(message):
    with pytest.raises(InputError, match="A tensor") as refusal:
        decode_tensor(message)
    assert "secret" not in str(refusal.value)


def test_pythons_numbers_are_32_bits_wide_and_complex_ones_are_refused():
    assert (canonical_dtype(int), canonical_dtype(float)) == (np.int32, np.float32)
    assert canonical_dtype(object) == canonical_dtype("U7") == canonical_dtype(str)
    with pytest.raises(TypeError, match="complex64"):
        canonical_dtype(np.complex64)


def test_a_digest_covers_dtype_shape_and_content_but_not_layout():
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert sha256_of([x]) == sha256_of([np.asfortranarray(x)])
    texts = np.array(["ab", "c"], object), np.array(["a", "bc"], object)
    different = [x, x.reshape(3, 2), x.view(np.uint32), x + 1, *texts]
    assert len({sha256_of([array]) for array in different}) == len(different)


@pytest.mark.parametrize(
    "array",
    [np.array(2.5), np.zeros((0, 3)), np.arange(600).reshape(20, 30).T, np.array(["é"], object)],
)
def test_the_quick_serializer_gives_protobufs_bytes(array):
    assert serialize_tensor(array) == encode_tensor(array).SerializeToString()
