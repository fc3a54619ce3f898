import queue
import threading
from contextlib import contextmanager

import pytest

import lumabri
from lumabri.engine.reply import Summary
from lumabri.engine.reply_thread import ReplyThread
from lumabri.engine.text.events import Answer

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"logit_bias": {256: -100}, "seed": 1}


@pytest.fixture(scope="module")
def model(pack_dir, tmp_path_factory):
    settings = lumabri.Settings(tmp_path_factory.mktemp("home"), threads=1)
    with lumabri.load(pack_dir, context=400, settings=settings) as model:
        yield model


def until_the_end(inbox):
    items = [inbox.get(timeout=60)]
    while not isinstance(items[-1], Summary | BaseException):
        items.append(inbox.get(timeout=60))
    return items


def test_the_events_come_and_then_the_summary_of_a_released_reply(model):
    inbox = queue.SimpleQueue()

    @contextmanager
    def open_reply(_):
        with model.chat(HELLO, max_new=9, **ENDLESS) as reply:
            yield reply
        inbox.put("released")

    ReplyThread(open_reply, inbox.put)
    *events, released, summary = until_the_end(inbox)
    expected = model.chat(HELLO, max_new=9, **ENDLESS).read()
    assert "".join(e.text for e in events if isinstance(e, Answer)) == summary.text == expected
    assert (released, summary.finish_reason) == ("released", "length")


def test_an_error_in_making_the_reply_is_the_only_item(model):
    inbox = queue.SimpleQueue()
    ReplyThread(lambda _: model.chat(HELLO, max_new=-1), inbox.put)
    [error] = until_the_end(inbox)
    assert isinstance(error, lumabri.BadInput)


def test_cancelling_ends_the_wait_for_admission_and_the_reply(model):
    inbox, waiting = queue.SimpleQueue(), threading.Event()

    @contextmanager
    def open_reply(cancellation):
        with model.chat(HELLO, **ENDLESS) as reply:
            waiting.set()
            cancellation.result()
            yield reply

    thread = ReplyThread(open_reply, inbox.put)
    assert waiting.wait(60)
    thread.cancel()
    thread.cancel()
    [summary] = until_the_end(inbox)
    assert (summary.finish_reason, summary.token_ids) == ("cancelled", [])
