import gc
import hashlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from lumabri.engine.generate import scheduler
from lumabri.engine.generate.generation import Generator
from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.errors import BadInput, LumabriError, Tainted, Unavailable
from tests.support.models import local_generator

PROMPT = [n * n % 251 for n in range(1, 101)]
WARM = Sampling(temperature=1.5, seed=3)


class WatchedLayers(LocalLayers):
    """Records each pass, and fails the next one on request."""

    def __init__(self, pack):
        super().__init__(pack, LocalExperts(pack))
        self.passes, self.fault, self.verdict = [], None, None

    def run(self, carry, feeds):
        carry = super().run(carry, feeds)
        self.passes.append([rows for _, rows in feeds])
        fault, self.fault = self.fault, None
        if fault:
            raise fault
        return carry

    def confirm(self):
        verdict, self.verdict = self.verdict, None
        if verdict:
            raise verdict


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
    for _ in zip(*generations, strict=True):
        pass
    assert [finish(g) for g in generations] == [alone(pack, prompt) for prompt in prompts]
    assert [1, 1, 1, 1] in layers.passes
    assert [g.reused for g in generations] == [0, 100, 100, 100]


def test_many_threads(pack, generator):
    prompts = [PROMPT[: 3 * n + 1] for n in range(24)]
    with ThreadPoolExecutor(24) as threads:
        replies = list(threads.map(lambda p: finish(generator.generate(p, WARM, 12)), prompts))
    assert replies == [alone(pack, prompt) for prompt in prompts]


def test_an_abandoned_reply_stops_taking_rows(generator, layers):
    next(generator.generate(PROMPT, WARM))
    layers.passes.clear()
    finish(generator.generate([1], WARM, 3))
    assert layers.passes == [[1], [1], [1]]


def test_a_failed_pass_fails_its_reply_and_no_later_one(pack, generator, layers):
    generation = generator.generate(PROMPT, WARM, 12)
    next(generation)
    layers.fault = Unavailable("gone")
    for _ in range(2):
        with pytest.raises(Unavailable):
            next(generation)
    assert finish(generator.generate(PROMPT, WARM, 12)) == alone(pack, PROMPT)


def test_a_failed_pass_spares_a_reply_that_only_ran_it_for_another(pack, generator, layers):
    first, waiting = generator.generate([9, 9], WARM), generator.generate(PROMPT, WARM, 12)
    layers.fault = Unavailable("gone")
    assert finish(waiting) == alone(pack, PROMPT)
    with pytest.raises(Unavailable):
        next(first)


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
    gc.collect()
    assert survivor() is None


def test_a_reply_goes_on_unchanged_after_ctrl_c_in_a_pass(pack, generator, layers):
    generation = generator.generate(PROMPT, WARM, 12)
    next(generation)
    layers.fault = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        next(generation)
    assert finish(generation) == alone(pack, PROMPT)


def test_a_failed_audit_discards_every_state(generator, layers):
    finish(generator.generate(PROMPT, WARM, 2))
    bystander = generator.generate([9, 9], WARM)
    next(bystander)
    layers.verdict = Tainted("a liar")
    with pytest.raises(Tainted):
        finish(generator.generate([1], WARM, 2))
    with pytest.raises(Tainted):
        next(bystander)
    again = generator.generate(PROMPT, WARM, 2)
    finish(again)
    assert again.reused == 0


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


def test_an_audit_that_another_reply_saw_fail_fails_a_finished_one_too(generator, layers):
    unconfirmed = generator.generate(PROMPT, WARM, 1)
    next(unconfirmed)
    layers.verdict = Tainted("a liar")
    with pytest.raises(Tainted):
        finish(generator.generate([1], WARM, 2))
    with pytest.raises(Tainted):
        next(unconfirmed)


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
    assert (finish(generation)[0], generation.finish_reason, started) == ([], "cancelled", [0])
    assert finish(generator.generate(PROMPT, WARM, 12)) == alone(pack, PROMPT)
