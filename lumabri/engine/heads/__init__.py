"""Draft heads: a few layers that a publisher ships beside a model, to guess its next tokens."""

from collections.abc import Container
from itertools import takewhile

from lumabri.engine.family import Family
from lumabri.engine.heads.common import CommonHead
from lumabri.engine.heads.deepseek_v4 import StreamsHead
from lumabri.engine.heads.dspark import DSparkHead
from lumabri.engine.heads.head import Head
from lumabri.engine.heads.inkling import InklingHead

KINDS: dict[str, type[Head]] = {
    kind.KIND: kind for kind in (CommonHead, StreamsHead, DSparkHead, InklingHead)
}


def find_head(trunk: Family, names: Container[str]) -> Head | None:
    """The head among a checkpoint's tensors. A config often declares one that was left out."""
    for kind in KINDS.values():
        if layers := len([*takewhile(names.__contains__, kind.landmarks(trunk))]):
            return kind(trunk, layers)
    return None
