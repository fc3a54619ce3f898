"""A GGUF file with a damaged header is either planned and read, or refused with a reason."""

import re

import gguf
import pytest

from lumabri.engine.packing import open_shards
from lumabri.engine.packing.contents import Quantizer, contents
from lumabri.engine.packing.packer import open_source, plan_for
from lumabri.errors import BadInput
from tests.fuzz.mutation import SECONDS, edited, integer, overwritten, rounds, spliced
from tests.support import ggufs


def with_damaged_bytes(dice, path):
    data = path.read_bytes()
    end = data.rindex(b".weight")
    at = dice.choice([name.end() for name in re.finditer(rb"\.[a-z_]{4,}", data[:end])])
    match dice.choice(["number", "number", "words", "spliced", "cut"]):
        case "number":
            at += dice.choice([0, 4, 8, 12, 20, 24])
            old = int.from_bytes(data[at : at + 4], "little")
            new = integer(dice, old, 0, (1 << 32) - 1).to_bytes(4, "little")
            return data[:at] + new + data[at + 4 :]
        case "words":
            return data[:at] + overwritten(dice, data[at : at + 32]) + data[at + 32 :]
        case "spliced":
            return spliced(dice, data[:end]) + data[end:]
    return data[: dice.randrange(len(data))]


def with_edited_key(dice, sound, path):
    changed = ggufs.Contents(dict(sound.keys), sound.tensors)
    key = dice.choice(sorted(sound.keys.keys() - {"general.architecture"}))
    value = edited(dice, changed.keys.pop(key)[0])
    if isinstance(value, int) and not -(1 << 31) <= value < 1 << 31:
        changed.keys[key] = value % (1 << 64), gguf.GGUFValueType.UINT64
    elif isinstance(value, str | int | float):
        changed.set(key, value)
    elif isinstance(value, list) and len({*map(type, value)}) == 1 and value[0] in ("", 0, 1, "!"):
        changed.set(key, [it % 1000 if type(it) is int else it for it in value])
    return changed.write(path)


@pytest.mark.timeout(300 + len(ggufs.FAMILIES) * SECONDS)
def test_gguf(tmp_path, outcomes):
    path = tmp_path / "damaged.gguf"
    for family in ggufs.FAMILIES if SECONDS else ("granitemoe", "qwen3_5_moe", "deepseek_v4"):
        sound = ggufs.Contents.read(original := ggufs.committed(tmp_path, family))
        for dice in rounds(30, family):
            if dice.random() < 0.5:
                path.write_bytes(with_damaged_bytes(dice, original))
            else:
                with_edited_key(dice, sound, path)
            try:
                source = open_source(open_shards(str(path)))
                plan = plan_for(source, "q8")
                source.check_names(name for file in plan.sizes for name in plan.tensors_of(file))
                source.companions()
                file = dice.choice(sorted(plan.sizes))
                assert sum(map(len, contents(plan, file, Quantizer(source)))) == plan.sizes[file]
            except BadInput:
                outcomes[False] += 1
            else:
                outcomes[True] += 1
