"""DSpark, the later head of DeepSeek V4. One run of its layers guesses a whole block of tokens.

The block's rows begin as the newest token and then noise. They attend to each other, and to a
window that is made from a few of the trunk's layers. A table of token pairs then ties each guess
to the one before it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lumabri.engine import config
from lumabri.engine.blocks.compressed import CompressedAttention
from lumabri.engine.blocks.hyper import mean_of_streams
from lumabri.engine.blocks.norm import RMSNorm
from lumabri.engine.families import deepseek_v4
from lumabri.engine.family import Ends, Family
from lumabri.engine.heads.deepseek_v4 import V4Head
from lumabri.engine.heads.head import HeadState
from lumabri.engine.run.batch import Batch, Segment
from lumabri.engine.seams import Carry, Experts
from lumabri.engine.weights import Weights
from lumabri.kernels import Floats, rms_norm, softmax

_MOST_LAYERS = 8
_MOST_BLOCK_ROWS = 64


class DSparkHead(V4Head):
    KIND = "dspark"

    def __init__(self, trunk: Family, layers: int) -> None:
        super().__init__(trunk, layers)
        assert isinstance(trunk, deepseek_v4.Model)
        targets, last = trunk.dspark_target_layer_ids or (), trunk.num_hidden_layers - 1
        if not targets or list(targets) != sorted(set(targets)) or targets[-1] > last:
            raise config.inconsistent("dspark_target_layer_ids must name layers, in order")
        if not 0 < trunk.dspark_block_size <= _MOST_BLOCK_ROWS:
            raise config.unsupported("dspark_block_size", trunk.dspark_block_size)
        if trunk.dspark_noise_token_id >= trunk.vocab_size:
            raise config.inconsistent("dspark_noise_token_id must be in the vocabulary")
        self.reads_last_layer = last in targets  # Its streams reach the chatter anyway.
        inner = tuple(layer for layer in targets if layer != last)
        self.trunk, self.widens_carry = replace(trunk, averaged_layers=inner), bool(inner)

    @classmethod
    def landmarks(cls, trunk: Family) -> Sequence[str]:
        later = (f"mtp.{n}.attn_norm.weight" for n in range(1, _MOST_LAYERS))
        return ["mtp.0.main_proj.weight", *later] if isinstance(trunk, deepseek_v4.Model) else []

    def build(
        self, weights: Sequence[Weights], ends: Ends, experts: Experts | None
    ) -> Callable[[], HeadState]:
        network = _Network(self, weights, ends, experts)
        return lambda: _Window(network)


class _Network:
    def __init__(
        self, head: DSparkHead, weights: Sequence[Weights], ends: Ends, experts: Experts | None
    ) -> None:
        self.c = c = head.body
        self._experts, self._reads_last_layer = experts, head.reads_last_layer
        first, last = weights[0] / "mtp.0", weights[-1] / "mtp" / (head.layers - 1)
        width, targets = c.hidden_size, len(c.dspark_target_layer_ids or ())
        self._join = first.linear("main_proj", width, targets * width)
        self._norm = RMSNorm(first / "main_norm", width, c.rms_norm_eps)
        self._attentions, self._layers = [], []
        for index, w in enumerate(weights):
            w = head.for_body(w) / "layers" / index
            attention = _BlockAttention(w / "attn", c, c.rope_parameters, pool=0, indexed=False)
            self._attentions.append(attention)
            self._layers.append(c.around(attention, w, index))
        self._ends, shape = head.own_ends(last, ends), (c.vocab_size, c.dspark_markov_rank)
        self._pair_in = last.embedding("markov_head.markov_w1", *shape)
        self._pair_out = last.linear("markov_head.markov_w2", *shape)

    def take(self, carry: Carry) -> Floats:
        """The means of the target layers' streams, side by side."""
        means = [carry["means"]] if "means" in carry else []
        if self._reads_last_layer:
            means.append(mean_of_streams(carry["hidden"])[:, None])
        return np.concatenate(means, axis=1).reshape(len(carry["hidden"]), -1)

    def entries(self, rows: Floats, first: int) -> Floats:
        """For each position, what each layer keeps of it."""
        x, batch = self._norm(self._join(rows)), self._batch({}, first, len(rows))
        return np.stack([attention.entries(x, batch) for attention in self._attentions], axis=1)

    def block(self, window: Floats, token: int, position: int) -> Floats:
        """The logits after `token` and after each noise token, before pairs are counted."""
        ids = [token] + [self.c.dspark_noise_token_id] * (self.c.dspark_block_size - 1)
        windows: dict[object, Floats] = {a: window[:, n] for n, a in enumerate(self._attentions)}
        carry = self._ends.embed(np.array(ids, np.int32))
        batch = self._batch(windows, position, len(ids))
        for layer in self._layers:
            carry = layer(carry, batch)
        return self._ends.logits(carry)

    def pair_logits(self, previous: int) -> Floats:
        return self._pair_out(self._pair_in.take(np.array([previous], np.int32)))

    def _batch(self, windows: dict[object, Floats], first: int, rows: int) -> "_BlockBatch":
        assert self._experts
        return _BlockBatch(windows, Segment({}, first, slice(0, rows)), self._experts)


