"""`lumabri api` as a real process, with OpenAI's own client."""

import json
import re
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlsplit

import openai

from lumabri.engine.fixture import write_fixture
from tests.support.conversations import DATE
from tests.support.swarm import LUMABRI, TIMEOUT_S, environment


class Api:
    def __init__(self, process, url, key, log):
        self.process, self.url, self.log = process, url, log
        self.address = urlsplit(url).hostname, urlsplit(url).port
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)
        self.model = self.client.models.list().data[0].id

    def chat(self, messages="Hello", extra=None, **parameters):
        """Greedy and short, unless told otherwise."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        parameters = {"model": self.model, "temperature": 0, "max_tokens": 12} | parameters
        extra = {"return_token_ids": True} | (extra or {})
        return self.client.chat.completions.create(
            messages=messages, extra_body=extra, **parameters
        )

    def request(self, path, body=None, **headers):
        """The status and JSON of a request that no well-behaved client would make."""
        request = urllib.request.Request(self.url + path, body, headers)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)

    def state(self):
        return self.request("/swarm")[1]


@contextmanager
def serve_api(home, *flags, key=None, env=None, prefix=()):
    """On leaving, it must stop cleanly, and have logged no traceback."""
    env = {"LUMABRI_DATE": DATE, "LUMABRI_API_KEY": key or ""} | (env or {})
    home.mkdir(exist_ok=True)
    log = home / "api.log"
    command = [*prefix, *LUMABRI, "api", "--port", "0", *map(str, flags)]
    with (
        log.open("wb") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=environment(home, env), text=True
        ) as process,
    ):
        try:
            ready = re.search(r"ready.*?(http://\S+)", process.stdout.readline())
            assert ready, log.read_text()
            api = Api(process, ready[1], key, log)
            with api.client:
                yield api
            process.terminate()
            assert process.wait(TIMEOUT_S) == 0
        finally:
            process.kill()
    assert "Traceback" not in log.read_text(), log.read_text()


def write_wide(folder):
    """A tiny checkpoint whose conversations take 32 KiB a token. Granite's take 48."""
    return write_fixture(folder, num_attention_heads=8, num_key_value_heads=8, head_dim=256)


def write_thinker(folder):
    """A tiny checkpoint whose prompts end inside `<think>`, unless thinking is turned off."""
    tokenizer = write_fixture(folder) / "tokenizer.json"
    text = tokenizer.read_text().replace("<260>", "<think>").replace("<261>", "</think>")
    tokenizer.write_text(text)
    (folder / "chat_template.jinja").write_text(
        "{{ messages[-1].content }}{{ '</think>' if enable_thinking is false else '<think>' }}"
    )
    return folder


def write_caller(folder):
    """A tiny checkpoint that reasons and calls tools in Qwen3's format."""
    tokenizer = write_thinker(folder) / "tokenizer.json"
    text = tokenizer.read_text().replace("<262>", "<tool_call>").replace("<263>", "</tool_call>")
    tokenizer.write_text(text)
    with (folder / "chat_template.jinja").open("a") as template:
        template.write("{# arguments within <tool_call></tool_call> #}")
    return folder
