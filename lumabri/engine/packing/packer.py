"""Packing a checkpoint, shard by shard."""

import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lumabri.engine.heads import find_head
from lumabri.engine.pack import is_head_file, lay_out_experts
from lumabri.engine.pack.layout import QUANTS
from lumabri.engine.packing.contents import Quantizer
from lumabri.engine.packing.folders import open_safetensors
from lumabri.engine.packing.gguf.parts import is_gguf
from lumabri.engine.packing.gguf.source import GgufSource
from lumabri.engine.packing.plan import Plan
from lumabri.engine.packing.schedule import SHARDS_AHEAD, schedule
from lumabri.engine.packing.shards import Shards
from lumabri.engine.packing.source import Source
from lumabri.engine.packing.writer import PackWriter, require_room
from lumabri.errors import BadInput
from lumabri.telemetry import Progress

log = logging.getLogger(__name__)


def open_source(shards: Shards, hurry: bool = False) -> Source:
    """With `hurry` it downloads as little as it can, and is good only for sizes."""
    if "config.json" not in shards.sizes and any(map(is_gguf, shards.sizes)):
        return GgufSource(shards)
    return open_safetensors(shards, hurry)


def plan_for(source: Source, quant: str, with_head: bool = True) -> Plan:
    """A draft head is left out if it is not whole, since the model runs without it."""
    plan = Plan(source.config, quant, source, kept=source.kept_format)
    asked = lay_out_experts(plan.family, QUANTS[quant][1])
    if quant != "q8" and plan.experts.mean_bytes > asked.mean_bytes:
        raise BadInput(
            f"the experts in {source.shards.name} are already quantised, and making them {quant} "
            "would round them twice; leave out --quant, or give a smaller file"
        )
    try:
        if with_head and (head := find_head(plan.family, source)):
            whole = Plan(source.config, quant, source, kept=source.kept_format, head=head)
            for file in filter(is_head_file, whole.sizes):
                tensors = whole.tensors_of(file)
                if missing := [name for name in tensors if name not in source]:
                    raise BadInput(f"it has no tensor {missing[0]}")
                for shard in source.values_by_shard(tensors):
                    source.check_file(shard)
            return whole
    except BadInput as error:
        _warn_of_head(source, error)
    return plan


def pack(shards: Shards, quant: str, out: Path, progress: Progress) -> None:
    source = open_source(shards)
    plan = plan_for(source, quant)
    source.check_names(name for file in plan.sizes for name in plan.tensors_of(file))

    writer = PackWriter(plan, out, shards.version, progress)
    reads = {file: source.values_by_shard(plan.tensors_of(file)) for file in plan.sizes}
    wanted = sorted({shard for file in writer.missing for shard in reads[file]})
    for shard in wanted:
        source.check_file(shard)
    steps, peak_bytes = schedule(reads, writer.missing, _prepare(shards, writer, wanted))
    require_room(out, writer.missing_bytes + peak_bytes)

    for file, data in source.companions().items():
        writer.add(file, [data])
    with contextlib.ExitStack() as stack:
        downloader = ThreadPoolExecutor(SHARDS_AHEAD)
        stack.callback(downloader.shutdown, cancel_futures=True)
        stack.callback(shards.stop)
        for done, step in enumerate(steps, start=1):
            for shard in step.downloads:
                downloader.submit(shards.get, shard)
            for shard in reads[step.file]:
                shards.get(shard)
            _write(writer, step.file, source)
            for shard in filter(shards.is_temporary, step.cuts):
                readers = (later.file for later in steps[done:] if shard in reads[later.file])
                source.cut(shard, (name for file in readers for name in plan.tensors_of(file)))
    writer.finish()


def _write(writer: PackWriter, file: str, source: Source) -> None:
    """A wrong shape or value shows only now. In a draft head, it must not cost the whole pack."""
    try:
        if writer.has_head or not is_head_file(file):
            writer.write(file, Quantizer(source))
    except BadInput as error:
        if not is_head_file(file):
            raise
        _warn_of_head(source, error)
        writer.has_head = False


def _warn_of_head(source: Source, why: BadInput) -> None:
    log.warning("the draft head of %s is left out: %s", source.shards.name, why)


def _prepare(shards: Shards, writer: PackWriter, files: list[str]) -> dict[str, int]:
    """The room that each of these shards will take beside the pack."""
    shards.prepare(files, writer.scratch, writer.missing_bytes)
    coming = {file for file in files if shards.is_temporary(file) and not shards.is_here(file)}
    return {file: shards.sizes[file] if file in coming else 0 for file in files}
