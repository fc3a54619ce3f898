"""Opening a pack: a model in the kernels' own layout, so that loading it is mapping it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri.bitset import Bitset
from lumabri.engine import families
from lumabri.engine.family import Ends, Family, Layer
from lumabri.engine.heads import KINDS
from lumabri.engine.heads.head import Head
from lumabri.engine.pack.dense_source import DenseFile
from lumabri.engine.pack.description import Description, ExpertFormats, HeadDescription, damaged
from lumabri.engine.pack.layout import (
    DESCRIPTION_FILE,
    ENDS_FILE,
    HEAD_PREFIX,
    QUANTS,
    ExpertLayout,
    dense_file,
    expert_file,
)
from lumabri.engine.pack.matrices import Blanks, Matrices, Piece, pieces_of, slice_sizes
from lumabri.engine.seams import Products
from lumabri.engine.weights import Weights
from lumabri.errors import BadInput
from lumabri.kernels import Format
from lumabri.limits import MAX_EXPERTS_PER_LAYER, MAX_EXPERTS_PER_ROW, MAX_HEADER_BYTES, MAX_LAYERS
from lumabri.store.source import Extent, Store


def is_pack(sizes: Mapping[str, int]) -> bool:
    return DESCRIPTION_FILE in sizes


def is_expert_file(name: str) -> bool:
    return name.startswith("experts-") and name.endswith(".safetensors")


def is_head_file(name: str) -> bool:
    return name.startswith(HEAD_PREFIX) and name.endswith(".safetensors")


def lay_out_experts(family: Family, formats: Format | Sequence[ExpertFormats]) -> ExpertLayout:
    """Also refuses a config whose numbers make no mixture. `formats` is as in `Description`."""
    layers, count, top_k, shape = family.mixture()
    if not (
        layers
        and family.num_hidden_layers <= MAX_LAYERS
        and 0 < top_k <= min(count, MAX_EXPERTS_PER_ROW)
        and count <= MAX_EXPERTS_PER_LAYER
        and min(shape.width, shape.inner, family.vocab_size) > 0
    ):
        raise BadInput(
            f"config.json asks for {top_k} of {count} experts of size {shape.width} by "
            f"{shape.inner} in {len(layers)} layers, which cannot run; see docs/limits.md"
        )
    if isinstance(formats, Format):
        formats = [(formats, formats, formats)] * len(layers)
    if len(formats) != len(layers):
        raise damaged(f"{DESCRIPTION_FILE} has formats for {len(formats)} layers of experts")
    shapes = {layer: shape.stored_as(*three) for layer, three in zip(layers, formats, strict=True)}
    largest = max(shapes.values(), key=lambda shape: shape.size_bytes)
    others = {layer: shape for layer, shape in shapes.items() if shape != largest}
    return ExpertLayout(tuple(layers), count, top_k, largest, others)


def quant_name(quant: str, experts: ExpertLayout, kept: Collection[Format]) -> str:
    """For people. A pack that keeps its source's codes goes by its experts' bits a weight."""
    weights = 3 * experts.shape.width * experts.shape.inner
    is_as_asked = not kept or (quant == "q4s" and experts.formats in ({Format.K4}, {Format.MXFP4}))
    return quant if is_as_asked else f"{8 * experts.mean_bytes / weights:.1f}-bit"


class PackedHead(NamedTuple):
    """A draft head, and where it is in a pack."""

    design: Head
    experts: ExpertLayout | None
    kept_formats: Collection[Format]

    @classmethod
    def of(cls, design: Head, described: HeadDescription) -> "PackedHead":
        experts = None
        if design.HAS_EXPERTS:
            experts = replace(lay_out_experts(design.body, described.experts), prefix=HEAD_PREFIX)
        return cls(design, experts, described.kept)

    @property
    def dense_files(self) -> list[str]:
        return [HEAD_PREFIX + dense_file(layer) for layer in range(self.design.layers)]

    @property
    def expert_files(self) -> dict[str, int]:
        """Each has its layer."""
        return {self.experts.file(n): n for n in self.experts.layers} if self.experts else {}


class Pack:
    """Reads only the description when made. Weights are fetched as they are asked for."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.quant, config, expert_formats, self.kept_formats, head = _read_description(store)
        self.config = dict(config)
        trunk = families.from_config(self.config)
        self.head = _open_head(trunk, head, store.sizes) if head and head.kind in KINDS else None
        self.family = self.head.design.trunk if self.head else trunk
        self.family_name: str = self.config["model_type"]
        self.layer_count = self.family.num_hidden_layers
        self.vocab_size = self.family.logit_count
        self.max_context = self.family.max_position_embeddings
        self.experts = lay_out_experts(self.family, expert_formats)
        self._headers: dict[int, DenseFile] = {}
        for file in (ENDS_FILE, *map(dense_file, range(self.layer_count))):
            if file not in store.sizes:
                raise damaged(f"{file} is missing")
        for layer in self.experts.layers:
            if store.sizes.get(expert_file(layer)) != self.experts.file_bytes(layer):
                raise damaged(f"{expert_file(layer)} is missing or truncated")

    @property
    def quant_name(self) -> str:
        return quant_name(self.quant, self.experts, self.kept_formats)

    def dense_extent(self, layer: int) -> Extent:
        return self._whole(dense_file(layer))

    def dense_bytes(self, layers: Iterable[int]) -> int:
        return sum(self.dense_extent(layer).size for layer in layers)

    def active_bytes(self, layers: Iterable[int]) -> int:
        """Of the experts that one token reads in these layers."""
        layout = self.experts
        sizes = (layout.shape_of(layer).size_bytes for layer in layers if layer in layout.layers)
        return layout.top_k * sum(sizes)

    def ends(self, products: Products | None = None) -> Ends:
        """Given `products`, the head multiplies on them even among a draft head's own matrices."""
        weights = self._weights(ENDS_FILE, self.kept_formats)
        return self.family.ends(replace(weights, products=products))

    def layer(self, index: int) -> Layer:
        return self.family.layer(self._weights(dense_file(index), self.kept_formats), index)

    @cached_property
    def matrices(self) -> Matrices:
        """Those that the layers and the head multiply by, by name. It reads nothing."""
        found = {}
        for layer in range(self.layer_count + 1):
            w = Weights(blanks := Blanks(), QUANTS[self.quant][0])
            self.family.layer(w, layer) if layer < self.layer_count else self.family.ends(w)
            for name, (shape, keys) in w.matrices.items():
                found[name] = blanks.describe(layer, shape, keys)
        return Matrices(found)

    @cached_property
    def slice_bytes(self) -> NDArray[np.int64]:
        """[layers and the head, slices]: about what each slice of their matrices takes together."""
        file_bytes = [self.dense_extent(layer).size for layer in range(self.layer_count)]
        head_bytes = self.store.sizes[ENDS_FILE] // (2 - self.family.tie_word_embeddings)
        return slice_sizes(self.matrices.values(), [*file_bytes, head_bytes])

    def bytes_of_slices(self, slices: Bitset) -> int:
        """Slice `s` of layer `l` is the member `l * SLICES + s`. Any past the head are ignored."""
        return int(self.slice_bytes.ravel()[slices.mask(self.slice_bytes.size)].sum())

    def pieces(self, matrix: str, slices: range) -> list[Piece]:
        """Where some slices of a matrix are, in order. It reads only their file's header."""
        layer, shape, requests, _ = self.matrices[matrix]
        if layer not in self._headers:
            file = dense_file(layer) if layer < self.layer_count else ENDS_FILE
            self._headers[layer] = DenseFile(self.store, file, self.kept_formats)
        locate, wanted = self._headers[layer].locate, shape.outputs(slices)
        return [
            piece
            for group in shape.inputs(slices)
            for piece in pieces_of(*locate(*requests[group]), group * shape.rows, wanted)
        ]

    def head_extents(self) -> list[Extent]:
        files = [*self.head.dense_files, *self.head.expert_files] if self.head else []
        return [*map(self._whole, files)]

    def head_weights(self) -> list[Weights]:
        """For each layer of the draft head."""
        assert self.head
        return [self._weights(file, self.head.kept_formats) for file in self.head.dense_files]

    def _whole(self, file: str) -> Extent:
        return Extent(file, 0, self.store.sizes[file])

    def _weights(self, file: str, kept: Collection[Format]) -> Weights:
        self.store.check(self._whole(file))
        return Weights(DenseFile(self.store, file, kept), QUANTS[self.quant][0])


def _open_head(trunk: Family, described: HeadDescription, sizes: Mapping[str, int]) -> PackedHead:
    kind = KINDS[described.kind]
    if not 0 < described.layers <= len(kind.landmarks(trunk)):
        raise damaged(f"{DESCRIPTION_FILE} has a draft head that this family cannot have")
    head = PackedHead.of(kind(trunk, described.layers), described)
    for file in (*head.dense_files, *head.expert_files):
        if file not in sizes:
            raise damaged(f"{file} is missing")
    return head


def _read_description(store: Store) -> Description:
    if not is_pack(store.sizes):
        raise BadInput(
            "this model is plain files and not a pack, so Lumabri's engine cannot run it; "
            "serve a Hugging Face checkpoint, or use `lumabri run`"
        )
    size = min(store.sizes[DESCRIPTION_FILE], MAX_HEADER_BYTES)
    try:
        return Description.parse(store.read(Extent(DESCRIPTION_FILE, 0, size)))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise damaged(f"{DESCRIPTION_FILE} cannot be read") from None
