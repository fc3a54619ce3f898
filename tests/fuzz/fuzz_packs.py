"""A pack with a damaged description, header or tensor either runs, or is refused with a reason."""

import json

import numpy as np
import pytest

from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.pack import Pack, is_expert_file
from lumabri.engine.pack.layout import DESCRIPTION_FILE
from lumabri.errors import LumabriError
from lumabri.store.blocks import check_extent
from tests.fuzz.mutation import edited, integer, overwritten, rounds, spliced
from tests.support.families import IDS, every_design
from tests.support.mixed_pack import write_mixed_pack
from tests.support.models import local_generator

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on an overflow


class Heap:
    """A `Store` whose every mapping is an allocation of its own, so that ASan sees an overrun."""

    def __init__(self, files):
        self._files, self.sizes = files, {name: len(data) for name, data in files.items()}

    def read(self, extent):
        check_extent(extent, self.sizes)
        return self._files[extent.file][extent.offset : extent.offset + extent.size]

    def map(self, extent):
        return memoryview(self.read(extent))

    def check(self, *extents):
        pass

    fetch = check


def description(dice, data):
    document = json.loads(data)
    if dice.random() < 0.7:
        return json.dumps(document | {"config": edited(dice, document["config"])}).encode()
    return (
        json.dumps(edited(dice, document)).encode() if dice.random() < 0.6 else spliced(dice, data)
    )


def tensors(dice, data):
    length = int.from_bytes(data[:8], "little")
    text, body = data[8 : 8 + length], data[8 + length :]
    header = json.loads(text)
    entry = header[dice.choice(sorted(header.keys() - {"__metadata__"}))]
    begin, end = entry["data_offsets"]
    match dice.choice(["entry", "entry", "moved", "values", "values", "text", "length", "cut"]):
        case "entry":
            header = edited(dice, header)
        case "moved":
            at = dice.choice([integer(dice, begin), len(body) - (end - begin)])
            entry["data_offsets"] = [at, at + end - begin]
        case "values":
            body = body[:begin] + overwritten(dice, body[begin:end]) + body[end:]
        case "text":
            return data[:8] + spliced(dice, text.rstrip()).ljust(length)[:length] + body
        case "length":
            return integer(dice, length, 0, (1 << 64) - 1).to_bytes(8, "little") + data[8:]
        case "cut":
            return data[: integer(dice, dice.choice([0, length, len(data)]), 0)]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + body


@every_design
def test_pack(zoo, family, outcomes):
    damage(zoo.pack_dir(family, "q4"), family, outcomes)


def test_pack_of_mixed_formats(tmp_path, outcomes):
    damage(write_mixed_pack(tmp_path / "pack"), "mixed", outcomes)


def damage(folder, seed, outcomes):
    files = {path.name: path.read_bytes() for path in folder.glob("*.*")}
    names = sorted(name for name in files if name.endswith(".safetensors"))
    for dice in rounds(50, seed):
        name = dice.choice([DESCRIPTION_FILE, *dice.choices(names, k=2)])
        change = description if name == DESCRIPTION_FILE else tensors
        change = overwritten if is_expert_file(name) else change  # its header is never read
        try:
            generator = local_generator(Pack(Heap(files | {name: change(dice, files[name])})))
            tokens = list(generator.generate(IDS[:26], Sampling(seed=0), 2))
        except LumabriError:
            outcomes[False] += 1
        else:
            assert all(np.isfinite(token.logits).all() for token in tokens)
            outcomes[True] += 1
