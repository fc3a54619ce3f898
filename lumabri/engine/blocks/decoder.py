"""The plain residual stream: its layer, and its two ends."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.blocks.norm import RMSNorm
from lumabri.engine.dense import Dense
from lumabri.engine.family import Family
from lumabri.engine.run.batch import Batch
from lumabri.engine.seams import Carry
from lumabri.engine.weights import Weights
from lumabri.kernels import Floats, Matrix, add_scaled, tanh

Branch = Callable[[Floats, Batch], Floats]

NORM_NAMES = "input_layernorm", "post_attention_layernorm"


def layer_norms(
    w: Weights, c: Family, names: tuple[str, str] = NORM_NAMES, norm: type[RMSNorm] = RMSNorm
) -> list[RMSNorm]:
    """Those before a layer's two branches."""
    return [norm(w / name, c.hidden_size, c.rms_norm_eps) for name in names]


class DecoderLayer:
    def __init__(self, norms: list[RMSNorm], mixer: Branch, mlp: Branch, gain: float = 1) -> None:
        self.mixer_norm, self.mlp_norm = norms
        self.mixer, self.mlp, self.gain = mixer, mlp, gain

    def __call__(self, carry: Carry, batch: Batch) -> Carry:
        x = carry["hidden"]
        x = add_scaled(x, self.mixer(self.mixer_norm(x), batch), self.gain)
        x = add_scaled(x, self.mlp(self.mlp_norm(x), batch), self.gain)
        return {"hidden": x}


@dataclass(frozen=True)
class DecoderEnds:
    embedding: Matrix
    norm: RMSNorm
    head: Dense
    embedding_gain: float = 1
    logit_divisor: float = 1
    logit_cap: float | None = None  # which logits approach smoothly, and never pass

    def embed(self, ids: NDArray[np.int32]) -> Carry:
        return {"hidden": self.embedding.take(ids) * np.float32(self.embedding_gain)}

    def logits(self, carry: Carry) -> Floats:
        logits = self.head(self.norm(carry["hidden"]))
        logits /= np.float32(self.logit_divisor)
        if self.logit_cap:
            logits = tanh(logits / np.float32(self.logit_cap)) * np.float32(self.logit_cap)
        return logits


def usual_ends(w: Weights, c: Family, norm: type[RMSNorm] = RMSNorm) -> DecoderEnds:
    """The ends under the names that most checkpoints use."""
    shape = c.vocab_size, c.hidden_size
    embedding = w.embedding(name := f"{c.ROOT}.embed_tokens", *shape)
    head = w.linear(name if c.tie_word_embeddings else c.HEAD, *shape)
    return DecoderEnds(embedding, norm(w / c.ROOT / "norm", c.hidden_size, c.rms_norm_eps), head)
