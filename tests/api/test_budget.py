"""The memory budget, on a tiny model whose conversations are large."""

import http.client
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest

import lumabri
from lumabri.api import budget
from lumabri.api.models import Models
from lumabri.api.sources import LocalSource
from lumabri.engine import footprint
from lumabri.engine.fixture import write_fixture
from lumabri.engine.generate import prefixes, scheduler
from lumabri.engine.seams import EXACT_REWIND
from lumabri.limits import MAX_REQUESTS
from lumabri.telemetry import no_progress
from tests.support.api import serve_api, write_wide
from tests.support.footprint import peak_bytes
from tests.support.swarm import Swarm, wait_until

BUDGET_BYTES, TOKEN_BYTES = 120_000_000, 32 << 10
THREADS_BYTES = 4_000_000  # Their stacks, and the code that only a busy server runs, take 2 to 3.
ENDLESS = {"logit_bias": {"256": -100}}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_wide(tmp_path_factory.mktemp("model") / "wide")


@pytest.fixture(scope="module")
def api(wide, tmp_path_factory):
    # Each heap that a pass has used keeps its 20 MB of working memory, and `rest_bytes` has one.
    env = {"LUMABRI_API_GB": str(BUDGET_BYTES / 1e9), "MALLOC_ARENA_MAX": "1"}
    with serve_api(tmp_path_factory.mktemp("api"), "--local", wide, "--ctx", 2048, env=env) as api:
        complete(api, [99] * 512, 1)
        # The weights and the working memory of a pass are outside the budget.
        api.rest_bytes = peak_bytes(api.process.pid) - 512 * TOKEN_BYTES
        yield api


def choose_context(checkpoint, settings):
    """The budget's size, and the context that a model gets in it."""
    source = LocalSource([str(checkpoint)], None, settings, no_progress)
    with closing(Models(source, settings, None)) as models:
        models.start()
        return models.budget.size_bytes, models.card(checkpoint.name)["context_length"]


def longest(api):
    return api.state()["model"]["context_length"]


def begin(api, **fields):
    connection = http.client.HTTPConnection(*api.address)
    connection.request("POST", "/v1/completions", json.dumps({"prompt": "a", **ENDLESS, **fields}))
    return closing(connection)


def complete(api, prompt, max_tokens):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, **ENDLESS}
    status, answer = api.request("/v1/completions", json.dumps(body).encode())
    assert status == 200, answer
    return answer


def test_a_prefix_counts_once_so_that_those_who_share_it_run_together(api):
    prompt = [99] * 960
    with ExitStack() as stack:
        for number in range(5):  # With a copy each, three would fit.
            stack.enter_context(begin(api, prompt=[*prompt, number], max_tokens=190))
        wait_until(lambda: (now := api.state())["requests"] == 5 and not now["memory"]["waiting"])
        assert api.state()["memory"]["taken_bytes"] < BUDGET_BYTES


def test_requests_past_the_budget_wait_and_are_all_answered(api):
    prompts = [[number] + [7] * 500 for number in range(16)]  # Together they take 300 MB.
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = [pool.submit(complete, api, prompt, 40) for prompt in prompts]
        wait_until(lambda: api.state()["memory"]["waiting"] > len(prompts) / 2)
    assert peak_bytes(api.process.pid) - api.rest_bytes < BUDGET_BYTES + THREADS_BYTES
    alone = complete(api, prompts[5], 40)
    assert answers[5].result()["lumabri"]["logits_sha256"] == alone["lumabri"]["logits_sha256"]


def test_the_queue_is_bounded_and_a_client_may_leave_it(api):
    with ExitStack() as stack:
        for _ in range(MAX_REQUESTS):
            stack.enter_context(begin(api, max_tokens=longest(api) - 1))
        wait_until(lambda: api.state()["requests"] == MAX_REQUESTS)
        wait_until(lambda: api.state()["memory"]["waiting"] > MAX_REQUESTS / 2)
    wait_until(lambda: api.state()["requests"] == api.state()["memory"]["waiting"] == 0)
    assert api.chat().choices


