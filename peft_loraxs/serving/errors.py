"""Errors in OpenAI's format."""

import logging

from starlette.responses import JSONResponse

from .engines.base import GrammarError, NonFiniteOutputError

logger = logging.getLogger(__name__)
_CODES = {401: "invalid_api_key", 404: "not_found", 429: "queue_full"}


class RequestError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code or _CODES.get(status)

    @classmethod
    def from_exception(cls, error: Exception) -> RequestError:
        """The text of an unexpected error is logged, and not sent to the client."""
        if isinstance(error, RequestError):
            return error
        if isinstance(error, NonFiniteOutputError):
            return cls(500, str(error), "non_finite_output")
        if isinstance(error, GrammarError):
            return cls(400, str(error), "grammar_failed")
        logger.error("A request failed.", exc_info=error)
        return cls(500, f"The model failed on this request with {type(error).__name__}.")

    def to_dict(self) -> dict[str, str | None]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"message": str(self).encode(errors="replace").decode(), "type": kind, "param": None, "code": self.code}

    def to_response(self) -> JSONResponse:
        return JSONResponse(
            {"error": self.to_dict()}, self.status, {"Retry-After": "1"} if self.status in (429, 503) else None
        )
