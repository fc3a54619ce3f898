"""What a reply cost, in words: the footer and `/stats`."""

from typing import TYPE_CHECKING

from lumabri.chat.models import FinishedReply
from lumabri.telemetry import Counts

if TYPE_CHECKING:
    from lumabri.engine.reply import Summary
    from lumabri.swarm.view import SwarmView

_ENDINGS = {"cancelled": "stopped", "length": "cut off at the length limit"}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def checks(counts: Counts) -> str:
    """What became of the peers' results. It says "checked" only if every one of them was."""
    any_checked = counts.rows_checked or counts.lies
    if counts.rows_unchecked:
        words = "sampled, the rest taken on trust" if any_checked else "taken on trust"
    else:
        words = "checked" if any_checked else "no checks"
    if counts.lies:
        words += f", {count(counts.lies, 'wrong result')} caught and replaced"
    return words


def _check_facts(counts: Counts) -> dict[str, str]:
    rows = {}
    if counts.rows_checked:
        compared = f"{count(counts.rows_checked, 'row')} from peers, computed again and compared"
        rows["Sampled" if counts.rows_unchecked else "Checked"] = compared
    if counts.rows_unchecked:
        rows["On trust"] = (
            f"{count(counts.rows_unchecked, 'row')} from vouched peers, "
            "or let through by a lowered LUMABRI_VERIFY"
        )
    if counts.audits_skipped:
        rows["Skipped"] = f"{count(counts.audits_skipped, 'sample')} that nobody could repeat"
    if counts.lies:
        rows["Caught"] = f"{count(counts.lies, 'wrong result')}, kept out of the reply"
    return rows or {"Checks": "none"}


def footer(reply: FinishedReply, peers: int | None) -> str:
    """`peers` is how many computed for this reply, or `None` away from a swarm."""
    parts = [count(reply.tokens, "token")]
    if reply.tok_s:
        parts.append(f"{reply.tok_s:.1f} tok/s")
    summary = reply.summary
    if peers == 0 and summary and not summary.rows_sent:
        parts.append("computed here")
    elif peers is not None and summary:
        parts += [count(peers, "peer"), checks(summary)]
        if summary.failovers:
            parts.append(count(summary.failovers, "failover"))
    if ending := _ENDINGS.get(reply.finish_reason):
        parts.append(ending)
    return " · ".join(parts)


def peers_used(before: "SwarmView", after: "SwarmView") -> int:
    calls = {peer.number: peer.calls for peer in before.peers}
    return sum(peer.calls > calls.get(peer.number, 0) for peer in after.peers)


def facts(summary: "Summary") -> dict[str, str]:
    prompt = f"{count(len(summary.prompt_ids), 'token')} ({summary.reused:,} reused)"
    rows = {
        "Prompt": f"{prompt}, {summary.prefill_tok_s:.1f} tok/s",
        "Reply": f"{count(len(summary.token_ids), 'token')}, {summary.decode_tok_s:.1f} tok/s",
    }
    if summary.guesses:
        rows["Guesses"] = f"{summary.guesses:,} made, {summary.guesses_accepted:,} accepted"
    if summary.round_trips:
        trips, hedges = count(summary.round_trips, "round trip"), count(summary.hedges, "hedge")
        if summary.forwards:
            trips += f", {count(summary.forwards, 'forward')}"
        rows["Network"] = f"{trips}, {count(summary.failovers, 'failover')}, {hedges}"
        rows |= _check_facts(summary)
    if summary.bytes_fetched:
        rows["Fetched"] = f"{summary.bytes_fetched / 1e6:,.1f} MB of weights"
    return rows | {
        "Repeat with": f"--seed {summary.seed} --date {summary.date}",
        "Model root": summary.model_root,
        "Logits": summary.logits_sha256,
    }


def time_spent(summary: "Summary") -> dict[str, float]:
    """Seconds by where they went. Whatever was not spent waiting for peers was spent here."""
    waits = {
        "Round trips": summary.round_trip_s,
        "Transfer": summary.transfer_s,
        "Peers' queues": summary.peer_queue_s,
        "Peers' compute": summary.peer_compute_s,
    }
    if summary.audit_wait_s:
        waits["Waiting for checks"] = summary.audit_wait_s
    here = max(0.0, summary.prefill_s + summary.decode_s - summary.waited_s)
    label = "Local compute and fetching" if summary.bytes_fetched else "Local compute"
    return (waits if summary.round_trips else {}) | {label: here}
