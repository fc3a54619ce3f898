"""Which files make up one model. A large one is split, and a repository holds many."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from lumabri.errors import BadInput

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
# Publishers put these beside a model: its vision tower, its draft head, and calibration data.
_ACCESSORY = re.compile(r"mmproj|^mtp-|^imatrix|imatrix\.gguf$", re.IGNORECASE)


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def stem_of(file: str) -> str:
    """A file's name, less its folder, its part's number and its suffix."""
    name = PurePosixPath(file).name
    if part := _PART.fullmatch(name):
        return part[1]
    return name[: -len(".gguf")] if is_gguf(name) else name


def parts_of(file: str, files: Collection[str], place: str) -> list[str]:
    """All the parts of the model that `file` is, or is any part of."""
    parts = _named_parts(file)
    for number, part in enumerate(parts, start=1):
        if part not in files:
            raise BadInput(
                f"{part} is missing from {place}; it is part {number} of {len(parts)}, "
                "so download it and keep it beside the others"
            )
    return parts


def choose(files: Collection[str], wish: str | None, place: str) -> list[str]:
    """The parts of the one model that has the file's or quant's name `wish`, in any case."""
    ggufs = sorted(filter(is_gguf, files))
    models = [file for file in ggufs if not _ACCESSORY.search(PurePosixPath(file).name)]
    found = _matches(wish, ggufs if is_gguf(wish) else models) if wish else models
    if found and set(found) <= set(_named_parts(found[0])):
        return parts_of(found[0], files, place)
    if not models:
        raise BadInput(f"{place} has no GGUF model; check the name")
    names = ", ".join(dict.fromkeys(map(stem_of, found or models)))
    cause = "several GGUF models" if found else f"no GGUF model called {wish}"
    raise BadInput(
        f"{place} has {cause}; name a file, or on the hub a quant as in ORG/NAME:Q4_K_M. "
        f"There are: {names:.2000}"
    )


def _matches(wish: str, files: list[str]) -> list[str]:
    """By the strictest rule that finds any. So `Q4_K` is neither `Q4_K_M` nor `UD-Q4_K`."""
    wish = re.escape(wish)
    ending = r"(-[0-9]{5}-of-[0-9]{5})?\.gguf"
    for rule in (
        wish,
        rf".*/{wish}",
        rf"(.*[-./])?(?<!UD-){wish}{ending}",
        rf".*[-./]{wish}{ending}",
        rf".*_(?=I?Q[0-9]|B?F16|MXFP4){wish}{ending}",
        rf"(.*[-./])?{wish}[-./].*",
    ):
        if found := [file for file in files if re.fullmatch(rule, file, re.IGNORECASE)]:
            return found
    return []


def _named_parts(file: str) -> list[str]:
    if not (part := _PART.fullmatch(file)) or not 0 < int(part[2]) <= int(part[3]):
        return [file]
    return [f"{part[1]}-{n:05}-of-{part[3]}{part[4]}" for n in range(1, int(part[3]) + 1)]
