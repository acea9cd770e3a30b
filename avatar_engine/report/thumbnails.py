"""Small copies of the images in a report's trajectories, each once."""

from collections.abc import Iterable
from contextlib import suppress

from avatar_engine.core import images
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.retrieval.knowledge.nodes import Nodes

_MOST, _MOST_EACH = 1500, 3


class Thumbnails:
    """An image that is gone, or is only an address, is left out. `problem` names the first."""

    def __init__(self, nodes: Nodes | None) -> None:
        self._nodes, self._numbers = nodes, dict[str, int]()
        self.urls, self.problem = list[str](), ""

    def of(self, example: Example, trajectory: Trajectory) -> dict[str, list[int]]:
        """By what they show, as places in `urls`."""
        sent = (image.url for message in trajectory.messages for image in message.images)
        seen = [url for url in sent if images.is_inline(url) and url != example.image]
        found = {
            "queryImages": self._numbered([example.image] if example.image else []),
            "seenImages": self._numbered(seen),
            "answerImages": self._numbered(self._of_nodes(trajectory.ids[:1])),
            "rightImages": self._numbered(self._of_nodes(example.answer_ids[:_MOST_EACH])),
        }
        return {name: numbers for name, numbers in found.items() if numbers}

    def _of_nodes(self, ids: Iterable[str]) -> list[str]:
        nodes, sources = self._nodes, []
        for node in ids:
            if nodes and node in nodes and nodes.image_keys[position := nodes.position(node)]:
                try:
                    sources.append(nodes.unchanged_image(position))
                except InputError as error:
                    self.problem = self.problem or str(error)
        return sources

    def _numbered(self, sources: list[str]) -> list[int]:
        for source in sources[:_MOST_EACH]:
            if source not in self._numbers and len(self.urls) < _MOST:
                with suppress(InputError):
                    self.urls.append(images.thumbnail(source))
                    self._numbers[source] = len(self.urls) - 1
        return [self._numbers[each] for each in sources[:_MOST_EACH] if each in self._numbers]
