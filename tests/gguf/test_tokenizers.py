"""A file's vocabulary, template, end tokens and sampling. test_llama_cpp.py has real ones."""

import pytest
from gguf import TokenType

from lumabri.engine.text.vocabulary import BYTE_OF, Decoder
from lumabri.errors import BadInput
from tests.support.ggufs import chat_format

BYTES = sorted(BYTE_OF, key=BYTE_OF.get)


def byte_level(pre, merges, controls=(), **keys):
    tokens = [*BYTES, *(merge.replace(" ", "") for merge in merges), *controls]
    kinds = [TokenType.NORMAL] * (len(tokens) - len(controls)) + [TokenType.CONTROL] * len(controls)
    keys |= dict(model="gpt2", pre=pre, tokens=tokens, token_type=kinds, merges=merges)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("pre", "text", "pieces"),
    [
        ("refact", "a  12", ["a", " ", " ", "12"]),
        ("smollm", "a  12", ["a", "  ", "1", "2"]),
        ("qwen2", "e\u0301 12", ["é", " ", "1", "2"]),
        ("llama-bpe", "91212", ["9", "12", "12"]),
        ("deepseek-v3", "9912", ["9", "9", "1", "2"]),
        ("joyai-llm", "9912", ["9", "9", "1", "2"]),
        ("gpt-4o", "aB", ["a", "B"]),
        ("glm4", "aB", ["aB"]),
        ("kimi-k2", "aB12", ["a", "B", "12"]),
    ],
)
def test_each_way_to_split_words(pre, text, pieces, tmp_path):
    vocabulary = chat_format(tmp_path, byte_level(pre, ["Ġ Ġ", "1 2", "a B", "Ã ©"])).vocabulary
    assert [vocabulary.piece(token).decode() for token in vocabulary.encode_text(text)] == pieces


@pytest.mark.parametrize(
    ("pre", "keys", "ids"),
    [
        ("llama3", {}, [256, 97]),
        ("tekken", {}, [256, 97]),
        ("tekken", {"add_bos_token": False}, [97]),
        ("glm4", {}, [97]),
    ],
)
def test_a_document_opens_as_in_llama_cpp(pre, keys, ids, tmp_path):
    metadata = byte_level(pre, [], ["<s>"], bos_token_id=256, **keys)
    assert chat_format(tmp_path, metadata).vocabulary.encode_document("a") == ids


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "ab": -2.0, "▁a": -3.0, "ba": -1.0}
    tokens = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    kinds = [TokenType.UNKNOWN, TokenType.CONTROL, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * 6]
    scores = [0.0] * 258 + [*pieces.values()]
    keys = dict(model="llama", tokens=tokens, token_type=kinds, scores=scores, bos_token_id=1)
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    vocabulary = chat_format(tmp_path, keys).vocabulary
    ids = vocabulary.encode_document("aba abé")
    assert [tokens[token] for token in ids] == ["<s>", "▁a", "ba", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert "".join(map(Decoder(vocabulary).step, ids[1:])) == "aba abé"


def test_end_tokens_and_sampling(tmp_path):
    controls = ["<|a|>", "<|user|>", "<|observation|>", "<|endoftext|>", "<|assistant|>"]
    keys = byte_level("glm4", [], controls, eos_token_id=256, eot_token_id=257, eom_token_id=258)
    sampling = {"general.sampling.temp": 0.6000000238418579, "general.sampling.top_k": 20}
    format = chat_format(tmp_path, keys | sampling)
    assert format.stop_ids == {256, 257, 258, 259}
    assert {name: it for name, it in format.sampling.items() if it} == dict(
        temperature=0.6, top_k=20
    )


def test_tokens_that_could_be_merged_in_too_many_ways_are_refused(tmp_path):
    tokens = ["a" * length for length in range(1, 800)]
    keys = {"model": "llama", "tokens": tokens, "scores": [0.0] * len(tokens)}
    with pytest.raises(BadInput, match=r"tokenizer\.ggml\.tokens"):
        chat_format(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
