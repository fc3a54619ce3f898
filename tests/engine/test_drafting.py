"""The drafter against known replies, with a modelled clock."""

import random
from typing import NamedTuple

import pytest

from lumabri.engine.generate.drafters import LookupDrafter, RowCost

PASSAGE = random.Random(0).sample(range(1000), 300)


class Spent(NamedTuple):
    passes: int
    rows: int
    time: float  # in passes without a draft


def spend(prompt, reply, row_cost, limit=15):
    drafter, text, length = LookupDrafter(), prompt + reply, len(prompt)
    passes = rows = 0
    while length < len(text):
        room = min(limit, len(text) - length - 1)
        draft = drafter.propose(text[:length], room)
        assert len(draft) <= room
        wrong = (n for n, guess in enumerate(draft) if guess != text[length + n])
        accepted = next(wrong, len(draft))
        drafter.observe(len(draft), 1 + row_cost * len(draft))
        length, passes, rows = length + accepted + 1, passes + 1, rows + len(draft) + 1
    return Spent(passes, rows, passes + row_cost * (rows - passes))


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
    cost = RowCost()
    for drafted in (0, 0, 2, 5, 0, 1):
        cost.record(drafted, 0.5 + 0.05 * drafted)
    cost.record(3, 9.0)
    assert cost.estimate() == pytest.approx(0.1)