def test_what_could_never_fit_is_refused_with_what_would(api):
    most = longest(api)
    for text, max_tokens in (("a" * most, None), ("a", most)):
        with pytest.raises(
            openai.BadRequestError, match=f"0.12 GB holds {most}; .*API_GB"
        ) as error:
            api.chat(text, max_tokens=max_tokens)
        assert error.value.code == "context_length_exceeded"
    assert complete(api, [1] * (most - 1), 1)["usage"]["total_tokens"] == most


def test_without_max_tokens_a_reply_takes_what_fits(api):
    most = longest(api)
    reply = api.chat("a" * (most - 100), max_tokens=None, **ENDLESS)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (most, "length")
    turns = [{"role": "user", "content": "a" * most}, {"role": "user", "content": "Hi"}]
    assert api.chat(turns, {"drop_oldest": True}).lumabri["dropped"] == 1


def test_a_budget_that_holds_nothing_is_refused_with_one_that_holds_all(wide, tmp_path):
    with Swarm(tmp_path) as swarm:
        refused = swarm.run("api", "--local", wide, "--port", 0, env={"LUMABRI_API_GB": "0.001"})
    assert refused.returncode == 1
    enough = re.search(r"too small for any request; set LUMABRI_API_GB to (\S+)", refused.stderr)
    settings = lumabri.Settings(tmp_path, api_gb=float(enough[1]))
    assert choose_context(wide, settings)[1] == 8192


@pytest.mark.parametrize(("spare_gb", "budget_gb"), [(9, 4.5), (0.8, 0.55), (0.3, 0.3)])
def test_the_default_is_half_of_spare_ram_or_what_one_context_needs(
    wide, tmp_path, monkeypatch, spare_gb, budget_gb
):
    monkeypatch.setattr(budget, "spare_ram_bytes", lambda settings: int(spare_gb * 1e9))
    settings = lumabri.Settings(tmp_path)
    size_bytes, _ = choose_context(wide, settings)
    # A context and the cache are 8,192 tokens of 32 KiB each.
    assert size_bytes / 1e9 == pytest.approx(budget_gb, abs=0.01)


def test_the_default_context_is_the_models_own_as_far_as_the_budget_goes(tmp_path):
    long = write_fixture(
        tmp_path / "long", num_attention_heads=8, num_key_value_heads=8, head_dim=256,
        max_position_embeddings=131072,
    )  # fmt: skip
    assert choose_context(long, lumabri.Settings(tmp_path, api_gb=10))[1] == 131072
    _, context = choose_context(long, lumabri.Settings(tmp_path, api_gb=2))
    assert context == pytest.approx(2e9 / 2 / TOKEN_BYTES, rel=0.02)  # The cache has the rest.


def test_replies_take_memory_as_they_grow_and_are_the_same_if_it_runs_out(wide, tmp_path):
    env = {"LUMABRI_API_GB": "0.06"}  # Three replies can start in it, and two can end.
    with serve_api(tmp_path, "--local", wide, env=env) as api, ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(complete, api, [number], 750) for number in range(3)]
        wait_until(lambda: (now := api.state())["requests"] == 3 and not now["memory"]["waiting"])
        wait_until(lambda: api.state()["memory"]["waiting"])
        assert api.state()["memory"]["taken_bytes"] <= 0.06e9
        digests = [answer.result()["lumabri"]["logits_sha256"] for answer in answers]
        assert digests == [complete(api, [n], 750)["lumabri"]["logits_sha256"] for n in range(3)]


def test_the_budget_counts_what_the_scheduler_keeps():
    assert footprint._CACHED_CONVERSATIONS == prefixes._KEPT
    assert footprint._UNCHECKED_LOGIT_ROWS == scheduler._HELD_TOKENS_IN_ALL
    assert footprint._UNREAD_LOGIT_ROWS >= scheduler._LEAD_TOKENS + EXACT_REWIND
