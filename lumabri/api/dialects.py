"""The APIs that are served."""

from fastapi import APIRouter

from lumabri.api.anthropic.routes import ANTHROPIC, MODELS, anthropic_routes
from lumabri.api.core import Core
from lumabri.api.dialect import Dialect
from lumabri.api.ollama.routes import OLLAMA, ollama_routes
from lumabri.api.openai.routes import OPENAI, openai_routes
from lumabri.api.responses.routes import responses_routes

_DIALECTS = (OPENAI, ANTHROPIC, MODELS, OLLAMA)


def all_routes(core: Core) -> list[APIRouter]:
    return [
        openai_routes(core),
        responses_routes(core),
        anthropic_routes(core),
        ollama_routes(core),
    ]


def dialect_of(path: str) -> Dialect:
    owners = (dialect for dialect in _DIALECTS if path.startswith(dialect.path_prefix))
    return max(owners, key=lambda dialect: len(dialect.path_prefix))
