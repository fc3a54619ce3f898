"""Responses whose replies take long, as OpenAI's client meets them."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import uvicorn
from fastapi import FastAPI, Request

import lumabri
from lumabri.api import delivery
from lumabri.api.openai.requests import ChatRequest
from lumabri.api.openai.writer import ChatWriter
from lumabri.api.translation import Output
from lumabri.engine.text.events import Answer
from lumabri.errors import Unavailable

QUESTION = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def summary(pack_dir, tmp_path_factory):
    settings = lumabri.Settings(tmp_path_factory.mktemp("home"), threads=1)
    with lumabri.load(pack_dir, settings=settings) as model:
        reply = model.complete("a", max_new=1)
        reply.read()
        return reply.summary()


@pytest.fixture
def endings():
    """How each request's reply ends, in turn: with a summary or an error."""
    return []


@pytest.fixture
def client(endings, monkeypatch):
    """Of a server whose replies are silent until it has sent three keep-alives."""
    monkeypatch.setattr(delivery, "KEEP_ALIVE_S", 0.001)
    monkeypatch.setattr(delivery, "STATUS_WAIT_S", 0.001)
    app = FastAPI()

    @app.post("/chat/completions")
    async def chat(request: Request):
        asked, sent = ChatRequest.of(await request.json()), asyncio.Semaphore(0)

        async def items():
            for _ in range(3):
                await sent.acquire()
            yield 0, Answer("Hello")
            if isinstance(ending := endings.pop(0), Exception):
                raise ending
            yield 0, ending

        async def counted(chunks):
            async for chunk in chunks:
                yield chunk
                sent.release()

        parts = ChatWriter(asked.style()), Output("tiny", "fp", 1, items())
        if asked.stream:
            response = delivery.stream_response(*parts)
        else:
            response = await delivery.whole_response(*parts)
        response.body_iterator = counted(response.body_iterator)
        return response

    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.submit(server.run, [listener])
        try:
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
                yield client
        finally:
            server.should_exit = True


def test_a_silent_stream_is_kept_alive_and_ends_with_its_failure(client, endings):
    endings.append(Unavailable("the swarm has gone"))
    chunks = client.chat.completions.create(**QUESTION, stream=True)
    assert next(chunks).choices[0].delta.content == "Hello"
    with pytest.raises(openai.APIError, match="the swarm has gone"):
        next(chunks)


def test_a_whole_response_that_is_late_is_kept_alive(client, endings, summary):
    endings.append(summary)
    response = client.chat.completions.with_raw_response.create(**QUESTION)
    assert response.http_response.text.startswith("\n\n\n")
    assert response.parse().choices[0].message.content == "Hello"


def test_a_failure_after_the_headers_is_no_success_and_is_retried(client, endings, summary):
    endings += [Unavailable("the swarm has gone")] * 2 + [summary]
    with pytest.raises(openai.APIConnectionError):
        client.chat.completions.create(**QUESTION)
    retried = client.with_options(max_retries=1).chat.completions.create(**QUESTION)
    assert (retried.choices[0].message.content, endings) == ("Hello", [])
