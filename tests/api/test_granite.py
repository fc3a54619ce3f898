import http.client
import json
from contextlib import closing

import pytest

import lumabri
from lumabri.chat.saved import SavedChats
from tests.support import conversations as cases
from tests.support.api import serve_api
from tests.support.swarm import Swarm, wait_until

pytestmark = pytest.mark.granite

QUESTION = [{"role": "user", "content": "What is the weather in Boston?"}]


@pytest.fixture(scope="module")
def api(granite_pack, tmp_path_factory):
    with serve_api(tmp_path_factory.mktemp("api"), "--local", granite_pack) as api:
        yield api


def test_terminal_api_and_python_agree_with_each_other_and_with_transformers(
    api, granite_pack, tmp_path
):
    served = api.chat(cases.MULTI_TURN, temperature=0.8, seed=5, max_tokens=24)
    with lumabri.load(granite_pack) as model:
        reply = model.chat(cases.MULTI_TURN, date=cases.DATE, temperature=0.8, seed=5, max_new=24)
        reply.read()
    *earlier, last = cases.MULTI_TURN
    chats = SavedChats(tmp_path)
    chats.save("earlier", api.model, earlier)
    flags = "--date", cases.DATE, "--temperature", 0.8, "--seed", 5, "--max-new", 24, "--json"
    with Swarm(tmp_path) as swarm:
        typed = f"/load {chats.path('earlier')}\n{last['content']}\n"
        shown = json.loads(swarm.run("chat", "--local", granite_pack, *flags, stdin=typed).stdout)

    expected = cases.references()["granite"]["multi_turn"]
    assert shown["prompt_ids"] == served.lumabri["prompt_ids"] == reply.prompt_ids == expected
    assert shown["token_ids"] == served.lumabri["token_ids"] == reply.token_ids
    assert shown["text"] == served.choices[0].message.content == reply.text
    tomorrow = api.chat(cases.MULTI_TURN, {"date": "2026-02-01"}, max_tokens=1).lumabri
    assert tomorrow["date"] == "2026-02-01"
    assert tomorrow["prompt_ids"] != expected


def test_a_client_that_drops_in_a_long_prompt_and_retries_reads_at_most_half_again(api):
    body = {"prompt": list(range(1000, 5000)), "max_tokens": 1}
    with closing(http.client.HTTPConnection(*api.address)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}))
        with connection.getresponse() as response:
            assert response.status == 200
            assert api.state()["memory"]["tokens"] < 2048, "the headers waited for the prompt"
            # The pass that follows this position is the one that holds 60% of the prompt.
            wait_until(lambda: api.state()["memory"]["tokens"] >= 2048)
    _, retry = api.request("/v1/completions", json.dumps(body).encode())
    assert 2048 <= retry["usage"]["prompt_tokens_details"]["cached_tokens"] <= 2560


def test_a_tool_call_goes_there_and_back(api):
    request = {"tools": cases.TOOLS[:1], "max_tokens": 80}
    [asked] = api.chat(QUESTION, **request).choices
    assert (asked.finish_reason, asked.message.content) == ("tool_calls", None), asked
    [call] = asked.message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Boston"}

    streaming = api.client.chat.completions.stream
    with streaming(model=api.model, messages=QUESTION, temperature=0, **request) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.id, streamed.function.arguments) == (call.id, call.function.arguments)

    weather = json.dumps({"temperature_celsius": 17, "sky": "foggy"})
    result = {"role": "tool", "tool_call_id": call.id, "content": weather}
    [answered] = api.chat([*QUESTION, asked.message, result], **request).choices
    assert answered.finish_reason == "stop"
    assert "17" in answered.message.content
    assert api.chat(QUESTION, tool_choice="none", tools=cases.TOOLS).choices[0].message.content
