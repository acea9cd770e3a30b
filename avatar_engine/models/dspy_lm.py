"""`dspy:` models: any provider that `dspy.LM` reaches. Its own cache and retries are off."""

import json
import logging
import os
from collections.abc import Mapping
from typing import Any

from avatar_engine.core.data import encodable
from avatar_engine.core.errors import AvatarError, InputError, missing_extra
from avatar_engine.core.images import is_inline, split_inline
from avatar_engine.models import completions, keys, server_errors
from avatar_engine.models.chat import (
    AdaptedError,
    BadReplyError,
    Content,
    ContextError,
    ModelError,
    OptionError,
    RefusedError,
    Reply,
    Request,
    TransientError,
)
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.server_errors import Meaning, ServerError

log = logging.getLogger(__name__)


def import_dspy(user: str) -> Any:
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or importing downloads it
    try:
        import dspy
    except ImportError as error:
        raise missing_extra(user, "dspy", error) from None
    return dspy


class DspyChat:
    """A chat model behind `dspy.LM`, which is given the endpoint's `extra`."""

    window = None

    def __init__(self, endpoint: Endpoint) -> None:
        dspy = import_dspy(str(endpoint.model))
        from dspy import lm15
        from dspy.clients.requests import build_request
        from dspy.utils import exceptions

        self._endpoint, self._lm15, self._errors = endpoint, lm15, exceptions
        self._build, self._sends_temperature = build_request, True
        connection = {"api_base": endpoint.base_url, "api_key": endpoint.key()}
        options: dict[str, Any] = {name: value for name, value in connection.items() if value}
        options |= {"model_type": "chat", "timeout": endpoint.timeout, **endpoint.extra}
        try:
            self._lm = dspy.LM(endpoint.name, **options | {"cache": False, "num_retries": 0})
        except (ValueError, exceptions.LMError) as error:
            raise InputError(f"{endpoint.model}: {keys.scrub(str(error))}") from None

    def send(self, request: Request, seconds: float) -> Reply:
        name = str(self._endpoint.model)
        timeout = {"timeout": seconds} if seconds < self._endpoint.timeout else {}
        with_temperature = self._sends_temperature
        try:
            response = self._lm(self._dspy_request(request, with_temperature), **timeout)
        except ImportError as error:
            raise InputError(f"{name}: {str(error).splitlines()[0]}") from None
        except self._errors.LMError as error:
            failed = self._failure(error, request)
            refused = failed.options if isinstance(failed, OptionError) else ()
            if with_temperature and "temperature" in refused:
                log.warning("%s refuses temperature, so it is left out.", name)
                self._sends_temperature, failed = False, AdaptedError(str(failed))
            raise failed from None
        return self._reply(response, request)

    def _reply(self, response: Any, request: Request) -> Reply:
        """A chat completion is read as it came: DSPy passes over finish reasons new to it."""
        name, body = str(self._endpoint.model), response.provider_data or {}
        if "choices" in body:
            try:
                return completions.read_completion(name, body, request)
            except completions.UNKNOWN_FORM:
                problem = f"{name} sent a reply of an unknown form"
                raise TransientError(problem, billed=True) from None
        reply = Reply(
            response.text or "",
            prompt_tokens=response.usage.input_tokens,
            output_tokens=response.usage.output_tokens,
            cached_tokens=response.usage.cache_read_tokens or 0,
            cache_write_tokens=response.usage.cache_write_tokens or 0,
        )
        return completions.finished(name, reply, response.finish_reason)

    def _dspy_request(self, request: Request, with_temperature: bool) -> Any:
        """A request is sent with its own options alone, so the model's are copied into it."""
        temperature = request.temperature if with_temperature else None
        options = {"max_tokens": request.max_tokens, "temperature": temperature}
        messages = [(m["role"], self._content(m["content"])) for m in request.messages]
        return self._lm15.Request(
            model=self._lm.model,
            system="\n\n".join(text for role, text in messages if role == "system") or None,
            messages=tuple(
                getattr(self._lm15.Message, role)(text)
                for role, text in messages
                if role != "system"
            ),
            config=self._build(self._lm, "-", options).config,
        )

    def _content(self, content: Content) -> Any:
        return encodable(content) if isinstance(content, str) else [*map(self._part, content)]

    def _part(self, part: Mapping[str, Any]) -> Any:
        if part["type"] != "image_url":
            return self._lm15.TextPart(encodable(part["text"]))
        if not is_inline(url := part["image_url"]["url"]):
            return self._lm15.ImagePart(url=url)
        return self._lm15.ImagePart(split_inline(url)[0], url.partition(",")[2])

    def _failure(self, error: Any, request: Request) -> AvatarError:
        errors, name = self._errors, str(self._endpoint.model)
        problem = f"{name}: {keys.scrub(str(error))}"
        if isinstance(error, errors.LMTimeoutError | errors.LMTransportError):
            return TransientError(problem, billed=isinstance(error, errors.LMTimeoutError))
        if not isinstance(error, errors.LMProviderError):
            return ModelError(problem)
        if not error.status and isinstance(error, errors.LMInvalidRequestError):
            # Gemini's own API: DSPy raises for the finish reason, and gives that as the code.
            meaning = server_errors.finish_meaning(error.provider_code)
            if meaning is Meaning.MALFORMED_CALL:
                call = server_errors.rejected_call(error.message)
                return BadReplyError(problem, Reply("", (call,)))
            if meaning is Meaning.FILTERED or error.provider_code == "promptFeedback":
                return RefusedError(problem, billed=True)
        message = error.message or "no reason given"
        body = json.dumps({"message": message, "code": error.provider_code})
        read = ServerError.read(error.status or 200, body, error.retry_after)
        variable = self._endpoint.api_key_env or "its usual variable"
        failed = server_errors.failure(name, read, request, variable)
        if isinstance(failed, BadReplyError):
            return failed
        # DSPy has seen the whole body, and so can know what its message alone does not say.
        if isinstance(error, errors.ContextWindowExceededError):
            return ContextError(problem, read.window)
        if isinstance(error, errors.LMBillingError | errors.LMUnsupportedModelError):
            return failed if isinstance(failed, ModelError) else ModelError(problem)
        return failed
