"""Which model plays a role, where it is served and how it is called."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator

from avatar_engine.core.data import Data
from avatar_engine.core.errors import InputError
from avatar_engine.models import keys

MANUAL = "manual"
OPENAI_URL = "https://api.openai.com/v1"
_KINDS = ("openai", "hf", "vllm", "dspy")
_OWN_FIELDS = {"model", "messages", "tools", "stream", "n", "max_tokens", "max_completion_tokens"}
_SECRET = re.compile(r"(key|token|secret|password|headers|authorization)$", re.I)
_NO_SECRET = re.compile(r"(prompt_)?cache_key|(bos|eos|pad|unk|sep|cls|mask|stop)_token")
_CACHE_WRITE_FACTOR = 1.25  # of the input price, at OpenAI and Anthropic

THINKING_SWITCHES = ("enable_thinking", "thinking")
"""The variables by which chat templates turn thinking on and off."""
_TEMPLATE_TABLE = "chat_template_kwargs"
_TEMPLATE_VARIABLES = (*THINKING_SWITCHES, "reasoning_effort")


def check_spec(spec: str | None) -> str | None:
    """A model's folder is made absolute, so that its run works from anywhere."""
    kind, _, name = (spec or "").partition(":")
    if spec not in (None, MANUAL) and not (kind in _KINDS and name):
        raise ValueError(
            f"{spec!r} is not a model. Write openai:NAME (for Ollama, vLLM and llama.cpp servers "
            "too), hf:NAME, vllm:NAME, dspy:PROVIDER/NAME or manual"
        )
    with suppress(OSError, RuntimeError):
        if kind in ("hf", "vllm") and (folder := Path(name).expanduser()).is_dir():
            return f"{kind}:{folder.absolute()}"
    return spec


def check_url(url: str | None) -> str | None:
    if url is None:
        return None
    parts = urlsplit(url := url.strip())
    if "@" in parts.netloc or parts.query:
        raise ValueError(
            "the address is saved with the run, so it cannot hold a password or a query. "
            "Put the key in OPENAI_API_KEY"
        )
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write the address like http://localhost:11434/v1")
    return url.rstrip("/").removesuffix("/chat/completions")


def url_from_environment() -> str | None:
    try:
        return check_url(os.environ.get("OPENAI_BASE_URL") or None)
    except ValueError as error:
        raise InputError(f"OPENAI_BASE_URL: {error}.") from None


class Endpoint(Data, frozen=True):
    """The settings of one role's model. Prices are US dollars per million tokens."""

    model: str | None = None
    base_url: str | None = None
    api: Literal["auto", "chat", "responses"] = "auto"
    api_key_env: str | None = None
    input_price: float | None = Field(default=None, ge=0)
    output_price: float | None = Field(default=None, ge=0)
    cached_input_price: float | None = Field(default=None, ge=0)
    cache_write_price: float | None = Field(default=None, ge=0)
    temperature: float | None = Field(default=None, ge=0)
    max_output_tokens: int | None = Field(default=None, ge=1)
    window: int | None = Field(default=None, ge=64)
    timeout: float = Field(default=300, gt=0, le=86_400)
    retries: int = Field(default=4, ge=0)
    tool_protocol: Literal["auto", "native", "text", "compact"] = "auto"
    json_schema: bool = False
    vision: bool = True
    adapter: str | None = None
    adapter_path: str | None = None
    device: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    extra: dict[str, JsonValue] = Field(default_factory=dict)

    _spec = field_validator("model")(check_spec)
    _url = field_validator("base_url")(check_url)

    @field_validator("api_key_env")
    @classmethod
    def _a_name(cls, name: str | None) -> str | None:
        if name and not name.isidentifier():
            raise ValueError("give the name of the environment variable, not the key itself")
        return name

    @field_validator("extra")
    @classmethod
    def _harmless(cls, extra: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in re.findall(r'"([^"]+)": ', json.dumps(extra)):  # at any depth
            if _SECRET.search(name) and not _NO_SECRET.fullmatch(name):
                raise ValueError(f"{name} would be saved with the run. Use api_key_env")
            if name in _OWN_FIELDS and name in extra:
                raise ValueError(f"{name} is set by the engine. Remove it")
        return extra

    @property
    def kind(self) -> str:
        return (self.model or "").partition(":")[0]

    @property
    def name(self) -> str:
        return (self.model or "").partition(":")[2]

    @property
    def remote(self) -> bool:
        return self.kind in ("openai", "dspy")

    @property
    def native(self) -> bool:
        """Whether tool calls are left to the server, at least at first, or to the chat template."""
        if self.kind == "openai":
            return self.tool_protocol in ("auto", "native")
        return self.tool_protocol == "native" and not self.remote

    @property
    def at_openai(self) -> bool:
        """Whether its address is OpenAI's own, or one of its regions'."""
        host = urlsplit(self.base_url or OPENAI_URL).hostname
        return f".{host}".endswith(".api.openai.com")

    def key(self) -> str | None:
        """DSPy finds each provider's usual variable by itself."""
        if self.api_key_env is None:
            return keys.read("OPENAI_API_KEY") if self.kind == "openai" else None
        if self.api_key_env and not keys.read(self.api_key_env):
            raise InputError(f"{self.api_key_env} is not set. Put the key of {self.model} in it.")
        return keys.read(self.api_key_env)

    def template_variables(self) -> dict[str, Any]:
        """A local model's `chat_template_kwargs`, and those in `extra` as servers take them."""
        table = self.extra.get(_TEMPLATE_TABLE, {})
        if not isinstance(table, dict):
            raise InputError(
                f"write {_TEMPLATE_TABLE} as a table, such as {{enable_thinking = false}}."
            )
        loose = {name: self.extra[name] for name in _TEMPLATE_VARIABLES if name in self.extra}
        variables = self.chat_template_kwargs | table | loose
        for name in THINKING_SWITCHES:
            if not isinstance(value := variables.get(name, False), bool):
                raise InputError(f"{name} is {value!r}. Write true or false, with no quotes.")
        return variables

    def engine_arguments(self) -> dict[str, Any]:
        """The rest of a local model's `extra`, which goes to transformers or vLLM."""
        for_template = (_TEMPLATE_TABLE, *_TEMPLATE_VARIABLES)
        return {name: value for name, value in self.extra.items() if name not in for_template}

    def cost(
        self, prompt_tokens: int, output_tokens: int, cached: int = 0, written: int = 0
    ) -> float:
        """Of the prompt's tokens, some were read from the provider's cache or written to it."""
        plain = self.input_price or 0
        read, write = self.cached_input_price, self.cache_write_price
        return (
            max(0, prompt_tokens - cached - written) * plain
            + cached * (plain if read is None else read)
            + written * (plain * _CACHE_WRITE_FACTOR if write is None else write)
            + output_tokens * (self.output_price or 0)
        ) / 1e6

    def highest_cost(self, prompt_tokens: int, output_tokens: int) -> float:
        """The cost if the provider's cache does its worst."""
        cases = ((0, 0), (prompt_tokens, 0), (0, prompt_tokens))
        return max(self.cost(prompt_tokens, output_tokens, *case) for case in cases)
