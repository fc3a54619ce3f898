"""`lumabri verify`: replays receipts, and says whether the model gives what they claim."""

import io
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from lumabri.chat.privacy import PrivacyNotice
from lumabri.chat.report import checks, count
from lumabri.cli.shared.chat_options import sampling_flags
from lumabri.cli.shared.options import ModelChoice, model_options
from lumabri.cli.shared.progress import show_progress
from lumabri.disk import read_stream
from lumabri.engine.context import LEAST_CONTEXT
from lumabri.engine.options import RECORDED_OPTIONS, check_options, merge_options
from lumabri.engine.pack.layout import DESCRIPTION_FILE, QUANTS
from lumabri.engine.receipt import Receipt, parse_receipts, read_receipts
from lumabri.errors import BadInput, Unavailable
from lumabri.limits import MAX_RECEIPT_BYTES
from lumabri.settings import Settings, typed_path
from lumabri.telemetry import Counts
from lumabri.terminal import visible

if TYPE_CHECKING:
    from lumabri.engine.model import Model
    from lumabri.engine.verdict import Verdict

NOT_VERIFIED = 3  # Every command exits with 1 for an error, and with 2 for a wrong flag.
_MODELS_SHOWN = 6


def _parse_bias(
    _context: click.Context, _flag: click.Parameter, pairs: tuple[str, ...]
) -> dict[int, float] | None:
    try:
        split = (pair.partition("=") for pair in pairs)
        return {int(token): float(amount) for token, _, amount in split} or None
    except ValueError:
        raise click.BadParameter("write a token's id and a number, such as 17=-100") from None


@click.command()
@click.argument("file", metavar="RECEIPT")
@model_options
@click.option("--json", "as_json", is_flag=True, help="Print each verdict as one JSON object.")
@sampling_flags(RECORDED_OPTIONS)
@click.option("--stop", multiple=True, metavar="TEXT", help="A stop string; may be repeated.")
@click.option(
    "--logit-bias",
    multiple=True,
    metavar="ID=X",
    callback=_parse_bias,
    help="A token's bias; may be repeated.",
)
def command(
    file: str, choice: ModelChoice, as_json: bool, stop: tuple[str, ...], **flags: Any
) -> None:
    """Check that a model gives the reply in a receipt, by replaying it.

    RECEIPT is a file from /receipt or --receipt, the output of --json, or a response of the API;
    - reads standard input. The sampling flags are only for one that does not record its options.

    The exit status is 0 if every reply is verified, 3 if one is not, and 1 after an error.
    """
    receipts = _read(file)
    given = check_options(flags | {"stop": list(stop) or None})
    for receipt in receipts:  # Opening the model may take hours, so refuse before that.
        merge_options(receipt.options, given)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    verified = []
    for model, verdict, cost in _verify_all(receipts, choice, given):
        verified.append(verdict.verified)
        if as_json:
            about = {"model": model.name, "quant": model.quant, "model_root": model.root}
            print(json.dumps(asdict(verdict) | about | asdict(cost)), flush=True)
            continue
        if len(receipts) > 1:
            print(f"Receipt {len(verified)} of {len(receipts)}")
        print(*map(visible, _report(model, verdict, cost)), sep="\n", flush=True)
        if len(receipts) > 1:
            print()
    if len(receipts) > 1 and not as_json:
        print(f"{sum(verified)} of {len(receipts)} receipts are verified.")
    if not all(verified):
        sys.exit(NOT_VERIFIED)


def _read(file: str) -> list[Receipt]:
    if file != "-":
        return read_receipts(file)
    source = "standard input"
    data = read_stream(sys.stdin.buffer, source, MAX_RECEIPT_BYTES, "give fewer receipts")
    return parse_receipts(data, source)


def _verify_all(
    receipts: list[Receipt], choice: ModelChoice, given: dict[str, Any]
) -> Iterator[tuple["Model", "Verdict", Counts]]:
    """A chat may have switched models, so each run of receipts with one root opens its own."""
    privacy = PrivacyNotice(choice.uses_peers)
    with show_progress() as progress:
        for _, group in groupby(receipts, lambda receipt: receipt.model_root):
            run = list(group)
            with _choice_for(run, choice).with_consent().open(progress) as model:
                for receipt in run:
                    privacy.update(model.swarm)
                    before = model.tally.read()
                    verdict = model.verify(receipt, progress, **given)
                    yield model, verdict, model.tally.read() - before


