"""How a user names a model on the Hugging Face hub."""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import quote

from lumabri.errors import BadInput

SCHEME = "hf://"

_NAME = r"\w[\w.-]{0,95}"
_PATH = r"\w[\w.+-]*(?:/\w[\w.+-]*)*"
_ID = re.compile(rf"({_NAME}/{_NAME})(?:@({_PATH}))?(?::({_PATH}))?", re.ASCII)
_LONGEST_LABEL = 200  # which leaves room for a suffix within a file name's 255 bytes


class HubId(NamedTuple):
    """`ORG/NAME[@REVISION][:SELECTOR]`"""

    repo: str
    revision: str = "main"  # a branch, a tag or a commit
    selector: str | None = None  # among a repository's GGUF files: a file's name, or a quant's

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """With or without the scheme. The disk is not consulted."""
        if match := _ID.fullmatch(text[len(SCHEME) :] if _has_scheme(text) else text):
            return cls(match[1], match[2] or "main", match[3])
        return None

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return self.repo + revision + (f":{self.selector}" if self.selector else "")

    @property
    def label(self) -> str:
        """The id as a file's name. Stored packs are named after it, so any change loses them."""
        label = quote(str(self).replace("/", "--", 1), safe="@")
        if len(label) <= _LONGEST_LABEL:
            return label
        return f"{label[: _LONGEST_LABEL - 13]}-{hashlib.sha256(label.encode()).hexdigest()[:12]}"


def find_hub_id(source: str) -> HubId | None:
    """The hub's model that `source` names, or `None` for a path. If it may be either, refuse."""
    hub_id = HubId.parse(source)
    if _has_scheme(source):
        if not hub_id:
            raise BadInput(
                f"{source} is not a model on the hub; write {SCHEME}ORG/NAME, "
                "and after it any @REVISION and then any :QUANT or :FILE.gguf"
            )
        return hub_id
    if not hub_id or os.path.lexists(source):
        return None
    if os.path.lexists(parent := Path(hub_id.repo).parent):
        raise BadInput(
            f"there is no {source}, though there is a folder {parent}; correct the path, "
            f"or write {SCHEME}{source} to download the hub's model of that name"
        )
    return hub_id


def _has_scheme(text: str) -> bool:
    return text.lower().startswith(SCHEME)
