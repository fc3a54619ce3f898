"""The process in which a chat template runs. It is a script, and imports nothing of Lumabri's.

Jinja's sandbox keeps a template away from Python, but not from looping for ever or from asking
for a terabyte. The kernel bounds both, whichever filter or operator is at fault.

Standard input and output carry one JSON value a line: first the limits and the template, then
a date, variables and the length to cut at for each rendering, answered by `{"prompt": …}` or
`{"error": …}`. A `null` asks instead for the variables that the template reads, as `{"names": …}`.
"""

import json
import re
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment


class _GenerationTag(Extension):
    """`{% generation %}` tells trainers which text is the assistant's. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, **options)
    if ensure_ascii:  # but spare the surrogate that quotes a control token
        return re.sub("[^\0-~\udc00]", lambda found: json.dumps(found[0])[1:-1], text)
    return text


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _compile(source: str) -> Template:
    """The dialect of Jinja that transformers defines, and that templates are written for.

    As in llama.cpp, a template may also change a list. Each rendering has its own variables.
    """
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    return environment.from_string(source, {"raise_exception": _raise_exception})


def _render(
    template: Template, most_chars: int, date: str, variables: dict[str, Any], cut_chars: int | None
) -> str:
    prompt = template.render(variables, strftime_now=datetime.fromisoformat(date).strftime)
    if len(prompt) > most_chars:
        raise TemplateError(f"it wrote over {most_chars} characters")
    return prompt[:cut_chars]


def _limit_memory(memory_bytes: int) -> None:
    inherited_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    if inherited_bytes != resource.RLIM_INFINITY:  # A limit can be lowered, but not raised.
        memory_bytes = min(memory_bytes, inherited_bytes)
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))


def _serve(source: str, memory_bytes: int | None, cpu_s: float, prompt_chars: int) -> None:
    if memory_bytes:  # Otherwise the parent watches.
        _limit_memory(memory_bytes)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, cpu_s)  # nothing handles its signal, so it kills
    template: Template | Exception
    try:
        template = _compile(source)
    except Exception as error:
        template = error
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        try:
            if isinstance(template, Exception):
                raise template
            if question := json.loads(line):
                answer = {"prompt": _render(template, prompt_chars, *question)}
            else:
                names = meta.find_undeclared_variables(template.environment.parse(source))
                answer = {"names": " ".join(names - template.globals.keys() - {"strftime_now"})}
        except Exception as error:
            answer = {"error": str(error)[:300] or type(error).__name__}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(**json.loads(sys.stdin.readline()))
