"""Chat with an unmodified Colibri engine.

Such an engine streams the model's files through the shim and computes on this machine. No expert
runs on a peer, and its arithmetic is its own, outside Lumabri's numeric contract.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from lumabri.engine.pack import is_pack
from lumabri.engine.text.format import read_json
from lumabri.engine.text.messages import Conversation, check_date, check_messages
from lumabri.errors import BadInput
from lumabri.mount.colibri.kinds import choose_kind
from lumabri.mount.colibri.process import EngineProcess
from lumabri.mount.colibri.prompts import Prompt, as_records, from_template, open_format
from lumabri.mount.colibri.reply import EngineReply
from lumabri.mount.mount import mount_model
from lumabri.settings import Settings
from lumabri.store.folder import Folder
from lumabri.store.source import ByteSource
from lumabri.telemetry import Progress, Tally, no_progress

_CAP = 16  # The engine keeps this many experts of each layer in RAM.
_CONTEXT = 4096
_TEMPERATURE, _TOP_P = 0.7, 0.95


class AlreadyPacked(BadInput):
    """The model is a pack, which only Lumabri's own engine reads."""


@dataclass
class Engine:
    """One reply at a time: asking for another cancels the last."""

    name: str
    model_type: str
    binary: Path
    context: int
    tally: Tally
    _process: EngineProcess
    _write_prompt: Callable[[Conversation], Prompt]
    _date: str | None
    _requests: Iterator[int] = field(default_factory=lambda: count(1))
    _reply: EngineReply | None = None

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_new: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        thinking: bool | str | None = None,
    ) -> EngineReply:
        """Send the whole history. The engine finds the prefix that it has already computed."""
        wish, effort = (None, thinking) if isinstance(thinking, str) else (thinking, None)
        conversation = Conversation(
            check_messages(messages), [], check_date(self._date), thinking=wish, effort=effort
        )
        prompt = self._write_prompt(conversation)
        if self._reply:
            self._reply.drain()
        request = next(self._requests)
        header = b"SUBMIT %d 0 %d %d %g %g\n" % (
            request,
            len(prompt.data),
            max_new or max(1, self.context // 4),
            _TEMPERATURE if temperature is None else temperature,
            _TOP_P if top_p is None else top_p,
        )
        self._reply = EngineReply(self._process, request, prompt)
        self._process.send(header + prompt.data + b"\n")
        return self._reply


@contextmanager
def open_engine(
    settings: Settings,
    *,
    local: Path | None = None,
    binary: Path | None = None,
    engines_dir: Path | None = None,
    cap: int | None = None,
    context: int | None = None,
    progress: Progress = no_progress,
) -> Iterator[Engine]:
    """Start the engine on the swarm's model, or on the folder `local`, and wait for READY."""
    place = binary or engines_dir or settings.engines
    if not place:
        raise BadInput("no engine was named; give --engine BIN or --engines-dir DIR")
    tally, context = Tally(), context or _CONTEXT
    with ExitStack() as stack:
        files: ByteSource
        environment: Mapping[str, str]
        if local:
            folder, environment = local.resolve(), os.environ
            name, files = folder.name, stack.enter_context(closing(Folder(folder, settings.home)))
        else:
            mount = stack.enter_context(mount_model(settings, tally, progress))
            folder, environment = mount.vroot, mount.environment
            name, files = mount.mirror.version.name, mount.mirror

        config = _read_config(files)
        kind = choose_kind(config["model_type"])
        binary = (place if binary else place / kind.binary).absolute()
        environment = {**environment, **kind.environment(folder, context)}
        write_prompt: Callable[[Conversation], Prompt] = as_records
        if not kind.takes_messages:
            text_format = stack.enter_context(closing(open_format(files, config)))
            write_prompt = partial(from_template, text_format)

        process = EngineProcess([str(binary), str(cap or _CAP), *kind.arguments], environment)
        try:
            while process.receive().kind != "READY":
                pass
        except BaseException:
            process.close(grace_s=0)  # It is not reading its input yet.
            raise
        with closing(process):
            yield Engine(
                name,
                config["model_type"],
                binary,
                context,
                tally,
                process,
                write_prompt,
                settings.date,
            )


def _read_config(files: ByteSource) -> dict[str, Any]:
    if is_pack(files.sizes):
        raise AlreadyPacked(
            "the model is a pack, which Colibri's engines cannot read; "
            "for one of those, serve its folder with --as-files"
        )
    config = read_json(files, "config.json")
    if isinstance(config.get("model_type"), str):
        return config
    raise BadInput(
        "the model has no config.json with a model_type; "
        "use a folder that was converted for Colibri, served as plain files"
    )
