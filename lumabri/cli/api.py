"""`lumabri api`: a model behind OpenAI's HTTP interface."""

import contextlib
import signal

import click

from lumabri.cli.shared.options import ModelChoice, model_options
from lumabri.cli.shared.progress import show_progress
from lumabri.rpc.address import Address


@click.command("api")
@model_options
@click.option(
    "--port", type=click.IntRange(0, 65535), default=7380, show_default=True, metavar="P",
    help="The HTTP port; 0 takes a free one.",
)  # fmt: skip
@click.option(
    "--listen", default="127.0.0.1", show_default=True, metavar="ADDR",
    help="The address to listen on. Any but loopback needs an API key in LUMABRI_API_KEY.",
)  # fmt: skip
def command(choice: ModelChoice, port: int, listen: str) -> None:
    """Serve an OpenAI-compatible API, and a page with a chat and the swarm's state."""
    from lumabri.api import server
    from lumabri.api.core import Core
    from lumabri.api.keys import Keys

    host, keys = listen.strip("[]"), Keys.load(choice.settings)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        server.listen(host, port, keys) as socket,
        show_progress() as progress,
        choice.open(progress) as model,
    ):
        http = server.HttpServer(Core(model, choice.settings), keys)
        url = f"http://{Address(host, socket.getsockname()[1])}"
        click.echo(f"{model.name} is ready: the page is {url} and the API is {url}/v1")
        if choice.uses_peers:
            click.echo("Peers that compute for you can read your conversations.", err=True)
        http.run([socket])
