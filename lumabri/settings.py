"""Settings, read in one place: flags win over variables, and variables over the config file."""

import datetime
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from lumabri.config_file import read_config, read_text
from lumabri.disk import make_private
from lumabri.errors import BadInput
from lumabri.limits import MAX_MACHINE_NAME_CHARS


def typed_path(text: str | Path) -> Path:
    """A path with `~` expanded as a shell would. pathlib's own method raises on `~nobody`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def _path(text: str) -> Path:
    return typed_path(text).absolute()


def _home(text: str) -> Path:
    if typed_path(text).parts[:1] == ("~",):  # Otherwise a folder called ~ would be made here.
        raise BadInput("this user has no home folder; set LUMABRI_HOME to a folder for Lumabri")
    return _path(text)


def iso_date(text: str) -> str:
    try:
        return datetime.date.fromisoformat(text).isoformat()
    except ValueError:
        raise ValueError("write it as YYYY-MM-DD") from None


def is_machine_name(text: str) -> bool:
    """Whether the text is short, shows as it is on one line, and cannot pass for a number."""
    is_plain = len(text) <= MAX_MACHINE_NAME_CHARS and text.isprintable() and text == text.strip()
    return is_plain and any(character.isalpha() for character in text)


def machine_name(text: str) -> str:
    if not is_machine_name(text):
        raise ValueError(f"use up to {MAX_MACHINE_NAME_CHARS} printable characters, with a letter")
    return text


def _origins(text: str) -> tuple[str, ...]:
    """As browsers send them: in lower case, and with neither a slash nor a default port."""
    origins = []
    for given in text.lower().replace(",", " ").split():
        if not (found := re.fullmatch(r"([a-z][a-z0-9+.-]*)://([a-z0-9._:\[\]-]+)/?", given)):
            raise ValueError("list each origin in full, such as https://chat.example.org:8443")
        default_port = {"http": ":80", "https": ":443"}.get(found[1], "")
        origins.append(f"{found[1]}://{found[2].removesuffix(default_port)}")
    return tuple(origins)


def _switch(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError("use 1 or 0")


def _split(text: str) -> str:
    if text.lower() not in ("auto", "never", "always"):
        raise ValueError("use auto, never or always")
    return text.lower()


def _number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        raise ValueError(f"use a {'whole ' if kind is int else ''}number from {low} to {high}")

    return parse


class SavedPubkey(str):
    """A `pubkey` that the config file gives beside a `tracker`, and so for that swarm alone."""

    tracker: str


def _setting(parse: Callable[[str], object], default: object = None, *, show: bool = True) -> Any:
    return field(default=default, repr=show, metadata={"parse": parse})


@dataclass(frozen=True)
class Settings:
    """A field `name` is the variable `LUMABRI_NAME`, and the line `name=` in `home/config`.

    `None` stands for the default of whoever uses the field; docs/configuration.md lists those.
    """

    home: Path

    threads: int | None = _setting(_number(int, 1, 256))
    stay_awake: bool = _setting(_switch, True)
    isa: str | None = _setting(str.lower)
    device: str = _setting(str.lower, "cpu")
    vram_gb: float | None = _setting(_number(float, 0, 1_000_000))

    tracker: str | None = _setting(str, show=False)  # an invitation may hold a token
    model: str | None = _setting(str)
    role: str | None = _setting(str.lower)
    engines: Path | None = _setting(_path)
    date: str | None = _setting(iso_date)
    api_key: str | None = _setting(str, show=False)
    api_key_file: Path | None = _setting(_path)
    api_gb: float | None = _setting(_number(float, 0, 1_000_000))
    api_origins: tuple[str, ...] | None = _setting(_origins)

    pubkey: str | None = _setting(str)
    token: str | None = _setting(str, show=False)
    encrypt: bool = _setting(_switch, True)
    peer_key: Path | None = _setting(_path)
    peer_pins: Path | None = _setting(_path)
    known_hosts: Path | None = _setting(_path)
    require_pin: bool = _setting(_switch, False)
    trusted_peers: str | None = _setting(str)
    publishers: str | None = _setting(str)

    verify: float | None = _setting(_number(float, 0, 100))
    hedge_ms: float | None = _setting(_number(float, 0, 600_000))
    split: str = _setting(_split, "auto")
    spread: bool = _setting(_switch, False)
    allow_codegen_skew: bool = _setting(_switch, False)
    speculate: bool = _setting(_switch, True)
    draft: str = _setting(str, "auto")
    ram_gb: float | None = _setting(_number(float, 0, 1_000_000))
    span_gb: float | None = _setting(_number(float, 0, 1_000_000))
    stripes: bool = _setting(_switch, True)
    span_idle_s: float = _setting(_number(float, 0.01, 1_000_000), 600.0)
    upload_mbit: float | None = _setting(_number(float, 0.01, 1_000_000))
    donate_gb: float | None = _setting(_number(float, 0.001, 1_000_000))

    vroot: Path | None = _setting(_path)
    cache: Path | None = _setting(_path)
    cache_gb: float | None = _setting(_number(float, 0, 1_000_000))
    cas: Path | None = _setting(_path)
    prefetch: int | None = _setting(_number(int, 0, 1024))

    listen: str | None = _setting(str)
    machine_name: str | None = _setting(machine_name)
    discovery: bool = _setting(_switch, True)
    origin_flags: str | None = _setting(str)

    @property
    def draft_mode(self) -> str:
        """It is "auto", "lookup" or "off", or else "model" if `draft` names one."""
        if not self.speculate:
            return "off"
        return mode if (mode := self.draft.lower()) in ("auto", "lookup", "off") else "model"

    @classmethod
    def load(cls, environment: Mapping[str, str] = os.environ, **flags: Any) -> "Settings":
        """Read every source. A flag that is `None` was not given; an empty one is the default."""
        home = _home(flags.pop("home", None) or environment.get("LUMABRI_HOME") or "~/.lumabri")
        parsers = {setting.name: setting.metadata["parse"] for setting in fields(cls)[1:]}
        if unknown := flags.keys() - parsers.keys():
            raise BadInput(f"there is no setting {min(unknown)}; use one of: {', '.join(parsers)}")
        config = read_config(home / "config", list(parsers))
        if config.keys() & {"token", "api_key"} or "://" in config.get("tracker", ""):
            make_private(home)
            make_private(home / "config")
        values: dict[str, Any] = {}
        for name, parse in parsers.items():
            variable = f"LUMABRI_{name.upper()}"
            if flags.get(name) is not None:
                origin, text = name, str(flags[name])
            elif text := environment.get(variable, "").strip():
                origin = variable
            else:
                origin, text = f"{name} in {home / 'config'}", config.get(name, "")
                if name == "pubkey" and text and config.get("tracker"):
                    values[name] = saved = SavedPubkey(text)
                    saved.tracker = config["tracker"]
                    continue
            try:
                if text:
                    values[name] = parse(text)
            except ValueError as error:
                raise BadInput(f"{origin} is {text!r}; {error}") from None
        # A list of trusted peers that came out empty must not widen to the default.
        listed = flags.get("trusted_peers"), environment.get("LUMABRI_TRUSTED_PEERS")
        if listed != (None, None) or "trusted_peers" in config:
            values.setdefault("trusted_peers", "")
        return cls(home, **values)

    @property
    def ram_bytes(self) -> int | None:
        return None if self.ram_gb is None else int(self.ram_gb * 1e9)


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The numbered lines of a list that people edit, less `#` comments and blank lines."""
    text = read_text(path)
    lines = (f" {line.expandtabs(1)}".partition(" #")[0].strip() for line in text.splitlines())
    return [(number, line) for number, line in enumerate(lines, start=1) if line]


def read_versioned_lines(path: Path, version: int) -> list[tuple[int, str]]:
    """The same for a list that Lumabri writes, whose first line says `format N`."""
    lines = read_lines(path)
    if lines and lines[0][1].lower().split() != ["format", str(version)]:
        raise BadInput(
            f"{path} does not begin with `format {version}`; upgrade lumabri, or delete the file"
        )
    return lines[1:]
