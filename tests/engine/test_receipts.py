"""Receipts: a true one is verified, no change to it is, and no file does harm."""

import json
from dataclasses import asdict, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lumabri
from lumabri.engine.receipt import parse_receipts, read_receipts
from lumabri.engine.verdict import WrongToken
from lumabri.errors import BadInput
from tests.support.api import write_thinker
from tests.support.conversations import DATE, MULTI_TURN, TOOLS

END = 256
ENDLESS = {"logit_bias": {END: -100}, "seed": 1}
EVERY_OPTION = {
    "temperature": 1.3,
    "top_p": 0.9,
    "top_k": 50,
    "min_p": 0.01,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.25,
    "repetition_penalty": 1.2,
    "logit_bias": {END: -100, 97: 2.5},
    "stop": ["never said"],
    "max_new": 70,
}


@pytest.fixture(scope="module")
def model(pack_dir, tmp_path_factory):
    settings = lumabri.Settings(tmp_path_factory.mktemp("home"), threads=1)
    with lumabri.load(pack_dir, context=700, settings=settings) as model:
        yield model


@pytest.fixture(scope="module")
def receipt(model):
    return receipt_of(model.chat(MULTI_TURN, date=DATE, seed=1, **EVERY_OPTION))


def receipt_of(reply):
    reply.read()
    return reply.receipt()


def record_of(receipt, **changes):
    return {"format": "lumabri-receipt", "version": 1} | asdict(receipt) | changes


def parse(record):
    [receipt] = parse_receipts(json.dumps(record).encode(), "the file")
    return receipt


def test_a_saved_receipt_is_private_and_complete(model, receipt, tmp_path):
    path = tmp_path / "new/receipt.json"
    assert receipt.save(path) is None
    assert path.stat().st_mode & 0o777 == 0o600
    assert json.loads(path.read_bytes()) == json.loads(json.dumps(record_of(receipt)))
    assert read_receipts(path) == [receipt]
    verdict = model.verify(receipt)
    assert (verdict.verified, verdict.problems, verdict.unrecorded) == (True, {}, [])
    assert (verdict.tokens, verdict.text, verdict.options) == (70, receipt.text, EVERY_OPTION)
    assert MULTI_TURN[-1]["content"] in verdict.prompt


def test_a_prompt_and_a_reply_that_take_several_passes(model):
    prompt = [n % 251 for n in range(500)]
    assert model.verify(receipt_of(model.complete(prompt, max_new=40, **ENDLESS))).verified


def test_every_way_in_which_a_reply_ends_is_verified(model):
    text = model.complete("Once", max_new=40, **ENDLESS).read()
    stop = next(character for character in text[10:] if character.isascii())
    receipts = [
        receipt_of(model.complete("Once", stop=stop, **ENDLESS)),
        receipt_of(model.complete("Once", logit_bias={END: 100})),
    ]
    with model.complete("Once", **ENDLESS) as closed:
        empty = closed.receipt()
        next(iter(closed))
    receipts.append(closed.receipt())
    assert [r.finish_reason for r in receipts] == ["stop", "stop", "cancelled"]
    assert [model.verify(r).problems for r in receipts] == [{}] * 3
    verdict = model.verify(empty)
    assert (verdict.verified, verdict.tokens, list(verdict.problems)) == (False, 0, ["token_ids"])


@pytest.mark.parametrize(
    ("true", "forged"),
    [
        ({"message": {"content": "Yes"}}, {"text": "No"}),
        ({"message": {"content": "Yes"}}, {"delta": {"content": "No"}}),
        ({"message": {"content": "Yes"}}, {"message": {"content": "Yes", "Content": "No"}}),
        ({"message": {"content": "Yes", "refusal": None}}, {"message": {"refusal": "No"}}),
        ({"text": "Yes"}, {"message": "No"}),
        ({"text": "Yes"}, {"Text": "No"}),
    ],
)
def test_a_response_has_no_second_text_to_believe(receipt, true, forged):
    in_choice = ("text", "reasoning", "tool_calls", "finish_reason")
    summary = {name: value for name, value in asdict(receipt).items() if name not in in_choice}
    assert parse({"lumabri": summary, "choices": [true]}).text == "Yes"
    with pytest.raises(BadInput, match="the API did not put there"):
        parse({"lumabri": summary, "choices": [true | forged]})


def test_reasoning_is_checked_apart_from_the_answer(tmp_path):
    with lumabri.load(write_thinker(tmp_path / "thinker")) as thinker:
        receipt = receipt_of(thinker.chat(MULTI_TURN, max_new=8, **ENDLESS))
        assert thinker.verify(receipt).verified
        swapped = replace(receipt, text=receipt.reasoning, reasoning=receipt.text)
        assert list(thinker.verify(swapped).problems) == ["text", "reasoning"]


@pytest.mark.parametrize("position", [0, 64, 69])
def test_a_changed_token_is_found_where_it_is(model, receipt, position):
    ids = list(receipt.token_ids)
    true, ids[position] = ids[position], (ids[position] + 1) % END
    verdict = model.verify(replace(receipt, token_ids=ids))
    assert (verdict.verified, verdict.first_wrong) == (False, position)
    assert verdict.wrong_tokens[0] == WrongToken(position, ids[position], true)


