"""The config file: `name=value` lines, which people edit and the guided start adds to."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from lumabri.disk import disk_errors, read_file, write_whole
from lumabri.errors import BadInput
from lumabri.limits import MAX_SETTINGS_FILE_BYTES
from lumabri.telemetry import Notice

# A comment begins with a `#` that follows a space, outside quotes.
_LINE = re.compile(r"""([^=#]*)=(?:\s*(["'])(.*?)\2|(.*?))(?:\s+#.*)?\s*""")
# A stored file may still have a setting that is gone. Each is listed with what does its job now.
_RETIRED = {"role_listen": "listen"}
_retired_notice = Notice(logging.getLogger(__name__))


def read_text(path: Path) -> str:
    """The text of any file that people edit."""
    try:
        return read_file(path, MAX_SETTINGS_FILE_BYTES, "check the path").decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}; check the path") from None


def read_config(path: Path, known: Sequence[str]) -> dict[str, str]:
    """The file need not exist."""
    config: dict[str, str] = {}
    for number, line in enumerate(_lines(path), start=1):
        if not line.partition("#")[0].strip():
            continue
        name, value = _parse(line)
        if name in _RETIRED:
            _retired_notice.say(f"{path}, line {number}: {name} is ignored; use {_RETIRED[name]}")
            continue
        if name not in known:
            raise BadInput(
                f"{path}, line {number}: write name=value, with one of: {', '.join(known)}"
            )
        if config.setdefault(name, value) != value:
            raise BadInput(f"{path}, line {number}: {name} is set twice; keep one line")
    return config


def remember(path: Path, answers: Mapping[str, str]) -> None:
    """Set these lines and leave the rest. An empty answer removes its line.

    An invitation may be hard to get again, so one that is replaced stays as a comment.
    """
    if not answers:
        return
    with disk_errors(path):
        lines = []
        for line in _lines(path):
            name, value = _parse(line)
            if name not in answers:
                lines.append(line)
            elif name == "tracker" and "://" in value and value != answers[name]:
                lines += [f"# {line}"] * (f"# {line}" not in lines)
        lines += [_spell(name, answer) for name, answer in answers.items() if answer]
        write_whole(path.resolve(), "".join(f"{line}\n" for line in lines).encode(), mode=0o600)


def _lines(path: Path) -> list[str]:
    return read_text(path).splitlines() if path.exists() else []


def _parse(line: str) -> tuple[str, str]:
    """The name and the value. Both are empty if the line sets nothing."""
    if not (match := _LINE.fullmatch(line)):
        return "", ""
    name, quote, quoted, bare = match.groups()
    return name.strip().lower(), quoted if quote else bare.strip()


def _spell(name: str, value: str) -> str:
    for quote in ("", '"', "'"):
        if _parse(line := f"{name}={quote}{value}{quote}") == (name, value):
            return line
    raise BadInput(f"the config file cannot hold this {name}; set LUMABRI_{name.upper()} instead")
