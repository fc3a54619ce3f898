"""GLM-4.7-Flash: DeepSeek V3, with one dense layer and one group of experts."""

from dataclasses import dataclass

from lumabri.engine.config import Count, Few
from lumabri.engine.families import deepseek_v3


@dataclass(frozen=True, kw_only=True)
class Model(deepseek_v3.Model):
    n_group: Few = 1
    topk_group: Few = 1
    first_k_dense_replace: Count = 1

    @property
    def latent_eps(self) -> float:
        """As in Z.ai's code for GLM-5.3-Flash, and vLLM. transformers keeps DeepSeek's."""
        return self.rms_norm_eps
