"""One query with what counts as its answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Example:
    """`answer_ids` are the nodes to retrieve: the answers, or a QA example's supporting ids."""

    id: str
    query: str
    answer_ids: tuple[str, ...] = ()
    answer: str | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)

    @property
    def text(self) -> str:
        """All that an actor may see: the query, then any further inputs."""
        return "\n".join([self.query, *filter(None, self.inputs.values())])
