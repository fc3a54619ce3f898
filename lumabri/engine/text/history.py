"""Fits a conversation to a template that would refuse it, or leave a part of it out.

What a template loses is found by trying: it is given a tracer in place of each text. A
conversation that it takes whole is never changed.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle, groupby, takewhile
from operator import itemgetter

from lumabri.engine.text.messages import Conversation, Message
from lumabri.engine.text.template import Objection
from lumabri.errors import BadInput

Render = Callable[[Conversation, int | None], str]
"""Writes a prompt, and cuts it at so many characters."""

_Place = tuple[int, str]  # This is a message's index, and one of its keys.


def write_whole(conversation: Conversation, render: Render, cut_chars: int | None) -> str:
    """The prompt for the first arrangement of the messages in which the template shows them all."""
    errors: list[BadInput] = []
    for messages in _arrangements(conversation.messages):
        attempt = replace(conversation, messages=messages)
        try:
            is_plain = not errors and _is_plain(messages)
            lost = [] if is_plain else _lost(attempt, render)
            if any(key != "content" for _, key in lost):
                attempt = replace(attempt, messages=_moved_into_content(messages, lost))
                lost = _lost(attempt, render)
            if not lost:
                return render(attempt, cut_chars)
        except Objection as objection:
            errors.append(objection)
            continue
        index, key = lost[0]
        cause = f"the {key} of a message from the {messages[index]['role']}"
        errors.append(BadInput(f"the model's chat template has no place for {cause}; leave it out"))
    raise errors[-1]


def leading_systems(messages: list[Message]) -> int:
    """How many system messages the conversation begins with."""
    return len(list(takewhile(lambda message: message["role"] == "system", messages)))


def _arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """Each is further from what the client sent than the one before it."""
    messages = list(_calls_beside_results(messages))
    yield messages
    for change in (_one_system_first, _later_systems_as_user, _alternating, _without_system):
        if (changed := change(messages)) != messages:
            yield (messages := changed)


# Finding what is lost


def _is_plain(messages: list[Message]) -> bool:
    """Questions and answers by turns, which every template is made for."""
    turns = zip(messages, cycle(("user", "assistant")))
    return all(m["role"] == role and m.keys() == {"role", "content"} for m, role in turns)


def _lost(conversation: Conversation, render: Render) -> list[_Place]:
    messages = conversation.messages
    places, traced = list(_places(conversation)), list(map(_outline, messages))
    for number, (index, key) in enumerate(places):
        traced[index][key] = f"tracer{number}x"
    prompt = render(replace(conversation, messages=traced, tools=conversation.tools[:1]), None)
    found = set(re.findall(r"tracer(\d+)x", prompt))
    return [place for number, place in enumerate(places) if str(number) not in found]


def _outline(message: Message) -> Message:
    """A copy without the long texts that need no tracer, so that it is quick to write."""
    outline = message | ({"reasoning_content": "."} if "reasoning_content" in message else {})
    if calls := message.get("tool_calls"):
        outline["tool_calls"] = [c | {"function": c["function"] | {"arguments": {}}} for c in calls]
    return outline


def _places(conversation: Conversation) -> Iterator[_Place]:
    """The texts that the model must see."""
    messages = conversation.messages
    assistants = {message.get("name") for message in messages if message["role"] == "assistant"}
    # A lone assistant's name tells it nothing, and it would learn to sign its replies.
    named_roles = {"system", "user"} | ({"assistant"} if len(assistants - {None}) > 1 else set())
    for index, message in enumerate(messages):
        if message["content"].strip():
            yield index, "content"
        if "name" in message and message["role"] in named_roles:
            yield index, "name"
    # Models are trained without the reasoning of turns that are over.
    for index, message in reversed(list(enumerate(messages))):
        is_begun = conversation.continues and message is messages[-1] and message["content"]
        if not (is_begun or "tool_calls" in message or message["role"] in ("tool", "system")):
            break
        if message.get("reasoning_content", "").strip():
            yield index, "reasoning_content"


def _moved_into_content(messages: list[Message], lost: list[_Place]) -> list[Message]:
    moved = [dict(message) for message in messages]
    for index, key in lost:
        message = moved[index]
        if key == "name":
            message["content"] = f"{message.pop('name')}: {message['content']}"
        elif key == "reasoning_content":
            message["content"] = _paragraphs([message.pop(key), message["content"]])
    return moved


# The arrangements


def _calls_beside_results(messages: list[Message]) -> Iterator[Message]:
    """Some clients split one reply into several messages, which parts calls from their results."""
    runs = [list(run) for _, run in groupby(messages, key=itemgetter("role"))]
    for run, following in zip(runs, [*runs[1:], []], strict=True):
        last_ids = {call["id"] for call in run[-1].get("tool_calls", ())}
        answered = {message["tool_call_id"] for message in following if message["role"] == "tool"}
        yield from run if answered <= last_ids else [_merged(run)]


def _one_system_first(messages: list[Message]) -> list[Message]:
    count = leading_systems(messages)
    return [_merged(messages[:count]), *messages[count:]] if count else messages


def _later_systems_as_user(messages: list[Message]) -> list[Message]:
    """They keep their place, so that the prompt before them stays the same, and stays cached."""
    return [messages[0], *map(_system_as_user, messages[1:])]


def _alternating(messages: list[Message]) -> list[Message]:
    """The user speaks first, nobody speaks twice running, and the assistant is never silent."""
    count = leading_systems(messages)
    turns = [m for m in messages[count:] if m["role"] != "assistant" or _says_something(m)]
    if not turns or turns[0]["role"] != "user":
        turns.insert(0, {"role": "user", "content": ""})
    arranged = messages[:count]
    for role, run in groupby(turns, key=itemgetter("role")):
        together = list(run)
        arranged += together if role == "tool" else [_merged(together)]
    return arranged


def _without_system(messages: list[Message]) -> list[Message]:
    return _alternating(list(map(_system_as_user, messages)))


def _system_as_user(message: Message) -> Message:
    return message | {"role": "user"} if message["role"] == "system" else message


def _says_something(message: Message) -> bool:
    return bool(message["content"]) or "tool_calls" in message


def _merged(run: list[Message]) -> Message:
    """Messages of one role, as one."""
    if len({message.get("name") for message in run}) > 1:
        names = [(index, "name") for index, message in enumerate(run) if "name" in message]
        run = _moved_into_content(run, names)
    merged = run[0] | {"content": _paragraphs([message["content"] for message in run])}
    if reasoning := _paragraphs([message.get("reasoning_content", "") for message in run]):
        merged["reasoning_content"] = reasoning
    if calls := [call for message in run for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
