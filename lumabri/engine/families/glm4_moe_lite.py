"""GLM-4.7-Flash: DeepSeek V3 under another name, with one dense layer."""

from dataclasses import dataclass

from lumabri.engine.config import Count
from lumabri.engine.families import deepseek_v3


@dataclass(frozen=True, kw_only=True)
class Model(deepseek_v3.Model):
    first_k_dense_replace: Count = 1
