"""The APIs that are served."""

from fastapi import APIRouter

from lumabri.api.core import Core
from lumabri.api.dialect import Dialect
from lumabri.api.openai.routes import OPENAI, openai_routes

_DIALECTS = (OPENAI,)


def all_routes(core: Core) -> list[APIRouter]:
    return [openai_routes(core)]


def dialect_of(path: str) -> Dialect:
    owners = (dialect for dialect in _DIALECTS if path.startswith(dialect.path_prefix))
    return max(owners, key=lambda dialect: len(dialect.path_prefix))
