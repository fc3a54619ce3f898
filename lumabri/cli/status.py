"""`lumabri status`: a swarm's trackers, models and peers."""

import json
from collections import defaultdict
from dataclasses import asdict

import click

from lumabri.cli.shared.own_swarm import swarm_settings
from lumabri.cli.shared.progress import show_progress
from lumabri.errors import Unavailable
from lumabri.swarm.coverage import Census, Coverage, take_census
from lumabri.swarm.peers.directory import Directory
from lumabri.terminal import inert
from lumabri.trust.version import Version


@click.command()
@click.option("--tracker", metavar="H:P", help="The swarm.  [default: the one served here]")
@click.option("--model", metavar="NAME", help="Show this model alone.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(tracker: str | None, model: str | None, as_json: bool) -> None:
    """Show who holds what, by the trackers' account. `lumabri doctor` checks it."""
    with show_progress(), Directory(swarm_settings(tracker)) as directory:
        outages = directory.refresh(model or "")
        versions: dict[str, list[Version]] = defaultdict(list)
        for version in directory.versions(model or ""):
            versions[version.name].append(version)
        if model and not versions:
            raise Unavailable(f"the swarm has no model {model}; leave out --model to list them")
        models = [
            take_census(version, directory.peers(name))
            for name in sorted(versions)
            for version in versions[name]
        ]
    errors = {str(a): str(outages[a]) if a in outages else None for a in directory.addresses}
    if as_json:
        trackers = [{"address": address, "error": error} for address, error in errors.items()]
        click.echo(json.dumps({"trackers": trackers, "models": list(map(asdict, models))}))
        return
    for address, error in errors.items():
        click.echo(inert(f"tracker {address}: {error or 'up'}"))
    click.echo("\n".join(map(_describe, models)) or "no model is on offer")


def _describe(model: Census) -> str:
    lines = [
        f"\n{model.name}, serial {model.serial}",
        f"  root      {model.root}",
        f"  operator  {model.operator_key}",
        f"  pieces    {_share(model.pieces)}",
        f"  experts   {_share(model.experts)}",
        f"  {'peer':<8}  {'pieces':>7}  {'experts':>7}  reached at",
    ]
    for peer in model.peers:
        ways = ", ".join([*peer.addresses, *["relay"] * peer.relayed]) or "nowhere"
        lines.append(f"  {peer.key[:8]}  {peer.pieces:>7}  {peer.experts:>7}  {ways}")
    return "\n".join(lines)


def _share(coverage: Coverage) -> str:
    if not coverage.total:
        return "none on offer"
    return f"{coverage.held} of {coverage.total} held, {coverage.replicated} by two peers or more"
