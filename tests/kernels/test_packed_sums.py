"""Packed sums, against expert.proto's description written out with Python's own integers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lumabri.kernels.library import ffi, native
from lumabri.kernels.packed_sums import pack_sums, unpack_sums
from lumabri.rpc.expert_wire import Codec

LIMIT = 1 << 55


def as_described(sums):
    zigzags = [2 * value if value >= 0 else -2 * value - 1 for value in sums]
    runs = [zigzags[first : first + 32] for first in range(0, len(sums), 32)]
    widths = [max(run).bit_length() for run in runs]
    bits = used = 0
    for run, width in zip(runs, widths, strict=True):
        for zigzag in run:
            bits, used = bits | zigzag << used, used + width
    return len(sums).to_bytes(4, "little") + bytes(widths) + bits.to_bytes(-(-used // 8), "little")


@pytest.mark.parametrize("count", [1, 5, 31, 32, 33, 100])
def test_every_width_is_packed_as_described_and_comes_back(count):
    random = np.random.default_rng(count)
    for bits in range(56):
        for sums in (
            random.integers(-(1 << bits), 1 << bits, count),
            np.full(count, -(1 << bits)),
            np.full(count, (1 << bits) - 1),
            random.integers(-(1 << bits), 1 << bits, count) >> np.arange(count) // 32 * 9,
        ):
            packed = pack_sums(sums)
            assert packed == as_described(sums.tolist())
            assert np.array_equal(unpack_sums(packed, (count,)), sums)


def test_one_massive_sum_widens_only_its_run():
    sums = np.random.default_rng(0).integers(-(1 << 23), 1 << 23, 4096)
    assert len(pack_sums(sums)) == 4 + 128 + 3 * 4096
    sums[77] = 1 << 40
    assert len(pack_sums(sums)) == 4 + 128 + 3 * 4096 + 4 * (42 - 24)


@pytest.mark.parametrize("large", [LIMIT, -LIMIT - 1, 2**63 - 1, -(2**63)])
def test_a_sum_too_large_to_pack_travels_whole(large):
    codec, sums = Codec(40, 72), np.arange(80).reshape(2, 40)
    sums[1, 39] = large
    reply = codec.encode_sums(sums, may_pack=True)
    assert reply.WhichOneof("sums") == "sums_int64"
    assert np.array_equal(codec.decode_sums(reply, 2), sums)


def test_bytes_of_any_other_size_or_count_are_refused():
    def are_packed_sums(packed, count):
        return unpack_sums(packed, (count,)) is not None

    packed = pack_sums(np.arange(70) * 1000)
    assert not any(are_packed_sums(packed[:end], 70) for end in range(len(packed)))
    assert not are_packed_sums(packed + b"\0", 70)
    assert not any(are_packed_sums(packed, count) for count in (0, 69, 71))
    assert not native.lib.lk_unpack_sums(packed, len(packed), 2**32 - 1, ffi.NULL)
    assert not are_packed_sums((2**32 - 1).to_bytes(4, "little") + packed[4:], 70)
    assert not are_packed_sums((32).to_bytes(4, "little") + bytes([57]) + bytes(4 * 57), 32)


@given(st.lists(st.integers(0, 56), min_size=1, max_size=3), st.data())
def test_any_bits_of_the_right_size_can_be_read(widths, data):
    bits = data.draw(st.binary(min_size=4 * sum(widths), max_size=4 * sum(widths)))
    count = 32 * len(widths)
    sums = unpack_sums(count.to_bytes(4, "little") + bytes(widths) + bits, (count,))
    rest = int.from_bytes(bits, "little")
    for width, value in zip(np.repeat(widths, 32).tolist(), sums.tolist(), strict=True):
        rest, zigzag = divmod(rest, 1 << width)
        assert value == (-(zigzag + 1) // 2 if zigzag % 2 else zigzag // 2)
