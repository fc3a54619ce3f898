"""How many values a JSON text has, found without parsing it.

Its length says little about the cost of that: `[],` is three bytes of text, and 64 of objects.
"""

from lumabri.limits import MAX_JSON_VALUES


def count_json_values(text: bytes) -> int:
    """A member of an object counts as one value, and an empty list or object as two.

    Past `MAX_JSON_VALUES`, it may stop counting.
    """
    # Once escapes are gone, every quote opens or ends a string, and a member has at most four.
    plain = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (members := plain.count(b'"') // 4) > MAX_JSON_VALUES:
        return members
    structure = b"".join(plain.split(b'"')[::2])
    # Every value but the outermost follows one of these.
    return 1 + structure.count(b",") + structure.count(b"[") + structure.count(b"{")
