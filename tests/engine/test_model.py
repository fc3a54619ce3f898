import hashlib
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import psutil
import pytest

import lumabri
from lumabri.engine.fixture import write_fixture
from lumabri.engine.model import ContextFull
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import Review
from lumabri.engine.text.events import Scored
from tests.support.conversations import MULTI_TURN, TOOLS
from tests.support.formats import byte_tokenizer, ranks_file

HELLO = [{"role": "user", "content": "Hello"}]
END = 256
ENDLESS = {"logit_bias": {END: -100}, "seed": 1}


@pytest.fixture(scope="module")
def model(pack_dir, tmp_path_factory):
    settings = lumabri.Settings(tmp_path_factory.mktemp("home"), threads=1)
    with lumabri.load(pack_dir, context=400, settings=settings) as model:
        yield model


def test_importing_lumabri_imports_no_library():
    code = "import sys, lumabri; print({'numpy', 'grpc', 'tokenizers', 'jinja2'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_checkpoint_is_packed_on_first_use_and_closing_leaves_no_process(checkpoint, model):
    before = psutil.Process().children()
    with lumabri.load(checkpoint) as other:
        assert (other.name, other.quant, other.root) == ("tiny", "q8", model.root)
        assert other.logits([1, 2, 3]).tobytes() == model.logits([1, 2, 3]).tobytes()
    assert psutil.Process().children() == before
    with pytest.raises(lumabri.LumabriError, match="closed"):
        other.chat(HELLO)
    assert psutil.Process().children() == before


def test_the_summary_describes_the_reply(model):
    before = datetime.now(UTC).date().isoformat()
    reply = model.chat(MULTI_TURN, max_new=9, **ENDLESS)
    text, summary = "".join(reply), reply.summary()
    assert reply.message == {"role": "assistant", "content": text}
    assert (summary.text, summary.finish_reason, len(summary.token_ids)) == (text, "length", 9)
    assert summary.prompt_ids == model.prompt_ids(MULTI_TURN)
    assert summary.date in (before, datetime.now(UTC).date().isoformat())
    logits = model.logits(summary.prompt_ids + summary.token_ids[:-1])[-9:]
    assert summary.logits_sha256 == hashlib.sha256(logits.tobytes()).hexdigest()


def test_an_unseeded_reply_reports_the_seed_that_repeats_it(model):
    def sample(seed):
        reply = model.chat(HELLO, max_new=30, temperature=5, logit_bias={END: -100}, seed=seed)
        reply.read()
        return reply

    first, second = sample(None), sample(None)
    assert sample(first.seed).token_ids == first.token_ids != second.token_ids


def test_a_stop_token_ends_the_reply_and_is_not_text(model):
    reply = model.chat(HELLO, logit_bias={END: 100})
    assert (reply.read(), reply.token_ids, reply.finish_reason) == ("", [END], "stop")


def test_a_stop_string_ends_the_reply_at_the_token_that_completes_it(model):
    [a] = model.encode("a")
    reply = model.chat(HELLO, logit_bias={a: 100}, stop="aaa")
    assert (reply.read(), reply.token_ids, reply.finish_reason) == ("", [a] * 3, "stop")
    unfinished = model.chat(HELLO, logit_bias={a: 100}, stop="aaa", max_new=2)
    assert (unfinished.read(), unfinished.finish_reason) == ("aa", "length")


def test_logprobs_are_the_log_softmax_of_the_raw_logits(model):
    reply = model.complete("Hello", max_new=5, logprobs=3, temperature=2, **ENDLESS)
    scores = [event for event in reply.events() if isinstance(event, Scored)]
    rows = model.logits(reply.prompt_ids + reply.token_ids[:-1])[-5:].astype(np.float64)
    assert [score.token.id for score in scores] == reply.token_ids
    for score, row in zip(scores, rows, strict=True):
        expected = row - np.logaddexp.reduce(row)
        assert [rival.id for rival in score.top] == np.argsort(-row, kind="stable")[:3].tolist()
        for token in (score.token, *score.top):
            assert token.logprob == pytest.approx(expected[token.id], abs=1e-5)


def test_another_thread_can_cancel_and_closing_keeps_what_was_said(model):
    reply = model.chat(HELLO, **ENDLESS)
    first = next(iter(reply))
    with ThreadPoolExecutor() as pool:
        pool.submit(reply.cancel).result()
    assert reply.read().startswith(first)
    assert reply.finish_reason == "cancelled"
    with model.chat(HELLO, **ENDLESS) as closed:
        assert next(iter(closed)) == first
    assert (closed.read(), closed.finish_reason) == (first, "cancelled")


