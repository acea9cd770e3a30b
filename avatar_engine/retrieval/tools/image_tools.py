"""AvaTaR's tools for images. Models read their docstrings and signatures.

They name an image by its node's id, a patch of it as "ID#PATCH", and the image that came with the
query as "query".
"""

from collections.abc import Sequence
from contextvars import ContextVar

import numpy as np

from avatar_engine.core import images
from avatar_engine.core.data import Array
from avatar_engine.core.errors import InputError
from avatar_engine.core.images import Box
from avatar_engine.core.metrics import top
from avatar_engine.models.chat import ContextError, RefusedError, Request
from avatar_engine.models.parsing import first_object
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.tools.kb_tools import Browser
from avatar_engine.tools.tool import Result

QUERY = "query"
query_image = ContextVar[str | None]("query_image", default=None)
"""That of the episode whose tool is running."""

SHOWING = ("search_images", "get_images", "get_image_patch_by_phrase_id")
"""Their results are for an agent to look at, and of no use to code."""
LOCAL = (
    "get_bag_of_phrases",
    "get_patch_id_to_phrase_dict",
    "get_clip_text_embedding",
    "get_clip_image_embedding",
    "compute_query_image_similarity",
)
ASKING = ("vqa_by_llm", "extract_visual_attributes_by_llm")
NAMES = (*SHOWING, *LOCAL, *ASKING)
WITHOUT_NODES = ("get_images", "get_image_patch_by_phrase_id", *ASKING)

_MAX_SHOWN, _MAX_EMBEDDED, _MAX_FOUND = 4, 50, 20
_PARTS: dict[str, Box] = {
    "left": (0, 0, 0.5, 1),
    "right": (0.5, 0, 1, 1),
    "top": (0, 0, 1, 0.5),
    "bottom": (0, 0.5, 1, 1),
    "centre": (0.25, 0.25, 0.75, 0.75),
}