class _BlockBatch(Batch):
    def __init__(self, windows: dict[object, Floats], rows: Segment, experts: Experts) -> None:
        super().__init__([rows], experts)
        self.windows = windows


class _BlockAttention(CompressedAttention):
    """Each row attends to the whole window and the whole block, so the causal kernel is no use."""

    def entries(self, x: Floats, batch: Batch) -> Floats:
        dim = self.c.head_dim
        own = self.kv_norm(self.down(x)[:, -dim:])
        self.turn(own, batch, 1, dim, dim - self.c.qk_rope_head_dim)
        return own

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        assert isinstance(batch, _BlockBatch)
        c = self.c
        heads, dim, start = c.num_attention_heads, c.head_dim, c.head_dim - c.qk_rope_head_dim
        queries = self.q_up(self.q_norm(self.down(x)[:, :-dim])).reshape(-1, dim)
        queries = rms_norm(queries, None, c.rms_norm_eps)
        self.turn(queries.reshape(len(x), -1), batch, heads, dim, start)

        entries = np.concatenate([batch.windows[self], self.entries(x, batch)])
        scores = queries @ entries.T / np.float32(math.sqrt(dim))
        shares = softmax(np.column_stack([scores, np.tile(self.sinks, len(x))]))[:, :-1]
        mixed = (shares @ entries).reshape(len(x), -1)
        self.turn_back(mixed, batch, heads, dim, start)
        return self.output(self.narrow(mixed.reshape(len(x), c.o_groups, -1)).reshape(len(x), -1))


class _Window:
    """A `HeadState`. Each of its last positions is a row, or an entry once a guess has read it."""

    def __init__(self, network: _Network) -> None:
        self._network, self.length = network, 0
        self._entries: list[Floats] = []
        self._waiting: list[Floats] = []  # These follow the entries.
        self._block: Floats | None = None

    def observe(self, ids: Sequence[int], first: int, rows: Carry) -> None:
        self.rewind(first)
        if self.length < first:
            self.close()
        size = self._network.c.sliding_window
        taken = self._network.take({name: array[-size:] for name, array in rows.items()})
        self._waiting = [*self._waiting, *taken][-size:]
        del self._entries[: max(len(self._entries) + len(self._waiting) - size, 0)]
        self.length = first + len(rows["hidden"])

    def steps_due(self, guesses: Sequence[int]) -> int | None:
        if len(guesses) >= self._network.c.dspark_block_size:
            return None
        return int(self._block is None)

    def logits(self, ids: Sequence[int], guesses: Sequence[int]) -> Floats:
        if waiting := self._waiting:
            self._entries.extend(
                self._network.entries(np.stack(waiting), self.length - len(waiting))
            )
            self._waiting = []
        if self._block is None:
            self._block = self._network.block(np.stack(self._entries), ids[-1], self.length)
        pairs = self._network.pair_logits(guesses[-1] if guesses else ids[-1])
        row: Floats = self._block[len(guesses)] + pairs[0]
        return row

    def rewind(self, length: int) -> None:
        """The window is then shorter, until new rows fill it."""
        self._block, length = None, min(length, self.length)
        kept = max(len(self._entries) + len(self._waiting) - (self.length - length), 0)
        self._waiting = self._waiting[: max(kept - len(self._entries), 0)]
        self._entries, self.length = self._entries[:kept], length

    def fork(self, length: int) -> "_Window":
        twin = _Window(self._network)
        twin.length, twin._entries, twin._waiting = self.length, self._entries, self._waiting
        twin.rewind(length)  # This copies the lists.
        return twin

    def close(self) -> None:
        self.rewind(0)
