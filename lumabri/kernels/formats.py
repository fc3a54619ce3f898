"""The formats in which the kernels read weights. c/formats.h has the same table."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from lumabri.kernels.library import ffi, native, pointer

LANES = 16
BLOCK = 32
SUPERBLOCK = 8  # the blocks that share a scale, in a format with factors


class Factors(Enum):
    """The small integers by which each block, or half of one, multiplies a shared scale."""

    NONE = auto()
    BYTE = auto()
    TWO_BYTES = auto()
    TWO_NIBBLES = auto()
    TWO_ODD_NIBBLES = auto()  # n stands for 2n + 1

    @property
    def size_bytes(self) -> int:
        return {Factors.NONE: 0, Factors.TWO_BYTES: 2}.get(self, 1)


@dataclass(frozen=True)
class Format:
    """A weight is `scale * factor / divisor * level`, plus `min * min_factor` if there are mins.

    The level is a code's entry in the codebook, where there is one. Otherwise it is the code
    itself, less half of its range if there are no mins. In a grid, one code gives the magnitudes
    of several columns, and each column has a sign bit.
    """

    name: str
    bits: int = field(repr=False)  # of a code
    factors: Factors = field(default=Factors.NONE, repr=False)
    has_mins: bool = field(default=False, repr=False)
    entry_cols: int = field(default=0, repr=False)  # of a codebook that the pack supplies
    level_bits: int = field(default=8, repr=False)  # that suffice for its levels
    divisor: int = field(default=1, repr=False)
    codebook: bytes = field(default=b"", repr=False)  # int8 [2 ** bits, entry_cols]

    F32: ClassVar["Format"]
    Q8: ClassVar["Format"]
    Q4: ClassVar["Format"]
    MXFP4: ClassVar["Format"]
    K4: ClassVar["Format"]
    K5: ClassVar["Format"]

    @property
    def is_grid(self) -> bool:
        return self.entry_cols > 1

    @property
    def blocks_per_scale(self) -> int:
        return 1 if self.factors == Factors.NONE else SUPERBLOCK

    @property
    def number(self) -> int:
        """Its `lk_format`."""
        return list(FORMATS).index(self.name)

    def with_codebook(self, codebook: bytes) -> "Format":
        """Raises ValueError for one with which the kernels' sums would not be exact."""
        levels = np.frombuffer(codebook, np.int8)
        fits = not self.is_grid or ((levels >= 0) & (levels >> self.level_bits - 1 == 0)).all()
        if len(levels) != self.entry_cols << self.bits or not fits:
            raise ValueError(f"that is no codebook for {self.name}")
        return replace(self, codebook=codebook) if codebook else self

    @cached_property
    def levels(self) -> NDArray[np.int8]:
        """What each code stands for, as [codes, columns of an entry]."""
        codes = np.arange(1 << self.bits)
        if self.entry_cols:
            levels = np.frombuffer(self.codebook, np.int8)
        elif self in (Format.Q4, Format.MXFP4):
            levels = np.frombuffer(ffi.buffer(native.lib.lk_levels(self.number), 16), np.int8)
        elif self == Format.Q8 or self.has_mins:
            levels = codes.astype(np.int8)
        else:
            levels = (codes - len(codes) // 2).astype(np.int8)
        return levels.reshape(len(codes), -1)

    @property
    def struct(self) -> tuple[int, Any]:
        """The fields of an `lk_coding`, which is valid while this object lives."""
        return self.number, pointer(self.levels, "int8_t[]") if self.entry_cols else ffi.NULL


Format.F32 = Format("F32", 32)
Format.Q8 = Format("Q8", 8)
Format.Q4 = Format("Q4", 4)
Format.MXFP4 = Format("MXFP4", 4)
Format.K4 = Format("K4", 4, Factors.BYTE, has_mins=True)
Format.K5 = Format("K5", 5, Factors.BYTE, has_mins=True)

# In the order of `lk_format`. Those with `entry_cols` still want their codebook.
FORMATS = {
    format.name: format
    for format in (
        Format.F32,
        Format.Q8,
        Format.Q4,
        Format.MXFP4,
        Format("INT2", 2),
        Format("INT3", 3),
        Format("INT4", 4),
        Format("INT5", 5),
        Format("MIN4", 4, has_mins=True),
        Format("MIN5", 5, has_mins=True),
        Format("K2", 2, Factors.TWO_NIBBLES, has_mins=True),
        Format("K3", 3, Factors.TWO_BYTES),
        Format.K4,
        Format.K5,
        Format("K6", 6, Factors.TWO_BYTES),
        Format("TABLE4", 4, entry_cols=1),
        Format("TABLE4K", 4, Factors.BYTE, entry_cols=1),
        Format("GRID8X256", 8, Factors.BYTE, entry_cols=8, level_bits=7, divisor=8),
        Format("GRID8X1024", 10, Factors.TWO_ODD_NIBBLES, entry_cols=8, level_bits=7, divisor=8),
        Format("GRID4X256", 8, Factors.BYTE, entry_cols=4, level_bits=7, divisor=4),
        Format("GRID4X512", 9, Factors.BYTE, entry_cols=4, level_bits=5),
    )
}