def _choice_for(receipts: list[Receipt], choice: ModelChoice) -> ModelChoice:
    """Fill in what the flags leave open, and the receipts tell: context, format and name."""
    longest = max(len(receipt.prompt_ids) + len(receipt.token_ids) for receipt in receipts)
    if choice.ctx is None and longest > LEAST_CONTEXT:
        choice = replace(choice, ctx=longest)
    first = receipts[0]
    if choice.local is not None:
        is_pack = (typed_path(choice.local) / DESCRIPTION_FILE).is_file()
        if choice.quant is None and first.quant in QUANTS and not is_pack:
            return replace(choice, quant=first.quant)
    elif choice.settings.tracker is not None:
        name = _name_on_swarm(first, choice.settings)
        return replace(choice, settings=replace(choice.settings, model=name))
    return choice


def _name_on_swarm(receipt: Receipt, settings: Settings) -> str | None:
    """What the swarm calls the model with the receipt's root."""
    from lumabri.swarm.peers.directory import Directory
    from lumabri.swarm.weights.versions import list_models

    try:
        with Directory(settings) as directory:
            roots = sorted({(version.name, version.root.hex()) for version in directory.versions()})
            trusted = list_models(directory)
    except Unavailable:
        return settings.model  # Opening it finds the copy on this disk, or says what is wrong.
    names = [name for name, root in roots if root == receipt.model_root]
    if not names:
        offers = [f"{name} with the root {root}" for name, root in roots[:_MODELS_SHOWN]]
        raise BadInput(
            f"the receipt is from {receipt.describe_model()}, but the swarm offers "
            f"{', '.join(offers) or 'no model'}{', …' if len(roots) > _MODELS_SHOWN else ''}; "
            "use a swarm that has that model and version, or --local"
        )
    return max(names, key=lambda name: (name in trusted, name == settings.model))


def _report(model: "Model", verdict: "Verdict", cost: Counts) -> Iterator[str]:
    options = {"seed": verdict.seed} | verdict.options
    yield f"Model: {model.name} ({model.quant}), root {model.root}"
    yield "Options: " + ", ".join(f"{name} {json.dumps(value)}" for name, value in options.items())
    yield from _quoted("Prompt", verdict.prompt)
    if verdict.reasoning:
        yield from _quoted("Reasoning", verdict.reasoning)
    yield from _quoted("Reply", verdict.text)
    for call in verdict.tool_calls:
        yield from _quoted("Tool call", f"{call['name']} {call['arguments']}")
    if cost.rows_sent:
        yield f"The replay ran on peers: {checks(cost)}."
    yield from _omissions(verdict)
    if verdict.verified:
        tokens = count(verdict.tokens, "token")
        yield f"Verified: the model draws each token of this reply ({tokens})."
    else:
        yield "NOT VERIFIED:"
        yield from (f"- {problem}" for problem in verdict.problems.values())


def _quoted(heading: str, text: str) -> Iterator[str]:
    """Every line has a margin, so that no text can pass for a line of the report."""
    yield f"{heading}:"
    yield from (f"  | {line}" for line in text.split("\n"))


def _omissions(verdict: "Verdict") -> Iterator[str]:
    if options := [name for name in verdict.unrecorded if name in RECORDED_OPTIONS]:
        yield (
            f"The receipt does not record {', '.join(options)}. "
            "They were taken from your flags, or else from the model's defaults."
        )
        # With the right logits, other options may yet explain the tokens or the text.
        if not verdict.verified and "logits_sha256" not in verdict.problems:
            yield "If the reply had others, give them as flags, such as --temperature or --stop."
    if "tools" in verdict.unrecorded:
        yield 'The receipt does not record the request\'s tools; add them to it as "tools".'
    if "text" in verdict.unrecorded:
        yield "The receipt has no text. Compare the reply above with the one that you were given."