def test_a_full_context_drops_whole_turns_and_keeps_the_system_message(model):
    system = [{"role": "system", "content": "Be brief."}]
    turns = [
        {"role": role, "content": f"{turn:026}"}
        for turn in range(9)
        for role in ("user", "assistant")
    ]
    messages = system + turns + HELLO
    with pytest.raises(ContextFull, match="the context holds 400"):
        model.chat(messages)
    with model.chat(messages, drop_oldest=True) as reply:
        assert reply.dropped == 12  # three turns of 56 tokens fit in half of the context
        assert reply.prompt_ids == model.prompt_ids(system + messages[1 + reply.dropped :])
    assert model.chat(system + turns[-8:] + HELLO, drop_oldest=True).dropped == 0
    with pytest.raises(ContextFull):
        model.chat([*messages, {"role": "user", "content": "a" * 400}], drop_oldest=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"date": "31/01/2026"}, "YYYY-MM-DD"),
        ({"stop": [""]}, "stop is out of bounds"),
        ({"logprobs": 21}, "logprobs is 21"),
        ({"max_new": 0}, "max_new is 0"),
        ({"max_new": 2.5}, "max_new is 2.5; use a whole number"),
        ({"top_k": 4.0}, "top_k is 4.0; use a whole number"),
        ({"logprobs": 2.0}, "logprobs is 2.0; use a whole number"),
        ({"seed": 1.0}, "seed is 1.0; use a whole number"),
        ({"logit_bias": {"5": 1}}, "a token id is '5'; use a whole number"),
        ({"temperature": "1"}, "temperature is '1'; use a number"),
        ({"logit_bias": {5: "1"}}, "logit_bias is '1'; use a number"),
        ({"logit_bias": [5]}, "map token ids to numbers"),
        ({"stop": 5}, "give up to 16 strings"),
        ({"stop": [5]}, "give up to 16 strings"),
        ({"max_new": "5"}, "max_new is '5'; use a whole number"),
        ({"date": 5}, "YYYY-MM-DD"),
        ({"progress": True}, "give a function"),
        ({"tools": 5}, "give a list"),
        ({"tools": TOOLS}, "tools are not supported for this granitemoe model"),
        ({"thinking": True}, "cannot be turned on"),
        ({"thinking": "high"}, "no reasoning effort 'high'"),
        ({"max_tokens": 5}, "there is no option max_tokens"),
    ],
)
def test_a_bad_option_is_named(model, options, cause):
    with pytest.raises(lumabri.BadInput, match=cause):
        model.chat(HELLO, **options)


@pytest.mark.parametrize("method", ["complete", "encode", "logits"])
def test_a_prompt_of_the_wrong_type_is_refused(model, method):
    with pytest.raises(lumabri.BadInput, match="is 5; give"):
        getattr(model, method)(5)


def test_logits_fill_the_context_and_no_more(model):
    assert len(model.logits([1] * 400)) == 400
    with pytest.raises(ContextFull, match="401 tokens"):
        model.logits([1] * 401)


def test_a_failed_reply_never_passes_for_a_finished_one(model, monkeypatch):
    verdict = Review(0, error=lumabri.Tainted("a liar"))
    monkeypatch.setattr(LocalLayers, "review", lambda *_, **__: verdict)
    reply = model.chat(HELLO, max_new=3, **ENDLESS)
    for use in (reply.read, reply.read, reply.events, lambda: list(reply), lambda: reply.message):
        with pytest.raises(lumabri.Tainted):
            use()
    assert reply.summary().finish_reason == "error"


def test_a_huge_prompt_is_refused_or_dropped_without_being_tokenized(model):
    huge = [{"role": "user", "content": " " * 1_000_000}]
    for start in (lambda: model.chat(huge), lambda: model.complete(huge[0]["content"])):
        with pytest.raises(ContextFull, match="characters"):
            start()
    assert model.chat(huge + HELLO, drop_oldest=True).prompt_ids == model.prompt_ids(HELLO)


@pytest.mark.parametrize("family", ["deepseek_v4", "kimi_k3"])
def test_a_checkpoint_without_a_template_chats_in_its_own_format(tmp_path, family):
    folder = write_fixture(tmp_path / "model", family)
    (folder / "tokenizer.json").unlink()
    if family == "kimi_k3":
        controls = ["<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"]
        (folder / "tiktoken.model").write_text(ranks_file())
    else:
        controls = ["<｜end▁of▁sentence｜>", "<think>", "</think>"]
        (folder / "tokenizer.json").write_text(byte_tokenizer(controls))
    added = {END + index: {"content": control} for index, control in enumerate(controls)}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    with lumabri.load(folder) as model:
        for thinking, expected in [(None, ("", "aa")), (False, ("aa", ""))]:
            reply = model.chat(HELLO, thinking=thinking, logit_bias={ord("a"): 100}, max_new=2)
            assert (reply.read(), reply.reasoning) == expected


def test_the_publisher_sets_the_default_sampling(tmp_path, model):
    folder = write_fixture(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 5, "top_k": 40}')
    with lumabri.load(folder) as tuned:
        default = tuned.chat(HELLO, max_new=20, **ENDLESS).read()
    assert default == model.chat(HELLO, max_new=20, temperature=5, top_k=40, **ENDLESS).read()
    assert default != model.chat(HELLO, max_new=20, **ENDLESS).read()


@pytest.mark.parametrize(
    ("published", "meant"),
    [({"top_k": -1, "top_p": 0.5}, {"top_p": 0.5}), ({"top_k": 2.0, "top_p": 9}, {"top_k": 2})],
)
def test_a_default_that_the_sampler_would_refuse_fails_no_reply(tmp_path, model, published, meant):
    folder = write_fixture(tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(published))
    with lumabri.load(folder) as tuned:
        default = tuned.chat(HELLO, max_new=20, **ENDLESS).read()
    assert default == model.chat(HELLO, max_new=20, **meant, **ENDLESS).read()


@pytest.mark.parametrize(
    ("path", "name"), [("models--o--tiny/snapshots/abc123", "tiny"), ("my/snapshots/May", "May")]
)
def test_a_snapshot_in_the_hubs_cache_has_its_models_name(pack_dir, tmp_path, path, name):
    with lumabri.load(shutil.copytree(pack_dir, tmp_path / path)) as model:
        assert model.name == name
