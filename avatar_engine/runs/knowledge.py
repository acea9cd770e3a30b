"""Giving a knowledge base its embedding model, and its tools."""

import logging
from pathlib import Path

from avatar_engine.config import Settings
from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.core.policy import Policy
from avatar_engine.models import checksums
from avatar_engine.models.embedding import DEFAULT_MODEL, ModelUnavailableError, OnnxEmbedder
from avatar_engine.models.endpoint import url_from_environment
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.retrieval.components import PROGRAM, SHORTLIST
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.signals import needs_vectors
from avatar_engine.retrieval.tools.kb_tools import RetrievalTools

log = logging.getLogger(__name__)

NO_MODEL = "none"


def with_vectors(
    kb: KnowledgeBase, choice: str | None, models: ModelRegistry
) -> tuple[KnowledgeBase, str | None]:
    """The knowledge base with vector search, and the model's name, or None if there is none."""
    if choice is not None and choice.lower() == NO_MODEL:
        return kb.embedded_by(None), None
    if "embedding" in models:
        return kb.embedded_by(models.embedder()), models.endpoints["embedding"].model
    if choice is None and kb.nodes.is_large and not kb.has_ready_vectors:
        said = "Going on without vectors: %s nodes can take hours to embed. To do so, give %s."
        log.warning(said, f"{len(kb.nodes):,}", f"--embedding-model {DEFAULT_MODEL}")
        return kb.embedded_by(None), None
    name = choice or DEFAULT_MODEL
    if (folder := Path(name).expanduser()).is_dir():
        name = str(folder.resolve())
    try:
        return kb.embedded_by(OnnxEmbedder(name)), name
    except ModelUnavailableError as error:
        if choice is not None:
            raise InputError(
                f"{error}. --embedding-model takes a Hugging Face model with ONNX weights, "
                "a folder that holds one, or openai:NAME. To go without vectors, give "
                f"--embedding-model {NO_MODEL}."
            ) from None
        raise AvatarError(
            f"{error}. Try again when it can be downloaded, name a folder that holds it with "
            f"--embedding-model, or go without vectors with --embedding-model {NO_MODEL}."
        ) from None


def for_run(
    kb: KnowledgeBase, folder: RunFolder, models: ModelRegistry, policy: Policy
) -> KnowledgeBase:
    """Load the run's embedding model only if the policy uses it. A bundle has its own copy."""
    record = folder.record()
    signals = (*policy[PROGRAM], *policy[SHORTLIST])
    wanted = record.actor == "agent" or any(needs_vectors(signal.recipe) for signal in signals)
    if not (wanted and (name := record.embedding_model)):
        return kb.embedded_by(None)
    if not name.startswith("openai:"):
        return kb.embedded_by(_local_model(folder, name))
    if "embedding" not in models or models.endpoints["embedding"].model != name:
        raise InputError(f"the run {record.id} needs the embedding model {name}. Name no other.")
    return kb.embedded_by(models.embedder())


def _local_model(folder: RunFolder, name: str) -> OnnxEmbedder:
    own = folder.embedding
    if checksums.is_sealed(own):
        try:
            checksums.verify(own)
        except (OSError, ValueError) as error:
            raise InputError(f"{own} is damaged ({error}). Copy or export it again.") from None
    try:
        return OnnxEmbedder(str(own) if own.is_dir() else name)
    except ModelUnavailableError as error:
        raise ModelUnavailableError(
            f"{error}. The policy of {folder.path} was learned with it. To do without, optimize "
            f"again with --embedding-model {NO_MODEL}."
        ) from None


def retrieval_tools(kb: KnowledgeBase, embedding_model: str | None = None) -> RetrievalTools:
    """The tools that programs are made of, to call yourself: search, linking, paths and so on."""
    models = ModelRegistry(
        Settings(embedding_model=embedding_model).endpoints(url_from_environment())
    )
    return RetrievalTools(with_vectors(kb, embedding_model, models)[0])
