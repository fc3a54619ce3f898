"""The grammar of a whole reply in each conversation format: reasoning, then an answer or calls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lumabri.engine.grammar.arguments import Argument, Arguments
from lumabri.engine.grammar.demand import Demand
from lumabri.engine.grammar.gemma_values import GemmaValues
from lumabri.engine.grammar.lark import (
    ANY_TEXT,
    Lark,
    check_enforceable,
    either,
    json_value,
    literal,
)
from lumabri.engine.grammar.schemas import Schema, SchemaLimits, Unenforceable, refusing
from lumabri.engine.text.dialect import Part
from lumabri.engine.text.dialects import (
    deepseek,
    deepseek_v32,
    gemma,
    glm,
    granite,
    harmony,
    inkling,
    kimi,
    kimi_k2,
    minimax,
    qwen,
)
from lumabri.engine.text.format import ChatFormat
from lumabri.engine.text.messages import Unsupported
from lumabri.engine.text.parameters import typed

_LINE_BREAKS = r"/\n{0,2}/"
_EMPTY: Schema = {"type": "object", "properties": {}}
_NO_PARAMETERS: tuple[object, ...] = (None, _EMPTY, _EMPTY | {"required": []})


def write_grammar(text_format: ChatFormat, prompt: str | None, demand: Demand) -> str:
    """`prompt` is from `ChatFormat.write`. Without it, the reply continues raw text."""
    form = _FORMS.get(text_format.dialect.signature, _Tagged) if prompt else _Form
    writer = form(text_format, prompt or "", demand)
    return writer.lark.source(writer.reply())


@dataclass(frozen=True)
class _Tool:
    name: str
    parameters: Any  # These are as the client gave them, which is how the reader sees them.
    schema: Schema
    strict: bool
    limits: SchemaLimits  # Its arguments' schemas count against these.


class _Form:
    """A reply with no markup. A subclass says how one format writes a call, and a whole reply."""

    ends_of_a_value: tuple[str, ...] = ()  # The reader takes these for a forgotten closing tag.

    def __init__(self, text_format: ChatFormat, prompt: str, demand: Demand) -> None:
        self.lark = Lark(text_format.vocabulary)
        self._format, self._prompt, self._demand = text_format, prompt.rstrip(), demand
        self._limits = SchemaLimits()
        self._json = None if demand.answer_schema is None else self._json_answer()
        self._is_free = self._json is None and not demand.must_call
        calls = [self._tool_call(function) for function in demand.functions]
        self._any_call = self.lark.rule(either(calls)) if calls else None

    def reply(self) -> str:
        return f'" "? {self._json}'

    def _call(self, tool: _Tool) -> str:
        raise NotImplementedError

    def _calls(self, separator: str = "") -> str:
        assert self._any_call
        more = "" if self._demand.one_call else f" ({separator} {self._any_call})*"
        return self._any_call + more

    def _choose(self, answer: str, calls: Callable[[], str]) -> str:
        """The answer or the calls, as far as the demand leaves a choice."""
        answers = [] if self._demand.must_call else [answer]
        return either([*answers, calls()] if self._any_call else answers)

    def _answer_until(self, markup: str) -> str:
        if self._json:
            return f"{self._json} {self.lark.markup(markup)}"
        return self.lark.until(ANY_TEXT, markup)

    def _json_answer(self) -> str:
        with refusing("response_format", "the schema"):
            schema = self._limits.tidy(self._demand.answer_schema)
            check_enforceable(schema)
        return self.lark.rule(json_value(schema))

    def _tool_call(self, function: dict[str, Any]) -> str:
        """A tool that is not strict is held to as much of its schema as can be enforced."""
        name, strict = function["name"], bool(function.get("strict"))
        parameters = function.get("parameters")
        try:
            given = {"additionalProperties": False} if parameters in _NO_PARAMETERS else parameters
            schema = self._limits.tidy(given, strict=strict)
            if "object" not in schema.get("type", "object"):
                raise Unenforceable("type at # is not object; put the value in a property")
            schema |= {"type": "object"}
            check_enforceable(schema)
            return self.lark.rule(self._call(_Tool(name, parameters, schema, strict, self._limits)))
        except Unenforceable as error:
            if strict:
                raise Unsupported("tools", f"in the parameters of {name}, {error}") from None
        return self.lark.rule(
            self._call(_Tool(name, None, {"type": "object"}, strict, SchemaLimits()))
        )

    def _json_call(self, tool: _Tool, key: str = "arguments") -> str:
        properties = {"name": {"const": tool.name}, key: tool.schema}
        call = {"type": "object", "properties": properties, "required": list(properties)}
        rest = {"additionalProperties": False, "$defs": tool.schema.get("$defs", {})}
        return self.lark.rule(json_value(call | rest))

    def _arguments(self, tool: _Tool) -> Arguments:
        return Arguments(self.lark, tool.limits, tool.schema, tool.strict)

    def _untyped(self, tool: _Tool, argument: Argument, closing: str) -> str:
        """A value in a format that does not say its type, written so that it is read aright."""

        def read(text: str) -> Any:
            return typed(text, {tool.name: tool.parameters}, tool.name, argument.key or "")

        if not argument.schema or read('""') == '""':
            return self._unquoted(argument, read, closing)
        is_switch = argument.schema == {"type": "boolean"}  # Qwen3.5 writes Python's constants.
        value = "/[Tt]rue|[Ff]alse/" if is_switch else argument.json
        return f"{value} {self.lark.markup(closing)}"

    def _unquoted(self, argument: Argument, read: Callable[[str], Any], closing: str) -> str:
        """A value that may be a string. What `read` takes for another type is held to that."""
        if not (text := argument.string):
            raise Unenforceable(f"no string fits {argument.key}; take string out of its type")
        if read("null") is None:
            nulls = '| "null"' if argument.allows("null") else '& ~("null" | "None")'
            text = self.lark.lexeme(text, nulls)
        others = []
        for kind, empty in (("array", "[]"), ("object", "{}")):
            if read(empty) != empty:
                text = self.lark.lexeme(text, f"& ~({literal(empty[0])} {ANY_TEXT})")
                others += [self.lark.rule(argument.only(kind))] if argument.allows(kind) else []
        string = self.lark.until(self.lark.without(text, self.ends_of_a_value), closing)
        return either([string, *(f"{other} {self.lark.markup(closing)}" for other in others)])

    def _typed(self, argument: Argument, string: str, other: str, closing: str) -> str:
        """A value after one of two marks, which say whether it is a string."""
        choices = []
        if argument.string:
            choices.append(f"{string} {self.lark.until(argument.string, closing)}")
        if argument.allows("object", "array", "number", "boolean", "null"):
            choices.append(f"{other} {argument.json} {self.lark.markup(closing)}")
        return either(choices)


class _Tagged(_Form):
    """Reasoning between two tags, and calls after one of `openings`."""

    openings: tuple[str, ...] = ("<tool_call>",)
    think, end_think = "<think>", "</think>"
    after_reasoning = _LINE_BREAKS

    def reply(self) -> str:
        dialect = self._format.dialect
        markers = [marker for marker, to in dialect.turns[Part.ANSWER].items() if to is Part.CALLS]
        text = self.lark.without(ANY_TEXT, filter(None, [*markers, dialect.bare_call]))
        reasoning = self._reasoning()
        gap = self.after_reasoning if reasoning or self._prompt.endswith(self.end_think) else ""
        # SentencePiece begins a reply with a space, which is not shown.
        gap = gap or ("/ ?/" if self._format.vocabulary.strips_first_space else "")

        def calls() -> str:
            before = text if self._is_free else gap
            opened = (
                self.lark.until(before, opening) if before else self.lark.markup(opening)
                for opening in self.openings
            )
            return f"{either(opened)} {self._after_opening()}"

        answer = f"{gap} {self._json}" if self._json else text
        return f"{reasoning} {self._choose(answer, calls)}"

    def _after_opening(self) -> str:
        return self._calls(self.lark.markup("\n" + self.openings[0]))

    def _reasoning(self) -> str:
        may_reason = self.think in self._format.dialect.turns[Part.ANSWER]
        if (
            not may_reason
            or self.lark.is_plain(self.think)
            or self._prompt.endswith(self.end_think)
        ):
            return ""
        rest = self.lark.until(ANY_TEXT, self.end_think)
        if self._prompt.endswith(self.think):
            return rest
        return f"({self.lark.until(_LINE_BREAKS, self.think)} {rest})?"


class _Granite(_Tagged):
    openings = ("<|tool_call|>", "<tool_call>")

    def _after_opening(self) -> str:
        return rf'/[ \n]?\[/ {self._calls("/, ?/")} "]"'

    def _call(self, tool: _Tool) -> str:
        return self._json_call(tool)


class _QwenJson(_Tagged):
    def _call(self, tool: _Tool) -> str:
        closing = self.lark.markup("\n</tool_call>")
        return rf'"\n" {self._json_call(tool)} {closing}'


class _QwenXml(_Tagged):
    openings = ("<tool_call>\n<function=", "<function=")
    ends_of_a_value = ("<parameter=",)
    padding = "\n"  # on each side of a value

    def _call(self, tool: _Tool) -> str:
        def argument(argument: Argument, key: str) -> str:
            opening = self.lark.lexeme('"<parameter="', key, literal(">" + self.padding))
            return opening + " " + self._untyped(tool, argument, self.padding + "</parameter>\n")

        opening = self.lark.tag("", tool.name, ">\n")
        closing = self.lark.markup("</function>\n</tool_call>")
        return f"{opening} {self._arguments(tool).write(argument)} {closing}"


class _MiMo(_QwenXml):
    padding = ""

    def _after_opening(self) -> str:
        return self._calls(self.lark.markup(self.openings[0]))


class _MiniMax(_Tagged):
    openings = ("<minimax:tool_call>\n",)
    ends_of_a_value = ("<parameter name=", "</invoke>")
    after_reasoning = r"/\n{0,3}/"

    def _after_opening(self) -> str:
        return f"{self._calls()} {self.lark.markup('</minimax:tool_call>')}"

    def _call(self, tool: _Tool) -> str:
        def argument(argument: Argument, key: str) -> str:
            opening = self.lark.lexeme(literal('<parameter name="'), key, literal('">'))
            return opening + " " + self._untyped(tool, argument, "</parameter>\n")

        opening = self.lark.tag('<invoke name="', tool.name, '">\n')
        return " ".join([opening, self._arguments(tool).write(argument), r'"</invoke>\n"'])


class _KimiK2(_Tagged):
    openings = ("<|tool_calls_section_begin|>",)

    def _after_opening(self) -> str:
        return f"{self._calls()} {self.lark.markup('<|tool_calls_section_end|>')}"

    def _call(self, tool: _Tool) -> str:
        markup = self.lark.markup
        named = self.lark.tag("<|tool_call_begin|>functions.", tool.name, ":")
        opening = f"{named} /[0-9]{{1,4}}/ {markup('<|tool_call_argument_begin|>')}"
        return f"{opening} {self.lark.rule(json_value(tool.schema))} {markup('<|tool_call_end|>')}"


class _Gemma(_Tagged):
    openings = ("<|tool_call>",)
    think, end_think = "<|channel>thought", "<channel|>"

    @cached_property
    def _values(self) -> GemmaValues:
        return GemmaValues(self.lark)

    def _after_opening(self) -> str:
        return self._calls(self.lark.markup("<|tool_call>"))

    def _call(self, tool: _Tool) -> str:
        opening, closing = self.lark.tag("call:", tool.name, "{"), self.lark.markup("}<tool_call|>")
        return f"{opening} {self._values.members(self._arguments(tool))} {closing}"


class _Glm(_Tagged):
    """GLM-4.5 breaks the line after each tag, and its successors do not."""

    _GAP = r'"\n"?'

    def _after_opening(self) -> str:
        return self._calls(f"{self._GAP} {self.lark.markup('<tool_call>')}")

    def _call(self, tool: _Tool) -> str:
        markup = self.lark.markup

        def argument(argument: Argument, key: str) -> str:
            keyed = f"{markup('<arg_key>')} {key} {markup('</arg_key>')} {self._GAP}"
            return (
                f"{keyed} {markup('<arg_value>')} {self._untyped(tool, argument, '</arg_value>')}"
            )

        arguments = self._arguments(tool).write(argument, self._GAP)
        return f'"{tool.name}" {self._GAP} {arguments} {markup("</tool_call>")}'


class _DeepSeek(_Tagged):
    openings: tuple[str, ...] = ("<｜DSML｜tool_calls>\n",)
    closing = "</｜DSML｜tool_calls>"

    def _after_opening(self) -> str:
        return f"{self._calls()} {self.lark.markup(self.closing)}"

    def _call(self, tool: _Tool) -> str:
        markup = self.lark.markup

        def argument(argument: Argument, key: str) -> str:
            marks = markup('" string="true">'), markup('" string="false">')
            value = self._typed(argument, *marks, "</｜DSML｜parameter>\n")
            return " ".join([markup('<｜DSML｜parameter name="'), key, value])

        opening = self.lark.tag('<｜DSML｜invoke name="', tool.name, '">\n')
        arguments = self._arguments(tool).write(argument)
        return " ".join([opening, arguments, r'"\n"?', markup("</｜DSML｜invoke>\n")])


class _DeepSeekV32(_DeepSeek):
    openings = ("<｜DSML｜function_calls>\n",)
    closing = "</｜DSML｜function_calls>"


class _Kimi(_Form):
    def reply(self) -> str:
        markup, end_answer = self.lark.markup, "<|close|>response<|sep|>"

        def calls() -> str:
            before = self._answer_until(end_answer) if self._is_free else markup(end_answer)
            opening, closing = markup("<|open|>tools<|sep|>"), markup("<|close|>tools<|sep|>")
            return f"{before} {opening} {self._calls()} {closing}"

        reasoning = ""
        if self._prompt.endswith("<|open|>think<|sep|>"):
            reasoning = self.lark.until(ANY_TEXT, "<|close|>think<|sep|><|open|>response<|sep|>")
        body = self._choose(self._answer_until(end_answer), calls)
        return f"{reasoning} {body} {markup('<|close|>message<|sep|>')}"

    def _call(self, tool: _Tool) -> str:
        markup = self.lark.markup

        def argument(argument: Argument, key: str) -> str:
            string = markup('" type="string"<|sep|>')
            other = '/" type="(number|boolean|null|object|array)"/ ' + markup("<|sep|>")
            value = self._typed(argument, string, other, "<|close|>argument<|sep|>")
            return " ".join([markup('<|open|>argument key="'), key, value])

        named = self.lark.tag('<|open|>call tool="', tool.name, '" index="')
        opening = " ".join([named, "/[1-9][0-9]{0,3}/", markup('"<|sep|>')])
        return f"{opening} {self._arguments(tool).write(argument)} {markup('<|close|>call<|sep|>')}"


class _Harmony(_Form):
    """A reply has at most one call, since the token that ends a call ends the reply."""

    def reply(self) -> str:
        markup = self.lark.markup
        rest = self.lark.until(ANY_TEXT, "<|end|><|start|>assistant")
        reasoning = f"({markup('<|channel|>analysis<|message|>')} {rest})*"
        preamble = f"({markup('<|channel|>commentary<|message|>')} {rest})?"
        answer = f"{markup('<|channel|>final')} {self._message()} {self._json or ANY_TEXT}"
        body = self._choose(answer, lambda: str(self._any_call))
        return f"{reasoning} {preamble if self._is_free else ''} {body}"

    def _message(self) -> str:
        markup = self.lark.markup
        kind = either([markup(" <|constrain|>json"), markup("<|constrain|>json"), '" json"'])
        return self.lark.rule(f"{kind}?", markup("<|message|>"))

    def _call(self, tool: _Tool) -> str:
        first = self.lark.tag(" to=functions.", tool.name, "<|channel|>commentary")
        second = self.lark.tag("<|channel|>commentary to=functions.", tool.name, "")
        arguments = self.lark.rule(json_value(tool.schema))
        return f"{either([first, second])} {self._message()} {arguments}"


class _Inkling(_Form):
    def reply(self) -> str:
        markup, going_on = self.lark.markup, "<|end_message|><|message_model|>"

        def calls() -> str:
            said = self.lark.until(ANY_TEXT, going_on) if self._is_free else markup(going_on)
            return (
                f"({markup('<|content_text|>')} {said})? {self._calls(markup('<|message_model|>'))}"
            )

        reasoning = f"({markup('<|content_thinking|>')} {self.lark.until(ANY_TEXT, going_on)})*"
        answer = f"{markup('<|content_text|>')} {self._answer_until('<|end_message|>')}"
        return f"{reasoning} {self._choose(answer, calls)}"

    def _call(self, tool: _Tool) -> str:
        opening = self.lark.tag("", tool.name, "<|content_invoke_tool_json|>")
        return f"{opening} {self._json_call(tool, 'args')} {self.lark.markup('<|end_message|>')}"


_FORMS: dict[str, type[_Form]] = {
    granite.DIALECT.signature: _Granite,
    qwen.JSON_DIALECT.signature: _QwenJson,
    qwen.XML_DIALECT.signature: _QwenXml,
    qwen.DIALECT_3_8.signature: _QwenXml,
    qwen.MIMO_DIALECT.signature: _MiMo,
    minimax.DIALECT.signature: _MiniMax,
    kimi_k2.DIALECT.signature: _KimiK2,
    kimi_k2.DIALECT_2_5.signature: _KimiK2,
    gemma.DIALECT.signature: _Gemma,
    deepseek_v32.DIALECT.signature: _DeepSeekV32,
    glm.DIALECT.signature: _Glm,
    glm.DIALECT_5_2.signature: _Glm,
    glm.DIALECT_5_3.signature: _Glm,
    deepseek.DIALECT.signature: _DeepSeek,
    kimi.DIALECT.signature: _Kimi,
    harmony.DIALECT.signature: _Harmony,
    inkling.DIALECT.signature: _Inkling,
}
