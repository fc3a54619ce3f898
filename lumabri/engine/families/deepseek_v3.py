"""DeepSeek V3: latent attention, and experts chosen within the best groups."""

from dataclasses import dataclass
from typing import Literal

from lumabri.engine.blocks.balanced import BalancedConfig
from lumabri.engine.blocks.decoder import DecoderLayer, layer_norms, usual_ends
from lumabri.engine.blocks.latent import LatentAttention, LatentConfig
from lumabri.engine.blocks.rope import Rope, RopeConfig
from lumabri.engine.config import Count, Few, unsupported
from lumabri.engine.family import Ends, Layer
from lumabri.engine.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Model(BalancedConfig, LatentConfig, RopeConfig):
    n_group: Few = 8
    topk_group: Few = 4
    first_k_dense_replace: Count = 3
    rope_interleave: Literal[True] = True
    hidden_act: Literal["silu"] = "silu"

    def ends(self, w: Weights) -> Ends:
        return usual_ends(w, self)

    def layer(self, w: Weights, index: int) -> Layer:
        w = w / self.ROOT / "layers" / index
        attention = self.attention(w / "self_attn")
        return DecoderLayer(layer_norms(w, self), attention, self.feed_forward(w, index))

    @property
    def latent_eps(self) -> float:
        """DeepSeek's code gives the latents' norms this, whatever the config says."""
        return 1e-6

    def attention(self, w: Weights) -> LatentAttention:
        """Here YaRN sharpens all of a query and a key, not only the part that turns."""
        parameters = self.rope_parameters
        if parameters.partial_rotary_factor != 1:
            raise unsupported("partial_rotary_factor", parameters.partial_rotary_factor)
        rope = Rope(self.qk_rope_head_dim, parameters, adjacent=True)
        sharpening = parameters.sharpening(parameters.mscale_all_dim)
        return LatentAttention(w, self, rope, gain=sharpening * sharpening, eps=self.latent_eps)
