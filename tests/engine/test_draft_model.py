"""A second model as the draft, through the public names."""

import json

import pytest

import lumabri
from lumabri.engine.fixture import write_fixture
from lumabri.engine.generate.drafts.model import DraftModel
from lumabri.engine.generate.drafts.speculation import Speculation
from lumabri.errors import BadInput
from lumabri.settings import Settings
from tests.support.drafts import make_guessing_free
from tests.support.swarm import Swarm

PROMPT = list(range(40, 130))  # It is longer than one step of a draft's catching up.


@pytest.fixture(autouse=True)
def guessing_is_free(monkeypatch):
    make_guessing_free(monkeypatch)
    monkeypatch.setattr(DraftModel, "guess_s", 0)


@pytest.fixture
def load(pack_dir, tmp_path):
    return lambda draft: lumabri.load(pack_dir, draft=draft, settings=Settings(tmp_path, threads=1))


def ask(model, prompt=PROMPT, **options):
    options = {"max_new": 40, "seed": 1, "logit_bias": {255: 1, 256: -100, 257: -100}} | options
    with model.complete(prompt, **options) as reply:
        reply.read()
        return reply.summary()


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_twin_draws_with_the_replys_own_numbers_and_is_never_wrong(
    load, pack_dir, monkeypatch, temperature
):
    monkeypatch.setattr("lumabri.engine.generate.drafts.lookup.LookupDrafter.least_chance", 2)
    with load("off") as plain, load(pack_dir) as drafting:
        off, on = (ask(model, temperature=temperature) for model in (plain, drafting))
    assert on.logits_sha256 == off.logits_sha256
    assert on.guesses == on.guesses_accepted > 25
    assert off.guesses == 0


def test_another_family_guesses_wrongly_and_changes_nothing(load, tmp_path):
    with load("OFF") as plain, load(write_fixture(tmp_path / "other", "qwen3_5_moe")) as drafting:
        off, on = (ask(model, temperature=0.8) for model in (plain, drafting))
    assert on.logits_sha256 == off.logits_sha256
    assert on.guesses > on.guesses_accepted


def test_the_next_turn_starts_from_what_the_draft_has_read(load, pack_dir, monkeypatch):
    rows, honest = [], DraftModel.logits
    with load(pack_dir) as model:
        first = ask(model)
        monkeypatch.setattr(DraftModel, "logits", lambda *a: rows.append(len(a[2])) or honest(*a))
        ask(model, [*PROMPT, *first.token_ids, 7], max_new=8)
    assert 0 < sum(rows) < 30


def test_a_draft_that_fails_is_dropped(load, pack_dir, monkeypatch):
    def overflow(*_):
        raise BadInput("an overflow")

    with load("off") as plain, load(pack_dir) as drafting:
        monkeypatch.setattr(DraftModel, "logits", overflow)
        assert ask(drafting).logits_sha256 == ask(plain).logits_sha256


def test_lookup_alone_opens_no_model(load, monkeypatch):
    drafters = []
    monkeypatch.setattr(Speculation, "restart", lambda _, new: drafters.extend(new))
    with load("lookup") as model:
        ask(model, max_new=2)
    assert [type(drafter).__name__ for drafter in drafters] == ["LookupDrafter"]


def test_another_vocabulary_is_refused_by_name(pack_dir, tmp_path):
    other = write_fixture(tmp_path / "other-series", "olmoe")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with Swarm(tmp_path / "swarm") as swarm:
        done = swarm.run("chat", "--local", pack_dir, "--draft", other, "--prompt", "Hi")
    assert done.returncode
    assert "the draft model other-series has another vocabulary" in done.stderr
    assert f"its token {ids['b']} is 'b', not 'a'" in " ".join(done.stderr.split())
