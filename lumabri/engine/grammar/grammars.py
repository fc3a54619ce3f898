"""One model's grammars: written while a request is checked, and compiled when its reply begins."""

import threading
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lumabri.engine.generate.constraints import Constraint
from lumabri.engine.grammar.demand import read_demand
from lumabri.engine.grammar.replies import write_grammar
from lumabri.engine.prompts import Prompt
from lumabri.engine.text.format import ChatFormat
from lumabri.engine.text.messages import Unsupported

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class Grammars:
    """Any thread may use it. Nothing here runs on the scheduler's."""

    def __init__(self, text_format: ChatFormat, vocab_size: int) -> None:
        self._format, self._vocab_size = text_format, vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def constrain(self, prompt: Prompt, **options: Any) -> Prompt:
        """The prompt, with a grammar if its tools or `DEMAND_OPTIONS` call for one.

        What cannot be enforced raises `Unsupported`, which names the option.
        """
        if not (demand := read_demand(prompt.tools, **options)):
            return prompt
        if prompt.begun:
            raise Unsupported(
                "continue_final",
                "a message cannot be continued under a response_format, strict tools or a "
                "tool_choice; leave out one or the other",
            )
        grammar = write_grammar(self._format, prompt.text, demand)
        return replace(prompt, grammar=grammar, grammar_options=demand.options)

    def compile(self, prompt: Prompt) -> Constraint | None:
        if prompt.grammar is None:
            return None
        from lumabri.engine.grammar.matcher import CompiledGrammar, index_vocabulary

        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = index_vocabulary(self._format, self._vocab_size)
        return CompiledGrammar(self._tokenizer, prompt.grammar)
