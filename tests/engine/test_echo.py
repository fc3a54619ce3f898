"""Scoring a prompt in the same passes that begin its reply."""

import numpy as np
import pytest

import lumabri
from lumabri import kernels
from lumabri.engine.generate.generation import Generator
from lumabri.engine.generate.reply_job import SCORED_ROWS
from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import Review
from lumabri.engine.text.events import Echo
from lumabri.errors import BadInput

OPTIONS = {"seed": 1, "temperature": 2, "logit_bias": {256: -100}}


@pytest.fixture(scope="module")
def model(pack_dir, tmp_path_factory):
    settings = lumabri.Settings(tmp_path_factory.mktemp("home"), threads=1)
    with lumabri.load(pack_dir, settings=settings) as model:
        yield model


def echoes(reply):
    return [event for event in reply.events() if isinstance(event, Echo)]


@pytest.mark.parametrize("length", [1, 2, SCORED_ROWS, SCORED_ROWS + 1, 2 * SCORED_ROWS + 2])
@pytest.mark.parametrize("max_new", [0, 1, 9])
def test_a_prompt_is_scored_by_its_logits_and_the_reply_is_unchanged(model, length, max_new):
    ids = (np.arange(length) * 7 % 23).tolist()
    plain = model.complete(ids, max_new=9, **OPTIONS)
    plain.read()  # Its state is now in the cache, which must not rob the scores of their rows.
    reply = model.complete(ids, echo=True, logprobs=1, max_new=max_new, **OPTIONS)
    first, *rest = echoes(reply)
    assert ([echo.id for echo in (first, *rest)], first.score) == (ids, None)
    for echo, logits in zip(rest, model.logits(ids)[:-1], strict=True):
        logprobs = kernels.log_softmax(logits)
        assert echo.score.token == (echo.id, echo.piece, logprobs[echo.id])
        assert [rival.logprob for rival in echo.score.top] == [logprobs.max()]
    assert (reply.token_ids, reply.finish_reason) == (plain.token_ids[:max_new], "length")
    assert model.verify(reply.receipt()).verified == bool(max_new)  # No tokens prove nothing.


@pytest.mark.parametrize("max_new", [0, 3])
def test_an_echo_spells_the_prompt_and_is_no_part_of_the_answer(model, max_new):
    text = "Zoë 日本🙂<|end|>!"
    reply = model.complete(text, echo=True, max_new=max_new, **OPTIONS)
    found = echoes(reply)
    assert ("".join(echo.text for echo in found), {echo.score for echo in found}) == (text, {None})
    assert reply.text == (model.complete(text, max_new=3, **OPTIONS).read() if max_new else "")


def test_a_reply_may_be_cancelled_while_its_prompt_is_scored(model):
    reply = model.complete([1] * 3 * SCORED_ROWS, echo=True, logprobs=0)
    events = reply.events()
    next(events), next(events)
    reply.cancel()
    assert (list(events), reply.token_ids, reply.finish_reason) == ([], [], "cancelled")


class LyingOnce(LocalLayers):
    """Its second pass is wrong, and is found out."""

    passes, refuted = 0, False

    def run(self, carry, feeds, workers=None):
        self.passes += 1
        carry = super().run(carry, feeds)
        return {name: -rows for name, rows in carry.items()} if self.passes == 2 else carry

    def review(self, state, *, hurry):
        if self.passes == 2 and state.length > SCORED_ROWS:
            self.refuted = True
            return Review(checked=SCORED_ROWS, refuted=True)
        return super().review(state, hurry=hurry)


@pytest.mark.parametrize("length", [SCORED_ROWS + 9, 2 * SCORED_ROWS + 9])
def test_scores_that_came_from_a_lie_are_computed_again(pack, length):
    def logits(layers):
        ids, generator = (np.arange(length) % 23).tolist(), Generator(pack, layers)
        reply = generator.generate(ids, Sampling(seed=1), 3, scores_prompt=True)
        return [(t.id, t.logits.tobytes()) for t in (*reply.prompt_tokens(length - 1), *reply)]

    liar = LyingOnce(pack, LocalExperts(pack))
    assert logits(liar) == logits(LocalLayers(pack, LocalExperts(pack)))
    assert liar.refuted


def test_only_an_echo_may_ask_for_no_tokens(model):
    with pytest.raises(BadInput, match="at least one token"):
        model.complete("a", max_new=0)
