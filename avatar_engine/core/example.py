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

    def __post_init__(self) -> None:
        ids = [self.answer_ids] if isinstance(self.answer_ids, str | int) else self.answer_ids
        object.__setattr__(self, "id", str(self.id))
        object.__setattr__(self, "answer_ids", tuple(dict.fromkeys(map(str, ids))))

    @property
    def text(self) -> str:
        """All that an actor may see: the query, then any further inputs."""
        return "\n".join([self.query, *filter(None, self.inputs.values())])
