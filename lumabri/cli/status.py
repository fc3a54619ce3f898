"""`lumabri status`: a swarm's trackers, models and peers; what fits where, and what is wrong."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import click

from lumabri import kernels
from lumabri.cli.shared.own_swarm import swarm_settings
from lumabri.cli.shared.progress import show_progress
from lumabri.errors import LumabriError, Unavailable
from lumabri.swarm.coverage import Census, Coverage, Member, take_census
from lumabri.swarm.first_look import first_look
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.view import PeerView, SwarmView, gigabytes
from lumabri.swarm.weights.versions import Trust
from lumabri.terminal import inert
from lumabri.trust.version import Version

_MODELS_AT_ONCE = 8
_COLUMNS = "peer,pieces,experts,dense,RAM,disk,call,status,reached at,name"


class _Report(NamedTuple):
    census: Census  # This is the trackers' account.
    view: SwarmView | None  # This is what calling the peers has shown.
    numbers: dict[str, int]  # By key, each peer's number in the view.
    error: str | None  # This is why a pack has no view.


@click.command()
@click.option("--tracker", metavar="H:P", help="The swarm.  [default: the one served here]")
@click.option("--model", metavar="NAME", help="Show this model alone.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(tracker: str | None, model: str | None, as_json: bool) -> None:
    """Show who holds what, in RAM or on disk, how quick each peer is, and what is wrong."""
    settings = swarm_settings(tracker)
    kernels.configure(settings.isa, settings.threads)
    with show_progress(), Directory(settings) as directory:
        versions, errors, outage = _ask_trackers(directory, model or "")
        with ThreadPoolExecutor(_MODELS_AT_ONCE) as pool:
            reports = list(pool.map(partial(_report, directory), versions))
    if as_json:
        trackers = [{"address": address, "error": error} for address, error in errors.items()]
        click.echo(json.dumps({"trackers": trackers, "models": list(map(_as_json, reports))}))
    else:
        lines = [f"tracker {address}: {error or 'up'}" for address, error in errors.items()]
        click.echo(inert("\n".join([*lines, *map(_describe, reports)])))
        if not reports:
            click.echo("no model is on offer")
    if outage:
        raise outage


def _ask_trackers(
    directory: Directory, name: str
) -> tuple[list[Version], dict[str, str | None], Unavailable | None]:
    """The versions to show, each tracker's error, and the outage if no tracker answers."""
    try:
        outages = directory.refresh(name)
    except Unavailable as outage:
        with suppress(LumabriError):
            if remembered := Trust(directory, directory.settings).used_before(name):
                return remembered, dict.fromkeys(map(str, directory.addresses), "down"), outage
        raise
    versions = sorted(directory.versions(name), key=lambda version: version.name)
    if name and not versions:
        raise Unavailable(f"the swarm has no model {name}; leave out --model to list them")
    return versions, {str(a): str(outages.get(a, "")) or None for a in directory.addresses}, None


def _report(directory: Directory, version: Version) -> _Report:
    census = take_census(version, directory.peers(version.name))
    with closing(PeerTable(directory, version)) as table:
        try:
            view = first_look(table)
        except LumabriError as error:
            return _Report(census, None, {}, str(error))
        return _Report(census, view, {key: c.number for key, c in table.contacts.items()}, None)


def _as_json(report: _Report) -> dict[str, Any]:
    model = asdict(report.census)
    for peer in model["peers"]:
        peer["number"] = report.numbers.get(peer["key"])
    return model | {"view": report.view and asdict(report.view), "error": report.error}


def _describe(report: _Report) -> str:
    model, view = report.census, report.view
    seen = {peer.number: peer for peer in view.peers} if view else {}
    lines = [
        f"\n{model.name}, serial {model.serial}",
        f"  root      {model.root}",
        f"  operator  {model.operator_key}",
        f"  pieces    {_share(model.pieces)}",
        f"  experts   {_share(model.experts)}",
    ]
    if view:
        lines.append(f"  health    {view.health}. {view.summary}")
        lines += (f"  problem   {problem}" for problem in view.problems)
    elif report.error:
        lines.append(f"  health    down. {report.error}")
    rows = [_COLUMNS.split(",")]
    rows += (_row(peer, seen.get(report.numbers.get(peer.key, 0))) for peer in model.peers)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += (f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows)
    lines += (f"  peer {p.number} is idle: {p.idle}" for p in seen.values() if p.idle)
    return "\n".join(lines)


def _row(member: Member, seen: PeerView | None) -> list[str]:
    held = [member.key[:8], str(member.pieces), str(member.experts)]
    ways = ", ".join([*member.addresses, *["relay"] * member.relayed]) or "nowhere"
    if not seen:
        return [*held, "-", "-", "-", "-", "-", ways, ""]
    sizes = map(gigabytes, (seen.dense_bytes, seen.ram_bytes, seen.disk_bytes))
    call = "-" if seen.call_ms is None else f"{seen.call_ms:.1f} ms"
    name = f"peer {seen.number}" + (f", {seen.name}" if seen.name else "")
    return [*held, *sizes, call, seen.status, ways, name]


def _share(coverage: Coverage) -> str:
    if not coverage.total:
        return "none on offer"
    return f"{coverage.held} of {coverage.total} held, {coverage.replicated} by two peers or more"
