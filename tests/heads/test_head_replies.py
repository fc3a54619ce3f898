"""A head guesses, and the reply is what it would be without it."""

import itertools
import threading

import numpy as np
import pytest

import lumabri
from lumabri.engine.generate.drafts.head import DraftHead
from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.heads.chain import Chain
from lumabri.engine.pack import is_head_file
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import Feed
from lumabri.settings import Settings
from lumabri.store.mirror import Mirror
from tests.support.drafts import ScriptedDrafter
from tests.support.heads import DESIGNS
from tests.support.holders import Holders, by_use, flip_a_bit, tokens_of
from tests.support.models import local_generator, open_pack
from tests.support.swarm import wait_until

pytestmark = pytest.mark.usefixtures("head_always_guesses")

PROMPT = list(range(40, 130))


def ask(model, prompt=PROMPT, **options):
    options = {"max_new": 12, "seed": 1, "temperature": 0.8, "logit_bias": {256: -100}} | options
    with model.complete(prompt, **options) as reply:
        reply.read()
        return reply.summary()


def head_of(model):
    return model._generator.draft_source


def head_blocks(mirror):
    return sum(sum(mirror.present(file)) for file in mirror.sizes if is_head_file(file))


@pytest.fixture
def load(heads, tmp_path):
    def load(name, draft=None, quant="q8", **settings):
        settings = Settings(tmp_path, threads=1, **settings)
        return lumabri.load(heads.pack_dir(name, quant), draft=draft, settings=settings)

    return load


@pytest.mark.parametrize(
    ("name", "quant"), [*((name, "q8") for name in DESIGNS), ("deepseek_v3", "q4s")]
)
def test_it_guesses_by_default_and_changes_nothing(load, name, quant, caplog):
    with load(name, "off", quant) as plain, load(name, None, quant) as drafting:
        off, on = ask(plain), ask(drafting)
        again = [*PROMPT, *off.token_ids[:7], 9]
        assert ask(drafting, again).logits_sha256 == ask(plain, again).logits_sha256
    assert on.logits_sha256 == off.logits_sha256
    assert on.guesses > 0 == off.guesses
    assert "draft head" not in caplog.text


def test_a_prompt_runs_few_of_its_experts(load, monkeypatch):
    with load("deepseek_v3") as model:
        rows, honest = [], (experts := head_of(model)._experts).start
        monkeypatch.setattr(experts, "start", lambda c: rows.append(len(c.rows)) or honest(c))
        ask(model)
    assert set(rows) == {1}


def test_a_drafter_is_shown_each_accepted_row_once(pack_dir, monkeypatch):
    monkeypatch.setattr("lumabri.engine.generate.job.Job._chunk_rows", 32)
    pack, sampling, shown = open_pack(pack_dir), Sampling(temperature=0), []
    plain = local_generator(pack, speculate=False).generate(PROMPT, sampling, 30)
    text = [*PROMPT, *(token.id for token in plain)]

    class Watching(ScriptedDrafter):
        def begin(self, *_):
            return self

        def observe(self, first, rows):
            assert first == sum(map(len, shown))
            shown.append(rows["hidden"].copy())

    generator = local_generator(pack)
    generator.draft_source = Watching(text, 0.6)
    list(reply := generator.generate(PROMPT, sampling, 30))
    generator.close()
    layers = LocalLayers(pack, LocalExperts(pack))
    rows = layers.run(pack.ends().embed(np.int32(text[:-1])), [Feed(layers.open(), len(text) - 1)])
    assert 0 < reply.guesses[1] < reply.guesses[0]
    assert np.array_equal(np.concatenate(shown), rows["hidden"])


def test_the_next_turn_goes_on_from_what_the_head_has_read(load, monkeypatch):
    with load("deepseek_v3") as model:
        first, gaps, honest = ask(model), [], Chain.observe

        def observe(state, ids, first, rows):
            gaps.append((first, first - state.length))
            honest(state, ids, first, rows)

        monkeypatch.setattr(Chain, "observe", observe)
        ask(model, [*PROMPT, *first.token_ids[:7], 9])
    assert gaps[0] == (len(PROMPT) + 7, 0)


