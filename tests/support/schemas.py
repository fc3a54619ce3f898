"""Seeded JSON Schemas, and a judge that we did not write."""

import json
import random
from decimal import Decimal

import jsonschema


def tiny_id(character):
    """The tiny models' token for a printable character of ASCII."""
    return ord(character) - ord("!")


CLOSING = {tiny_id(character): 6 for character in '"]},'}
"""A `logit_bias` under which a tiny random model soon ends its strings, lists and objects."""

_WORDS = ("name", "age", "city", "tags", "price", "ok", "note", "items", "kind", "größe", "a b")
_PATTERNS = (r"^[A-Z]{2}\d{3}$", r"^(red|green)(-[a-z]{1,4})?$", r"^\w{1,6}@x\.org$", "^ab", "z$")
_FORMATS = ("date", "date-time", "email", "ipv4", "ipv6", "uuid")


def random_schema(seed):
    """An object, with most of the keywords that can be enforced somewhere among the seeds."""
    chance, definitions = random.Random(seed), {}

    def leaf():
        low = chance.randint(-50, 50)
        return chance.choice([
            {"type": "string", "maxLength": chance.randint(0, 12)},
            {"type": "string", "minLength": 2, "maxLength": 9, "description": "A short word"},
            {"type": "string", "pattern": chance.choice(_PATTERNS), "maxLength": 14},
            {"type": "string", "format": chance.choice(_FORMATS)},
            {"type": "string"},
            {"type": "integer"},
            {"type": "integer", "minimum": low, "exclusiveMaximum": low + chance.randint(1, 900)},
            {"type": "integer", "minimum": 0, "maximum": 2**63 - 1, "multipleOf": 7},
            {"type": "number", "minimum": low / 4, "maximum": low / 4 + 2.5},
            {"type": "boolean"},
            {"type": ["string", "null"], "maxLength": 6},
            {"enum": chance.sample(["a", "ab", 'say "hi"', "1.10", "日本", "x\ny"], 3)},
            {"enum": [1, 2.5, None, True, [0], {"k": "v"}]},
            {"const": chance.choice([7, "seven", False])},
        ])  # fmt: skip

    def an_object(depth, **fixed):
        names = chance.sample(_WORDS, chance.randint(1, 4 if depth == 0 else 2))
        schema = {"type": "object", "properties": fixed | {n: value(depth + 1) for n in names}}
        schema["required"] = [name for name in names if chance.random() < 0.7]
        return schema | chance.choice([{}, {"additionalProperties": False}])

    def defined(schema):
        definitions[name := f"Type{len(definitions)}"] = schema
        return {"$ref": f"#/$defs/{name}"}

    def value(depth):
        match chance.randrange(16) if depth < 3 else None:
            case 0 | 1:
                return an_object(depth)
            case 2 | 3:
                fewest = chance.randint(0, 2)
                items = value(depth + 1)
                return {"type": "array", "items": items, "minItems": fewest, "maxItems": fewest + 1}
            case 4:
                return {"type": "array", "prefixItems": [leaf(), leaf()], "items": False}
            case 5:
                return {"anyOf": [value(depth + 1), {"type": "null"}]}
            case 6:
                return {"oneOf": [defined(an_object(2, pet={"const": pet})) for pet in "xy"]}
            case 7:
                return defined(value(depth + 1))
            case 8:
                return {"type": "object", "additionalProperties": leaf(), "maxProperties": 2}
            case 9:
                return {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 40}]}
            case 10:
                node = {"next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}}
                definitions["Node"] = {"type": "object", "properties": node, "required": ["next"]}
                return {"$ref": "#/$defs/Node"}
        return leaf()

    return an_object(0) | ({"$defs": definitions} if definitions else {})


def json_schema(schema):
    """A `response_format`."""
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def tool(name, schema, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def check_valid(text, schema):
    """Numbers are read exactly, since a float might round onto a bound."""
    judge = jsonschema.Draft202012Validator
    value = json.loads(text, parse_float=Decimal)
    judge(schema, format_checker=judge.FORMAT_CHECKER).validate(value)
