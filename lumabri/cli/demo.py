"""`lumabri demo`: a whole swarm on this machine."""

import os
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import click
from rich.console import Console

from lumabri import kernels
from lumabri.cli import chat
from lumabri.cli.shared.chat_options import ChatOptions, Extras, chat_options
from lumabri.cli.shared.children import ServerProcess
from lumabri.cli.shared.options import ModelChoice
from lumabri.cli.shared.progress import show_progress
from lumabri.engine.pack import Pack
from lumabri.engine.packing import ensure_pack
from lumabri.errors import BadInput
from lumabri.peer.files.model_flag import default_name
from lumabri.settings import Settings
from lumabri.store.folder import Folder

_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_QUESTION = "In two sentences, what is a Mixture-of-Experts model?"
# The user's other settings are meant for another swarm.
_INHERITED = ("LUMABRI_THREADS", "LUMABRI_ISA", "LUMABRI_DATE", "LUMABRI_VERIFY")


@click.command()
@click.option(
    "--model", default=_MODEL, show_default=True, metavar="DIR|HUB_ID", help="Serve this."
)
@chat_options
def command(model: str, options: ChatOptions) -> None:
    """Start two peers with half of the experts each, and chat through them.

    All that they compute is checked here. Without a terminal, ask one question and exit.
    """
    chat.exit_on_signals()
    own = Settings.load()
    kernels.configure(own.isa, own.threads)
    home = own.home
    with show_progress(plain=options.plain) as progress:
        pack = ensure_pack(model, None, home, progress)
    homes, name = home / "demo", default_name(model)
    with closing(Folder(pack, home)) as files:
        layers = [str(layer) for layer in Pack(files).experts.layers]
    if len(layers) < 2:
        raise BadInput(f"{name} has too few layers of experts to share; choose another --model")
    middle = len(layers) // 2
    console = Console(stderr=True, force_terminal=False if options.plain else None, highlight=False)

    with ExitStack() as stack:

        def start(peer: str, share: list[str], *flags: str, **variables: str) -> None:
            flags += ("--layers", ",".join(share), "--listen", "127.0.0.1", "--port", "0")
            environment = _environment(homes / peer) | variables
            server = ServerProcess(f"the {peer}", flags, environment, homes / peer / "log")
            with console.status(f"Starting the {peer}", spinner_style="cyan"):
                stack.enter_context(server).wait_until_ready()
            console.print(f"The {peer} runs the experts of layers {share[0]} to {share[-1]}.")

        start("origin", layers[:middle], "--model", str(pack), "--model-name", name)
        invitation = (homes / "origin" / "invitation").read_text().strip()
        start("executor", layers[middle:], LUMABRI_TRACKER=invitation)

        if options.prompt is None and not (sys.stdin.isatty() and sys.stdout.isatty()):
            click.echo(f">>> {_QUESTION}", err=True)
            options = replace(options, prompt=_QUESTION)
        settings = Settings.load(_environment(homes / "chatter"), tracker=invitation)
        if settings.verify is None:  # By default, the origin's half would only be sampled.
            settings = replace(settings, verify=100)
        chat.run(ModelChoice(settings, experts="remote"), options, Extras(), home=home)


def _environment(home: Path) -> dict[str, str]:
    """A peer is its key, so each has a home of its own."""
    kept = {n: v for n, v in os.environ.items() if n in _INHERITED or not n.startswith("LUMABRI_")}
    return kept | {"LUMABRI_HOME": str(home)}
