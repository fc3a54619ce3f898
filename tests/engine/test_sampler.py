import numpy as np
import pytest

from lumabri.engine.generate.sampler import Sampling
from lumabri.errors import BadInput

LOGITS = np.log(np.float32([0.05, 0.4, 0.15, 0.3, 0.1]))


def shares(logits=LOGITS, **options):
    draws = [Sampling(seed=seed, **options).draw(logits, [0], 1) for seed in range(3000)]
    return np.bincount(draws, minlength=len(logits)) / len(draws)


@pytest.mark.parametrize(
    ("options", "odds"),
    [
        ({"temperature": 1}, [5, 40, 15, 30, 10]),
        ({"temperature": 0.5}, [25, 1600, 225, 900, 100]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 40, 0, 30, 0]),
        ({"temperature": 1, "top_p": 0.8}, [0, 40, 15, 30, 0]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "min_p": 0.2}, [0, 40, 15, 30, 10]),
        ({"temperature": 1, "logit_bias": {1: -100}}, [5, 0, 15, 30, 10]),
    ],
)
def test_tokens_are_drawn_in_proportion(options, odds):
    found, expected = shares(**options), np.array(odds) / sum(odds)
    assert np.abs(found - expected).max() < 0.03
    assert np.array_equal(found == 0, expected == 0)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, [726, 737, 737, 494, 666, 434]),
        ({"top_k": 25}, [464, 565, 565, 939, 363, 737]),
        ({"top_p": 0.9}, [191, 393, 393, 363, 969, 60]),
        ({"min_p": 0.3}, [737, 737, 737, 494, 666, 434]),
        ({"top_k": 90, "top_p": 0.95, "min_p": 0.1}, [191, 393, 393, 363, 90, 60]),
    ],
)
def test_a_seed_keeps_its_token_from_release_to_release(options, tokens):
    logits = (np.arange(1000) * 37 % 101).astype(np.float32) / 3
    assert [Sampling(seed=seed, **options).draw(logits, [0], 1) for seed in range(6)] == tokens


def test_ties_go_to_the_lowest_id():
    assert shares(np.zeros(5, np.float32), top_k=2).nonzero()[0].tolist() == [0, 1]


def test_a_draw_depends_on_the_seed_and_position_alone():
    def draws(seed, filler):
        return [Sampling(1, seed=seed).draw(LOGITS, [filler] * n, 1) for n in range(1, 41)]

    assert draws(7, 0) == draws(7, 3) != draws(-7, 0)
    assert len(set(draws(7, 0))) > 2


def test_penalties():
    def pick(ids, prompt_length, **options):
        return Sampling(0, **options).draw(LOGITS, ids, prompt_length)

    assert pick([1], 1, presence_penalty=1) == 1  # the prompt is free
    assert pick([0, 1], 1, presence_penalty=1) == 3
    assert [pick([0] + [1] * n, 1, frequency_penalty=0.2) for n in (1, 2)] == [1, 3]
    assert pick([1], 1, repetition_penalty=1.5) == 3


@pytest.mark.parametrize("bad", [{"temperature": -1}, {"top_p": 2}, {"min_p": float("nan")}])
def test_an_option_out_of_range_is_named(bad):
    with pytest.raises(BadInput, match=next(iter(bad))):
        Sampling(**bad)