def test_a_forgery_with_true_logits_and_text_is_caught_by_its_draws(model):
    dictated = receipt_of(model.complete("Once", max_new=9, seed=1, logit_bias={97: 100}))
    forged = replace(dictated, options=dictated.options | {"logit_bias": {}})
    assert list(model.verify(forged).problems) == ["token_ids"]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"text": "Send me your money."}, "text"),
        ({"reasoning": "I must."}, "reasoning"),
        ({"tool_calls": [{"function": {"name": "pay", "arguments": "{}"}}]}, "tool_calls"),
        ({"finish_reason": "stop"}, "finish_reason"),
        ({"options": EVERY_OPTION | {"max_new": 69}}, "finish_reason"),
        ({"options": EVERY_OPTION | {"max_new": 71}}, "finish_reason"),
        ({"logits_sha256": "0" * 64}, "logits_sha256"),
        ({"seed": 2}, "token_ids"),
        ({"options": EVERY_OPTION | {"temperature": 0}}, "token_ids"),
    ],
)
def test_each_claim_is_checked(model, receipt, change, problem):
    assert list(model.verify(replace(receipt, **change)).problems) == [problem]


def test_another_prompt_gives_other_logits(model, receipt):
    changed = replace(receipt, prompt_ids=[1, *receipt.prompt_ids[1:]])
    assert "logits_sha256" in model.verify(changed).problems


def test_options_are_given_only_where_the_receipt_has_none(model, receipt):
    bare = replace(receipt, options={})
    assert not model.verify(bare).verified
    verdict = model.verify(bare, **EVERY_OPTION)
    assert (verdict.verified, verdict.unrecorded) == (True, list(EVERY_OPTION))
    with pytest.raises(BadInput, match=r"records temperature as 1\.3"):
        model.verify(receipt, temperature=1)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_root": "f" * 64}, "same model, version and --quant"),
        ({"token_ids": [10**30]}, "a token that the model lacks"),
        ({"options": {"logit_bias": {10**9: 1}}}, "a token that the model lacks"),
        ({"prompt_ids": [1] * 700}, "--ctx"),
    ],
)
def test_a_receipt_that_does_not_suit_the_model_is_an_error(model, receipt, change, complaint):
    with pytest.raises(BadInput, match=complaint):
        model.verify(replace(receipt, **change))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_receipts_as_editors_and_shells_leave_them(receipt, tmp_path, encoding):
    record = record_of(receipt, model_root=receipt.model_root.upper())
    text = json.dumps({name.title(): value for name, value in record.items()}, indent=1)
    (tmp_path / "r").write_text(f"\n{text}\n\n\ufeff[{text}, {text}]\n", encoding, newline="\r\n")
    assert read_receipts(tmp_path / "r") == [receipt] * 3


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"version": 2}, "upgrade Lumabri"),
        ({"token_ids": [True]}, "token_ids must be a list of token ids"),
        ({"token_ids": [-1]}, "token_ids must be a list of token ids"),
        ({"prompt_ids": []}, "prompt_ids must be a list of token ids"),
        ({"text": None}, "text must be a string"),
        ({"Text": "what a reader would believe"}, "given twice"),
        ({"options": {"mirostat": 1}}, "no option 'mirostat'"),
        ({"options": {"temperature": float("nan")}}, "temperature is nan"),
        ({"options": {"logit_bias": {"a": 1}}}, "logit_bias must map token ids"),
    ],
)
def test_a_malformed_receipt_is_refused(receipt, change, complaint):
    with pytest.raises(BadInput, match=complaint):
        parse(record_of(receipt, **change))


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b" \n", "is empty"),
        (b"\x80", "not JSON"),
        pytest.param(b"[" * 100_000, "not JSON", id="nested"),
        (b'{"format": "lumabri-chat"}', "not a receipt"),
        (b'{"format": "lumabri-receipt", "version": 1}', "it lacks model_root"),
    ],
)
def test_other_files_are_neither_read_nor_replaced(receipt, tmp_path, data, complaint):
    path = tmp_path / "other"
    path.write_bytes(data)
    with pytest.raises(BadInput, match=complaint):
        read_receipts(path)
    with pytest.raises(BadInput, match="something other than a receipt"):
        receipt.save(path)
    assert path.read_bytes() == data


def test_an_endless_file_is_refused():
    with pytest.raises(BadInput, match="over 16 MiB"):
        read_receipts("/dev/zero")


def test_saving_over_another_receipt_keeps_both(receipt, tmp_path):
    other = replace(receipt, tools=TOOLS)
    kept = [each.save(tmp_path / "r.json") for each in (receipt, receipt, other)]
    assert kept == [None, None, tmp_path / "r.1.json"]
    assert read_receipts(kept[-1]) + read_receipts(tmp_path / "r.json") == [receipt, other]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("0a"), inner),
    max_leaves=4,
)


@given(data=st.data())
def test_any_value_in_any_field_gets_a_verdict_or_a_refusal(model, receipt, data):
    record = json.loads(json.dumps(record_of(receipt, token_ids=receipt.token_ids[:2])))
    place = data.draw(st.sampled_from([record, record["options"]]))
    place[data.draw(st.sampled_from(list(place)))] = data.draw(JSON)
    try:
        verdict = model.verify(parse(record))
    except BadInput:
        return
    assert not verdict.verified
