"""Requests that are cheap to send and would be costly to take at their word."""

import json
from collections.abc import Callable
from typing import NamedTuple

from lumabri.limits import MAX_CONVERSATION_BYTES, MAX_JSON_VALUES

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = b'"messages":[{"role":"user","content":"Hi"}]'

_ROOM_BYTES = MAX_CONVERSATION_BYTES - 1000
_JUST_UNDER = MAX_JSON_VALUES - 100


class BadRequest(NamedTuple):
    body: Callable[[], bytes]
    cause: str  # A part of the message that refuses it.
    path: str = CHAT
    status: int = 400


def _fill(head, item, tail, count=None):
    """The item over and over, for 16 MB or `count` times."""
    return lambda: head + item * (count or _ROOM_BYTES // len(item)) + tail


def _numbered(head, item, tail, count):
    return lambda: head + b",".join(item % number for number in range(count)) + tail


def _message(item, field=b"content", count=None):
    return _fill(b'{"messages":[{"role":"user","%s":"' % field, item, b'"}]}', count)


def _calls(arguments, count):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    message = {"role": "assistant", "tool_calls": [call] * count}
    return json.dumps({"messages": [message]}).encode()


_TOOL = b'{"function":{"name":"f"}},'
_THOUGHT = b'{"type":"thinking","thinking":"%s"},' % (b"a" * 400)
_TURN = b'{"role":"user","content":"%s"},' % (b"a" * 1000)

BAD_REQUESTS = {
    "numbers for messages, 2 MB": BadRequest(
        _fill(b'{"messages":[', b"1,", b"1]}", 1 << 20), "JSON values"
    ),
    "numbers for messages": BadRequest(_fill(b'{"messages":[', b"1,", b"1]}"), "JSON values"),
    "numbers for messages, within the limit": BadRequest(
        _fill(b'{"messages":[', b"1,", b"1]}", _JUST_UNDER), "messages is not valid"
    ),
    "empty objects": BadRequest(_fill(b'{"messages":[', b"{},", b"{}]}"), "JSON values"),
    "empty strings": BadRequest(_fill(b'{"stop":[', b'"",', b'""]}'), "JSON values"),
    "values behind an escaped quote": BadRequest(
        _fill(rb'{"user":"\"\\","messages":[', b"[],", b"[]]}"), "JSON values"
    ),
    "deep lists": BadRequest(_fill(b"", b"[", b""), "JSON values"),
    "deep lists, within the limit": BadRequest(_fill(b"", b"[", b"", _JUST_UNDER), "not JSON"),
    "a deep message": BadRequest(
        lambda: b'{"messages":[{"role":"user","content":%s}]}' % (b"[" * 99 + b"]" * 99), "nested"
    ),
    "a million bad biases": BadRequest(
        _numbered(b'{%s,"logit_bias":{' % HELLO, b'"%d":"x"', b"}}", 10**6), "JSON values"
    ),
    "bad biases, within the limit": BadRequest(
        _numbered(b'{%s,"logit_bias":{' % HELLO, b'"%d":"x"', b"}}", _JUST_UNDER), "logit_bias"
    ),
    "good biases": BadRequest(
        _numbered(b'{%s,"logit_bias":{' % HELLO, b'"%d":1', b"}}", _JUST_UNDER), "at most 32768"
    ),
    "unknown fields": BadRequest(
        _numbered(b"{%s," % HELLO, b'"x%d":1', b"}", _JUST_UNDER), "x0 is not supported"
    ),
    "unknown stream options": BadRequest(
        _numbered(b'{%s,"stream_options":{' % HELLO, b'"x%d":1', b"}}", _JUST_UNDER),
        "stream_options.x0 is not supported",
    ),
    "a long field's name": BadRequest(_fill(b'{%s,"' % HELLO, b"x", b'":1}'), "not supported"),
    "a long model's name": BadRequest(
        _fill(b'{%s,"model":"' % HELLO, b"x", b'"}'), "not served here", status=404
    ),
    "a long number": BadRequest(_fill(b'{%s,"seed":' % HELLO, b"9", b"}"), "not JSON"),
    "an unfinished string of escapes": BadRequest(_fill(b'{"user":"', rb"\\\"", b""), "not JSON"),
    "many stop strings": BadRequest(
        _fill(b'{%s,"stop":[' % HELLO, b'"%s",' % (b"s" * 100), b'"s"]}'), "stop is out of bounds"
    ),
    "numbers for stop strings": BadRequest(
        _fill(b'{%s,"stop":[' % HELLO, b"1,", b"1]}", _JUST_UNDER), "stop is not valid"
    ),
    "a long stop string": BadRequest(
        _fill(b'{%s,"stop":"' % HELLO, b"s", b'"}'), "stop is out of bounds"
    ),
    "many tools": BadRequest(
        _fill(b'{%s,"tools":[' % HELLO, _TOOL, _TOOL[:-1] + b"]}", 80_000), "at most 1024"
    ),
    "a long tool": BadRequest(
        _fill(b'{%s,"tools":[{"function":{"name":"f","description":"' % HELLO, b"d", b'"}}]}'),
        "the context holds",
    ),
    "many messages": BadRequest(
        _fill(b'{"messages":[', _TURN, _TURN[:-1] + b"]}"), "the context holds"
    ),
    "many parts": BadRequest(
        _fill(b'{"messages":[{"role":"user","content":[', b'"a",', b"1]}]}", _JUST_UNDER),
        "only text",
    ),
    "a long message": BadRequest(_message(b"a "), "the context holds"),
    "a long message of wide characters": BadRequest(
        _message("😀".encode() + b"a" * 1000), "the context holds"
    ),
    "a long message of control tokens": BadRequest(_message(b"<|endoftext|>"), "the context holds"),
    "a message that only tokenizing shows to be too long": BadRequest(
        _message("😀".encode(), count=250_000), "the context holds"
    ),
    "long reasoning": BadRequest(
        _fill(
            b'{"messages":[{"role":"user","content":"a"},'
            b'{"role":"assistant","content":"b","reasoning_content":"',
            b"<",
            b'"}]}',
        ),
        "the context holds",
    ),
    "a long last turn, with drop_oldest": BadRequest(
        _fill(b'{"drop_oldest":true,"messages":[{"role":"user","content":"', b"a", b'"}]}'),
        "the context holds",
    ),
    "values inside arguments": BadRequest(
        lambda: _calls('{"a":[' + "[]," * 5_000_000 + "[]]}", 1), "arguments have over"
    ),
    "values spread over arguments": BadRequest(
        lambda: _calls('{"a":[' + "[]," * 5000 + "[]]}", 1000), "arguments have over"
    ),
    "a long prompt": BadRequest(
        _fill(b'{"prompt":"', b"a ", b'"}'), "the context holds", COMPLETIONS
    ),
    "many ids": BadRequest(_fill(b'{"prompt":[', b"1,", b"1]}"), "JSON values", COMPLETIONS),
    "nulls for ids": BadRequest(
        _fill(b'{"prompt":[', b"null,", b"1]}", _JUST_UNDER), "prompt is not valid", COMPLETIONS
    ),
    "a long input": BadRequest(_fill(b'{"input":"', b"a ", b'"}'), "the context holds", RESPONSES),
    "many blocks of thinking": BadRequest(
        _fill(b'{"messages":[{"role":"assistant","content":[', _THOUGHT, _THOUGHT[:-1] + b"]}]}"),
        "the context holds",
        MESSAGES,
    ),
}
