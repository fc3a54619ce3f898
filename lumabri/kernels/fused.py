"""A plain decoder layer in as few calls as can be; c/fused.c says why."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from lumabri.kernels.attention import KVCache
from lumabri.kernels.experts import ExpertShape, ExpertTable
from lumabri.kernels.library import Floats, check, ffi, floats, native, pointer, require
from lumabri.kernels.matrix import Matrix
from lumabri.kernels.routing import Routing
from lumabri.kernels.tiles import Bytes, Format


class Workspace:
    """The rows of one pass. Each layer overwrites what the last one left here."""

    def __init__(self, rows: int, shape: ExpertShape, top_k: int) -> None:
        self.form = shape.width, shape.row_bytes, top_k
        self.hidden = np.empty((rows, shape.width), np.float32)
        self._encoded = np.empty((rows, shape.row_bytes), np.uint8)
        self._experts = np.empty((rows, top_k), np.int32)
        self._gates = np.empty((rows, top_k), np.float32)
        call = pointer(self._encoded), pointer(self._experts, "int32_t[]"), floats(self._gates)
        self.struct = ffi.new("lk_workspace *", (rows, floats(self.hidden), *call))

    def take(self, hidden: Floats) -> None:
        if hidden is not self.hidden:
            require(hidden.shape == self.hidden.shape)
            self.hidden[:] = hidden

    def call(self) -> tuple[Bytes, NDArray[np.int32], Floats]:
        """The rows, ids and gates for the last layer's experts."""
        return self._encoded.copy(), self._experts.copy(), self._gates.copy()


class PlainLayer:
    def __init__(
        self,
        norms: tuple[Floats, Floats],
        matrices: tuple[Matrix, Matrix, Matrix],  # queries, keys and values; output; router
        routing: Routing,
        shape: ExpertShape,
        table: ExpertTable | None,
        *,
        heads: int,
        head_dim: int,
        scale: float,
        pairs: int,
        adjacent: bool,
        eps: float,
        gain: float,
        query_key_norms: Sequence[tuple[Floats, float]] = (),  # none or both: weights and eps
    ) -> None:
        qkv, output, router = matrices
        widths = {qkv.cols, output.rows, router.cols, shape.width, *(norm.size for norm in norms)}
        kv_heads, rest = divmod(qkv.rows - output.cols, 2 * head_dim)
        require(len(widths) == 1 and router.rows == routing.experts and shape.format != Format.F32)
        require(output.cols == heads * head_dim and not rest and heads % kv_heads == 0)
        require(2 * pairs <= head_dim)
        runs = [(floats(weight), weight.size, eps) for weight, eps in query_key_norms]
        if runs:
            require(output.cols % runs[0][1] == 0 and kv_heads * head_dim % runs[1][1] == 0)
        self._parts = [*map(floats, norms)], runs, matrices, routing, table  # the structs' targets
        self.form = shape.width, shape.row_bytes, routing.top_k  # of its workspace
        self._cache_form = kv_heads, head_dim, head_dim, 0
        self._pairs, self._gain = pairs, gain
        structs = (matrix.struct for matrix in matrices)
        dense = (*self._parts[0], eps, gain, *structs, (heads, scale), pairs, adjacent)
        fields = (*dense, routing.struct, ffi.NULL, ffi.NULL, *runs)
        self._until_experts, self._whole = (ffi.new("lk_plain_layer *", fields) for _ in range(2))
        if table:
            require(table.count == routing.experts and table.shape.width == shape.width)
            require(table.shape.row_bytes == shape.row_bytes)
            self._whole.shape, self._whole.weights = table.shape_struct, table.pointers

    def run(
        self,
        work: Workspace,
        cos_sin: Floats,
        conversations: Iterable[tuple[KVCache, int, slice]],
        *,
        may_run_experts: bool = True,
    ) -> bool:
        """Whether the layer is finished. If not, run `work.call()`, and then `after_experts`."""
        rows, segments = 0, []
        for cache, first, own in conversations:
            require(cache.form == self._cache_form and first >= 0 and own.stop > rows)
            count = own.stop - rows
            segments.append((cache.room_for(first, first + count), first, count))
            rows = own.stop
        fits = work.form == self.form and rows == len(work.hidden)
        require(fits and cos_sin.shape == (rows, 2, self._pairs))
        layer = self._whole if may_run_experts else self._until_experts
        arguments = layer, segments, len(segments), floats(cos_sin), work.struct
        check(native.lib.lk_run_layer(*arguments))
        return not work.struct.pending

    def after_experts(self, work: Workspace, sums: NDArray[np.int64]) -> None:
        require(sums.shape == work.hidden.shape)
        terms = pointer(np.ascontiguousarray(sums, np.int64), "int64_t[]")
        native.lib.lk_after_experts(work.struct.hidden, terms, self._gain, sums.size)
