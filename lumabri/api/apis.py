"""The APIs that are served."""

from fastapi import APIRouter

from lumabri.api.anthropic.routes import ANTHROPIC, MODELS, anthropic_routes
from lumabri.api.core import Core
from lumabri.api.ollama.routes import OLLAMA, ollama_routes
from lumabri.api.openai.routes import OPENAI, openai_routes
from lumabri.api.responses.routes import RESPONSES, responses_routes
from lumabri.api.translation import Conventions

_CONVENTIONS = (OPENAI, RESPONSES, ANTHROPIC, MODELS, OLLAMA)


def all_routes(core: Core) -> list[APIRouter]:
    return [
        openai_routes(core),
        responses_routes(core),
        anthropic_routes(core),
        ollama_routes(core),
    ]


def conventions_of(path: str) -> Conventions:
    owners = (each for each in _CONVENTIONS if path.startswith(each.path_prefix))
    return max(owners, key=lambda owner: len(owner.path_prefix))
