"""The replies that one request asks for: `n` of them for each of its prompts."""

from dataclasses import dataclass

from lumabri.engine.footprint import Footprint
from lumabri.engine.model import Model, Options
from lumabri.engine.prompts import Prompt
from lumabri.engine.reply import Reply
from lumabri.telemetry import Progress


@dataclass(frozen=True)
class Choices:
    """They share one reservation, which is for the longest of them and the output of all."""

    prompts: list[Prompt]
    each: int
    options: Options

    def __len__(self) -> int:
        return len(self.prompts) * self.each

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)

    @property
    def longest_prompt(self) -> int:
        return max(len(prompt.ids) for prompt in self.prompts)

    def start(
        self, index: int, model: Model, length: int, cache_key: str, progress: Progress
    ) -> Reply:
        """The reply is what it would be alone, and has at most `length` tokens with its prompt."""
        prompt, options = self.prompts[index // self.each], self.options.copy()
        options.update({"max_new": self._most_new(prompt, length), "cache_key": cache_key})
        options["progress"] = progress
        if (seed := options.get("seed")) is not None:
            options["seed"] = seed + index % self.each
        return model.reply(prompt, **options)

    def most_bytes(self, footprint: Footprint, length: int, at_once: int) -> int:
        """While `at_once` of them run, and none is longer than `length`."""
        logprobs, echo = self.options.get("logprobs"), self.options.get("echo")
        new = [self._most_new(prompt, length) for prompt in self.prompts]
        running = footprint.reply_bytes(length, max(new))
        scores = footprint.score_bytes(sum(new), logprobs)
        if echo:
            running += footprint.scoring_bytes(self.longest_prompt)
            scores += footprint.score_bytes(self.prompt_tokens, logprobs or 0)
        others = footprint.token_bytes(length) * (len(self) - at_once)
        return at_once * running + self.each * scores + others

    def _most_new(self, prompt: Prompt, length: int) -> int:
        room, asked = max(0, length - len(prompt.ids)), self.options.get("max_new")
        return room if asked is None else min(asked, room)
