"""From a GGUF file's metadata back to the tokenizer, template and settings that it was given."""

import base64
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from gguf import TokenType

from lumabri.engine.packing.gguf.metadata import Metadata
from lumabri.engine.text.vocabulary import BYTE_OF
from lumabri.limits import MAX_GGUF_HEADER_BYTES

Json = dict[str, Any]


class _Words(NamedTuple):
    """How text is cut up before it is merged. A file has only llama.cpp's name for this."""

    patterns: tuple[str, ...]  # each applied to the pieces that the last one left
    composes: bool = False  # to Unicode's NFC
    takes_whole: bool = False  # a word that is in the vocabulary, whatever the merges make of it
    opens: bool = False  # a document with the opening token, unless the file says otherwise


_CLITIC = r"'s|'t|'re|'ve|'m|'ll|'d"
_LEAD, _SPACE = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_GPT2 = rf"{_CLITIC}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"(?i:{_CLITIC})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACE}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN = rf"{_CASED[0]}|{_CASED[1]}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACE}"
_GPT4O = (
    rf"{_CASED[0]}(?i:{_CLITIC})?|{_CASED[1]}(?i:{_CLITIC})?"
    rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACE}"
)
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACE}",
)
_WORDS = {
    # llama.cpp splits digits off first for `refact`, but Granite's own tokenizer does not.
    **dict.fromkeys(("gpt-2", "refact"), _Words((_GPT2,))),
    **dict.fromkeys(("smollm", "starcoder"), _Words((r"\p{N}", _GPT2))),
    **dict.fromkeys(("olmo", "mpt"), _Words((_GPT2,), composes=True)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"), _Words((_LLAMA3,), takes_whole=True, opens=True)
    ),
    **dict.fromkeys(("glm4", "glm5"), _Words((_LLAMA3,), takes_whole=True)),
    **dict.fromkeys(("dbrx", "smaug-bpe", "chatglm-bpe"), _Words((_LLAMA3,))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Words((_QWEN2,), composes=True)),
    "qwen35": _Words((_QWEN35,), composes=True),
    # DeepSeek V4's files have the second name.
    **dict.fromkeys(("deepseek-v3", "joyai-llm"), _Words(_DEEPSEEK)),
    "gpt-4o": _Words((_GPT4O,), takes_whole=True),
    "minimax-m2": _Words((_GPT4O,), composes=True),
    **dict.fromkeys(("tekken", "pixtral"), _Words((_TEKKEN,), takes_whole=True, opens=True)),
}

