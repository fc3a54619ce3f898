"""llguidance's matcher, over one model's vocabulary. Only a constrained reply imports this."""

from collections.abc import Iterable

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from lumabri.engine.generate.constraints import DeadEnd, TokenIds
from lumabri.engine.grammar.lark import plain_fault
from lumabri.engine.text.format import ChatFormat
from lumabri.errors import BadInput

_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=10_000)


class _Tokens:
    """A vocabulary, with the attributes that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, text_format: ChatFormat, size: int, stop_ids: list[int]) -> None:
        self._vocabulary = text_format.vocabulary
        self.tokens = list(map(self._vocabulary.piece, range(size)))
        self.eos_token_id = stop_ids[0]
        self.special_token_ids = [*self._vocabulary.spellings, *stop_ids]

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.encode_text(text.decode())


def index_vocabulary(text_format: ChatFormat, size: int) -> LLTokenizer:
    """`size` is the length of a row of logits."""
    if not (stop_ids := sorted(token for token in text_format.stop_ids if 0 <= token < size)):
        raise BadInput("the model has no token that ends a reply; add its generation_config.json")
    return LLTokenizer(TokenizerWrapper(_Tokens(text_format, size, stop_ids)), eos_token=stop_ids)


class CompiledGrammar:
    """A `Constraint`. Compiling lets other threads run."""

    def __init__(self, tokenizer: LLTokenizer, source: str) -> None:
        self._size = tokenizer.vocab_size
        self._fresh = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        if self._fresh.is_error():
            fault = plain_fault(self._fresh.get_error())
            raise BadInput(f"the schemas cannot be enforced ({fault}); simplify them")

    def follow(self, reply_ids: Iterable[int]) -> "GrammarMatcher":
        matcher = GrammarMatcher(self._fresh.deep_copy(), self._size)
        for token in reply_ids:
            matcher.advance(token)
        return matcher


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher, self._size = matcher, size

    def allowed(self) -> TokenIds:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise DeadEnd(plain_fault(self._matcher.get_error()))
        return np.flatnonzero(np.unpackbits(mask, count=self._size, bitorder="little").view(bool))

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
