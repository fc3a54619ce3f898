"""What a constraint costs, on real Granite.

Each round makes a constrained reply, and a free one of the same length from the same prompt, in
turns. Speculation is off, since it gains more on some texts than on others. "Cost" compares their
median times for a token. "Masks" is the time in the grammar and in drawing, beyond a free reply's
drawing, as a share of a free token; it is the same cost without the noise of the layers.
"Before" is the time to check and compile the request's schemas.
"""

import argparse
import statistics
import time
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import lumabri
from benchmarks import machine
from lumabri import kernels
from lumabri.engine.generate.reply_job import ReplyJob
from lumabri.engine.model import Model
from lumabri.engine.packing import ensure_pack
from lumabri.engine.prompts import Prompt
from lumabri.settings import Settings
from tests.support.conversations import DATE, TOOLS
from tests.support.models import GRANITE, LASTING_HOME
from tests.support.schemas import json_schema, tool

_PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "born": {"type": "string", "format": "date"},
    "prizes": {"type": "integer", "minimum": 0},
    "field": {"enum": ["physics", "chemistry", "biology"]},
    "known_for": {"type": "string"},
}
_PEOPLE = {
    "type": "array",
    "minItems": 5,
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON)},
}
_ANY_OBJECT = {"type": "json_object"}
_STRICT = [tool(each["function"]["name"], each["function"]["parameters"]) for each in TOOLS]
_BOOKING = "Book room 101 for three nights for Ada, Grace and Alan, with a long note of thanks."

CASES: dict[str, tuple[str, list[Any] | None, dict[str, Any]]] = {
    "JSON mode": ("Describe five scientists in JSON.", None, {"response_format": _ANY_OBJECT}),
    "JSON Schema": ("Describe five scientists.", None, {"response_format": json_schema(_PEOPLE)}),
    "A required call": (_BOOKING, _STRICT, {"tool_choice": "required"}),
    "Text beside strict tools": ("Write a long poem about the sea. Use no tool.", _STRICT, {}),
}  # fmt: skip


def time_reply(model: Model, prompt: Prompt, **options: Any) -> tuple[int, float, float]:
    """Its tokens, the seconds for each, and how many of those went into drawing it."""
    draw, draws_s = ReplyJob._draw, []

    def timed(job: ReplyJob, logits: Any) -> int:
        started = time.perf_counter()
        token = draw(job, logits)
        draws_s.append(time.perf_counter() - started)
        return token

    with patch.object(ReplyJob, "_draw", timed):
        reply = model.reply(prompt, **options)
        reply.read()
    return len(reply.token_ids), 1 / reply.summary().decode_tok_s, statistics.mean(draws_s)


def measure(model: Model, name: str, tokens: int, seed: int) -> tuple[float, ...]:
    question, tools, demand = CASES[name]
    messages, wanted = [{"role": "user", "content": question}], demand.get("response_format")
    conversation = model.prompts.conversation(messages, tools, DATE, None, response_format=wanted)
    prompt = model.prompts.chat(conversation, tokens, None)
    started = time.perf_counter()
    prompt = model.grammars.constrain(prompt, **demand)
    model.grammars.compile(prompt)
    before_s = time.perf_counter() - started
    length, bound_s, bound_draw_s = time_reply(model, prompt, seed=seed, max_new=tokens)
    # Token 0 ends Granite's replies. Its bias is a small cost that only the free reply pays.
    options = {"seed": seed, "max_new": length, "logit_bias": {0: -100}}
    _, free_s, free_draw_s = time_reply(model, replace(prompt, grammar=None), **options)
    return length, free_s, bound_s, (bound_draw_s - free_draw_s) / free_s, before_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64, help="the most in a reply")
    parser.add_argument("--threads", type=int, default=kernels.describe().threads)
    options = parser.parse_args()
    settings = Settings(LASTING_HOME, threads=options.threads, speculate=False)
    print("| Constraint | Tokens | Free, tok/s | Constrained, tok/s | Cost | Masks | Before, ms |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with lumabri.load(ensure_pack(GRANITE, "q8", LASTING_HOME), settings=settings) as model:
        first_s = measure(model, "JSON mode", 16, 0)[-1]
        for name in CASES:
            rounds = [measure(model, name, options.tokens, seed) for seed in range(options.rounds)]
            length, free_s, bound_s, masks, before_s = map(
                statistics.median, zip(*rounds, strict=True)
            )
            print(
                f"| {name} | {length:.0f} | {1 / free_s:.1f} | {1 / bound_s:.1f} "
                f"| {bound_s / free_s - 1:.1%} | {masks:.1%} | {before_s * 1000:.1f} |",
                flush=True,
            )
    print(f"\nThe first constrained reply also indexes the vocabulary, in {first_s:.2f} s.")
    print(f"{machine.processor()}, {kernels.describe().isa}, {options.threads} threads")


if __name__ == "__main__":
    main()
