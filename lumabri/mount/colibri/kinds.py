"""Which of Colibri's engines runs a model, and how it is started."""

from dataclasses import dataclass, field
from pathlib import Path

from lumabri.errors import BadInput

_SERVE = {
    "SERVE": "1",
    "KV_SLOTS": "1",
    "AUTOPIN": "0",  # Pinning would fetch experts that no token has asked for.
    "CAP_RAISE": "0",  # Otherwise it raises its cap to fill the machine's RAM.
    "KVSAVE": "0",  # Otherwise the conversation stays on disk, and shapes the next chat's replies.
}
_NO_PROMPTS_ON_DISK = {"V4_PREFIX_CKPT_DISK": "0"}  # DeepSeek's engine has a second such store.


@dataclass(frozen=True)
class EngineKind:
    binary: str
    context_variables: tuple[str, ...]
    max_context: int | None = None
    arguments: tuple[str, ...] = ()  # after the cap
    variables: dict[str, str] = field(default_factory=dict)
    takes_messages: bool = False  # it applies the chat template itself

    def environment(self, folder: Path, context: int) -> dict[str, str]:
        if self.max_context and context > self.max_context:
            raise BadInput(f"{self.binary} holds at most {self.max_context} tokens; lower --ctx")
        sizes = dict.fromkeys(self.context_variables, str(context))
        return _SERVE | self.variables | sizes | {"SNAP": str(folder)}


# The first whose key is in the model's type runs it.
_KINDS = {
    "olmoe": EngineKind("olmoe", ("CTX",), max_context=4096, arguments=("8",)),
    "glm5_next": EngineKind("glm53", ("GLM53_MAXT",), variables={"SERVE_BATCH": "1"}),
    "glm": EngineKind("colibri", ("CTX",), variables={"SERVE_BATCH": "1"}),
    # NGEN bounds every reply, whatever its request says.
    "deepseek": EngineKind("deepseek_v4", ("CTX", "NGEN"), variables=_NO_PROMPTS_ON_DISK),
    "kimi": EngineKind("kimi_k3", ("K3_MAXT",), takes_messages=True),
    # To GLM's engine, PIN is a file's name.
    "inkling": EngineKind("inkling", ("CTX_MAX",), variables={"PIN": "0"}),
    "qwen": EngineKind("qwen36", ("Q36_MAXT",)),
}


def choose_kind(model_type: str) -> EngineKind:
    for part, kind in _KINDS.items():
        if part in model_type.lower():
            return kind
    raise BadInput(
        f"no Colibri engine runs the model_type {model_type[:80]!r}; "
        f"use a model whose type contains one of: {', '.join(_KINDS)}"
    )
