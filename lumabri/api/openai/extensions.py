"""What clients of other servers add to OpenAI's request, put into the words of ours.

Whatever is left here as it came is then honoured, or refused by name.
"""

from typing import Any

from lumabri.api.bodies import Json
from lumabri.api.errors import ApiError

# These are labels, or say how a server should cache, queue, bill or report, whatever their value.
_WITHOUT_EFFECT = frozenset({
    "user", "metadata", "safety_identifier", "store", "service_tier", "prediction", "verbosity",
    "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control",
    "cache_prompt", "id_slot", "timings_per_token", "keep_alive", "ttl",
    "priority", "request_id", "session_id", "chat_id", "usage",
})  # fmt: skip

# With this value each asks for what is done anyway, and with another for what we cannot do.
_NEUTRAL: dict[str, Any] = {
    "typical_p": 1, "tfs_z": 1, "top_a": 0, "mirostat": 0, "dynatemp_range": 0,
    "dry_multiplier": 0, "xtc_probability": 0, "repeat_last_n": -1, "length_penalty": 1,
    "use_beam_search": False, "min_tokens": 0, "ignore_eos": False, "stop_token_ids": [],
    "include_stop_str_in_output": False, "skip_special_tokens": True, "include_reasoning": True,
    "suffix": "", "functions": [], "function_call": "none", "modalities": ["text"],
}  # fmt: skip

_OTHER_NAMES = {
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
    "enable_thinking": "thinking",
}

_REMEDIES = {
    "functions": "send them as tools",
    "function_call": "use tools and tool_choice",
    "modalities": "models here write only text",
    "audio": "models here write only text",
    "web_search_options": "no tool is hosted here, so offer a function that searches",
}


def in_our_words(fields: Json) -> Json:
    """A null asks for nothing, whatever the field."""
    ours: Json = {}
    for name, value in fields.items():
        is_neutral = name in _NEUTRAL and value == _NEUTRAL[name]
        if value is None or name in _WITHOUT_EFFECT or is_neutral:
            continue
        if name in _NEUTRAL or name in _REMEDIES:
            message = f"this value of {name} is not supported; "
            remedy = _REMEDIES.get(name, "leave it out")
            raise ApiError(400, message + remedy, "unsupported_parameter", name)
        our_name, our_value = _reword(name, value)
        if ours.setdefault(our_name, our_value) != our_value:
            message = f"{our_name} is given twice, under two names; send one of them"
            raise ApiError(400, message, "invalid_value", name)
    _refuse_hosted_tools(ours.get("tools"))
    return ours


def _reword(name: str, value: Any) -> tuple[str, Any]:
    match name, value:
        case "top_k", -1:
            return name, 0
        case "stop", "":
            return name, None
        case "stop", list():  # Forms and templates leave empty strings, which stop nothing.
            return name, [string for string in value if string != ""]
        case "tool_choice", "any":
            return name, "required"
        case "reasoning_format", "auto" | "deepseek":  # Both ask for `reasoning_content`.
            return name, None
        case "thinking", {"type": "enabled" | "disabled" as switch, **rest} if not rest:
            return name, switch == "enabled"
        case "thinking", {"budget_tokens": _}:
            message = "thinking.budget_tokens is not supported; bound the reply with max_tokens"
            raise ApiError(400, message, "unsupported_parameter", "thinking.budget_tokens")
        case "reasoning", {"effort": effort, **rest} if not rest:
            return "reasoning_effort", effort
        case "reasoning", {"enabled": switch, **rest} if not rest:
            return "thinking", switch
    return _OTHER_NAMES.get(name, name), value


def _refuse_hosted_tools(tools: Any) -> None:
    for index, tool in enumerate(tools if isinstance(tools, list) else ()):
        if isinstance(tool, dict) and (kind := tool.get("type") or "function") != "function":
            message = (
                f"tools[{index}] is of type {kind!s:.40}, and no tool is hosted here; "
                "offer only tools of type function, which your program runs"
            )
            raise ApiError(400, message, "unsupported_value", "tools")
