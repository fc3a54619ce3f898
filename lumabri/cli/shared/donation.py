"""`--role`: a donor that runs beside the chat, at low priority, and ends with it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lumabri.cli.shared.chat_options import Extras
from lumabri.cli.shared.children import ServerProcess
from lumabri.rpc.credentials import accept_invitations
from lumabri.settings import Settings

DEFAULT_DONATE_GB = 10.0


@contextmanager
def donating(
    settings: Settings, model: str, extras: Extras, note: Callable[[str], None]
) -> Iterator[None]:
    """The chat does not wait for the donor, and goes on if the donor fails."""
    settings = accept_invitations(settings)  # The donor must trust the keys that the chat does.
    # An invitation may hold a token, and other users can read a command line.
    variables = {"LUMABRI_TRACKER": settings.tracker, "LUMABRI_PUBKEY": settings.pubkey}
    environment = os.environ | {name: value for name, value in variables.items() if value}
    flags, gifts = [f"--model-name={model}"], []
    if extras.role in ("disk", "all"):
        size_gb = extras.donate or settings.donate_gb or DEFAULT_DONATE_GB
        flags += ["--donate", str(size_gb)]
        flags += [f"--model={extras.model_dir}"] if extras.model_dir else []
        gifts.append(f"{size_gb:g} GB of disk")
    if extras.role in ("compute", "all"):
        flags += ["--hold", "auto"]
        gifts.append("spare RAM and cores")

    log = settings.home / "donor.log"
    with ServerProcess("the donor", flags, environment, log, low_priority=True) as donor:
        note(f"Lending {' and '.join(gifts)} until the chat ends. Log: {log}")
        donor.warn_if_it_fails()
        yield
