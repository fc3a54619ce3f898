"""A caller's own variables for the chat template, which vLLM calls `chat_template_kwargs`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from lumabri.engine.text.messages import Conversation, Unsupported, check_text, map_strings
from lumabri.errors import BadInput

# Publishers have several names for these two wishes. Any of them works with any model.
SWITCH_NAMES = ("enable_thinking", "thinking")
EFFORT_NAMES = ("reasoning_effort", "thinking_effort")

_ABOUT_EARLIER_REASONING = ("preserve_thinking", "clear_thinking")


def with_options(conversation: Conversation, given: Mapping[str, Any] | None) -> Conversation:
    """Wishes about reasoning become the conversation's own, and the rest its `options`."""
    if not isinstance(given, Mapping | None):
        raise BadInput(f"template_options is {given!r:.40}; give a mapping of names to values")
    options = {}
    for name, value in map_strings(given or {}, check_text).items():
        if value is None:
            continue
        if name not in (*SWITCH_NAMES, *EFFORT_NAMES):
            options[name] = value
            continue
        if not isinstance(value, bool if name in SWITCH_NAMES else str):
            remedy = "use true or false" if name in SWITCH_NAMES else "name an effort"
            raise Unsupported("template_options", f"{name} is {value!r:.40}; {remedy}")
        conversation = _with_wish(conversation, name, False if value == "none" else value)
    return replace(conversation, options=options)


def check_read(conversation: Conversation, free_names: Collection[str]) -> None:
    """Refuse an option that would have no effect. The template lets a caller set `free_names`."""
    has_reasoning = any("reasoning_content" in message for message in conversation.messages)
    for name in conversation.options:
        if name not in free_names and (has_reasoning or name not in _ABOUT_EARLIER_REASONING):
            known = ", ".join(sorted({*free_names, *SWITCH_NAMES, *EFFORT_NAMES}))
            cause = f"this model's chat template has no option {name!r:.40}"
            raise Unsupported("template_options", f"{cause}; use one of: {known:.300}")


def _with_wish(conversation: Conversation, name: str, wish: bool | str) -> Conversation:
    effort = wish if isinstance(wish, str) else conversation.effort
    was_on = True if conversation.effort else conversation.thinking
    if was_on not in (None, bool(wish)) or conversation.effort not in (None, effort):
        cause = f"{name} contradicts another wish about reasoning"
        raise Unsupported("template_options", f"{cause}; give only one")
    return replace(conversation, thinking=None if effort else bool(wish), effort=effort or None)
