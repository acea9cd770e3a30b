"""The models of one job, by role, with the budget and the reply cache that they share."""

import json
import logging
import threading
from collections.abc import Mapping
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, cast

from avatar_engine.core.errors import InputError
from avatar_engine.core.policy import Adapter
from avatar_engine.models import keys
from avatar_engine.models.budget import Budget
from avatar_engine.models.chat import Backend
from avatar_engine.models.embedding import Embedder
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.jsonl import ReplyCache
from avatar_engine.models.local.reranker import Reranker
from avatar_engine.models.model import Model

if TYPE_CHECKING:
    from avatar_engine.models.local.backend import LocalBackend

log = logging.getLogger(__name__)


class ModelRegistry:
    """A job's models by role, each loaded when first asked for. `adapters` is the run's folder."""

    def __init__(
        self,
        endpoints: Mapping[str, Endpoint],
        budget: Budget | None = None,
        concurrency: int | None = None,
    ) -> None:
        self.endpoints, self.concurrency = endpoints, concurrency or 8
        self.budget, self.reply_cache = budget or Budget(), ReplyCache()
        self.adapters = Path("adapters")
        self.timed: set[str] = set()  # the roles whose time counts, which a replay would falsify
        self._models: dict[str, Model] = {}
        self._backends: dict[str, Backend] = {}
        self._rerankers: dict[str, Reranker] = {}
        self._lock = threading.Lock()
        keys.note_environment()

    def __contains__(self, role: str) -> bool:
        return role in self.endpoints

    def __getitem__(self, role: str) -> Model:
        if role not in self:
            raise InputError("this needs a language model. Give one with --model.")
        with self._lock:
            if role not in self._models:
                self._models[role] = self.variant(role)
            return self._models[role]

    def get(self, role: str) -> Model | None:
        return self[role] if role in self.endpoints else None

    def variant(self, role: str, *, cached: bool = True, **changes: object) -> Model:
        """The role's model with other settings of its endpoint."""
        endpoint = self.endpoints[role].model_copy(update=changes)
        reply_cache = self.reply_cache if cached and role not in self.timed else ReplyCache()
        return Model(role, endpoint, self._backend(endpoint), self.budget, reply_cache)

    def actor(self, adapter: Adapter | None) -> Model:
        """The actor's model with a policy's adapter, if that was trained for this model."""
        if adapter is None or "actor" not in self:
            return self["actor"]
        with self._lock:  # the adapted one is opened first: vLLM must know of it when it starts
            if adapter.id not in self._models:
                self._models[adapter.id] = self._adapted(adapter) or self.variant("actor")
            return self._models[adapter.id]

    def _adapted(self, adapter: Adapter) -> Model | None:
        endpoint = self.endpoints["actor"]
        if Path(endpoint.name) == (merged := self.adapters.with_name("merged").absolute()):
            return None
        if endpoint.kind == "dspy" or not (endpoint.name == adapter.base or endpoint.adapter_path):
            warning = "%s is used as it is. The run's adapter is for hf:%s, and is not put on it."
            if not (endpoint.remote and merged.is_dir()):  # a server was given the merged weights
                log.warning(warning, endpoint.model, adapter.base)
            return None
        return self.variant("actor", adapter=str(self.adapters / adapter.id))

    def within(self, host: "ModelRegistry") -> "ModelRegistry":
        """The same models, on another job's budget and reply cache."""
        unpriced = [e.model for e in self.endpoints.values() if e.remote and e.input_price is None]
        if unpriced and host.budget.limits.cost < inf:
            raise InputError(
                f"--max-cost needs the price of {unpriced[0]}, which a tool's actor uses. Give "
                "load_actor a config with input_price and output_price."
            )
        guest = ModelRegistry(self.endpoints, host.budget, self.concurrency)
        guest.reply_cache, guest.adapters, guest._backends = (
            host.reply_cache,
            self.adapters,
            self._backends,
        )
        return guest

    def embedder(self) -> Embedder:
        from avatar_engine.models.server import ServerEmbedder

        return ServerEmbedder(self.endpoints["embedding"], self.budget)

    def reranker(self, name: str) -> Reranker:
        with self._lock:
            if name not in self._rerankers:
                self._rerankers[name] = Reranker(name, self.budget, self.reply_cache)
            return self._rerankers[name]

    def close(self) -> None:
        self.budget.close()
        for backend in self._backends.values():
            if close := getattr(backend, "close", None):
                close()

    def _backend(self, endpoint: Endpoint) -> Backend:
        """Roles that name the same model in this process share its weights."""
        if endpoint.remote:
            return self._opened(endpoint.model_dump_json(), endpoint)
        loading = [endpoint.model, endpoint.device, endpoint.dtype, endpoint.window]
        key = json.dumps([*loading, endpoint.engine_arguments()], sort_keys=True)
        local = cast("LocalBackend", self._opened(key, endpoint))
        return local.with_variables(endpoint.template_variables())

    def _opened(self, key: str, endpoint: Endpoint) -> Backend:
        if key not in self._backends:
            self._backends[key] = _open(endpoint)
        return self._backends[key]


def _open(endpoint: Endpoint) -> Backend:
    match endpoint.kind:
        case "openai":
            from avatar_engine.models.server import ServerChat

            return ServerChat(endpoint)
        case "dspy":
            from avatar_engine.models.dspy_lm import DspyChat

            return DspyChat(endpoint)
        case "vllm":
            from avatar_engine.models.local.vllm import Vllm

            return Vllm(endpoint)
    from avatar_engine.models.local.hf import Transformers

    return Transformers(endpoint)
