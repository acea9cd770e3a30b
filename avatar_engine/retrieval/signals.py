"""The language of programs: recipes, conditions and signals, as plain data.

A *node recipe* gives every node a value. A *route recipe* gives a value to each route: a chain of
relations followed from one entity that the query names. docs/programs.md has the arithmetic.
"""

from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from avatar_engine.core import text
from avatar_engine.core.data import Array, Data, digest

MAX_HOPS = 3
WHOLE = "*"
"""In place of a field's name: the name, the text and every other field together."""
NEIGHBOURS = "*neighbours"
"""In place of a field's name, for vectors alone: the mean of the vectors of a node's neighbours."""


class Hop(Data, frozen=True):
    """One step along a relation. `to` is the type reached, in graphs with several types."""

    relation: str
    inverse: bool = False
    to: str | None = None

    @property
    def name(self) -> str:
        """As tools take it."""
        return f"inverse {self.relation}" if self.inverse else self.relation


class Measure(Data, frozen=True):
    """A number that nodes have: a numeric `field`, or the count of their edges along some hops."""

    field: str | None = None
    count: tuple[Hop, ...] = ()


class Sense(Data, frozen=True):
    """What a word was learned to mean.

    In a superlative it sorts nodes of a `type` by the `measure`, from the top if `high`. Beside a
    number it sets a limit on the measure: a floor if `high`, and with None, whichever the other
    words say.
    """

    role: Literal["superlative", "limit"]
    word: str
    measure: Measure
    high: bool | None = None
    type: str | None = None

    @property
    def id(self) -> str:
        return digest([self.model_dump_json()])[:8]


class Match(Data, frozen=True):
    """How well a node's field matches the query, or the `rest` of it once names are taken out."""

    tool: Literal["match"] = "match"
    method: Literal[
        "bm25", "phrase", "tokens", "covered", "exact", "described", "letters", "codes",
        "vector", "chunks", "learned",
    ]  # fmt: skip
    field: str = WHOLE
    part: Literal["query", "rest"] = "query"


class ImageMatch(Data, frozen=True):
    """How well a part of the `query` fits a part of the `node`, by the image encoder.

    Each of the query's phrases counts alike, and finds the best of the image's regions by itself.
    "learned" is the whole query under the policy's map.
    """

    tool: Literal["image"] = "image"
    query: Literal["text", "phrases", "image", "learned"]
    node: Literal["image", "regions", "text"] = "image"


class Distinct(Data, frozen=True):
    """How few other descriptions fit a node's image: the nodes' texts, or the training queries."""

    tool: Literal["distinct"] = "distinct"
    among: Literal["texts", "queries"]


class Spread(Data, frozen=True):
    """Start from the best matches of `source` and follow `hops`."""

    tool: Literal["spread"] = "spread"
    source: Match
    hops: tuple[Hop, ...] = Field(min_length=1, max_length=MAX_HOPS)


class OfType(Data, frozen=True):
    """Nodes of a type; with none given, of the type whose name comes first in the query."""

    tool: Literal["type"] = "type"
    type: str | None = None


class AnswerType(Data, frozen=True):
    """How likely the policy's classifier finds it that the query asks for a node's type."""

    tool: Literal["answer_type"] = "answer_type"


class Alone(Data, frozen=True):
    """The nodes whose name is all that the query holds, but for words such as "what is"."""

    tool: Literal["alone"] = "alone"


class Closest(Data, frozen=True):
    """The nodes whose names are closest to a query that is only a description."""

    tool: Literal["closest"] = "closest"


class Limits(Data, frozen=True):
    """-1 for each of the query's limits that a node breaks, such as "under $50"."""

    tool: Literal["limits"] = "limits"


class Negated(Data, frozen=True):
    """The nodes that are, hold or have an edge to what follows a word such as "without"."""

    tool: Literal["negated"] = "negated"


class Superlative(Data, frozen=True):
    """After all other signals, sort the best nodes by the query's superlative.

    Its weight is how far below the best score a node may be, and still be among them.
    """

    tool: Literal["superlative"] = "superlative"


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
    of: Literal["degree", "past_answers", "similar_words", "similar_meaning", "classifier"]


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

    @cached_property
    def stems(self) -> str:
        return text.key(self.word)


class Via(Data, frozen=True):
    """Routes that take this hop first, last, or (counting each time) anywhere."""

    tool: Literal["via"] = "via"
    hop: Hop
    at: Literal["first", "last", "any"]


class Trait(Data, frozen=True):
    """A property of routes along any relations. A cue trait is for hops that go one way."""

    tool: Literal["trait"] = "trait"
    of: Literal[
        "size", "link", "guess", "fragment", "inverse", "name_words",
        "name_cue", "ending_cue", "meaning_cue", "foreign_cue", "later_cue", "distant_cue",
    ]  # fmt: skip
    backwards: bool = False


Costly = Code | Rerank
"""These see only a shortlist."""
NodeRecipe = (
    Match | Spread | OfType | AnswerType | Named | Alone | Closest | Amount | Limits | Negated
    | Prior | Code | Rerank | ImageMatch | Distinct
)  # fmt: skip
RouteRecipe = Path | Walk | Cue | Via | Trait
Recipe = NodeRecipe | RouteRecipe | Superlative


class Condition(Data, frozen=True):
    """The query `says` a word or two, `opens` with a word early on, `names` an entity of a type,
    `asks` for a type, `has` an "image", or `is` "plain": one name or description, with no question
    around it."""

    test: Literal["says", "opens", "names", "asks", "is", "has"]
    value: str

    @cached_property
    def fact(self) -> tuple[str, str]:
        """The form in which it is looked up among a query's facts."""
        return self.test, text.key(self.value) if self.test in ("says", "opens") else self.value


class Signal(Data, frozen=True):
    recipe: Annotated[Recipe, Field(discriminator="tool")]
    when: Condition | None = None
    weight: float = 1.0

    @cached_property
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

    @property
    def is_built_in(self) -> bool:
        """It holds for the language at large, so its weight is set and not fitted."""
        return self.when is None and isinstance(
            self.recipe, Alone | Closest | Limits | Negated | Superlative
        )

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
            return method in ("vector", "chunks", "learned")
        case Prior(of=of) | Trait(of=of):
            return of in ("similar_meaning", "classifier", "meaning_cue")
        case Code(source=source):
            return any(word in source for word in ("similarity", "chunk", "vector"))
    return False


def needs_images(recipe: Recipe) -> bool:
    return isinstance(recipe, ImageMatch | Distinct)


def uses_answers(recipe: Recipe) -> bool:
    return isinstance(recipe, Prior) and recipe.of != "degree"
