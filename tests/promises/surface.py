"""What programs can see of Lumabri, as a set of facts. A later release may add facts.

Everything is reached as a user reaches it, so the code behind a fact is free to move. As a script,
it prints the facts of the Lumabri that runs it, given a pack and a tracker that serves it.
"""

import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import urllib.request
from dataclasses import asdict, fields
from pathlib import Path

import click
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

import lumabri
import lumabri.v1
from lumabri.cli.main import VERBS
from lumabri.engine.model import ContextFull
from lumabri.engine.text.events import Answer, Reasoning, Scored, ToolCall

_CHECKOUT = Path(lumabri.__file__).parents[1]
_LUMABRI = sys.executable, "-m", "lumabri"
_MESSAGES = [{"role": "user", "content": "Hello"}]

_SAMPLING = dict(
    stop=["."], temperature=0.5, top_k=5, top_p=0.9, min_p=0.1, seed=1, presence_penalty=0.1,
    frequency_penalty=0.1, repetition_penalty=1.1,
)  # fmt: skip
_OPTIONS = _SAMPLING | dict(max_new=2, logit_bias={5: 1}, logprobs=1, progress=lambda *_: None)
_BOTH_ROUTES = _SAMPLING | dict(
    model=None, max_tokens=2, logit_bias={"5": 1}, return_token_ids=True, n=1, user="someone"
)
_REQUESTS = {
    "/v1/chat/completions": _BOTH_ROUTES | dict(
        messages=_MESSAGES, max_completion_tokens=2, logprobs=True, top_logprobs=1, tools=[],
        tool_choice="none", parallel_tool_calls=False, reasoning_effort="none", thinking=None,
        date="2026-01-01", drop_oldest=True, response_format={"type": "text"}, modalities=["text"],
        store=False, service_tier="auto", metadata={"a": "b"}, prompt_cache_key="key",
        safety_identifier="someone",
    ),
    "/v1/completions": _BOTH_ROUTES | dict(prompt=[1, 2], logprobs=1, echo=False, best_of=1),
}  # fmt: skip
_STREAMED = dict(stream=True, stream_options={"include_usage": True})


def surface(pack, tracker):
    return {*_commands(), *_printed(pack, tracker), *_protos(), *_python(tracker), *_http(tracker)}


