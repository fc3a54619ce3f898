"""The models that a new swarm is offered, and whether each fits. Nothing here asks the network."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lumabri.engine.packing.stored import StoredPack
from lumabri.peer.files.model_flag import default_name

_GB = 1e9
_WEIGHTS_SHARE = 0.8  # of spare RAM. The rest is for conversations and calls.
_FOLDER_DIGEST = re.compile(r"-[0-9a-f]{12}$")


@dataclass(frozen=True)
class Candidate:
    """`source` and `quant` are what `lumabri serve` takes, and `name` is the swarm's for it."""

    source: str
    quant: str | None
    name: str
    pack_bytes: float = 0
    dense_bytes: float = 0  # Every token reads these, so a machine without room for them crawls.
    is_stored: bool = False


def _from_hub(hub_id: str, quant: str, pack_gb: float, dense_gb: float) -> Candidate:
    return Candidate(f"hf://{hub_id}", quant, default_name(hub_id), pack_gb * _GB, dense_gb * _GB)


# The sizes are those that `lumabri needs` gives.
PUBLISHED = (
    _from_hub("ibm-granite/granite-3.1-1b-a400m-instruct", "q8", 1.4, 0.1),
    _from_hub("openai/gpt-oss-20b", "q4s", 11.3, 1.1),
    _from_hub("Qwen/Qwen3-30B-A3B", "q4s", 17.8, 1.0),
    _from_hub("openai/gpt-oss-120b", "q4s", 62.5, 1.4),
    _from_hub("Qwen/Qwen3-235B-A22B", "q4s", 136.3, 5.0),
    _from_hub("deepseek-ai/DeepSeek-V4-Flash", "q4s", 152.3, 5.1),
)


def candidates(stored: Sequence[StoredPack], ram_bytes: int, disk_bytes: int) -> list[Candidate]:
    """The packs that are here already, and then what this machine has the room to serve."""
    here = [_from_disk(pack) for pack in stored if pack.is_whole]
    sources = {candidate.source for candidate in here}
    return here + [
        candidate
        for candidate in PUBLISHED
        if candidate.source not in sources
        and candidate.pack_bytes <= disk_bytes
        and candidate.dense_bytes <= ram_bytes
    ]


def missing_ram_bytes(candidate: Candidate, ram_bytes: int) -> float:
    """How much the other machines must spare, for no expert to be read from disk."""
    return max(0, candidate.pack_bytes / _WEIGHTS_SHARE - ram_bytes)


def _from_disk(pack: StoredPack) -> Candidate:
    """A hub id keeps its pack mended and updated, so it is preferred to the pack's folder."""
    label = pack.name.removesuffix(f"-{pack.quant}")
    published = (c.source for c in PUBLISHED if c.source == f"hf://{label.replace('--', '/', 1)}")
    source = f"hf://{pack.provenance.hub_id}" if pack.provenance else next(published, None)
    name = default_name(source or _FOLDER_DIGEST.sub("", label).rpartition("--")[2])
    quant = pack.quant if source else None  # It finds a hub id's pack, and a folder needs none.
    return Candidate(source or str(pack.folder), quant, name, pack.disk_bytes, is_stored=True)
