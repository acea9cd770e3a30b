"""`vllm:` models: vLLM's offline engine in this process. It needs a GPU."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from avatar_engine.core.errors import missing_extra
from avatar_engine.models import adapters
from avatar_engine.models.chat import Lora, ModelError
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.local.backend import (
    ENTROPY_PLACES,
    ENTROPY_TOKENS,
    Generation,
    Job,
    LocalBackend,
    entropy,
)
from avatar_engine.models.local.template import Template

_WHAT_FITS = -1
_SAMPLING = (
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_LAUNCHERS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


@contextmanager
def _on_its_own() -> Iterator[None]:
    """Under `accelerate launch`, its engine must not take the trainers' group for its own."""
    hidden = {name: os.environ.pop(name) for name in [*os.environ] if name.startswith(_LAUNCHERS)}
    try:
        yield
    finally:
        os.environ.update(hidden)


class Vllm(LocalBackend):
    """A vLLM engine. `extra` goes to `vllm.LLM`, but for what belongs to its `SamplingParams`."""

    def __init__(self, endpoint: Endpoint) -> None:
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
        try:
            from vllm import LLM, SamplingParams
            from vllm.lora.request import LoRARequest
            from vllm.sampling_params import StructuredOutputsParams
        except ImportError as error:
            raise missing_extra(str(endpoint.model), "vllm", error) from None
        self._sampling, self._structured = SamplingParams, StructuredOutputsParams
        self._lora, self._requests = LoRARequest, dict[str, Any]()
        options: dict[str, Any] = {"max_model_len": endpoint.window or _WHAT_FITS}
        variables, extra = endpoint.template_variables(), endpoint.engine_arguments()
        self._own_sampling = {name: extra.pop(name) for name in _SAMPLING if name in extra}
        if endpoint.dtype:
            options["dtype"] = endpoint.dtype
        if endpoint.adapter:
            options |= adapters.vllm_options(adapters.rank(endpoint.adapter))
        try:
            with _on_its_own():
                self._llm = LLM(model=endpoint.name, **options | extra)
        except Exception as error:  # noqa: BLE001 - its errors have no narrower base
            raise ModelError(f"vLLM cannot start {endpoint.name}: {error}") from None
        tokenizer = self._llm.get_tokenizer()
        self._vocabulary = len(tokenizer)
        window = self._llm.llm_engine.model_config.max_model_len
        template = Template(tokenizer, variables)
        super().__init__(str(endpoint.model), template, window, separate=False)

    def write(
        self, jobs: Sequence[Job], adapter: Lora | None, deadline: float
    ) -> Sequence[Generation | None]:
        """Its logprobs come before the temperature and the choices, so they give only entropy."""
        lora = self._request(adapter) if adapter else None
        outputs = self._outputs([job.prompt for job in jobs], [*map(self._parameters, jobs)], lora)
        generations = []
        for job, output in zip(jobs, outputs, strict=True):
            [best] = output.outputs
            chosen = best.text in job.request.choices  # it may have spelled it in other tokens
            tokens = self.template.reply(best.text) if chosen else best.token_ids
            places = (best.logprobs or [])[:ENTROPY_PLACES]
            spread = entropy((x.logprob for at in places for x in at.values()), self._vocabulary)
            cut = best.finish_reason == "length" and not chosen
            generations.append(Generation(tokens, cut, entropy=spread if places else None))
        return generations

    def close(self) -> None:
        """Its engine is a process, which would keep the GPU's memory from the next one."""
        self._llm.llm_engine.engine_core.shutdown()

    def _outputs(self, prompts: Sequence[Sequence[int]], sampling: list[Any], lora: Any) -> Any:
        given = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
        try:
            return list(self._llm.generate(given, sampling, lora_request=lora, use_tqdm=False))
        except Exception as error:  # noqa: BLE001 - its errors have no narrower base
            raise ModelError(f"vLLM failed on {self.name}: {error}") from None

    def _parameters(self, job: Job) -> Any:
        request = job.request
        choices = self._structured(choice=list(request.choices)) if request.choices else None
        longest = max((len(choice.encode()) + 1 for choice in request.choices), default=job.cap)
        return self._sampling(
            max_tokens=min(longest, (self.window or 0) - len(job.prompt)),
            temperature=request.temperature,
            seed=None if request.sample is None else request.sample + (len(job.prompt) << 32),
            logprobs=ENTROPY_TOKENS if request.temperature else None,
            structured_outputs=choices,
            stop_token_ids=[self.template.end],
            **self._own_sampling,
        )

    def _request(self, adapter: Lora) -> Any:
        """vLLM knows an adapter by its name and id alone, so each content gets its own."""
        key = f"{adapter.version}-{adapter.folder}"
        if key not in self._requests:
            request = self._lora(
                lora_name=adapter.version,
                lora_int_id=1 + int(adapter.version[:7], 16),
                lora_path=adapter.folder,
            )
            if self._probe(request) == self._probe(None):
                raise adapters.no_effect(adapter, self.name)
            self._requests[key] = request
        return self._requests[key]

    def _probe(self, request: Any) -> list[float]:
        sampling = self._sampling(max_tokens=1, temperature=0, logprobs=ENTROPY_TOKENS)
        [output] = self._outputs([self.template.reply(adapters.PROBE)], [sampling], request)
        return sorted(x.logprob for x in output.outputs[0].logprobs[0].values())
