"""Kimi K2: DeepSeek V3 under another name."""

from dataclasses import dataclass

from lumabri.engine.families import deepseek_v3


@dataclass(frozen=True, kw_only=True)
class Model(deepseek_v3.Model):
    pass
