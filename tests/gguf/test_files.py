"""Naming a GGUF model on a disk or on the hub, and what is said of a bad one."""

import shutil
import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

import lumabri
from lumabri.engine.packing import ensure_pack, open_shards
from lumabri.engine.packing.gguf.parts import choose
from lumabri.engine.packing.needs import needs_of
from lumabri.engine.packing.outline import outline_of
from lumabri.errors import BadInput
from lumabri.kernels import Format
from lumabri.peer.files.model_flag import default_name, model_folder
from lumabri.settings import Settings
from tests.support.families import packed
from tests.support.ggufs import write_small
from tests.support.hub import Hub, point_client_at
from tests.support.models import open_pack


def files_of(pack):
    return {file.name: file.read_bytes() for file in pack.glob("[!.]*")}


@pytest.fixture
def quantised(granite):
    return granite.quantised(lambda name: Kind.Q8_0 if "attn_v" in name else Kind.Q4_0)


@pytest.fixture
def whole(quantised, tmp_path):
    return quantised.write(tmp_path / "whole/tiny-Q4_0.gguf")


@pytest.fixture
def parts(quantised, tmp_path):
    """The first has only metadata, as large models' do."""
    quantised.write(tmp_path / "repo/Q4_0/tiny.gguf", split_max_tensors=15, small_first_shard=True)
    return sorted((tmp_path / "repo/Q4_0").iterdir())


def test_any_part_or_their_folder_gives_the_pack_of_the_whole(whole, parts, tmp_path):
    assert len(parts) == 4
    (pack,) = {ensure_pack(str(path), None, tmp_path / "home") for path in parts[0::2]}
    assert (
        files_of(pack) == files_of(packed(whole, None)) == files_of(packed(parts[0].parent, None))
    )
    assert {default_name(str(path)) for path in parts} == {"tiny"}


def test_a_changed_file_is_packed_afresh_and_a_neighbour_changes_nothing(quantised, whole):
    first = packed(whole, None)
    quantised.write(whole.with_name("other.gguf"))
    assert packed(whole, None) == first
    quantised.set("general.sampling.temp", 0.5).write(whole)
    assert packed(whole, None) != first


def test_a_damaged_pack_is_mended_from_the_file(whole, tmp_path):
    sound = files_of(pack := ensure_pack(str(whole), None, tmp_path / "home"))
    for name in ("experts-001.safetensors", "tokenizer.json"):
        (pack / name).write_bytes(sound[name][:-1] + b"?")
    assert files_of(ensure_pack(str(whole), None, tmp_path / "home", check=True)) == sound


def test_python_chats_as_the_checkpoint_does(converted, tmp_path):
    replies = []
    for source in converted("granitemoe"), write_small(tmp_path / "granitemoe", "granitemoe"):
        with lumabri.load(source) as model:
            reply = model.chat([{"role": "user", "content": "Olá <|end|>"}], max_new=8, seed=1)
            replies.append((model.name, reply.read(), reply.summary().logits_sha256))
    assert replies[0] == replies[1]


def test_a_swarm_gives_the_local_bits(whole, swarm):
    origin = swarm.serve("--model", whole)
    remote = swarm.chat("--tracker", origin.address, "--experts", "remote")
    assert remote["round_trips"] > 0
    assert remote["quant"].endswith("-bit")
    assert remote["logits_sha256"] == swarm.chat("--local", whole)["logits_sha256"]


def test_as_files_serves_the_parts_and_a_folder_of_them_stays_plain(parts, tmp_path):
    settings, names = Settings.load(), {part.name for part in parts}
    assert model_folder(str(parts[0].parent), None, settings).sizes.keys() == names
    parts[0].with_name("private.txt").write_text("not part of the model")
    assert model_folder(str(parts[1]), None, settings, as_files=True).sizes.keys() == names


def test_a_narrower_quant_is_refused_for_a_quantised_file(granite, converted, tmp_path):
    with pytest.raises(BadInput, match=r"already quantised.*leave out --quant"):
        packed(granite.quantised(lambda _: Kind.Q8_0).write(tmp_path / "Q8_0.gguf"), "q4")
    assert open_pack(packed(converted("granitemoe"), "q4")).experts.shape.format == Format.Q4


