"""OpenAI's requests and errors. A field that could change the result, and is not supported, is rejected."""

import logging
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from starlette.responses import JSONResponse

from .engines import GrammarError, NonFiniteOutputError

logger = logging.getLogger(__name__)
_CODES = {401: "invalid_api_key", 404: "not_found", 429: "queue_full"}
MAX_RESULTS = 128
_MAX_EMBEDDINGS = 2048
_StopString = Annotated[str, Field(min_length=1, max_length=1000)]
_TokenId = Annotated[int, Field(ge=0)]
Json = dict[str, Any]
_IGNORED_FIELDS = {
    *("user", "store", "metadata", "service_tier", "safety_identifier", "prediction", "include"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
# These are accepted only with the value that has no effect.
_NEUTRAL_VALUES = {
    "best_of": 1,
    "modalities": ["text"],
    "suffix": "",
    "background": False,
    "truncation": "disabled",
    "verbosity": "medium",
    "reasoning": {},
}


class RequestError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code or _CODES.get(status)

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


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    model: str

    @classmethod
    def from_body(cls, body: Json) -> Self:
        """Null means the default."""
        fields = {
            key: x
            for key, x in body.items()
            if (key in cls.model_fields or key not in _IGNORED_FIELDS) and x not in (None, _NEUTRAL_VALUES.get(key))
        }
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            cause = "This server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
            raise RequestError(400, f"`{str(first['loc'][0])[:100]}`: {cause}.") from None


class GenerationRequest(Request):
    """Sampling fields that are None come from the model's generation_config."""

    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=1 << 30)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=10)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1000)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_RESULTS)
    stop: _StopString | Annotated[list[_StopString], Field(max_length=16)] = []
    stop_token_ids: list[_TokenId] = Field([], max_length=100)
    response_format: Json = {}
    stream: bool = False
    stream_options: dict[str, bool] = {}


class CompletionRequest(GenerationRequest):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False


class ChatRequest(GenerationRequest):
    messages: list[Json]
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)


class ResponsesRequest(Request):
    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: Json = {}
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    logit_bias: Json = {}
    seed: int | None = None
    stream: bool = False
    stream_options: dict[str, bool] = {}


class ClassificationRequest(Request):
    input: str | Annotated[list[str], Field(min_length=1, max_length=MAX_RESULTS)]
    text_pair: str | list[str] | None = None
    truncate: bool = False


class RerankRequest(Request):
    """In Cohere's form."""

    query: str
    documents: list[str | dict[Literal["text"], str]] = Field(min_length=1, max_length=_MAX_EMBEDDINGS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    truncate: bool = False


class EmbeddingRequest(Request):
    input: str | Annotated[list[str], Field(min_length=1, max_length=_MAX_EMBEDDINGS)]
    input_type: Literal["query", "document"] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False

    @field_validator("input", mode="before")
    @classmethod
    def reject_token_ids(cls, value: object) -> object:
        if isinstance(value, list) and any(isinstance(item, int | list) for item in value):
            raise ValueError(
                "token ids are not accepted, since they may be another tokenizer's. Send text: in LangChain, set "
                "check_embedding_ctx_length=False"
            )
        return value


def to_list(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts
