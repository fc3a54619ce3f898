"""`lumabri api`: models behind an HTTP interface."""

import contextlib
import signal

import click

from lumabri.cli.shared.options import ModelChoice, several_model_options
from lumabri.cli.shared.progress import show_progress
from lumabri.errors import BadInput
from lumabri.rpc.address import Address


@click.command("api")
@several_model_options
@click.option(
    "--port", type=click.IntRange(0, 65535), default=7380, show_default=True, metavar="P",
    help="The HTTP port; 0 takes a free one.",
)  # fmt: skip
@click.option(
    "--listen", default="127.0.0.1", show_default=True, metavar="ADDR",
    help="The address to listen on. Any but loopback needs an API key in LUMABRI_API_KEY.",
)  # fmt: skip
def command(choice: ModelChoice, local_models: tuple[str, ...], port: int, listen: str) -> None:
    """Serve an OpenAI-compatible API, and a page with a chat and the swarm's state."""
    from lumabri.api import server
    from lumabri.api.core import Core
    from lumabri.api.keys import Keys
    from lumabri.api.models import Models
    from lumabri.api.sources import LocalSource, Source, SwarmSource
    from lumabri.cli.shared.service import start_log

    settings = choice.settings
    host, keys = listen.strip("[]"), Keys.load(settings)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    start_log()
    with (
        contextlib.suppress(KeyboardInterrupt),
        server.listen(host, port, keys) as socket,
        show_progress() as progress,
    ):
        source: Source
        if local_models:
            source = LocalSource(local_models, choice.quant, settings, progress)
        elif settings.tracker:
            source = SwarmSource(settings, choice.experts or "auto", choice.spans, progress)
        else:
            raise BadInput("no model was named; give --tracker H:P or --local DIR")
        with contextlib.closing(Models(source, settings, choice.ctx)) as models:
            models.start()
            http = server.HttpServer(Core(models), keys, settings.api_origins or ())
            url = f"http://{Address(host, socket.getsockname()[1])}"
            served = ", ".join(models.names) + (" are" if models.names[1:] else " is")
            click.echo(f"{served} ready: the page is {url} and the API is {url}/v1")
            if choice.uses_peers:
                click.echo("Peers that compute for you can read your conversations.", err=True)
            http.run([socket])
