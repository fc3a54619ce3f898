"""Seeded rounds, and the damage that one round does to an input.

A target runs a fixed number of rounds, and then more until FUZZ_SECONDS have passed. FUZZ_SEED
picks other rounds.
"""

import itertools
import os
import random
import struct
import time

SEED = os.environ.get("FUZZ_SEED", "0")
SECONDS = float(os.environ.get("FUZZ_SECONDS", 0))

_EDGES = [0, 1, 2, 15, 16, 17, 31, 32, 33, 64, 65, 255, 512, 513, 2048, 2049, 8191, 8192]
_EDGES += [(1 << bits) + step for bits in (16, 24, 31, 32, 62, 63) for step in (-1, 0)]
_FLOATS = [0.0, -0.0, 1e-45, 1e-38, 1e-20, 1e4, 65520.0, 1e10, 1e19, 3.4e38, float("inf")]
_FLOATS += [float("nan")]
_STRANGERS = [None, True, "", "F32", "I32", "U8", "q4", "f32", "mxfp4", [], [[]], [0] * 9, {}, 0.5]


def rounds(count, *name):
    """A round's dice depend on the seed, `name` and its number alone."""
    deadline = time.monotonic() + SECONDS
    for number in itertools.count():
        if number >= count and time.monotonic() > deadline:
            return
        yield random.Random(f"{SEED} {name} {number}")


def integer(dice, old, least=-(1 << 70), most=1 << 70):
    near = old + dice.choice([-4, -1, 1, 4])
    new = dice.choice([near, near, 2 * old, old // 2, dice.choice(_EDGES), -dice.choice(_EDGES)])
    return min(max(new, least), most)


def real(dice):
    return dice.choice(_FLOATS) * dice.choice([1, -1])


def overwritten(dice, data):
    """The same size, with odd floats, integers or bytes in one place, some, or all."""
    words = [
        struct.pack("<f", real(dice)),
        struct.pack("<i", integer(dice, 0, -(1 << 31), 1 << 30)),
    ]
    word = dice.choice([*words, words[0], b"\x80" * 4, b"\x7f" * 4, dice.randbytes(4)])
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 8]) if len(data) >= 4 else 0):
        at = 4 * dice.randrange(len(data) // 4)
        count = min(dice.choice([1, 1, 1, 32, len(data)]), (len(data) - at) // 4)
        data[at : at + 4 * count] = word * count
    return bytes(data)


def spliced(dice, data, noise=None):
    """With a stretch cut out, repeated, or replaced by `noise`."""
    start = dice.randint(0, len(data))
    stop = start + dice.choice([0, 1, 1, 4, len(data)])
    noise = noise or dice.randbytes(dice.choice([1, 1, 4]))
    return data[:start] + dice.choice([data[:0], 2 * data[start:stop], noise, noise]) + data[stop:]


def edited(dice, value):
    """A JSON value that differs in one place, at any depth."""
    if isinstance(value, dict | list) and value and dice.random() < 0.9:
        keys = list(value) if isinstance(value, dict) else range(len(value))
        key, copy, way = dice.choice(keys), value.copy(), dice.random()
        if way < 0.1:
            del copy[key]
        else:
            copy[key] = value[dice.choice(keys)] if way < 0.2 else edited(dice, value[key])
        return copy
    if type(value) in (int, float) and dice.random() < 0.9:
        return integer(dice, value) if type(value) is int else real(dice)
    return dice.choice(_STRANGERS)


def damage(dice, message):
    """Change one field of a protobuf message in place, at any depth."""
    field = dice.choice(message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        key = dice.choice([*sorted(value)] * 8 + ["stranger"])
        value[key] = _damaged(dice, field.message_type.fields_by_name["value"], value[key])
    elif field.message_type and not field.is_repeated:
        damage(dice, value)
    elif not field.is_repeated:
        setattr(message, field.name, _damaged(dice, field, value))
    elif not value or dice.random() < 0.2:
        items = list(value)
        del value[dice.randint(0, len(value)) :]
        value.extend(items * dice.choice([0, 1, 40]))
    elif field.message_type:
        damage(dice, dice.choice(value))
    else:
        at = dice.randrange(len(value))
        value[at] = _damaged(dice, field, value[at])


def _damaged(dice, field, old):
    if isinstance(old, bytes):
        return overwritten(dice, old) if dice.random() < 0.85 else spliced(dice, old)
    if isinstance(old, str):
        return spliced(dice, old, "x")
    if isinstance(old, bool):
        return not old
    if isinstance(old, float):
        return real(dice)
    if field.cpp_type == field.CPPTYPE_INT32:
        return integer(dice, old, -(1 << 31), (1 << 31) - 1)
    return integer(dice, old, 0, (1 << 32) - 1)
