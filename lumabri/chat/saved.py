"""Saved conversations: JSON with a version, and messages in the shape that the API takes."""

import json
from contextlib import suppress
from pathlib import Path

from lumabri.disk import disk_errors, keep_copy, read_file, write_whole
from lumabri.engine.text.messages import Message
from lumabri.errors import BadInput
from lumabri.limits import MAX_SAVED_CHAT_BYTES
from lumabri.settings import typed_path

_FORMAT, _VERSION = "lumabri-chat", 1
_ROLES = ("system", "user", "assistant")


class SavedChats:
    """A bare name means a file in `folder`. A name with a slash, or ending `.json`, is a path."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def names(self) -> list[str]:
        return sorted(path.stem for path in self._folder.glob("*.json"))

    def path(self, name: str) -> Path:
        if "/" in name or name.lower().endswith(".json"):
            return typed_path(name)
        return self._folder / f"{name}.json"

    def save(
        self, name: str, model: str, messages: list[Message], known: list[Message] | None = None
    ) -> Path | None:
        """Write a file that only its owner can read. It replaces nothing but a saved chat.

        `known` is this conversation as it was last saved or loaded. If the file holds neither that
        nor a beginning of `messages`, it is kept under another name, which is returned.
        """
        path = self.path(name)
        chat = {"format": _FORMAT, "version": _VERSION, "model": model, "messages": messages}
        text = json.dumps(chat, ensure_ascii=False, indent=2)
        data = f"{text}\n".encode(errors="backslashreplace")
        if len(data) > MAX_SAVED_CHAT_BYTES:
            raise BadInput(
                f"the conversation is over {MAX_SAVED_CHAT_BYTES >> 20} MiB, which is too long to "
                "load again; begin another with /reset"
            )
        with disk_errors(path):
            old = self._replaceable(name) if path.exists() else []
            kept = None if old in (known, messages[: len(old)]) else keep_copy(path)
            write_whole(path, data, mode=0o600)
        return kept

    def load(self, name: str) -> list[Message]:
        path = self.path(name)
        try:
            chat = json.loads(read_file(path, MAX_SAVED_CHAT_BYTES, "name a file from /save"))
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}; /load lists the chats") from None
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path} is not JSON ({error}); name a file from /save") from None
        if not isinstance(chat, dict) or chat.get("format") != _FORMAT:
            raise BadInput(f"{path} is not a saved chat; name a file from /save")
        if chat.get("version") != _VERSION:
            raise BadInput(
                f"{path} has version {chat.get('version')!r}; upgrade Lumabri to read it"
            )
        messages = chat.get("messages")
        if not isinstance(messages, list) or not all(map(_is_message, messages)):
            raise BadInput(f"{path} is damaged; give each message a role and a content")
        if any(message["role"] == "system" for message in messages[1:]):
            raise BadInput(f"{path} has a system message after its first; keep one, at the top")
        return messages

    def _replaceable(self, name: str) -> list[Message]:
        """The saved chat that has this name. Anything else there is an error."""
        path = self.path(name)
        if path.is_file():  # Reading a pipe or a terminal could wait for ever.
            with suppress(BadInput):
                return self.load(name)
        raise BadInput(f"{path} holds something else; try another name")


def _is_message(message: object) -> bool:
    return (
        isinstance(message, dict)
        and message.get("role") in _ROLES
        and isinstance(message.get("content"), str)
    )
