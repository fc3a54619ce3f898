import gc
import hashlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lumabri.engine.generate import scheduler
from lumabri.engine.generate.generation import Generator
from lumabri.engine.generate.room import Room
from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import EXACT_REWIND
from lumabri.errors import BadInput, LumabriError, Tainted, Unavailable
from tests.support.models import local_generator
from tests.support.swarm import wait_until

PROMPT = [n * n % 251 for n in range(1, 101)]
WARM = Sampling(temperature=1.5, seed=3)


class WatchedLayers(LocalLayers):
    """Records each pass, and fails the next one on request. It starts none while `paused`."""

    def __init__(self, pack):
        super().__init__(pack, LocalExperts(pack))
        self.passes, self.fault, self.paused = [], None, False

    def prepare(self):
        return not self.paused

    def run(self, carry, feeds, workers=None):
        carry = super().run(carry, feeds)
        self.passes.append([rows for _, rows in feeds])
        fault, self.fault = self.fault, None
        if fault:
            raise fault
        return carry


@pytest.fixture
def layers(pack):
    return WatchedLayers(pack)


@pytest.fixture
def generator(pack, layers):
    return Generator(pack, layers, speculate=False)


def finish(generation):
    for _ in generation:
        pass
    return generation.token_ids, generation.logits_sha256


def together(generator, layers, generations):
    """Each one's tokens and digest, or its error. No pass starts until all have been asked for."""
    layers.paused = True
    with ThreadPoolExecutor(len(generations)) as threads:
        replies = []
        for generation in generations:
            replies.append(threads.submit(finish, generation))
            wait_until(lambda: len(generator._scheduler._jobs) == len(replies))
        layers.paused = False
    return [reply.exception() or reply.result() for reply in replies]


def alone(pack, prompt, sampling=WARM, max_new=12):
    return finish(local_generator(pack, speculate=False).generate(prompt, sampling, max_new))


def test_a_reply_has_the_logits_of_the_whole_text_at_once(generator, layers):
    prompt = PROMPT * 7
    ids, digest = finish(generator.generate(prompt, WARM, 20))
    assert layers.passes[:3] == [[512], [188], [1]]
    assert digest == hashlib.sha256(generator.logits(prompt + ids)[699:-1]).hexdigest()


def test_the_reasons_to_end(pack, generator):
    ids, _ = alone(pack, PROMPT)
    stopped = generator.generate(PROMPT, WARM, 12, {ids[3]})
    assert (finish(stopped)[0], stopped.finish_reason) == (ids[: ids.index(ids[3]) + 1], "stop")
    full = local_generator(pack, context=105).generate(PROMPT, WARM)
    assert (finish(full)[0], full.finish_reason) == (ids[:5], "length")
    cancelled = generator.generate(PROMPT, WARM)
    next(cancelled)
    cancelled.cancel()
    assert (finish(cancelled)[0], cancelled.finish_reason) == (ids[:1], "cancelled")


def test_the_next_turn_computes_only_what_is_new(pack, generator, layers):
    ids, _ = finish(generator.generate(PROMPT, WARM, 12))
    layers.passes.clear()
    follow_up = generator.generate([*PROMPT, *ids, 5, 6], WARM, 12)
    assert finish(follow_up) == alone(pack, [*PROMPT, *ids, 5, 6])
    assert (follow_up.reused, layers.passes[0]) == (111, [3])


def test_a_branch_shares_the_prefix_and_leaves_the_trunk(pack, generator):
    finish(generator.generate(PROMPT, WARM, 12))
    for prompt, reused in (([*PROMPT[:40], 1], 40), ([*PROMPT, 1], 100)):
        generation = generator.generate(prompt, WARM, 12)
        assert finish(generation) == alone(pack, prompt)
        assert generation.reused == reused


def test_concurrent_replies_share_passes_and_their_prefix(pack, generator, layers):
    prompts = [[*PROMPT, n] for n in range(4)]
    generations = [generator.generate(prompt, WARM, 12) for prompt in prompts]
    assert together(generator, layers, generations) == [alone(pack, prompt) for prompt in prompts]
    assert [1, 1, 1, 1] in layers.passes
    assert [g.reused for g in generations] == [0, 100, 100, 100]


