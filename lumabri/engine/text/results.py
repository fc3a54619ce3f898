"""Matches each tool's result to its call, however a client has ordered or labelled them."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

_Message = dict[str, Any]


def order_results(messages: Iterable[_Message]) -> Iterator[_Message]:
    """The same number of messages, with results after their calls and in the calls' order.

    A result whose call is gone, as when a client trims its history, becomes a user's message.
    """
    reply, last_role = _Reply(), ""
    for message in messages:
        role = message["role"]
        if role == "assistant" and last_role != "assistant":
            yield from reply.aftermath()
            reply = _Reply()
        if role == "assistant":
            reply.add_calls(message.get("tool_calls", ()))
            yield message
        else:
            reply.add_following(message)
        last_role = role
    yield from reply.aftermath()


class _Reply:
    """The calls of consecutive messages of the assistant, and what comes before its next."""

    def __init__(self) -> None:
        self._calls: list[_Message] = []
        # These are the indexes of the calls that a result with each label could answer.
        self._candidates = defaultdict[tuple[str, str], deque[int]](deque)
        self._results = defaultdict[int, list[_Message]](list)
        self._others: list[_Message] = []

    def add_calls(self, calls: Iterable[_Message]) -> None:
        for call in calls:
            for label in (("id", call["id"]), ("name", call["function"]["name"]), ("name", "")):
                self._candidates[label].append(len(self._calls))
            self._calls.append(call)

    def add_following(self, message: _Message) -> None:
        if message["role"] != "tool":
            self._others.append(message)
        elif (index := self._find_call(message)) is None:
            called = message.get("name") or message.get("tool_call_id") or "a tool"
            content = f"The result of {called}:\n{message['content']}"
            self._others.append({"role": "user", "content": content})
        else:
            call = self._calls[index]
            labels = {"tool_call_id": call["id"], "name": call["function"]["name"]}
            self._results[index].append(message | labels)

    def aftermath(self) -> list[_Message]:
        results = [result for index in sorted(self._results) for result in self._results[index]]
        return results + self._others

    def _find_call(self, result: _Message) -> int | None:
        """The first that fits and has no result yet, or else the last that fits."""
        call_id = result.get("tool_call_id")
        fitting = self._candidates[("id", call_id) if call_id else ("name", result.get("name", ""))]
        while len(fitting) > 1 and fitting[0] in self._results:
            fitting.popleft()
        return fitting[0] if fitting else None
