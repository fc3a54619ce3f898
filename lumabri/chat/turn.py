"""One reply, from the model to the screen."""

import queue
from contextlib import closing

from lumabri.chat.display import Display
from lumabri.chat.keyboard import on_interrupt
from lumabri.chat.models import ChatModel, FinishedReply, PendingReply
from lumabri.chat.report import count, footer, peers_used
from lumabri.engine.reply_thread import ReplyThread
from lumabri.engine.text.events import Answer, Event, Reasoning
from lumabri.engine.text.messages import Message

_TICK_S = 0.05

_Inbox = queue.SimpleQueue[Event | FinishedReply | BaseException]


def take_turn(model: ChatModel, messages: list[Message], display: Display) -> FinishedReply:
    """Show the reply to `messages` as it comes. Ctrl-C cuts it short.

    The model runs on another thread, so that the screen stays alive while it waits for peers,
    and no interrupt lands in the middle of its bookkeeping.
    """
    swarm = model.swarm
    before = swarm.view() if swarm else None
    pending = model.begin_reply(messages)
    if pending.dropped:
        display.note(
            f"The context is full; left out the oldest {count(pending.dropped, 'message')}."
        )
    inbox: _Inbox = queue.SimpleQueue()
    display.is_stopping = False

    def stop() -> None:
        display.is_stopping = True
        pending.cancel()

    with on_interrupt(stop), display.replying():
        thread = ReplyThread(lambda _: closing(pending), inbox.put)
        try:
            reply = _show(pending, inbox, display)
        except BaseException:
            thread.cancel()
            raise
    peers = peers_used(before, swarm.view()) if swarm and before else None
    display.conclude(reply, footer(reply, peers))
    return reply


def _show(pending: PendingReply, inbox: _Inbox, display: Display) -> FinishedReply:
    while True:
        try:
            item = inbox.get(timeout=_TICK_S)
        except queue.Empty:
            item = None
        if isinstance(item, FinishedReply):
            return item
        if isinstance(item, BaseException):
            raise item
        if isinstance(item, Answer | Reasoning):
            display.add(item)
        # Checked tokens come in bursts, and the unchecked text follows the last of them.
        if inbox.empty():
            display.refresh(pending.unchecked_text)
