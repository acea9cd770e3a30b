"""The language of programs: recipes, conditions and signals, as plain data.

A *node recipe* gives every node a value. A *route recipe* gives a value to each route: a chain of
relations followed from one entity that the query names. docs/programs.md has the arithmetic.
"""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from avatar_engine.core import text
from avatar_engine.core.data import Array, Data, digest

MAX_HOPS = 3
WHOLE = "*"
"""In place of a field's name: the name, the text and every other field together."""


class Hop(Data, frozen=True):
    """One step along a relation. `to` is the type reached, in graphs with several types."""

    relation: str
    inverse: bool = False
    to: str | None = None

    @property
    def name(self) -> str:
        """As tools take it."""
        return f"inverse {self.relation}" if self.inverse else self.relation


class Match(Data, frozen=True):
    """How well a node's field matches the query, or the `rest` of it once names are taken out."""

    tool: Literal["match"] = "match"
    method: Literal["bm25", "phrase", "tokens", "covered", "exact", "vector", "chunks"]
    field: str = WHOLE
    part: Literal["query", "rest"] = "query"


class Spread(Data, frozen=True):
    """Start from the best matches of `source` and follow `hops`."""

    tool: Literal["spread"] = "spread"
    source: Match
    hops: tuple[Hop, ...] = Field(min_length=1, max_length=MAX_HOPS)


class OfType(Data, frozen=True):
    """Nodes of a type; with none given, of the type whose name comes first in the query."""

    tool: Literal["type"] = "type"
    type: str | None = None


class Named(Data, frozen=True):
    """The entities that the query itself names."""

    tool: Literal["named"] = "named"


class Amount(Data, frozen=True):
    """Where a numeric field's value stands among all nodes."""

    tool: Literal["amount"] = "amount"
    field: str


class Prior(Data, frozen=True):
    """What tends to be an answer, whatever the node says. It can help for the wrong reason."""

    tool: Literal["prior"] = "prior"
    of: Literal["degree", "past_answers", "similar_words", "similar_meaning"]


class Code(Data, frozen=True):
    """Model-written Python that defines `score(query, candidates)`. It runs in the sandbox."""

    tool: Literal["code"] = "code"
    summary: str
    source: str


class Rerank(Data, frozen=True):
    """A cross-encoder's score."""

    tool: Literal["rerank"] = "rerank"
    model: str


class Path(Data, frozen=True):
    """Routes with exactly these hops, from an entity of type `start`."""

    tool: Literal["path"] = "path"
    start: str | None = None
    hops: tuple[Hop, ...] = Field(min_length=1, max_length=MAX_HOPS)


class Walk(Data, frozen=True):
    """Routes of this length along any relations; the other route signals steer them."""

    tool: Literal["walk"] = "walk"
    length: int = Field(ge=1, le=MAX_HOPS)


class Cue(Data, frozen=True):
    """A word that stands for a hop. Cues are matched to a route's hops in reading order."""

    tool: Literal["cue"] = "cue"
    word: str
    hop: Hop


class Via(Data, frozen=True):
    """Routes that take this hop first, last, or (counting each time) anywhere."""

    tool: Literal["via"] = "via"
    hop: Hop
    at: Literal["first", "last", "any"]


class Trait(Data, frozen=True):
    """A property of routes along any relations. A cue trait is for hops that go one way."""

    tool: Literal["trait"] = "trait"
    of: Literal[
        "size", "link", "inverse", "name_words",
        "name_cue", "ending_cue", "meaning_cue", "foreign_cue", "later_cue", "distant_cue",
    ]  # fmt: skip
    backwards: bool = False


Costly = Code | Rerank
"""These see only a shortlist."""
NodeRecipe = Match | Spread | OfType | Named | Amount | Prior | Code | Rerank
RouteRecipe = Path | Walk | Cue | Via | Trait
Recipe = NodeRecipe | RouteRecipe


class Condition(Data, frozen=True):
    """The query `says` a word or two, `opens` with a word early on, or `names` a type's entity."""

    test: Literal["says", "opens", "names"]
    value: str

    @property
    def fact(self) -> tuple[str, str]:
        """The form in which it is looked up among a query's facts."""
        return self.test, self.value if self.test == "names" else text.key(self.value)


class Signal(Data, frozen=True):
    recipe: Annotated[Recipe, Field(discriminator="tool")]
    when: Condition | None = None
    weight: float = 1.0

    @property
    def id(self) -> str:
        """Names the recipe and condition, whatever the weight and however words are inflected."""
        recipe, when = self.recipe, self.when.fact if self.when else ()
        if isinstance(recipe, Cue):
            recipe = Cue(word=text.key(recipe.word), hop=recipe.hop)
        return digest([recipe.model_dump_json(exclude_defaults=True), recipe.tool, *when])[:8]

    @property
    def always_explores(self) -> bool:
        """A walk with no condition. Its weight, of either sign, sets how much cues must earn."""
        return isinstance(self.recipe, Walk) and self.when is None

    def weighted(self, weight: float) -> "Signal":
        return self.model_copy(update={"weight": float(weight)})


Program = tuple[Signal, ...]


def weights(program: Program) -> Array:
    return np.array([signal.weight for signal in program], dtype=float)


def needs_vectors(recipe: Recipe) -> bool:
    match recipe:
        case Spread(source=source):
            return needs_vectors(source)
        case Match(method=method):
            return method in ("vector", "chunks")
        case Prior(of=of) | Trait(of=of):
            return of in ("similar_meaning", "meaning_cue")
        case Code(source=source):
            return any(word in source for word in ("similarity", "chunk", "vector"))
    return False


def uses_answers(recipe: Recipe) -> bool:
    return isinstance(recipe, Prior) and recipe.of != "degree"
