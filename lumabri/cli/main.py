"""The entry points. Each verb is the `command` of the module that has its name."""

import importlib
import io
import sys
from pathlib import Path

import click

from lumabri.cli.shared.command_line import hide_tokens
from lumabri.disk import with_remedy
from lumabri.errors import LumabriError, without_tokens
from lumabri.machine import keep_two_heaps
from lumabri.terminal import inert

VERBS = (
    "chat", "serve", "api", "pull", "verify", "run", "demo", "pack", "needs", "fixture",
    "key", "sign", "peer-key", "invite", "vouch", "status", "doctor", "cache",
)  # fmt: skip
_OWN_FLAGS = ("-h", "--help", "--version")


def _verb(name: str) -> click.Command:
    """Import on demand, so that a verb starts without the others' libraries."""
    command: click.Command = importlib.import_module(
        f"lumabri.cli.{name.replace('-', '_')}"
    ).command
    return command


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _verb(cmd_name) if cmd_name in VERBS else None


def _run(verb: str | None) -> None:
    """Run one verb, or else the one that the arguments name."""
    hide_tokens()
    keep_two_heaps()
    try:
        command = _verb(verb) if verb else _lumabri
        sys.exit(command(help_option_names=["-h", "--help"], standalone_mode=False))
    except KeyboardInterrupt:  # This is for the imports. After them, click makes it an Abort.
        sys.exit("\nAborted!")
    except click.Abort:
        sys.exit("Aborted!")
    except click.ClickException as error:  # It quotes the word that was wrong.
        error.show(message := io.StringIO())
        click.echo(inert(without_tokens(message.getvalue())), nl=False, err=True)
        sys.exit(error.exit_code)
    except LumabriError as error:
        sys.exit(inert(f"error: {error}"))  # It may quote a peer.
    except OSError as error:  # Even asking whether a path exists can fail.
        if error.filename is None:
            raise
        sys.exit(inert(without_tokens(f"error: {with_remedy(error, Path(error.filename))}")))


@click.group(cls=_Verbs)
@click.version_option(package_name="lumabri")
def _lumabri() -> None:
    """Run Mixture-of-Experts models on a swarm, with the same bits as on one machine.

    With no command, asks a few questions, joins a swarm or makes one, and chats.
    """


def main() -> None:
    words = sys.argv[1:]
    guided = not words or (words[0].startswith("-") and words[0] not in _OWN_FLAGS)
    _run("start" if guided else None)


def server() -> None:
    _run("serve")


def chat() -> None:
    _run("chat")


def expert_node() -> None:
    _run("expert-node")
