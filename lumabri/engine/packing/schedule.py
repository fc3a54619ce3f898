"""In what order to write a pack's files, so that little of the checkpoint is on disk at once.

Most publishers fill shards layer by layer, and a shard can go once its layers are packed.
Inkling's scatters each layer over dozens of shards, so nearly all would stay to the end for a few
small tensors. Such a shard is cut down to those.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

SHARDS_AHEAD = 3  # downloading while earlier ones are packed
_WORTH_CUTTING = 4  # times smaller; so the copying adds at most a third to the bytes written

Reads = Mapping[str, Mapping[str, int]]
"""For each file of the pack, how many values it takes from each shard."""


class PackingStep(NamedTuple):
    downloads: list[str]  # to start first
    file: str
    cuts: list[str]  # shards that then keep only what later steps read, which may be nothing


def schedule(
    reads: Reads, missing: Collection[str], room_bytes: Mapping[str, int]
) -> tuple[list[PackingStep], int]:
    """The steps that write the `missing` files, and about the most disk that shards then take.

    `room_bytes` is what each shard will add to the disk until it is cut.
    """
    whole = _values_by_shard(reads, reads)
    files = _thriftiest_first(reads, missing, room_bytes)
    queue = list(dict.fromkeys(shard for file in files for shard in sorted(reads[file])))
    needed, held = _values_by_shard(reads, files), dict[str, int]()
    steps, peak_bytes = [], 0
    for file, following in zip(files, [*files[1:], None], strict=False):
        downloads = queue[len(held) : max(map(queue.index, reads[file])) + 1 + SHARDS_AHEAD]
        held |= {shard: whole[shard] for shard in downloads}
        peak_bytes = max(peak_bytes, sum(room_bytes[s] * held[s] // whole[s] for s in held))

        needed.subtract(reads[file])
        cuts = [shard for shard in reads[file] if not needed[shard]]
        if following and len(held) < len(queue):  # else no download needs the room
            waiting = sorted(reads[file].keys() - reads[following].keys())
            cuts += [
                shard for shard in waiting if 0 < needed[shard] * _WORTH_CUTTING <= held[shard]
            ]
        held |= {shard: needed[shard] for shard in cuts}
        steps.append(PackingStep(downloads, file, cuts))
    return steps, peak_bytes


def _values_by_shard(reads: Reads, files: Collection[str]) -> Counter[str]:
    return sum((Counter(reads[file]) for file in files), Counter[str]())


def _thriftiest_first(
    reads: Reads, missing: Collection[str], room_bytes: Mapping[str, int]
) -> list[str]:
    """Next comes the file that needs the least new room for each value that it uses up."""
    unfetched, order = dict(room_bytes), []
    values = {file: sum(reads[file].values()) for file in missing}

    def cost(file: str) -> tuple[float, str]:
        return sum(unfetched[shard] for shard in reads[file]) / values[file], max(reads[file])

    while values:
        order.append(file := min(values, key=cost))
        unfetched |= dict.fromkeys(reads[file], 0)
        del values[file]
    return order
