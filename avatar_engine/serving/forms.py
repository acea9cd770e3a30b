"""What the server's own routes take and give."""

from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from avatar_engine.core.trajectory import RANKED, Status

MOST_RESULTS = 1000


class Question(BaseModel, extra="forbid"):
    query: str = ""
    inputs: dict[str, str] = Field(default={}, description="The task's further inputs, by name.")
    k: int = Field(default=RANKED, ge=1, le=MOST_RESULTS, description="The nodes to give.")
    explain: bool = Field(default=False, description="Give the steps, and why the top nodes won.")


class Reason(BaseModel):
    rule: str
    score: float


class Result(BaseModel):
    id: str
    name: str
    type: str
    why: list[Reason] | None = Field(default=None, description="The parts of a program's score.")


class Call(BaseModel):
    thought: str
    tool: str
    arguments: dict[str, Any]
    observation: str


class Answer(BaseModel):
    id: str = Field(description="Names this request in feedback.")
    answer: str
    ids: list[str]
    results: list[Result]
    tool_calls: int
    status: Status
    error: str | None = None
    confidence: float | None = None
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


class RefusalError(Exception):
    """A request that gets an HTTP error. `code` is for programs, as in OpenAI's errors."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code
