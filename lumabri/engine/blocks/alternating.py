"""The keys of a model whose layers with a window differ from the others in more than that."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from lumabri.engine import config
from lumabri.engine.blocks.attention import AttentionConfig
from lumabri.engine.blocks.rope import RopeParameters


@dataclass(frozen=True, kw_only=True)
class AlternatingConfig(AttentionConfig):
    """`rope_parameters` are those of the layers that see everything."""

    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...]
    sliding_window: int
    sliding_rope: RopeParameters

    @classmethod
    def respell_config(cls, keys: dict[str, Any]) -> None:
        """config.json has a rope for each type of layer."""
        ropes = config.section(keys, "rope_parameters")
        keys["sliding_rope"] = config.section(ropes, "sliding_attention")
        keys["rope_parameters"] = config.section(ropes, "full_attention") | ropes
        super().respell_config(keys)

    def slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention"

    def sliding(self, **changes: Any) -> Self:
        """The config as a layer with a window sees it."""
        return replace(self, rope_parameters=self.sliding_rope, **changes)
