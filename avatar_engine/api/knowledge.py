"""Giving a knowledge base its embedding model, and its tools."""

import logging
from pathlib import Path

from avatar_engine.core.errors import InputError
from avatar_engine.knowledge.base import KnowledgeBase
from avatar_engine.models.embedding import DEFAULT_MODEL, ModelUnavailableError, OnnxEmbedder
from avatar_engine.tools.retrieval import RetrievalTools

log = logging.getLogger(__name__)

NO_MODEL = "none"


def with_vectors(kb: KnowledgeBase, choice: str | None) -> tuple[KnowledgeBase, str | None]:
    """The knowledge base with vector search, and the model's name, or None if there is none.

    The default model may be missing. A model that the user chose must load.
    """
    if choice is not None and choice.lower() == NO_MODEL:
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
                "a folder that holds one, or 'none'."
            ) from None
        log.warning("Going on without vectors: %s.", error)
        return kb.embedded_by(None), None


def retrieval_tools(kb: KnowledgeBase, embedding_model: str | None = None) -> RetrievalTools:
    """The tools that programs are made of, to call yourself: search, linking, paths and so on."""
    return RetrievalTools(with_vectors(kb, embedding_model)[0])