def test_many_threads(pack, generator):
    prompts = [PROMPT[: 3 * n + 1] for n in range(24)]
    with ThreadPoolExecutor(24) as threads:
        replies = list(threads.map(lambda p: finish(generator.generate(p, WARM, 12)), prompts))
    assert replies == [alone(pack, prompt) for prompt in prompts]


def test_an_abandoned_reply_stops_taking_rows(generator, layers):
    next(generator.generate(PROMPT, WARM))
    wait_until(lambda: not generator._scheduler._jobs)
    layers.passes.clear()
    finish(generator.generate([1], WARM, 3))
    assert layers.passes == [[1], [1], [1]]


def test_a_failed_pass_fails_its_reply_and_no_later_one(pack, generator, layers):
    generation = generator.generate(PROMPT, WARM, 12)
    next(generation)
    layers.fault = Unavailable("gone")
    for _ in range(2):
        with pytest.raises(Unavailable):
            finish(generation)
    assert finish(generator.generate(PROMPT, WARM, 12)) == alone(pack, PROMPT)


def test_tokens_from_before_a_failure_are_still_read(pack, generator, layers):
    generation = generator.generate(PROMPT, Poisoned(temperature=0), 12)
    next(generation)
    wait_until(lambda: len(generation.unchecked_ids) == 4)
    next(generation)
    wait_until(lambda: not generator._scheduler._jobs)
    with pytest.raises(ZeroDivisionError):
        finish(generation)
    assert generation.token_ids == alone(pack, PROMPT, Sampling(temperature=0))[0][:5]


def test_a_reply_runs_only_a_little_ahead_of_its_reader(generator, layers):
    generation = generator.generate(PROMPT, WARM)
    assert layers.passes == []
    next(generation)
    wait_until(lambda: len(generation.unchecked_ids) == 4)
    finish(generator.generate([1], WARM, 30))
    assert len(generation.unchecked_ids) == 4


class Poisoned(Sampling):
    def draw(self, logits, ids, prompt_length):
        return 1 // 0 if len(ids) == prompt_length + 5 else super().draw(logits, ids, prompt_length)


def test_a_sampler_that_raises_fails_only_its_own_reply(pack, generator, layers):
    generations = [generator.generate([9, 9], sampling, 12) for sampling in (Poisoned(), WARM)]
    failure, bystander = together(generator, layers, generations)
    assert isinstance(failure, ZeroDivisionError)
    assert bystander == alone(pack, [9, 9])
    assert [1, 1] in layers.passes


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(np.float32(np.nan), "non-finite logit"), (BadInput("an overflow"), "an overflow")],
    ids=["logits", "layers"],
)
def test_numbers_that_go_wrong_fail_only_their_own_reply(pack, generator, layers, spoil, message):
    """The first conversation goes wrong at its sixth position, in a pass that it shares."""
    honest, marked = layers.run, pack.ends().embed(np.array([77], np.int32))["hidden"][0]

    def run(carry, feeds, workers):
        spoiled, row = [], 0
        for state, rows in feeds:
            if not state.length:
                state.is_marked = np.array_equal(carry["hidden"][row], marked)
            spoiled += [state.is_marked and state.length + n == 5 for n in range(rows)]
            row += rows
        if any(spoiled) and isinstance(spoil, Exception):
            raise spoil
        output = honest(carry, feeds)
        return {"hidden": np.where(np.c_[spoiled], np.nan, output["hidden"]).astype(np.float32)}

    layers.run = run
    generations = [generator.generate(prompt, WARM, 12) for prompt in ([77, 9], [9, 9])]
    failure, bystander = together(generator, layers, generations)
    assert message in str(failure)
    assert bystander == alone(pack, [9, 9])
    assert [1, 1] in layers.passes


def test_clients_with_different_keys_share_no_prefix(generator):
    for key, reused in (("ada", 0), ("bob", 0), ("ada", 99)):
        generation = generator.generate(PROMPT, WARM, 1, cache_key=key)
        finish(generation)
        assert generation.reused == reused


