"""A refusal or a failure, with the HTTP status by which clients choose their exceptions."""

from typing import Any

from lumabri.engine.model import ContextFull
from lumabri.errors import BadInput, LumabriError, Tainted, Unavailable


class ApiError(LumabriError):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        match error:
            case ApiError():
                return error
            case ContextFull():
                return cls(400, str(error), "context_length_exceeded")
            case BadInput():
                return cls(400, str(error))
            case Unavailable():
                return cls(503, str(error), "unavailable")
            case Tainted():
                return cls(503, str(error), "audit_failed")
            case LumabriError():
                return cls(500, str(error))
        return cls(500, "Lumabri has a bug; please report it with the server's log")

    @property
    def message(self) -> str:
        return str(self).encode(errors="replace").decode()

    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = self.message
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
