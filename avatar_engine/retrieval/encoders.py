"""One knowledge base under any embedding model, each loaded when it is first needed."""

import copy
import logging
import threading
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from avatar_engine.core.errors import AvatarError, InputError
from avatar_engine.models import checksums
from avatar_engine.models.embedding import (
    DEFAULT_MODEL,
    Embedder,
    ModelUnavailableError,
    OnnxEmbedder,
)
from avatar_engine.models.image_encoder import DEFAULT_IMAGE_MODEL, ImageEncoder
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.cluster import Cluster
from avatar_engine.retrieval.knowledge.image_vectors import ImageVectors

log = logging.getLogger(__name__)

NO_MODEL = "none"
TUNED = "tuned:"
"""Starts the name of an encoder that a run fine-tuned. The rest names its folder there."""


def encoder_name(given: str) -> str:
    """A folder is known by its whole path, so that it is found from anywhere."""
    return str(folder.resolve()) if (folder := Path(given).expanduser()).is_dir() else given


class Encoders:
    """`choice` is the user's embedding model, if any. `ray` is the address of a Ray cluster.

    `tuned` is the folder of the run's fine-tuned encoders. `earlier` is the knowledge base that
    this one was changed from, whose vectors are used again.
    """

    tuned = Path()

    def __init__(
        self,
        kb: KnowledgeBase,
        models: ModelRegistry,
        choice: str | None,
        ray: str | None = None,
        image_model: str | None = None,
        earlier: KnowledgeBase | None = None,
    ) -> None:
        self.nodes, self._plain, self._models = kb.nodes, kb, models
        self._choice, self._ray, self._earlier = choice, ray, earlier
        self.image_model = encoder_name(image_model or DEFAULT_IMAGE_MODEL)
        self.image_encoder: ImageEncoder | None = None
        """It is opened when something first needs it."""
        old = (
            ImageVectors(earlier.nodes, earlier.edge_list, self._image_encoder) if earlier else None
        )
        self._image_vectors = ImageVectors(kb.nodes, kb.edge_list, self._image_encoder, old)
        self._kbs: dict[str | None, KnowledgeBase] = {}
        self._lock = threading.Lock()

    @cached_property
    def default(self) -> str | None:
        """The name of the run's embedding model, or None if it goes without vectors."""
        if self._choice is not None and self._choice.lower() == NO_MODEL:
            return None
        if not self.nodes.has_text:
            return None
        if "embedding" in self._models:
            return self._models.endpoints["embedding"].model
        if self._choice is None and self.nodes.is_large and not self._plain.has_ready_vectors:
            log.warning(
                "Going on without vectors: %s nodes can take hours to embed. To do so, give %s.",
                *(f"{len(self.nodes):,}", f"--embedding-model {DEFAULT_MODEL}"),
            )
            return None
        return encoder_name(self._choice or DEFAULT_MODEL)

    def kb(self, encoder: str | None) -> KnowledgeBase:
        """With this model's vectors, or with none."""
        with self._lock:
            if encoder not in self._kbs:
                embedder = self._embedder(encoder) if encoder else None
                kb = self._plain.embedded_by(embedder, self._image_vectors)
                if kb.vectors and self._earlier:
                    kb.vectors.earlier = self._earlier.embedded_by(kb.vectors.embedder).vectors
                if self._ray:
                    kb = copy.copy(kb)
                    kb.cluster = Cluster(self._ray, kb)
                self._kbs[encoder] = kb
            return self._kbs[encoder]

    def load(self, others: Iterable[str] = ()) -> None:
        """The default model and these, so that a wrong name shows at once."""
        for name in (self.default, *map(encoder_name, others)):
            self.kb(name)
        if self.nodes.has_images:
            self._image_vectors.of_nodes()

    def loaded(self) -> KnowledgeBase:
        """With the default model's vectors if they are in use, which it takes no time to give."""
        return self._kbs.get(self.default) or self.kb(None)

    def _image_encoder(self) -> ImageEncoder:
        self.image_encoder = self.image_encoder or self._open_image_encoder()
        return self.image_encoder

    def _open_image_encoder(self) -> ImageEncoder:
        return ImageEncoder(self.image_model, paid=True)

    def _embedder(self, name: str) -> Embedder:
        if not name.startswith("openai:"):
            return self._local(name)
        endpoint = self._models.endpoints.get("embedding")
        if endpoint is None or endpoint.model != name:
            raise InputError(f"the policy needs the embedding model {name}. Name no other.")
        return self._models.embedder()

    def place_of(self, name: str) -> str:
        """Where a model is found from anywhere."""
        return (
            str(self.tuned / Path(name.removeprefix(TUNED)).name)
            if name.startswith(TUNED)
            else name
        )

    def _local(self, name: str) -> OnnxEmbedder:
        try:
            return OnnxEmbedder(self.place_of(name))
        except ModelUnavailableError as error:
            if self._choice is None and name == DEFAULT_MODEL:
                raise AvatarError(
                    f"{error}. Try again when it can be downloaded, name a folder that holds it "
                    f"with --embedding-model, or go without vectors with --embedding-model "
                    f"{NO_MODEL}."
                ) from None
            raise InputError(
                f"{error}. --embedding-model takes a Hugging Face model with ONNX weights, "
                "a folder that holds one, or openai:NAME. To go without vectors, give "
                f"--embedding-model {NO_MODEL}."
            ) from None


class SavedEncoders(Encoders):
    """For a saved policy, learned with the model `name`. A bundle has its `own` copy of that."""

    def __init__(
        self,
        kb: KnowledgeBase,
        models: ModelRegistry,
        name: str | None,
        own: Path,
        ray: str | None,
        image_model: str | None,
        earlier: KnowledgeBase | None = None,
    ) -> None:
        super().__init__(kb, models, name, ray, image_model, earlier)
        self.default, self._own, self.tuned = name, own, own.with_name("encoders")

    def _open_image_encoder(self) -> ImageEncoder:
        """A bundle needs no cache, so it keeps its queries' vectors in memory."""
        if not (own := self._own.with_name("image_model")).is_dir():
            return super()._open_image_encoder()
        _verify(own)
        return ImageEncoder(str(own), paid=False)

    def _local(self, name: str) -> OnnxEmbedder:
        if has_copy := name == self.default and self._own.is_dir():
            _verify(self._own)
        try:
            return OnnxEmbedder(str(self._own) if has_copy else self.place_of(name))
        except ModelUnavailableError as error:
            raise ModelUnavailableError(
                f"{error}. The policy of {self._own.parent} was learned with it. To do without, "
                f"optimize again with --embedding-model {NO_MODEL}."
            ) from None


def _verify(folder: Path) -> None:
    try:
        if checksums.is_sealed(folder):
            checksums.verify(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} is damaged ({error}). Copy or export it again.") from None
