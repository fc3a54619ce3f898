"""A model that is ready to use, wherever its layers run."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.context import default_context
from lumabri.engine.draft_source import open_draft_source
from lumabri.engine.errors import ContextFull
from lumabri.engine.generate.generation import Generator
from lumabri.engine.generate.sampler import check_whole
from lumabri.engine.grammar.grammars import Grammars
from lumabri.engine.options import check_sampling, check_stop, record_options
from lumabri.engine.pack import Pack
from lumabri.engine.prompts import Objects, Prompt, Prompts
from lumabri.engine.receipt import Receipt
from lumabri.engine.reply import Reply
from lumabri.engine.seams import Layers, Products
from lumabri.engine.state_size import StateSize
from lumabri.engine.text.format import ChatFormat
from lumabri.engine.text.messages import (
    check_date,
    check_text,
)
from lumabri.engine.text.reader import Reader
from lumabri.engine.verdict import Verdict, verify
from lumabri.errors import BadInput
from lumabri.limits import MAX_LOGPROBS
from lumabri.settings import Settings
from lumabri.telemetry import Counts, Progress, Tally, no_progress

if TYPE_CHECKING:
    from lumabri.swarm.connect import Swarm

__all__ = ["ContextFull", "Model", "Options", "Reply"]


class Options(TypedDict, total=False):
    """How to generate; docs/python.md has the defaults, for which `None` stands too."""

    max_new: int | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    echo: bool | None
    progress: Progress | None
    cache_key: str | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None


class Model:
    """From `lumabri.load` or `lumabri.connect`. Threads may share it: replies are batched."""

    def __init__(
        self,
        name: str,
        pack: Pack,
        layers: Layers,
        settings: Settings,
        *,
        context: int | None,
        release: Callable[[], None],
        swarm: "Swarm | None" = None,
        progress: Progress = no_progress,
        pass_rows: int = 0,
        products: Products | None = None,
    ) -> None:
        """`release` frees the pack and the layers, and is called by `close`.

        A prompt that has the model to itself may take passes of `pass_rows`, if that is longer.
        `products` are this machine's GPU, which a draft head uses too.
        """
        self.name, self.family, self.quant = name, pack.family_name, pack.quant_name
        self.swarm = swarm
        self.tally = swarm.tally if swarm else Tally()
        self._replied = False
        self._pack, self._release = pack, release
        date = settings.date and check_date(settings.date)
        if context is None:
            context = default_context(pack, settings, on_swarm=bool(swarm))
        with ExitStack() as stack:
            self._generator = Generator(
                pack, layers, context, settings.draft_mode != "off", pass_rows
            )
            self.context = self._generator.context
            self._format = ChatFormat(pack.store, pack.family_name, pack.config)
            stack.callback(self._format.close)
            self._generator.draft_source = open_draft_source(
                pack, products, self._format.vocabulary, self.context, settings, progress, stack
            )
            self._opened = stack.pop_all()
        self.prompts = Prompts(self._format, self.context, date)
        self.grammars = Grammars(self._format, pack.vocab_size)

    @classmethod
    def on_swarm(
        cls,
        swarm: "Swarm",
        settings: Settings,
        context: int | None,
        progress: Progress = no_progress,
    ) -> Self:
        """The model takes `swarm` over, and closes it even if this fails."""
        try:
            parts = swarm.name, swarm.pack, swarm.layers
            return cls(
                *parts,
                settings,
                context=context,
                release=swarm.close,
                swarm=swarm,
                pass_rows=swarm.pass_rows,
                products=swarm.crew.own.products,
                progress=progress,
            )
        except BaseException:
            swarm.close()
            raise

    @property
    def root(self) -> str:
        """The digest of the model's files, in hex."""
        return self._pack.store.root.hex()

    def state_size(self) -> StateSize:
        return StateSize(self._pack)

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """One row of `vocab_size` for each position."""
        return self._generator.logits(ids)

    def encode(self, text: str) -> list[int]:
        """The publisher's ids for raw text. Unlike a message, it can hold control tokens."""
        return self._format.vocabulary.encode_document(check_text(text))

    def prompt_ids(
        self,
        messages: Objects,
        *,
        tools: Objects | None = None,
        date: str | None = None,
        thinking: bool | str | None = None,
        continue_final: bool = False,
        template_options: Mapping[str, Any] | None = None,
        response_format: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids that `chat` would start from."""
        conversation = self.prompts.conversation(
            messages, tools, date, thinking, continue_final, template_options, response_format
        )
        return self._format.vocabulary.encode_prompt(self._format.write(conversation))

    def chat(
        self,
        messages: Objects,
        *,
        tools: Objects | None = None,
        date: str | None = None,
        thinking: bool | str | None = None,
        continue_final: bool = False,
        template_options: Mapping[str, Any] | None = None,
        response_format: Mapping[str, Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        drop_oldest: bool = False,
        **options: Unpack[Options],
    ) -> Reply:
        """Begin the assistant's next message. `thinking` is a switch, or the name of an effort."""
        tools = None if tool_choice == "none" else tools
        conversation = self.prompts.conversation(
            messages, tools, date, thinking, continue_final, template_options, response_format
        )
        fit = self.context if drop_oldest else None
        prompt = self.grammars.constrain(
            self.prompts.chat(conversation, options.get("max_new"), fit),
            response_format=response_format,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
        )
        return self.reply(prompt, **options)

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        response_format: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Continue raw text or ids, with no template."""
        raw = self.grammars.constrain(self.prompts.raw(prompt), response_format=response_format)
        return self.reply(raw, **options)

    def verify(self, receipt: Receipt, progress: Progress = no_progress, **options: Any) -> Verdict:
        """Replay a receipt. `options` are for one that does not record its own."""
        if receipt.model_root != self.root:
            raise BadInput(
                f"the receipt is from {receipt.describe_model()}, but {self.name} ({self.quant}) "
                f"has the root {self.root}; verify it with the same model, version and --quant"
            )
        vocab_size = self._pack.vocab_size
        return verify(
            receipt, options, self._generator, self._format, self.grammars, vocab_size, progress
        )

    def forget(self) -> bool:
        """Give back the memory of finished conversations. Returns false if replies are running."""
        return self._generator.forget()

    def close(self) -> None:
        self._generator.close()
        self._opened.close()
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def reply(self, prompt: Prompt, **options: Unpack[Options]) -> Reply:
        """The second half of `chat` and `complete`, for a caller that waits between the two."""
        if unknown := options.keys() - Options.__annotations__:
            known = ", ".join(Options.__annotations__)
            raise BadInput(f"there is no option {min(unknown)}; use one of: {known}")
        functions = (tool["function"] for tool in prompt.tools)
        schemas = {function["name"]: function.get("parameters") for function in functions}
        reader = Reader(self._format, check_stop(options.get("stop")), prompt.text, schemas)
        given: dict[str, Any] = {k: v for k, v in options.items() if v is not None and k != "stop"}
        max_new, progress = given.pop("max_new", None), given.pop("progress", no_progress)
        logprobs, cache_key = given.pop("logprobs", None), given.pop("cache_key", "")
        check_whole("logprobs", 0 if logprobs is None else logprobs)
        if logprobs not in (None, *range(MAX_LOGPROBS + 1)):
            raise BadInput(f"logprobs is {logprobs}; use a number from 0 to {MAX_LOGPROBS}")
        echo = bool(given.pop("echo", False))
        scores_prompt = echo and (logprobs is not None or max_new == 0)
        # 53 bits survive a trip through any JSON parser.
        given.setdefault("seed", secrets.randbits(53))
        sampling = check_sampling(self._format.sampling | given)
        stop_ids, constraint = self._format.stop_ids, self.grammars.compile(prompt)
        generation = self._generator.generate(
            prompt.ids, sampling, max_new, stop_ids, progress, cache_key, constraint, scores_prompt
        )
        room = self.context - len(prompt.ids)
        longest = room if max_new is None else int(min(max_new, room))
        recorded = record_options(sampling, check_stop(options.get("stop")), longest)
        replied, self._replied = self._replied, True
        return Reply(
            generation,
            reader,
            prompt,
            seed=sampling.seed,
            options=recorded | prompt.grammar_options,
            logprobs=logprobs,
            echo=echo,
            scores_prompt=scores_prompt,
            # The first reply also counts what opening the model cost.
            counts_before=self.tally.read() if replied else Counts(),
            model=self,
        )
