"""A prompt that is cancelled keeps what it had read, wherever its layers run."""

import random

import pytest

from lumabri.engine.generate import scheduler
from lumabri.engine.generate.job import CHUNK_ROWS
from lumabri.engine.generate.sampler import Sampling
from lumabri.swarm.spans.local_stage import LocalStage
from tests.support.holders import Holders, rows_fed, tokens_of
from tests.support.swarm import wait_until

LONG = random.Random(1).choices(range(40, 200), k=3 * CHUNK_ROWS + 40)


@pytest.fixture(autouse=True)
def _no_patience(monkeypatch):
    monkeypatch.setattr(scheduler, "_PATIENCE_S", 0)


def cancel_past(generation, holder, position):
    def meddle(request, answer):
        if request.feeds[0].position >= position:
            generation.cancel()
        return answer()

    holder.meddle = meddle


@pytest.mark.parametrize("family_pack_dir", ["qwen3_5_moe"], indirect=True)
@pytest.mark.parametrize("verify", [0, None])
def test_peers_with_recurrences_read_no_row_twice(family_pack_dir, tmp_path, verify):
    with Holders(tmp_path, family_pack_dir) as holders:
        first, *_ = trusted = [holders.holder(layers) for layers in holders.thirds]
        generator = holders.chatter(*trusted, verify=verify).generator
        generation = generator.generate(LONG, Sampling(), 1)
        cancel_past(generation, first, CHUNK_ROWS + 100)
        assert list(generation) == []
        retry = tokens_of(generator, LONG, count=1)
        assert retry.logits_sha256 == holders.local_reply(prompt=LONG, count=1)
        assert retry.reused >= 2 * CHUNK_ROWS
        assert rows_fed(first) <= len(LONG) + 1


@pytest.mark.parametrize("lies", [False, True])
def test_only_what_is_checked_is_kept_of_an_abandoned_prompt(holders, monkeypatch, lies):
    holder = holders.holder((0, 1))
    chatter = holders.chatter(experts="local", verify=100)
    generation = chatter.generator.generate(LONG, Sampling(), 1)
    if lies:
        holder.flip_a_bit()
    run = LocalStage.run

    def cancel_in_the_second_pass(stage, carry, feeds):
        if feeds[0].state.length == CHUNK_ROWS:
            generation.cancel()
        return run(stage, carry, feeds)

    monkeypatch.setattr(LocalStage, "run", cancel_in_the_second_pass)
    assert list(generation) == []
    wait_until(lambda: not chatter.generator._scheduler._jobs)
    retry = tokens_of(chatter.generator, LONG, count=1)
    assert retry.logits_sha256 == holders.local_reply(prompt=LONG, count=1)
    assert (holder.id in chatter.banned) == lies
    assert lies or retry.reused == CHUNK_ROWS