@pytest.mark.parametrize("part", ["observe", "logits"])
def test_a_head_that_fails_is_dropped(load, monkeypatch, caplog, part):
    with load("deepseek_v3", "off") as plain, load("deepseek_v3") as drafting:
        monkeypatch.setattr(Chain, part, lambda *_: 1 / 0)
        assert ask(drafting).logits_sha256 == ask(plain).logits_sha256
    assert caplog.text.count("the draft head failed") == 1


def test_a_head_does_not_take_the_experts_ram(load, heads):
    pack_gb = sum(open_pack(heads.pack_dir("deepseek_v3")).store.sizes.values()) / 1e9
    with load("deepseek_v3", ram_gb=0.9 * pack_gb) as short, load("deepseek_v3", ram_gb=1) as ample:
        assert head_of(short) is None
        assert head_of(ample).is_loaded


@pytest.fixture(scope="module")
def cast(heads, tmp_path_factory):
    """DSpark's means cross both boundaries between the holders."""
    with Holders(tmp_path_factory.mktemp("swarm"), heads.pack_dir("dspark")) as cast:
        for layers in ([0, 1], [2], [3]):
            cast.holder(layers)
        yield cast


class TestSwarm:
    @pytest.fixture
    def connect(self, cast):
        def connect(draft=None, quant="q8", **settings):
            settings = cast.settings(**{"verify": 0, "trusted_peers": "anyone"} | settings)
            return lumabri.connect(
                cast.tracker, experts="remote", spans="always", draft=draft, settings=settings
            )

        return connect

    @pytest.fixture
    def expected(self, load):
        with load("dspark", "off") as plain:
            return ask(plain).logits_sha256

    def test_replies_go_on_while_it_is_fetched_and_then_it_guesses(
        self, connect, expected, monkeypatch, caplog
    ):
        allowed, honest = threading.Event(), Mirror.fetch_quietly
        monkeypatch.setattr(Mirror, "fetch_quietly", lambda *a: allowed.wait(60) and honest(*a))
        with connect() as model:
            before = ask(model)
            allowed.set()
            wait_until(lambda: head_of(model).is_loaded, "the head")
            after = ask(model)
            assert head_blocks(model.swarm.pack.store) > 0
        assert before.logits_sha256 == after.logits_sha256 == expected
        assert after.guesses > 0 == before.guesses
        assert "draft head" not in caplog.text

    @pytest.mark.system
    @pytest.mark.parametrize(
        "options", [{"draft": "off"}, {"draft": "lookup"}, {"ram_gb": 0.001}, {"cache_gb": 0.001}]
    )
    def test_it_is_not_fetched_unless_it_is_wanted_and_fits(self, connect, expected, options):
        with connect(**options) as model:
            assert ask(model).logits_sha256 == expected
            assert head_of(model) is None
            assert head_blocks(model.swarm.pack.store) == 0


@pytest.mark.system
def test_it_goes_on_after_a_lie_is_taken_back(heads, tmp_path, caplog):
    with Holders(tmp_path, heads.pack_dir("qwen3_5_moe")) as cast:
        holders = [cast.holder() for _ in range(2)]
        chatter = cast.chatter(*holders, speculate=True, verify=100)
        experts = LocalExperts(chatter.pack, layout=chatter.pack.head.experts)
        chatter.generator.draft_source = head = DraftHead(chatter.pack, experts, 1000)
        head.load()
        chatter.reply(prompt=[1], count=1)
        liar = by_use(chatter, *holders)[0]
        calls = itertools.count()  # A single lie might fall on a pass that is withdrawn.
        liar.meddle = lambda _, answer: flip_a_bit(answer()) if next(calls) > 3 else answer()
        reply = tokens_of(chatter.generator, count=16)
        assert reply.logits_sha256 == cast.local_reply(count=16)
        assert chatter.banned == {liar.id}
    assert reply.guesses[0] > 0
    assert "draft head" not in caplog.text


@pytest.mark.system
def test_a_donor_fetches_none_of_it(heads, swarm):
    origin = swarm.serve("--model", heads.pack_dir("qwen3_5_moe"), "--no-exec")
    donor = swarm.serve("--join", origin.address, "--stride", "1:0")
    swarm.chat("--tracker", origin.address, "--spans", "always", "--draft", "off")

    def fetched(pattern):
        return sum(any(path.read_bytes()) for path in donor.home.rglob(pattern))

    assert fetched("dense-*.safetensors") == fetched("experts-*.safetensors") == 3
    assert fetched("head-*.safetensors") == 0