class ImageTools:
    def __init__(self, kb: KnowledgeBase | None, models: ModelRegistry) -> None:
        self._given_kb, self._models = kb, models

    def search_images(self, text: str = "", like: str = "", k: int = 5) -> Result:
        """Find the k entries whose images best show a text, or look most like another image: an
        entry's id, or "query" for the image that came with the query."""
        if not (text or like):
            raise InputError("give a text, or an image to look like.")
        asked = [
            *self._text_vectors([text] if text else []),
            *self._vectors([like] if like else []),
        ]
        scores = self._kb.image_vectors.of_nodes().matrix @ np.transpose(asked)
        standard = (scores - scores.mean(axis=0)) / np.maximum(scores.std(axis=0), 1e-9)
        best = top(standard.sum(axis=1), max(1, min(k, _MAX_FOUND)))
        nodes = self._kb.nodes
        return Browser(self._kb).listing([nodes.ids[n] for n in nodes.with_images[best].tolist()])

    def get_images(self, nodes: list[str]) -> Result:
        """Look at the images of up to 4 entries, given by id."""
        names = _listed(nodes, _MAX_SHOWN)
        shown = tuple(images.for_model(*self._found(name)) for name in names)
        return Result(f"The images of {', '.join(names)}, in that order.", images=shown)

    def get_image_patch_by_phrase_id(self, node: str, patch: str) -> Result:
        """Look at a part of an entry's image, or of the image "query": a patch's id, or left,
        right, top, bottom or centre."""
        return self.get_images([f"{node}#{patch}"])

    def get_bag_of_phrases(self, nodes: list[str]) -> list[list[str]]:
        """For each node, the phrases that describe the things in its image."""
        each = (self._kb.nodes[self._kb.nodes.position(n)] for n in _listed(nodes, _MAX_EMBEDDED))
        return [[phrase for region in node.regions for phrase in region.phrases] for node in each]

    def get_patch_id_to_phrase_dict(self, nodes: list[str]) -> list[dict[str, list[str]]]:
        """For each node, the ids of its image's patches, with the phrases that describe each."""
        each = (self._kb.nodes[self._kb.nodes.position(n)] for n in _listed(nodes, _MAX_EMBEDDED))
        return [{r.id: list(r.phrases) for r in node.regions if r.box} for node in each]

    def get_clip_text_embedding(self, texts: list[str]) -> list[list[float]]:
        """A unit vector per text, to compare with those of images by a dot product."""
        return _rounded(self._text_vectors(_listed(texts, _MAX_EMBEDDED)))

    def get_clip_image_embedding(self, nodes: list[str]) -> list[list[float]]:
        """A unit vector for each node's image, or for a patch of it, given as "ID#PATCH"."""
        return _rounded(self._vectors(_listed(nodes, _MAX_EMBEDDED)))

    def compute_query_image_similarity(self, query: str, nodes: list[str]) -> list[float]:
        """How well each node's image, or a patch given as "ID#PATCH", shows a text."""
        [asked] = self._text_vectors([query])
        return [round(float(v @ asked), 4) for v in self._vectors(_listed(nodes, _MAX_EMBEDDED))]

    def vqa_by_llm(self, question: str, nodes: list[str]) -> str:
        """The answer to a question about the images of up to 4 nodes, from a model that sees."""
        return self._ask(question, nodes)

    def extract_visual_attributes_by_llm(self, attributes: list[str], node: str) -> dict[str, str]:
        """What a node's image shows for each attribute, such as "colour", or "NA"."""
        names = _listed(attributes, _MAX_EMBEDDED)
        prompt = (
            f"Reply with one JSON object whose keys are: {', '.join(names)}. "
            'Each value says briefly what the image shows for that key, or is "NA".'
        )
        found = first_object(self._ask(prompt, [node])) or {}
        return {name: str(found.get(name) or "NA") for name in names}

    @property
    def _kb(self) -> KnowledgeBase:
        if self._given_kb is None:
            raise InputError(f'the only image here is "{QUERY}".')
        return self._given_kb

    def _ask(self, prompt: str, names: Sequence[str]) -> str:
        request = Request.of(prompt, self.get_images(list(_listed(names, _MAX_SHOWN))).images)
        try:
            return self._models["actor"](request).text
        except (ContextError, RefusedError) as error:
            raise InputError(f"{str(error).rstrip('.')}.") from None

    def _found(self, name: str) -> tuple[str, Box | None]:
        """An image's source, and the part of it that is meant."""
        nodes = self._given_kb.nodes if self._given_kb else ()
        whole, _, patch = (
            (name, "", "") if name in nodes or "#" not in name else name.rpartition("#")
        )
        if whole == QUERY and whole not in nodes:
            source, boxes = query_image.get(), _PARTS
        else:
            position = self._kb.nodes.position(whole)
            node = self._kb.nodes[position]
            source = node.image and self._kb.nodes.unchanged_image(position)
            boxes = {region.id: region.box for region in node.regions if region.box} | _PARTS
        if not source:
            raise InputError(f"{whole!r} has no image.")
        if patch and patch not in boxes:
            raise InputError(f"{whole!r} has no patch {patch!r}. It has: {', '.join(boxes)}.")
        return source, boxes.get(patch)

    def _text_vectors(self, texts: Sequence[str]) -> list[Array]:
        return list(self._kb.image_vectors.texts.of_texts(texts)) if texts else []

    def _vectors(self, names: Sequence[str]) -> list[Array]:
        return [*map(self._vector, names)]

    def _vector(self, name: str) -> Array:
        nodes, vectors = self._kb.nodes, self._kb.image_vectors
        if name in nodes and nodes.image_keys[position := nodes.position(name)]:
            return vectors.of_nodes().of(np.array([position]))[0]
        source, box = self._found(name)
        return vectors.of_images([images.for_model(source, box) if box else source])[0]


def _listed(items: Sequence[str], most: int) -> list[str]:
    listed = [items] if isinstance(items, str) else [*map(str, items)]
    if not 0 < len(listed) <= most:
        raise InputError(f"give a list of 1 to {most} items.")
    return listed


def _rounded(vectors: Sequence[Array]) -> list[list[float]]:
    return np.array(vectors, float).round(4).tolist()