def _keys(name, value):
    """Every path into a JSON value."""
    if isinstance(value, dict):
        for key, inner in value.items():
            if re.fullmatch(r"[a-z][a-z0-9_]+", str(key)):  # any other is data, such as a token
                yield f"{name}.{key}"
                yield from _keys(f"{name}.{key}", inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _keys(name, inner)


def _commands():
    for verb in (*VERBS, "start", "expert-node"):
        module = importlib.import_module(f"lumabri.cli.{verb.replace('-', '_')}")
        yield from _flags(f"command {verb}", module.command)
    yield from (f"launcher {path.name}" for path in (_CHECKOUT / "cmd").iterdir())
    yield from (f"variable LUMABRI_{field.name.upper()}" for field in fields(lumabri.Settings))
    for targets in re.findall(r"^\.PHONY: (.*)", (_CHECKOUT / "Makefile").read_text(), re.M):
        yield from (f"make {target}" for target in targets.split())


def _flags(name, command):
    yield f"{name} requires {[p.opts[0] for p in command.params if p.required]}"
    for option in (p for p in command.params if isinstance(p, click.Option)):
        values = [""] if option.is_flag else ["VALUE", *getattr(option.type, "choices", ())]
        yield from (f"{name} {flag} {value}".rstrip() for flag in option.opts for value in values)
    for word, inner in getattr(command, "commands", {}).items():
        yield from _flags(f"{name} {word}", inner)


def _printed(pack, tracker):
    for name, flags in {
        "chat": ("--local", pack, "--prompt", "Hello", "--max-new", "2"),
        "status": ("--tracker", tracker),
    }.items():
        printed = subprocess.check_output([*_LUMABRI, name, *flags, "--json"])
        yield from _keys(f"json {name}", json.loads(printed))


def _protos():
    for module in pkgutil.iter_modules(lumabri.v1.__path__):
        if module.name.endswith("_pb2"):
            file = importlib.import_module(f"lumabri.v1.{module.name}").DESCRIPTOR
            yield from _types(file.message_types_by_name, file.enum_types_by_name)
            for service in file.services_by_name.values():
                for rpc in service.methods:
                    takes = "stream " * rpc.client_streaming + rpc.input_type.name
                    gives = "stream " * rpc.server_streaming + rpc.output_type.name
                    yield f"rpc {rpc.full_name}({takes}) returns ({gives})"


def _types(messages, enums):
    for enum in enums.values():
        yield from (f"enum {enum.full_name}.{v.name} = {v.number}" for v in enum.values)
    for message in messages.values():
        yield from _types(message.nested_types_by_name, message.enum_types_by_name)
        for field in message.fields:
            named = field.message_type or field.enum_type
            kind = named.name if named else FieldDescriptorProto.Type.Name(field.type)[5:].lower()
            oneof = f" in {field.containing_oneof.name}" if field.containing_oneof else ""
            many = "repeated " * field.is_repeated
            yield f"field {field.full_name} = {field.number}: {many}{kind}{oneof}"


def _python(tracker):
    yield from (f"python lumabri.{name}" for name in lumabri.__all__)
    for function in (lumabri.load, lumabri.connect):
        yield from _arguments(f"python {function.__name__}", function)
    for error in (lumabri.BadInput, lumabri.Unavailable, lumabri.Tainted, ContextFull):
        yield from (f"python {error.__name__} is a {base.__name__}" for base in error.__mro__[1:-3])
    for event in (Answer, Reasoning, ToolCall, Scored):
        names = inspect.signature(event).parameters
        yield from (f"python event {event.__name__}.{name}" for name in names)

    settings = lumabri.Settings.load(threads=1)
    with (
        lumabri.connect(tracker, settings=settings) as model,
        model.chat(_MESSAGES, **_OPTIONS) as reply,
    ):
        reply.read()
        yield from (f"python option {name}" for name in _OPTIONS)
        yield from _keys("python summary", asdict(reply.summary()))
        yield from _keys("python view", asdict(model.swarm.view()))
        for kind, thing in {"model": model, "reply": reply}.items():
            for name in (name for name in dir(thing) if not name.startswith("_")):
                yield f"python {kind}.{name}"
                if inspect.ismethod(member := getattr(thing, name)):
                    yield from _arguments(f"python {kind}.{name}", member)


def _arguments(name, function):
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    yield f"{name} requires {[p.name for p in named if p.default is p.empty]}"
    for place, parameter in enumerate(named):
        yield f"{name}({parameter.name}=)"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({parameter.name}) in place {place}"


def _http(tracker):
    command = [*_LUMABRI, "api", "--tracker", tracker, "--listen", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield from _routes(re.search(r"ready.*?(http://\S+)", server.stdout.readline())[1])
        finally:
            server.terminate()


def _routes(url):
    def ask(path, body=None):
        """Raises unless the request is served."""
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(url + path, data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.read().decode()

    for path, body in _REQUESTS.items():
        yield from _keys(f"http {path} gives ", json.loads(ask(path, body)))
        chunks = re.findall(r"^data: ({.*)", ask(path, body | _STREAMED), re.M)
        yield from _keys(f"http {path} streams ", list(map(json.loads, chunks)))
        yield from (f"http {path} takes {name}" for name in body | _STREAMED)
    models = json.loads(ask("/v1/models"))
    yield from _keys("http /v1/models gives ", models)
    name = models["data"][0]["id"]
    yield from _keys("http /v1/models/NAME gives ", json.loads(ask(f"/v1/models/{name}")))
    yield from _keys("http /swarm gives ", json.loads(ask("/swarm")))
    yield f"http / gives {ask('/').splitlines()[0].lower()}"


if __name__ == "__main__":
    print(*sorted(surface(*sys.argv[1:])), sep="\n")
