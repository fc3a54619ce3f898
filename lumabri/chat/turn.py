"""One reply, from the model to the screen."""

import queue
import threading

from lumabri.chat.display import Display
from lumabri.chat.keyboard import on_interrupt
from lumabri.chat.report import count, footer, peers_used
from lumabri.chat.voice import Outcome, Speech, Voice
from lumabri.engine.text.events import Answer, Reasoning
from lumabri.engine.text.messages import Message

_TICK_S = 0.1

_Inbox = queue.SimpleQueue[Answer | Reasoning | Outcome | BaseException]


def take_turn(voice: Voice, messages: list[Message], display: Display) -> Outcome:
    """Show the reply to `messages` as it comes. Ctrl-C cuts it short.

    The model runs on another thread, so that the screen stays alive while it waits for peers,
    and no interrupt lands in the middle of its bookkeeping.
    """
    swarm = voice.swarm
    before = swarm.view() if swarm else None
    speech = voice.speak(messages)
    if speech.dropped:
        display.note(
            f"The context is full; left out the oldest {count(speech.dropped, 'message')}."
        )
    inbox: _Inbox = queue.SimpleQueue()
    display.is_stopping = False

    def stop() -> None:
        display.is_stopping = True
        speech.cancel()

    with on_interrupt(stop), display.replying():
        threading.Thread(target=_listen, args=(speech, inbox), name="reply", daemon=True).start()
        try:
            outcome = _relay(inbox, display)
        except BaseException:
            speech.cancel()
            raise
    peers = peers_used(before, swarm.view()) if swarm and before else None
    display.conclude(outcome, footer(outcome, peers))
    return outcome


def _listen(speech: Speech, inbox: _Inbox) -> None:
    try:
        for event in speech.events:
            if isinstance(event, Answer | Reasoning):
                inbox.put(event)
        inbox.put(speech.finish())
    except BaseException as error:
        inbox.put(error)


def _relay(inbox: _Inbox, display: Display) -> Outcome:
    while True:
        try:
            item = inbox.get(timeout=_TICK_S)
        except queue.Empty:
            pass
        else:
            if isinstance(item, Outcome):
                return item
            if isinstance(item, BaseException):
                raise item
            display.add(item)
        display.refresh()
