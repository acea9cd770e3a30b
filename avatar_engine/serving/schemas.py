"""The requests, responses and errors that HTTP and MCP share."""

import logging
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from avatar_engine.core.errors import AvatarError
from avatar_engine.core.trajectory import RANKED, Status
from avatar_engine.models import keys
from avatar_engine.models.budget import BudgetError

log = logging.getLogger(__name__)

MAX_RESULTS = 1000


# Generated clients know the names of these classes from the OpenAPI document, so they stay.
class Question(BaseModel, extra="forbid"):
    query: str = ""
    image: str | None = Field(default=None, description="A part of the query, as a data: URL.")
    inputs: dict[str, str] = Field(default={}, description="The task's further inputs, by name.")
    k: int = Field(default=RANKED, ge=1, le=MAX_RESULTS, description="The nodes to give.")
    explain: bool = Field(default=False, description="Give the steps, and why the top nodes won.")
    where: dict[str, Any] = Field(default={}, description='Filters, as in {"price": {"$lt": 20}}.')


class Reason(BaseModel):
    rule: str
    score: float


class Result(BaseModel):
    id: str
    name: str
    type: str
    image: str | None = Field(default=None, description="Where this server has the node's image.")
    why: list[Reason] | None = Field(default=None, description="The parts of a program's score.")


class Call(BaseModel):
    thought: str
    tool: str
    arguments: dict[str, Any]
    observation: str


class Answer(BaseModel):
    id: str = Field(description="Names this request in feedback.")
    answer: str
    ids: list[str] = Field(description="Best first. Empty where nothing matches.")
    scores: list[float] = Field(default=[], description="A program's, one for each id.")
    results: list[Result]
    tool_calls: int
    status: Status
    error: str | None = None
    confidence: float | None = Field(default=None, description="That the first id is right.")
    steps: list[Call] | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Verdict(BaseModel, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False):
    id: str = Field(description="Of the reply, from either route.")
    score: float | None = Field(default=None, ge=0, le=1)
    answer: str | None = Field(default=None, min_length=1, description="The right answer.")
    answer_ids: list[str] | None = Field(default=None, min_length=1, description="The right nodes.")
    comment: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.score is None and not ((self.answer or "").strip() or self.answer_ids):
            raise ValueError("give a score from 0 to 1, the right answer, or the right answer_ids")
        return self


class Receipt(BaseModel):
    id: str
    score: float | None = Field(description="As given, or by the metric from the right answer.")


class RequestError(Exception):
    """A request that gets an HTTP error. `code` is for programs, as in OpenAI's errors."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @property
    def body(self) -> dict[str, Any]:
        """In the form of OpenAI's errors."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


def request_error(error: Exception) -> RequestError:
    message = keys.scrub(str(error))
    if isinstance(error, RequestError):
        return error
    if isinstance(error, BudgetError):
        return RequestError(429, "insufficient_quota", f"{message}. Serve again with a higher one.")
    if isinstance(error, AvatarError):
        return RequestError(502, "actor_failed", message)
    log.warning("A request failed: %s: %s", type(error).__name__, message)
    return RequestError(500, "server_error", "the request failed. The server's log says why.")
