"""The digest covers every kernel that a model calls, and no other."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from lumabri import kernels
from lumabri.engine.fingerprint import Mismatch, check_fingerprint, fingerprint_of, kernels_used
from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.engine.fixture.tiny import CONFIGS
from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.pack.layout import QUANTS
from lumabri.kernels import library
from lumabri.kernels.answers import KNOWN_ANSWERS
from lumabri.kernels.formats import FORMATS
from tests.support.families import DESIGNS, IDS
from tests.support.models import local_generator, open_pack

SOURCE = Path(kernels.__file__).parent
Q4_ANSWERS = {"quantize.Q4", "matmul.Q4", "experts.Q4"}
NO_ARITHMETIC = {
    "lk_runnable_isas", "lk_compiler", "lk_set_threads", "lk_levels", "lk_check_call",
    "lk_known_answers", "lk_check_rows", "lk_pack_sums", "lk_unpack_sums",
    "lk_begin_wait", "lk_end_wait",
    "lk_products",  # It only hands encoded rows to the code of `lk_matmul_groups`.
}  # fmt: skip


def functions_in(c_text):
    return set(re.findall(r"\b(lk_\w+)\(", c_text))


def checks():
    """The functions that each check of the known-answer test calls."""
    text = (SOURCE / "c/known_answer.c").read_text()
    found = re.findall(r"^static void check_(\w+)(.*?)^}", text, re.M | re.S)
    return {name: functions_in(body) for name, body in found}


def format_name(matrix_or_shape):
    coding = getattr(matrix_or_shape, "coding", None) or matrix_or_shape.gate
    return list(FORMATS)[coding.format]


def bands_of(matrix):
    """Rows of several formats may run as one product."""
    return [matrix, *bands_of(matrix.below)] if matrix else []


class NotingLibrary:
    """Stands in for the library, and notes each function that is called, with its format."""

    def __init__(self, lib):
        self._lib, self.calls = lib, set()

    def __getattr__(self, function):
        def noting(*arguments):
            if function == "lk_run_layer":
                layer = arguments[0]
                matrices = *bands_of(layer.qkv), layer.output, layer.router
                self.calls |= {("lk_matmul", format_name(each)) for each in matrices}
                self.calls |= {(f, None) for f in ("lk_attend", "lk_encode_rows", "lk_route")}
                self.calls.add(("lk_experts", format_name(layer.shape)))
            if function == "lk_matmul":
                self.calls |= {(function, format_name(each)) for each in bands_of(arguments[0])}
            has_format = function in ("lk_matmul", "lk_matmul_groups", "lk_experts")
            self.calls.add((function, format_name(arguments[0][0]) if has_format else None))
            return getattr(self._lib, function)(*arguments)

        return noting


def test_every_function_is_in_the_known_answer_test():
    declared = functions_in((SOURCE / "c/kernels.h").read_text())
    assert declared - NO_ARITHMETIC == set().union(*checks().values())
    assert {name.partition(".")[0] for name in KNOWN_ANSWERS} == checks().keys()


@pytest.mark.parametrize("family", sorted({*DESIGNS, "gemma4"}))  # which has a kernel of its own
@pytest.mark.parametrize("quant", [*QUANTS, "mxfp4"])
def test_the_digest_is_of_what_the_model_calls(family, quant, zoo, tmp_path, monkeypatch):
    if quant == "mxfp4":
        pack = open_pack(write_random_pack(CONFIGS[family], "q4", tmp_path / "pack", mxfp4=True))
    else:
        pack = zoo.pack(family, quant)
    noted = NotingLibrary(library.native.lib)
    monkeypatch.setattr(library.native, "lib", noted)
    sampling = Sampling(temperature=0.8, top_k=20, top_p=0.9, seed=1)
    assert len(list(local_generator(pack).generate(IDS, sampling, 2))) == 2

    used, functions, needed = kernels_used(pack), checks(), set()
    assert used <= KNOWN_ANSWERS.keys()
    calls = noted.calls
    if pack.kept_formats:  # Experts and groups are checked in q8, and each format as a matrix.
        calls = {(function, format and "Q8") for function, format in calls}
        calls |= {("lk_matmul", format) for _, format in noted.calls if format}
        needed |= {"mixed"}
    for function, format in calls:
        covering = {
            name
            for name in used
            if function in functions[name.partition(".")[0]]
            and (format is None or name.endswith(f".{format}"))
        }
        assert covering or function in NO_ARITHMETIC, f"{function} in {format} is left out"
        needed |= covering
    # Whether a layer is fused is a matter of speed, which may change between releases.
    assert used - needed <= {"fused"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    copy = tmp_path_factory.mktemp("release") / "kernels"
    return shutil.copytree(SOURCE, copy, ignore=shutil.ignore_patterns("*.so", "*.py", "cuda"))


@pytest.fixture
def release(sources, tmp_path, monkeypatch):
    """Switches this process to kernels built from edited sources, as another release has them."""
    for name in ("lib", "build"):  # so that they are put back
        monkeypatch.setattr(library.native, name, getattr(library.native, name))

    def switch(file, *edits):
        path = sources / "c" / file
        original = text = path.read_text()
        for old, new in edits:
            assert old in text
            text = text.replace(old, new, 1)
        path.write_text(text)
        options = "ISAS=scalar", "OPTIMIZE=-O0", "OBJECTS=objects", f"OUT={tmp_path}"
        subprocess.run(["make", "-s", "-C", sources, "libraries", *options], check=True)
        path.write_text(original)
        monkeypatch.setattr(library, "_FOLDER", tmp_path)
        answers = library.known_answers(library._open("scalar"))
        monkeypatch.setattr(library, "KNOWN_ANSWERS", answers)
        kernels.configure("scalar", 1)
        return {name for name in answers if answers[name] != KNOWN_ANSWERS.get(name)}

    return switch


def refuses(ours, pack):
    try:
        check_fingerprint(fingerprint_of(pack), ours)
    except Mismatch as error:
        return "the fingerprint's digest" in str(error)
    return False


def test_a_release_that_adds_a_kernel_splits_no_swarm(zoo, release):
    packs = [zoo.pack(family) for family in DESIGNS]
    ours = [fingerprint_of(pack) for pack in packs]
    check = """static void check_novel(exam *e) {
        random_matrix(e, LK_Q4, 2 * INNER, WIDTH, e->weights), e->out[3] = 1, note_out(e, 9);
    }"""
    edits = ("#define ASK(", f"{check}\n#define ASK("), ("ASK(encode);", "ASK(novel), ASK(encode);")
    assert release("known_answer.c", *edits) == {"novel"}
    for fingerprint, pack in zip(ours, packs, strict=True):
        check_fingerprint(fingerprint_of(pack), fingerprint)


@pytest.mark.parametrize(
    ("file", "edit", "changed", "split"),
    [
        ("streams.c", ("< steps", "< steps / 8"), {"streams"}, [("deepseek_v4", "q8")]),
        ("quantize.c", ("-100, ", "-99, "), Q4_ANSWERS, [("granitemoe", "q4")]),
        (
            "fused.c",
            ("layer->mlp_norm", "layer->attention_norm"),
            {"fused"},
            [("granitemoe", "q8"), ("granitemoe", "q4"), ("deepseek_v4", "q8")],
        ),
    ],
)
def test_a_kernel_that_differs_splits_only_the_swarms_that_use_it(
    zoo, release, file, edit, changed, split
):
    models = [("granitemoe", quant) for quant in ("q8", "q4", "f32")] + [("deepseek_v4", "q8")]
    packs = {model: zoo.pack(*model) for model in models}
    ours = {model: fingerprint_of(pack) for model, pack in packs.items()}
    assert release(file, edit) == changed
    assert [model for model in models if refuses(ours[model], packs[model])] == split