@pytest.mark.parametrize("fails_at", [0, 600])
def test_a_progress_that_raises_fails_only_its_own_reply(pack, generator, fails_at):
    def progress(label, done, total):
        if done == fails_at:
            raise ZeroDivisionError

    bystander = generator.generate([9, 9], WARM, 12)
    next(bystander)
    with pytest.raises(ZeroDivisionError):
        next(generator.generate(PROMPT * 6, WARM, progress=progress))
    assert finish(bystander) == alone(pack, [9, 9])


@pytest.mark.parametrize("kind", [Unavailable, Tainted])
def test_a_failed_reply_does_not_keep_its_model_alive(pack, kind):
    layers = WatchedLayers(pack)
    layers.fault, generator = kind("gone"), Generator(pack, layers)
    with pytest.raises(kind):
        next(generator.generate(PROMPT, WARM))
    finish(generator.generate([1], WARM, 1))
    generator.close()
    survivor = weakref.ref(layers)
    del layers, generator
    wait_until(lambda: not gc.collect() and survivor() is None)


@pytest.mark.parametrize(
    ("prompt", "message"), [([], "empty"), ([288], "no token 288"), ([1] * 50, "with --ctx")]
)
def test_a_bad_prompt(pack, prompt, message):
    with pytest.raises(BadInput, match=message):
        local_generator(pack, context=50).generate(prompt, WARM)


def test_a_closed_generator_ends_its_replies_and_starts_no_others(generator):
    generation = generator.generate(PROMPT, WARM)
    generator.close()
    for use in (
        lambda: next(generation),
        lambda: generator.generate(PROMPT, WARM),
        lambda: generator.logits(PROMPT),
    ):
        with pytest.raises(LumabriError, match="closed"):
            use()


def test_finished_conversations_hold_at_most_one_context(pack):
    generator = local_generator(pack, context=150)
    for prompt, reused in ((PROMPT, 0), (PROMPT, 99), (PROMPT[1:], 0), (PROMPT, 0)):
        generation = generator.generate(prompt, WARM, 1)
        finish(generation)
        assert generation.reused == reused


def test_a_cancelled_prompt_stops_between_layers(pack, monkeypatch):
    experts, started = LocalExperts(pack), []
    generator = Generator(pack, LocalLayers(pack, experts))
    generation = generator.generate(PROMPT, WARM, 12)

    def cancel_and_start(call):
        started.append(call.layer)
        generation.cancel()
        return LocalExperts.start(experts, call)

    monkeypatch.setattr(scheduler, "_PATIENCE_S", 0)
    monkeypatch.setattr(experts, "start", cancel_and_start)
    assert (finish(generation)[0], generation.finish_reason) == ([], "cancelled")
    wait_until(lambda: not generator._scheduler._jobs)
    assert started == [0]
    assert finish(generator.generate(PROMPT, WARM, 12)) == alone(pack, PROMPT)


def test_a_cancelled_prompt_keeps_what_it_had_read_and_the_conversation_before(pack, monkeypatch):
    experts = LocalExperts(pack, 1 << 30)  # With a budget, no kernel runs them unasked.
    generator = Generator(pack, LocalLayers(pack, experts))
    earlier = PROMPT + finish(generator.generate(PROMPT, WARM, 12))[0]
    prompt = earlier + PROMPT * 7

    def cancel_and_start(call):
        if len(call.rows) in cancelled_rows:
            generation.cancel()
        return LocalExperts.start(experts, call)

    monkeypatch.setattr(scheduler, "_PATIENCE_S", 0)
    monkeypatch.setattr(experts, "start", cancel_and_start)
    for cancelled_rows, reused in (([512], 111), ([189], 111), ([], 111 + 512)):  # noqa: B007
        generation = generator.generate(prompt, WARM, 12)
        reply = finish(generation)
        assert generation.reused == reused
    assert reply == alone(pack, prompt)


def test_a_reply_waits_for_room_and_is_the_same_after_giving_up_its_state(pack):
    generation, room = local_generator(pack).generate(PROMPT, WARM, 60), Room(allowed=110)
    generation.keep_within(room)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(finish, generation)
        try:
            wait_until(lambda: room.filled >= 110)
            room.allowed = 0
            wait_until(lambda: room.filled == 0)
            assert len(generation.token_ids) <= 10 + EXACT_REWIND
        finally:
            room.allowed = 160
    assert reply.result() == alone(pack, PROMPT, max_new=60)
