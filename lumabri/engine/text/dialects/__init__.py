"""One module for each publisher's conversation format."""

from lumabri.engine.text.dialect import Dialect
from lumabri.engine.text.dialects import (
    deepseek,
    deepseek_v32,
    gemma,
    glm,
    granite,
    harmony,
    inkling,
    kimi,
    kimi_k2,
    minimax,
    qwen,
)

# One family may have several (Qwen3 and Qwen3-Coder do), so the template decides. Where one
# signature is in another's template too, the more particular stands first.
_BY_TEMPLATE = (
    granite.DIALECT,
    harmony.DIALECT,
    inkling.DIALECT,
    kimi.DIALECT,
    kimi_k2.DIALECT_2_5,
    kimi_k2.DIALECT,
    minimax.DIALECT,
    gemma.DIALECT,
    deepseek_v32.DIALECT,
    deepseek.DIALECT,
    glm.DIALECT_5_3,
    glm.DIALECT_5_2,
    glm.DIALECT,
    qwen.MIMO_DIALECT,
    qwen.DIALECT_3_8,
    qwen.XML_DIALECT,
    qwen.JSON_DIALECT,
)
_WITHOUT_TEMPLATE = {
    "deepseek_v32": deepseek_v32.DIALECT,
    "deepseek_v4": deepseek.DIALECT,
    "kimi_k3": kimi.DIALECT,
}


def choose_dialect(family: str, template: str | None) -> Dialect:
    if template is None:
        return _WITHOUT_TEMPLATE.get(family, Dialect())
    return next((dialect for dialect in _BY_TEMPLATE if dialect.signature in template), Dialect())
