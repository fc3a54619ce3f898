"""`lumabri doctor`: which step stands between this machine and a reply."""

import click

from lumabri.cli.shared.options import pubkey_option
from lumabri.cli.shared.own_swarm import swarm_settings
from lumabri.cli.shared.progress import show_progress
from lumabri.errors import LumabriError
from lumabri.swarm.checkup import check_up
from lumabri.terminal import inert


@click.command()
@click.option("--tracker", metavar="H:P", help="The swarm.  [default: the one served here]")
@click.option("--model", metavar="NAME", help="Which of the swarm's models.")
@pubkey_option
def command(tracker: str | None, model: str | None, pubkey: str | None) -> None:
    """Try each step of joining a swarm, and name any that fails, with its remedy."""
    failed = []
    with show_progress():
        for finding in check_up(swarm_settings(tracker, model=model, pubkey=pubkey)):
            verdict = "ok" if finding.passed else "FAILED"
            click.echo(inert(f"{verdict:<7}{finding.step:<12}{finding.detail}"))
            if not finding.passed:
                failed.append(finding.step)
    if failed:
        raise LumabriError(f"failed at: {', '.join(failed)}; each line above gives its remedy")