# A file names three end tokens at most, so llama.cpp also knows these by their spelling.
_ENDINGS = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|return|>",
    "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "[EOS]", "[EOT]", "[e~[",
    "<｜end▁of▁sentence｜>",
}  # fmt: skip
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SAMPLING = {
    "temperature": "temp", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}  # fmt: skip
# These publishers write a conversation with code, as our dialects do. A template in their files is
# the converter's imitation of it.
_WITHOUT_TEMPLATE = ("deepseek4", "kimi-k3")


def conversation_files(metadata: Metadata) -> dict[str, bytes]:
    """The files that a checkpoint has beside its weights."""
    vocabulary = _Vocabulary(metadata / "tokenizer.ggml")
    settings: Json = {
        name: vocabulary.tokens[token]
        for name, key in _NAMED.items()
        if (token := vocabulary.named(key)) is not None
    }
    sampling = metadata / "general.sampling"
    generation: Json = {name: sampling.number(k) for name, k in _SAMPLING.items() if k in sampling}
    generation["eos_token_id"] = vocabulary.endings()

    if vocabulary.keys.text("pre", "") == "kimi-k2":
        files = {"tiktoken.model": vocabulary.ranks()}
        settings["added_tokens_decoder"] = {entry["id"]: entry for entry in vocabulary.added}
    else:
        files = {"tokenizer.json": _as_json(vocabulary.tokenizer())}
    template = metadata.text("tokenizer.chat_template", "")
    if template and metadata.text("general.architecture") not in _WITHOUT_TEMPLATE:
        files["chat_template.jinja"] = template.encode()
    files["tokenizer_config.json"] = _as_json(settings)
    return files | {"generation_config.json": _as_json(generation)}


class _Vocabulary:
    def __init__(self, keys: Metadata) -> None:
        self.keys, self.tokens = keys, keys.items("tokens", str)
        kinds = keys.items("token_type", int, [int(TokenType.NORMAL)] * len(self.tokens))
        if len(kinds) != len(self.tokens):
            raise keys.unsupported("token_type")
        self._kinds = kinds
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        self.added: list[Json] = [
            {"id": token, "content": text, "special": kind != TokenType.USER_DEFINED, **flags}
            for token, (text, kind) in enumerate(zip(self.tokens, kinds, strict=True))
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
        # Of two tokens with one spelling, the first is the one that text is encoded as.
        self._ids = {text: token for token, text in reversed([*enumerate(self.tokens)])}

    def named(self, name: str) -> int | None:
        token = self.keys.integer(f"{name}_token_id", -1)
        return token if 0 <= token < len(self.tokens) else None

    def endings(self) -> list[int]:
        named = (token for name in ("eos", "eot", "eom") if (token := self.named(name)) is not None)
        spelled = (entry["id"] for entry in self.added if entry["content"] in _ENDINGS)
        return list(dict.fromkeys([*named, *spelled]))

    def ranks(self) -> bytes:
        """Kimi's `tiktoken.model`."""
        ordinary = (t for t, kind in enumerate(self._kinds) if kind == TokenType.NORMAL)
        try:
            pieces = {token: bytes(BYTE_OF[c] for c in self.tokens[token]) for token in ordinary}
        except KeyError:
            raise self.keys.unsupported("tokens") from None
        return b"".join(b"%s %d\n" % (base64.b64encode(p), token) for token, p in pieces.items())

    def tokenizer(self) -> Json:
        match self.keys.text("model"):
            case "gpt2":
                steps = self._byte_level()
            case "llama":
                steps = self._sentence_piece(self._merges_by_score())
            case "gemma4":
                steps = self._sentence_piece(self._listed_merges())
            case _:
                raise self.keys.unsupported("model")
        # The converter pads the vocabulary with `[PAD123]`, which is no text.
        vocab = {
            text: token
            for text, token in reversed(self._ids.items())
            if self._kinds[token] != TokenType.UNUSED or text != f"[PAD{token}]"
        }
        steps["model"] |= {"type": "BPE", "vocab": vocab}
        opening = self._opening()
        return {"version": "1.0", "added_tokens": self.added, "post_processor": opening, **steps}

    def _byte_level(self) -> Json:
        if not (words := _WORDS.get(self.keys.text("pre"))):
            raise self.keys.unsupported("pre")
        splits = [
            {"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False}
            for p in words.patterns
        ]
        spell = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        spell["use_regex"] = False
        return {
            "normalizer": {"type": "NFC"} if words.composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, spell]},
            "decoder": spell,
            "model": {"merges": self._listed_merges(), "ignore_merges": words.takes_whole},
        }

    def _sentence_piece(self, merges: list[list[str]]) -> Json:
        prefix = "first" if self.keys.flag("add_space_prefix", True) else "never"
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prefix, "split": False}
        steps: list[Json] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
        steps += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if prefix == "first":
            steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "pre_tokenizer": spaces,
            "decoder": {"type": "Sequence", "decoders": steps},
            "model": {"merges": merges, "byte_fallback": True},
        }

    def _listed_merges(self) -> list[list[str]]:
        pairs = [merge.split(" ") for merge in self.keys.items("merges", str, [])]
        if not all(len(pair) == 2 and {*pair, "".join(pair)} <= self._ids.keys() for pair in pairs):
            raise self.keys.unsupported("merges")
        return pairs

    def _merges_by_score(self) -> list[list[str]]:
        """SentencePiece joins the two neighbours that make the token with the highest score."""
        scores = self.keys.items("scores", float)
        if len(scores) != len(self.tokens):
            raise self.keys.unsupported("scores")
        ordinary = {t: i for t, i in self._ids.items() if self._kinds[i] == TokenType.NORMAL}
        # A token may be cut anywhere, and its merges must fit where listed ones would have to.
        if sum(len(text) ** 2 for text in ordinary) > MAX_GGUF_HEADER_BYTES:
            raise self.keys.unsupported("tokens")
        return [
            [text[:cut], text[cut:]]
            for text in sorted(ordinary, key=lambda text: (-scores[ordinary[text]], ordinary[text]))
            for cut in range(1, len(text))
            if text[:cut] in ordinary and text[cut:] in ordinary
        ]

    def _opening(self) -> Json | None:
        """What puts the opening token before a document."""
        by_custom = self.keys.text("model") != "gpt2" or _WORDS[self.keys.text("pre")].opens
        if not self.keys.flag("add_bos_token", by_custom) or (token := self.named("bos")) is None:
            return None
        text = self.tokens[token]
        single = [{"SpecialToken": {"id": text, "type_id": 0}}, _sequence("A")]
        return {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, _sequence("B")],
            "special_tokens": {text: {"id": text, "ids": [token], "tokens": [text]}},
        }


def _sequence(name: str) -> Json:
    return {"Sequence": {"id": name, "type_id": 0}}


def _as_json(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()
