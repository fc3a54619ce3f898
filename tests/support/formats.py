"""A model's text files, without the model."""

import base64
import json
from contextlib import closing, contextmanager

from lumabri.engine.text.format import ChatFormat
from lumabri.engine.text.messages import Conversation, check_messages, check_tools
from lumabri.engine.text.reader import Reader
from lumabri.store.folder import Folder
from tests.support.conversations import DATE


def byte_tokenizer(special=(), unflagged=()):
    """`tokenizer.json` with a token for each byte, whose id is the byte."""
    printable = [b for b in range(256) if chr(b).isprintable() and b != 32]
    others = iter(range(256, 512))
    vocabulary = {chr(b if b in printable else next(others)): b for b in range(256)}
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": 256 + index, "content": content, "special": content in special} | flags
        for index, content in enumerate([*special, *unflagged])
    ]
    return json.dumps(
        {"version": "1.0", "added_tokens": added, "pre_tokenizer": level, "decoder": level}
        | {"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}
    )


def ranks_file(*merged):
    pieces = [bytes([byte]) for byte in range(256)] + [piece.encode() for piece in merged]
    return "".join(f"{base64.b64encode(p).decode()} {rank}\n" for rank, p in enumerate(pieces))


@contextmanager
def open_format(folder, files, family="olmoe", config=None):
    (folder / "model").mkdir(exist_ok=True)
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / "model" / name).write_text(text)
    with closing(
        ChatFormat(Folder(folder / "model", folder / "home"), family, config or {})
    ) as format:
        yield format


def write(format, messages, tools=(), **wishes):
    return format.write(Conversation(check_messages(messages), check_tools(tools), DATE, **wishes))


def read(format, ids, prompt="?", tools=(), stop=()):
    """The events of a reply that consists of `ids`."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    reader = Reader(format, stop, prompt, schemas)
    return [event for token in ids for event in reader.step(token)] + list(reader.finish())


def joined(events, kind):
    return "".join(event.text for event in events if isinstance(event, kind))
