"""The build fingerprint: what two processes must share to compute the same bits."""

import hashlib
from collections.abc import Mapping

from lumabri import kernels
from lumabri.engine.pack import Pack
from lumabri.engine.pack.layout import QUANTS
from lumabri.errors import LumabriError

Fingerprint = Mapping[str, str]
"""By field. `isa` and `compiler` are only reported: they matter through `digest` alone."""

_REMEDIES = {
    "family": "use an executor of the same model",
    "numerics": "run the same release of Lumabri on both",
    "format": "use an executor of the same pack",
    "root": "use an executor of the same version of the model",
    "digest": "run the same release of Lumabri on both, or accept inexact results with "
    "LUMABRI_ALLOW_CODEGEN_SKEW=1",
}


class Mismatch(LumabriError):
    """Two builds would not give the same bits."""


def kernels_used(pack: Pack) -> set[str]:
    """The names of the known answers for all that running `pack` may call.

    Peers of different releases must arrive at the same names, so this set never changes for a
    family and format that have been released.
    """
    dense = QUANTS[pack.quant][0].name
    experts = "Q8" if pack.kept_formats else pack.experts.shape.format.name
    names = {"elementary", "route", "rowwise", f"experts.{experts}"}
    for format in pack.kept_formats:  # Experts and groups use the same product as a matrix.
        names |= {"mixed", f"matmul.{format.name}"}
    names |= {"matmul.F32", f"matmul.{dense}"}  # Routers are never quantised.
    if experts != "F32":
        names |= {"encode", "fused"}
    for name in pack.family.kernels():
        names.add(f"groups.{dense}" if name == "groups" else name)
    return names


def fingerprint_of(pack: Pack) -> Fingerprint:
    """This process's, for `pack`. The kernels must have been configured."""
    build = kernels.describe()
    answers = "".join(f"{name} {build.answers[name]:x}\n" for name in sorted(kernels_used(pack)))
    first, *others = pack.experts.formats
    answers += f"revision {pack.family.REVISION}\n" if pack.family.REVISION else ""
    if pack.head and pack.head.design.widens_carry:
        answers += "the carry has rows for a draft head\n"
    return {
        "family": pack.family_name,
        "numerics": str(kernels.NUMERICS_VERSION),
        "format": "mixed" if others else first.name.lower(),
        "root": pack.store.root.hex(),
        "digest": hashlib.sha256(answers.encode()).hexdigest(),
        "isa": build.isa,
        "compiler": build.compiler,
    }


def required(fingerprint: Fingerprint, allow_skew: bool) -> Fingerprint:
    """What a chatter asks of an executor: the same, but for the digest if it allows skew."""
    waived = "digest" if allow_skew else None
    return {name: value for name, value in fingerprint.items() if name != waived}


def check_fingerprint(executor: Fingerprint, chatter: Fingerprint) -> None:
    """Raise `Mismatch` for the first field that differs. A chatter waives one by omitting it."""
    for name, remedy in _REMEDIES.items():
        if name in chatter and executor.get(name) != chatter[name]:
            raise Mismatch(
                f"the fingerprint's {name} is {executor.get(name, '')[:64]!r} on the executor "
                f"and {chatter[name][:64]!r} on the chatter; {remedy}"
            )
