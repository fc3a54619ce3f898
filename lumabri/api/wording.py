"""The parts of a response that several APIs write in the same way."""

import json
from dataclasses import asdict

from lumabri.api.bodies import Json
from lumabri.engine.reply import Summary
from lumabri.engine.text.events import Echo, Logprob, Scored


def named_event(event: Json) -> str:
    """A server-sent event that is named after its `type`."""
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def describe_summary(summary: Summary, with_ids: bool) -> Json:
    """The object `lumabri`, which leaves out what the response says anyway."""
    ids = () if with_ids else ("prompt_ids", "token_ids", "tools")
    omitted = ("text", "reasoning", "tool_calls", "finish_reason", *ids)
    return {name: value for name, value in asdict(summary).items() if name not in omitted}


def describe_score(score: Scored) -> Json:
    return _describe_token(score.token) | {"top_logprobs": list(map(_describe_token, score.top))}


def spelling(token: Logprob | Echo) -> str:
    return token.piece.decode(errors="backslashreplace")


def _describe_token(token: Logprob) -> Json:
    return {"token": spelling(token), "logprob": token.logprob, "bytes": list(token.piece)}
