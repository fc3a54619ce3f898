"""`return_progress`."""

import asyncio
from types import SimpleNamespace

from lumabri.api.progress import ReplyProgress
from lumabri.telemetry import Tally
from tests.support.api import serve_api


def test_news_comes_while_nothing_else_does_and_only_once():
    tally = Tally()
    tally.add(failovers=3, bytes_fetched=5)
    progress = ReplyProgress(tally)
    progress.follow(SimpleNamespace(prompt_ids=range(2000), reused=100))

    async def read():
        tokens = asyncio.Queue()

        async def items():
            while token := await tokens.get():
                yield token

        stream = progress.among(items())
        seen = [await anext(stream)]
        progress.note("Reading the prompt", 612, 2000)
        tally.add(failovers=1, bytes_fetched=7)
        seen.append(await anext(stream))
        tally.add(failovers=1, lies=1)
        for token in ("a", "b", None):
            tokens.put_nowait(token)
        return seen + [each async for each in stream]

    *news, first, second = asyncio.run(read())
    assert (first, second) == ("a", "b")
    prompts = [each["prompt_progress"] for each in news]
    assert [(p["processed"], p["bytes_fetched"]) for p in prompts] == [
        (100, 0),
        (612, 7),
        (2000, 7),
    ]
    notices = [" ".join(each.get("notices", [])) for each in news]
    assert [("stopped" in n, "wrong" in n) for n in notices] == [(0, 0), (1, 0), (0, 1)]


def test_openais_client_reads_the_same_reply_with_it(pack_dir, tmp_path):
    with serve_api(tmp_path, "--local", pack_dir) as api:
        plain = list(api.chat(stream=True, logit_bias={"64": 100}))
        told = list(api.chat(stream=True, logit_bias={"64": 100}, extra={"return_progress": True}))

    def joined(chunks, field):
        return "".join(getattr(chunk.choices[0].delta, field) or "" for chunk in chunks)

    assert joined(told, "content") == joined(plain, "content") == "a" * 12
    assert joined(told, "role") == "assistant"
    assert not any("prompt_progress" in chunk.model_extra for chunk in plain)
    *_, last = (c.prompt_progress for c in told if "prompt_progress" in c.model_extra)
    summary = told[-1].lumabri
    assert last["processed"] == last["total"] == len(summary["prompt_ids"])
    assert last["cache"] == summary["reused"] > 0
