"""Reads one reply on a thread of its own, so that whoever shows it never waits for the model."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, suppress
from typing import Protocol, TypeVar

from lumabri.engine.text.events import Event

_End = TypeVar("_End", covariant=True)

Cancellation = Future[None]
"""It is done once the reply has been cancelled. Wait on it, or give it a callback."""


class ReadableReply(Protocol[_End]):
    """What the thread needs of a reply. `Reply` is one."""

    def events(self) -> Iterator[Event]: ...

    def cancel(self) -> None: ...

    def summary(self) -> _End: ...


class ReplyThread:
    """Starts at once, and calls both of its functions on the new thread.

    `open_reply` makes the reply, as a context manager that closes it. It may wait before it hands
    the reply over, such as for memory, and should stop waiting when the `Cancellation` is done.

    `deliver` gets each event, and then exactly one more item: the reply's summary, or the error
    that ended it. By then the reply is closed, and whatever `open_reply` held has been released.
    """

    def __init__(
        self,
        open_reply: Callable[[Cancellation], AbstractContextManager[ReadableReply[_End]]],
        deliver: Callable[[Event | _End | BaseException], None],
    ) -> None:
        self._cancellation = Cancellation()
        threading.Thread(
            target=self._read, args=(open_reply, deliver), name="reply", daemon=True
        ).start()

    def cancel(self) -> None:
        """Make the reply end soon. Any thread may call it, even before the reply exists."""
        with suppress(InvalidStateError):  # It was cancelled already.
            self._cancellation.set_result(None)

    def _read(
        self,
        open_reply: Callable[[Cancellation], AbstractContextManager[ReadableReply[_End]]],
        deliver: Callable[[Event | _End | BaseException], None],
    ) -> None:
        try:
            with open_reply(self._cancellation) as reply:
                # If the cancellation came first, the callback runs here and now.
                self._cancellation.add_done_callback(lambda _: reply.cancel())
                for event in reply.events():
                    deliver(event)
            summary = reply.summary()
        except BaseException as error:
            deliver(error)
        else:
            deliver(summary)
