"""Saving a receipt of a chat's reply, for `/receipt` and `--receipt`."""

import shlex
from pathlib import Path

from lumabri.chat.models import FinishedReply
from lumabri.errors import BadInput


def save_receipt(reply: FinishedReply, path: Path) -> str:
    """Returns what to tell the user."""
    if reply.receipt is None:
        raise BadInput("nobody can replay an external engine's reply; chat without --engine")
    kept = reply.receipt.save(path)
    note = f"Saved a receipt. To check it: lumabri verify {shlex.quote(str(path))}"
    return f"{note}\nThe receipt that had this name is now {kept}" if kept else note
