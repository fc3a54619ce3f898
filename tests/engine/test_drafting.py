"""Guessing against known replies, with a modelled clock."""

import random
from typing import NamedTuple

import pytest

from lumabri.engine.generate.drafts.budget import PassCost
from lumabri.engine.generate.drafts.lookup import LookupDrafter
from lumabri.engine.generate.drafts.speculation import Speculation, Traffic
from tests.support.drafts import ScriptedDrafter

PASSAGE = random.Random(0).sample(range(1000), 300)


class Spent(NamedTuple):
    passes: int
    rows: int
    time: float  # in passes without a guess


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def spend(prompt, reply, row_cost, limit=15, *, chance=None, guess_s=0, replies=1):
    """On one machine. With a `chance`, a model that is so often right guesses beside the lookup."""
    clock, text, ids, passes, rows = Clock(), prompt + reply, list(prompt), 0, 0
    speculation = Speculation(clock)
    models = [] if chance is None else [ScriptedDrafter(text, chance, guess_s, clock.sleep)]
    speculation.restart([LookupDrafter(), *models])
    while (length := len(ids)) < len(text):
        room = min(limit, len(text) - length - 1)
        guesses = speculation.propose(ids, room, Traffic(0, replies), with_token=True)
        assert len(guesses) <= room
        clock.sleep(pass_s := 1 + row_cost * len(guesses))
        for token in text[length:]:
            ids.append(token)
            if not speculation.confirm(token):
                break
        speculation.note_pass(1 + len(guesses), len(ids) - length, pass_s, with_token=True)
        passes, rows = passes + 1, rows + len(guesses) + 1
    assert (speculation.made, speculation.accepted) == (rows - passes, len(reply) - passes)
    return Spent(passes, rows, clock.now)


def edited(every):
    return [token + 1000 * (n % every == 0) for n, token in enumerate(PASSAGE, start=1)]


def test_a_quoted_passage_takes_few_passes_and_no_extra_row():
    spent = spend(PASSAGE, PASSAGE, row_cost=0.02)
    assert spent.passes < 30
    assert spent.rows == 300


def test_a_loop_is_drafted_past_the_end_of_the_text():
    assert spend([7, 8, 9], [1, 2] * 150, row_cost=0.02).passes < 30


def test_the_draft_finds_its_place_again_after_each_edit():
    assert spend(PASSAGE, edited(every=20), row_cost=0.02).passes < 120


def test_drafts_stop_where_matches_mislead_and_return_where_they_do_not():
    noise = random.Random(1).choices(range(4), k=600)
    misled = spend(noise[:300], noise[300:], row_cost=0.02)
    assert misled.rows < 1.1 * 300
    assert spend(PASSAGE + noise[:300], noise[300:] + PASSAGE, 0.02).passes < misled.passes + 40


@pytest.mark.parametrize("row_cost", [0.5, 0.8, 1.0, 1.5])
def test_dear_rows_shorten_the_drafts_until_they_cost_no_time(row_cost):
    dear, cheap = (spend(PASSAGE, edited(every=12), cost) for cost in (row_cost, 0.02))
    assert dear.rows <= cheap.rows
    assert dear.time < 1.05 * 300


def test_one_slow_pass_does_not_change_the_cost_of_a_row():
    cost = PassCost()
    for drafted in (0, 0, 2, 5, 0, 1):
        cost.record(drafted, 0.5 + 0.05 * drafted)
    cost.record(3, 9.0)
    assert cost.of_row() == pytest.approx(0.1)


@pytest.mark.parametrize("chance", [0, 0.3, 0.5, 0.65, 0.8, 1])
@pytest.mark.parametrize("guess_s", [0.01, 0.2, 0.7, 2])
@pytest.mark.parametrize("row_cost", [0.02, 0.3, 1, 2])
def test_no_draft_model_makes_a_reply_a_twentieth_slower(chance, guess_s, row_cost):
    assert spend([1000], PASSAGE, row_cost, chance=chance, guess_s=guess_s).time < 1.05 * 300


def test_a_better_draft_model_is_followed_further():
    fair, good = (spend([1000], PASSAGE, 0.02, chance=c, guess_s=0.02) for c in (0.6, 0.9))
    assert good.rows / good.passes > 2 * fair.rows / fair.passes
    assert good.time < 0.3 * 300 < fair.time < 0.7 * 300


def test_lookup_takes_over_from_a_draft_model_where_it_is_the_better_guess():
    assert spend(PASSAGE, PASSAGE, 0.02, chance=0.7, guess_s=0.1).passes < 35


def test_a_draft_model_rests_while_many_replies_would_wait_for_it():
    alone, crowded = (
        spend([1000], PASSAGE, 0.02, chance=1, guess_s=0.1, replies=n) for n in (1, 8)
    )
    assert (alone.passes < 50, crowded.passes) == (True, 300)
