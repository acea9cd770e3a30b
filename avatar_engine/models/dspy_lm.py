"""`dspy:` models: any provider that `dspy.LM` reaches. Its own cache and retries are off."""

import os
from typing import Any

from avatar_engine.core.errors import AvatarError, InputError, missing_extra
from avatar_engine.models import keys
from avatar_engine.models.chat import ContextError, ModelError, Reply, Request, TransientError
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.http import failure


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
        from dspy.utils import exceptions

        self._endpoint, self._forms, self._errors = endpoint, lm15, exceptions
        client = {"api_base": endpoint.base_url, "api_key": endpoint.key()}
        options: dict[str, Any] = {name: value for name, value in client.items() if value}
        options |= {"model_type": "chat", "timeout": endpoint.timeout, **endpoint.extra}
        try:
            self._lm = dspy.LM(endpoint.name, **options | {"cache": False, "num_retries": 0})
        except (ValueError, exceptions.LMError) as error:
            raise InputError(f"{endpoint.model}: {keys.scrub(str(error))}") from None

    def send(self, request: Request, seconds: float) -> Reply:
        forms, messages = self._forms, request.messages
        asked = forms.Request(
            model=self._lm.model,
            system="\n\n".join(m["content"] for m in messages if m["role"] == "system") or None,
            messages=tuple(
                getattr(forms.Message, m["role"])(m["content"])
                for m in messages
                if m["role"] != "system"
            ),
            config=forms.Config(max_tokens=request.max_tokens, temperature=request.temperature),
        )
        hurry = {"timeout": seconds} if seconds < self._endpoint.timeout else {}
        try:
            response = self._lm(asked, **hurry)
        except self._errors.LMError as error:
            raise self._failure(error) from None
        return Reply(
            response.text or "",
            cut=response.finish_reason == "length",
            prompt_tokens=response.usage.input_tokens,
            output_tokens=response.usage.output_tokens,
        )

    def _failure(self, error: Any) -> AvatarError:
        errors, name = self._errors, str(self._endpoint.model)
        said = f"{name}: {keys.scrub(str(error))}"
        if isinstance(error, errors.ContextWindowExceededError):
            return ContextError(said)
        if isinstance(error, errors.LMTimeoutError | errors.LMTransportError):
            return TransientError(said, billed=isinstance(error, errors.LMTimeoutError))
        if isinstance(error, errors.LMBillingError) or not error.status:
            return ModelError(said)
        return failure(name, error.status, str(error), error.retry_after)