@pytest.fixture
def hub(whole, parts, converted, tmp_path, monkeypatch):
    repo = tmp_path / "repo"
    shutil.copy(converted("llama"), repo / "tiny-BF16.gguf")
    (repo / "LICENSE").write_text("Do as you like.")
    (repo / "config.json").write_text("{}")  # Some publishers add one.
    with Hub("someone/tiny-GGUF", repo) as hub:
        point_client_at(hub, tmp_path / "hf", monkeypatch)
        yield hub


@pytest.mark.parametrize("discard", [False, True])
def test_a_quant_on_the_hub_downloads_only_its_parts(hub, whole, parts, discard, tmp_path):
    pack = ensure_pack(f"{hub.repo}:q4_0", None, tmp_path / "home", discard=discard)
    assert files_of(pack) == files_of(packed(whole, None)) | {"LICENSE": b"Do as you like."}
    assert sorted(hub.downloads) == ["LICENSE", *(f"Q4_0/{part.name}" for part in parts)]
    assert bool([*(tmp_path / "hf").rglob("*.gguf")]) != discard
    if not discard:
        (pack / "dense-000.safetensors").unlink()
        ensure_pack(f"{hub.repo}:q4_0", None, tmp_path / "home", check=True)
        assert (pack / "dense-000.safetensors").exists()


def test_needs_downloads_nothing(hub, converted, tmp_path):
    """Llama 3's config depends on a tensor too."""
    needs = needs_of(outline_of(f"{hub.repo}:tiny-BF16.gguf", None, tmp_path))
    weights = packed(converted("llama"), None).glob("*.safetensors")
    assert needs.pack_bytes == sum(file.stat().st_size for file in weights)
    assert (needs.download_bytes, hub.downloads) == (converted("llama").stat().st_size, [])


def test_a_repository_of_several_quants_lists_them(hub):
    with pytest.raises(BadInput, match=r"several GGUF models.*ORG/NAME:Q4_K_M.*tiny-BF16"):
        open_shards(hub.repo)


PUBLISHED = [
    "M-Q4_K.gguf", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-UD-Q2_K_XL.gguf", "m.q8_0.gguf",
    "mmproj-F16.gguf", "M-F16.gguf", "M-BF16.gguf", "mtp-M-Q8_0.gguf", "M-IQ4_XS-imat.gguf",
    "UD-IQ2_M/M-UD-IQ2_M-00001-of-00002.gguf", "UD-IQ2_M/M-UD-IQ2_M-00002-of-00002.gguf",
]  # fmt: skip


@pytest.mark.parametrize(
    ("wish", "found"),
    [
        ("Q4_K", [0]), ("q4_k_m", [1]), ("UD-Q4_K_M", [2]), ("Q2_K_XL", [3]), ("Q8_0", [4]),
        ("F16", [6]), ("IQ4_XS", [9]), ("IQ2_M", [10, 11]), ("M-BF16.gguf", [7]),
        ("M-UD-IQ2_M-00002-of-00002.gguf", [10, 11]), (PUBLISHED[10], [10, 11]),
    ],
)  # fmt: skip
def test_names_as_publishers_give_them(wish, found):
    assert choose(PUBLISHED, wish, "the hub") == [PUBLISHED[index] for index in found]


@pytest.mark.parametrize("wish", ["Q2_K", "K_M", "Q5_0", "other.gguf"])
def test_a_name_that_is_only_like_one_is_refused(wish):
    with pytest.raises(BadInput, match=f"no GGUF model called {wish}.*M-Q4_K_M"):
        choose(PUBLISHED, wish, "the hub")


def assert_refused(path, cause):
    with pytest.raises(BadInput, match=cause):
        ensure_pack(str(path), None, path.parent / "home")
    assert not [*(path.parent / "home").rglob("*.*")]


def test_missing_renamed_and_truncated_parts(parts, tmp_path):
    assert_refused(tmp_path / "absent.gguf", r"there is no .*absent\.gguf")
    assert_refused(shutil.copy(parts[1], tmp_path / "a.gguf"), r"a\.gguf is part 2 of 4")
    parts[3].write_bytes(parts[3].read_bytes()[:-40])
    assert_refused(parts[0], rf"{parts[3].name} is truncated: it has")
    parts[2].unlink()
    assert_refused(parts[0], rf"{parts[2].name} is missing .* part 3 of 4")


