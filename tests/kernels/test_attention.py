import numpy as np
import pytest

from lumabri import kernels
from lumabri.engine.seams import EXACT_REWIND
from lumabri.kernels import KVCache

HEADS, KV_HEADS, KEY_DIM, VALUE_DIM, LENGTH = 6, 2, 20, 72, 330
random = np.random.default_rng(0)
QKV = random.standard_normal((LENGTH, 8 * KEY_DIM + 2 * VALUE_DIM), np.float32)
SINKS = random.standard_normal(HEADS, np.float32)
BIAS = random.standard_normal((LENGTH, HEADS, 9), np.float32)


def attend(cache, start, stop):
    return cache.attend(QKV[start:stop], start, HEADS, 0.3, SINKS, BIAS[start:stop])


def textbook(half, window):
    q, k, v = np.split(QKV, [HEADS * KEY_DIM, 8 * KEY_DIM], axis=1)
    k, v = (x.astype(np.float16 if half else np.float32).astype(float) for x in (k, v))
    k, v = (x.reshape(LENGTH, KV_HEADS, -1).repeat(3, axis=1) for x in (k, v))
    scores = 0.3 * np.einsum("qhd,khd->qhk", q.reshape(LENGTH, HEADS, -1), k)
    back = (np.arange(LENGTH)[:, None] - np.arange(LENGTH))[:, None, :]
    scores += np.take_along_axis(BIAS, back.clip(0, 8), axis=2) * (back < 9)
    weights = np.exp(scores) * (back >= 0) * (back < (window or LENGTH))
    weights /= weights.sum(axis=2, keepdims=True) + np.exp(SINKS)[:, None]
    return np.einsum("qhk,khd->qhd", weights, v).reshape(LENGTH, -1)


@pytest.mark.parametrize("window", [0, 37])
@pytest.mark.parametrize("half", [False, True])
def test_attention_is_right_and_the_same_however_the_rows_are_cut(isa, half, window):
    whole = attend(KVCache(KV_HEADS, KEY_DIM, VALUE_DIM, half, window), 0, LENGTH)
    assert np.abs(whole - textbook(half, window)).max() < 1e-5
    for step in (1, 7):
        cache = KVCache(KV_HEADS, KEY_DIM, VALUE_DIM, half, window)
        parts = [attend(cache, start, start + step) for start in range(0, LENGTH, step)]
        assert np.concatenate(parts).tobytes() == whole.tobytes()


def test_nor_does_it_matter_how_many_queries_share_a_task(isa):
    cache = KVCache(KV_HEADS, KEY_DIM, VALUE_DIM, half=True)
    whole = attend(cache, 0, 140)
    for threads in (1, 2, 5):
        kernels.configure(isa, threads)
        for first in range(131, 140):  # from 3 to 27 queries for each head of keys
            assert attend(cache, first, 140).tobytes() == whole[first:].tobytes()


def test_a_window_stops_growing_and_says_how_far_it_can_go_back():
    cache = KVCache(KV_HEADS, KEY_DIM, VALUE_DIM, True, 37)
    first = attend(cache, 0, 200)
    size = cache.size_bytes
    whole = np.concatenate([first, attend(cache, 200, LENGTH)])
    assert cache.size_bytes == size

    earliest = min(length for length in range(1, LENGTH) if cache.reach(length))
    assert 0 < earliest <= LENGTH - EXACT_REWIND
    assert attend(cache, earliest, earliest + 5).tobytes() == whole[earliest:][:5].tobytes()


def test_values_are_stored_as_numpy_rounds_them_to_half(isa):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = np.concatenate([halves, -(halves[:-1] + halves[1:]) / 2, np.float32([1e9])])
    row = np.concatenate([np.float32([1, 1]), values])[None]
    out = KVCache(1, 1, len(values), True).attend(row, 0, 1, 1.0)
    assert np.array_equal(out[0], values.clip(max=65504).astype(np.float16))
