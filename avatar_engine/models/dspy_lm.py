"""`dspy:` models: any provider that `dspy.LM` reaches. Its own cache and retries are off."""

import logging
import os
from typing import Any

from avatar_engine.core.data import encodable
from avatar_engine.core.errors import AvatarError, InputError, missing_extra
from avatar_engine.models import keys
from avatar_engine.models.chat import (
    AdaptedError,
    ContextError,
    ModelError,
    RefusedError,
    Reply,
    Request,
    TransientError,
)
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.http import failure

log = logging.getLogger(__name__)


def import_dspy(user: str) -> Any:
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or importing downloads it
    try:
        import dspy
    except ImportError as error:
        raise missing_extra(user, "dspy", error) from None
    return dspy


class DspyChat:
    """`extra` goes to `dspy.LM`."""

    window = None

    def __init__(self, endpoint: Endpoint) -> None:
        dspy = import_dspy(str(endpoint.model))
        from dspy import lm15
        from dspy.clients.requests import build_request
        from dspy.utils import exceptions

        self._endpoint, self._forms, self._errors = endpoint, lm15, exceptions
        self._build, self._sends_temperature = build_request, True
        client = {"api_base": endpoint.base_url, "api_key": endpoint.key()}
        options: dict[str, Any] = {name: value for name, value in client.items() if value}
        options |= {"model_type": "chat", "timeout": endpoint.timeout, **endpoint.extra}
        try:
            self._lm = dspy.LM(endpoint.name, **options | {"cache": False, "num_retries": 0})
        except (ValueError, exceptions.LMError) as error:
            raise InputError(f"{endpoint.model}: {keys.scrub(str(error))}") from None

    def send(self, request: Request, seconds: float) -> Reply:
        name = self._endpoint.model
        hurry = {"timeout": seconds} if seconds < self._endpoint.timeout else {}
        heated = self._sends_temperature
        try:
            response = self._lm(self._asked(request, heated), **hurry)
        except ImportError as error:
            raise InputError(f"{name}: {str(error).splitlines()[0]}") from None
        except self._errors.LMError as error:
            failed = self._failure(error)
            if heated and isinstance(failed, RefusedError) and "temperature" in str(error):
                log.warning("%s refuses temperature, so it is left out.", name)
                self._sends_temperature, failed = False, AdaptedError(str(failed))
            raise failed from None
        if response.finish_reason == "content_filter":
            raise RefusedError(f"{name} ended its reply with content_filter", billed=True)
        return Reply(
            response.text or "",
            cut=response.finish_reason == "length",
            prompt_tokens=response.usage.input_tokens,
            output_tokens=response.usage.output_tokens,
        )

    def _asked(self, request: Request, heated: bool) -> Any:
        """A request is sent with its own options alone, so the model's are copied into it."""
        temperature = request.temperature if heated else None
        options = {"max_tokens": request.max_tokens, "temperature": temperature}
        said = [(m["role"], encodable(m["content"])) for m in request.messages]
        return self._forms.Request(
            model=self._lm.model,
            system="\n\n".join(text for role, text in said if role == "system") or None,
            messages=tuple(
                getattr(self._forms.Message, role)(text) for role, text in said if role != "system"
            ),
            config=self._build(self._lm, "-", options).config,
        )

    def _failure(self, error: Any) -> AvatarError:
        errors, name = self._errors, str(self._endpoint.model)
        said = f"{name}: {keys.scrub(str(error))}"
        if isinstance(error, errors.ContextWindowExceededError):
            return ContextError(said)
        if isinstance(error, errors.LMTimeoutError | errors.LMTransportError):
            return TransientError(said, billed=isinstance(error, errors.LMTimeoutError))
        garbled = type(error) in (errors.LMProviderError, errors.LMServerError)
        if garbled and error.status in (None, 200):
            return TransientError(said, billed=True)
        if isinstance(error, errors.LMBillingError) or not error.status:
            return ModelError(said)
        return failure(name, error.status, str(error), error.retry_after)