@pytest.mark.parametrize("size", [0, 3, 20, 2000, -1000])
def test_a_truncated_file(whole, size):
    whole.write_bytes(whole.read_bytes()[:size])
    assert_refused(whole, r"tiny-Q4_0\.gguf is truncated")


HUGE = struct.pack("<Q", 1 << 60)


@pytest.mark.parametrize(
    ("after", "skip", "new", "cause"),
    [
        (b"", 0, b"<htm", "is not a GGUF file"),
        (b"GGUF", 0, b"\1", "is GGUF version 1"),
        (b"GGUF", 0, b"\0\0\0\3", "is big-endian"),
        (b"GGUF", 4, HUGE, "claims 1,152,.* tensors"),
        (b"GGUF", 12, HUGE, "claims 1,152,.* keys"),
        (b"general.architecture", 4, HUGE, "claims to be 1,152,.* bytes long"),
        (b"tokenizer.ggml.token_type", 8, HUGE, "claims a list of 1,152,"),
        (b"tokenizer.ggml.tokens", 16, HUGE, "claims to be 1,152,.* bytes long"),
        (b"granitemoe.block_count", 4, b"\xff" * 4, "block_count to 4294967295"),
        (b"granitemoe.expert_count", 4, b"\0\x40", r"has the shape \(4, .* calls for \(16384,"),
        (b"token_embd.weight", 4, HUGE, "claims the shape .* token_embd.weight"),
        (b"token_embd.weight", 20, b"\x63", "token_embd.weight in the unknown type 99"),
        (b"token_embd.weight", 24, HUGE, "is truncated: it has"),
    ],
)
def test_a_damaged_header(whole, after, skip, new, cause):
    data = whole.read_bytes()
    at = data.index(after) + len(after) + skip
    whole.write_bytes(data[:at] + new + data[at + len(new) :])
    assert_refused(whole, cause)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "mamba", "architecture 'mamba', which is not supported"),
        ("granitemoe.attention.clamp_kqv", 8.0, r"sets granitemoe\.attention\.clamp_kqv to 8"),
        ("granitemoe.rope.scaling.type", "longrope", r"bad\.gguf sets rope_type to 'longrope'"),
        ("granitemoe.embedding_length", "wide", r"sets granitemoe\.embedding_length to 'wide'"),
        ("tokenizer.ggml.pre", "unheard-of", r"sets tokenizer\.ggml\.pre to 'unheard-of'"),
        ("tokenizer.ggml.merges", ["a nothing"], r"sets tokenizer\.ggml\.merges"),
    ],
)
def test_metadata_that_we_do_not_implement(granite, key, value, cause, tmp_path):
    assert_refused(granite.set(key, value).write(tmp_path / "bad.gguf"), cause)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("blk.1.attn_q.weight", None, r"has no tensor blk\.1\.attn_q\.weight"),
        ("blk.1.ffn_up_shexp.weight", (Kind.F32, np.ones(4, "f4")), "ffn_up_shexp.* does not use"),
        ("output.weight", (Kind.IQ1_S, np.ones((1, 50), "u1")), "output.weight in the type IQ1_S"),
    ],
)
def test_tensors_that_are_missing_extra_or_of_another_type(granite, name, tensor, cause, tmp_path):
    granite.tensors = {n: t for n, t in (granite.tensors | {name: tensor}).items() if t}
    assert_refused(granite.write(tmp_path / "bad.gguf"), cause)


def test_a_scale_that_is_not_finite(quantised, tmp_path):
    quantised.tensors["blk.2.ffn_up_exps.weight"][1][1, 1, :2] = 0xFF
    with pytest.raises(BadInput, match=r"blk\.2\.ffn_up_exps\.weight in bad\.gguf is damaged"):
        packed(quantised.write(tmp_path / "bad.gguf"), None)


def test_a_rope_factor_of_no_stated_type_is_linear_as_in_llama_cpp(granite, tmp_path):
    file = granite.set("granitemoe.rope.scaling.factor", 4.0).write(tmp_path / "slow.gguf")
    rope = open_pack(packed(file, None)).family.rope_parameters
    assert (rope.rope_type, rope.factor) == ("linear", 4)
