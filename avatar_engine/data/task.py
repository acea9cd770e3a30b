"""A task: examples in three checked splits, a metric, tools and perhaps a knowledge base."""

import json
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from avatar_engine.core import answers, matching, tool_calls
from avatar_engine.core.answers import (
    ENVIRONMENT,
    JSON_SCHEMA,
    JUDGE,
    RUBRIC,
    TOOL_CALLS,
    WITHOUT_ANSWERS,
)
from avatar_engine.core.data import Array, digest
from avatar_engine.core.errors import InputError, suggest
from avatar_engine.core.example import GROUP, UNRANKED, Example
from avatar_engine.core.images import ImageError
from avatar_engine.core.matching import only_number
from avatar_engine.core.metrics import rank_metric
from avatar_engine.core.price import Price
from avatar_engine.core.queries import as_typed, check_length, units
from avatar_engine.core.trajectory import UNSCORED, Trajectory
from avatar_engine.data import environment, scoring, user
from avatar_engine.data.chains import CHAIN, MISSING, PERSONA
from avatar_engine.data.own_code import METRIC_SECONDS, UserMetric, call_metric
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.image_checks import checked_keys
from avatar_engine.retrieval.knowledge.nodes import Nodes
from avatar_engine.retrieval.tools import toolbox
from avatar_engine.tools.tool import Tool

if TYPE_CHECKING:
    from avatar_engine.core.json_fields import FieldScorer

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
_USUAL_USER_TURNS = 2
_KNOWN_COLUMNS = (CHAIN, GROUP, MISSING, PERSONA, user.TURNS, user.BRIEF, tool_calls.EXPECTED)
_METRIC_COLUMNS = {RUBRIC: [scoring.RATED, scoring.RATING]}

Located = tuple[str, Example]
"""An example, with where it came from."""


class Leaderboard(NamedTuple):
    """The held-out splits that it takes rankings for, and the test Hit@1 given in `source`."""

    splits: Mapping[str, Sequence[Example]]
    published: Mapping[str, float]
    source: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Task:
    """Examples are checked on construction. A missing `val` is split off `train`. A task with
    only `test` can be benchmarked, but not learned from. A query or a group that is in two splits
    stays in the later one alone.

    `metric` is a name such as "recall@5" or "f1", or a function of an example, the answer and
    perhaps the trajectory, that returns a score from 0 to 1, or a score and feedback. A `rubric` or
    a `json_schema` implies the metric of that name. `ordered_calls` and `free_tools` are for the
    metric "tool_calls". `token_price` is the score that 1,000 tokens of an episode are worth, and
    `time_price` that of a second: they decide between policies, and change no score.

    `tools` are your own typed functions and the names of built-in tools. `environment` is a class
    of which each episode gets a new instance: its methods are tools too, and its `score`, if it has
    one, takes the metric's place.

    `on_answers` says whether the metric gets the answer in words or the ranked ids. It follows from
    the metric or the examples. If they have both answers and ids, it is true when there is a model.
    """

    train: Sequence[Example]
    val: Sequence[Example] = ()
    test: Sequence[Example] = ()
    kb: KnowledgeBase | None = None
    metric: str | UserMetric | None = None
    metric_timeout: float = METRIC_SECONDS
    rubric: scoring.Rubric = ()
    json_schema: Mapping[str, Any] | type | None = None
    ordered_calls: bool = False
    free_tools: Sequence[str] = ()
    token_price: float = 0.0
    time_price: float = 0.0
    tools: Sequence[str | Callable[..., Any]] = ()
    environment: type | None = None
    name: str = "task"
    description: str = ""
    instructions: str = ""
    synthetic: bool = False
    embedding_model: str | None = None
    image_model: str | None = None
    on_answers: bool | None = None
    leaderboard: Leaderboard | None = None
    source: str | None = field(default=None, init=False)  # of a loaded task, until it is changed

    def __post_init__(self) -> None:
        if not isinstance(self.kb, KnowledgeBase | None):
            raise InputError("kb must be a KnowledgeBase, such as KnowledgeBase.from_networkx(g).")
        if not all(isinstance(e, Example) for e in self.examples):
            raise InputError("a task's splits are lists of Example(id, query, answer_ids, answer).")
        if not 0 < self.metric_timeout <= 86_400:
            raise InputError("metric_timeout must be above 0 seconds, and at most 86400.")
        if not all(isinstance(p, int | float) and 0 <= p < math.inf for p in astuple(self.price)):
            raise InputError("token_price and time_price must be numbers, and not negative.")
        if self.environment is not None:
            environment.check_class(self.environment)
        self._set(**{s: with_scenarios(self.split(s), self.environment) for s in SPLITS})
        self._settle_metric()
        check_examples(
            {s: [(f"{s}[{n}]", e) for n, e in enumerate(self.split(s))] for s in SPLITS},
            self.kb.nodes if self.kb else None,
            self.metric,
            self.on_answers,
        )
        self._separate_splits()
        if not self.val:
            val, train = split_off(self.train, 0.25)
            self._set(train=train, val=val)
        if not (self.train and self.val) and (self.val or not self.test):
            raise InputError(
                f"the task {self.name} needs at least one training and one validation query. "
                "Repeats of a query count as one, and so do rows that share a group."
            )
        self._check_tools()
        self._check_classes()
        self._check_metric_settings()

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(self.split(split))} {split}" for split in SPLITS)
        return f"<Task {self.name}: {f'{len(self.kb.nodes)} nodes; ' if self.kb else ''}{sizes}>"

    @property
    def examples(self) -> list[Example]:
        return [example for split in SPLITS for example in self.split(split)]

    @property
    def has_image_queries(self) -> bool:
        return any(example.image for example in self.examples)

    @property
    def metric_name(self) -> str:
        return "metric" if callable(self.metric) else self.metric or "hit@1"

    @property
    def is_judged(self) -> bool:
        """Whether a model gives the scores."""
        return self.metric in (JUDGE, RUBRIC)

    @property
    def price(self) -> Price:
        return Price(self.token_price, self.time_price)

    @property
    def criteria(self) -> dict[str, str]:
        return scoring.criteria_of(self.rubric)

    @cached_property
    def field_scorer(self) -> "FieldScorer":
        from avatar_engine.core.json_fields import FieldScorer  # slow to import

        return FieldScorer(self.json_schema)

    @property
    def metric_settings(self) -> list[str]:
        """What a built-in metric's scores depend on besides its name, as parts of a hash."""
        if self.metric == TOOL_CALLS:
            return [str(self.ordered_calls), *sorted(self.free_tools)]
        if self.metric == RUBRIC:
            return [self.description, json.dumps(self.criteria)]
        return [self.field_scorer.text] if self.metric == JSON_SCHEMA else []

    @property
    def rank_metric_name(self) -> str:
        """What stands in for any other metric where only ranks are at hand."""
        return self.metric if isinstance(self.metric, str) and not self.on_answers else "hit@1"

    @property
    def agent_tools(self) -> list[str | Callable[..., Any]]:
        """With no built-in tool named, an agent gets the knowledge base's primitives."""
        if self.kb is None or any(isinstance(tool, str) for tool in self.tools):
            return list(self.tools)
        own = {Tool(tool).name for tool in self.tools if not isinstance(tool, str)}
        usual = [*toolbox.PRIMITIVES] if self.kb.edge_count else [*toolbox.PRIMITIVES[:2]]
        if self.kb.nodes.has_images:
            usual = [*(usual if self.kb.nodes.has_text else usual[1:]), *toolbox.IMAGE_PRIMITIVES]
        return [*(name for name in usual if name not in own), *self.tools]

    @cached_property
    def environment_tools(self) -> list[Tool]:
        """The ones that its environment offers. They are to be described, not called."""
        if self.environment is None:
            return []
        tools = environment.known_tools(self.environment, self.train or self.test)
        _check_distinct([*self._tool_names, *(tool.name for tool in tools)])
        return tools

    @cached_property
    def has_user(self) -> bool:
        """Whether a user talks back."""
        in_rows = (user.script_of(e) or user.brief_of(e) for e in self.examples)
        return environment.defines(self.environment, "reply") or any(in_rows)

    @property
    def is_interactive(self) -> bool:
        """Whether an episode needs more than its query: an environment, or a user."""
        return self.environment is not None or self.has_user

    @property
    def needs_user_model(self) -> bool:
        speaks = environment.defines(self.environment, "reply")
        return not speaks and any(map(user.brief_of, self.examples))

    def user_turns(self, limit: int, high: bool) -> float:
        """How often the user talks back in an episode, for an estimate: likely, or `high`."""
        open_ended = limit if high else min(limit, _USUAL_USER_TURNS)
        if environment.defines(self.environment, "reply"):
            return open_ended
        return fmean(
            max(len(user.script_of(e)), open_ended if user.brief_of(e) else 0) for e in self.train
        )

    @property
    def unread_columns(self) -> list[str]:
        """Those that reach neither the actor, the metric nor the environment."""
        if callable(self.metric) or self.environment:
            return []
        known = [*_KNOWN_COLUMNS, *_METRIC_COLUMNS.get(self.metric_name, ())]
        known += ["image"] if self.has_image_queries else []
        return [name for name in self.train[0].meta if name not in known]

    @cached_property
    def lookalike_labels(self) -> tuple[str, ...]:
        """Class labels that only their exact spelling tells apart."""
        return tuple(answers.lookalike_labels(self.examples)) if self.on_answers else ()

    def answer_metric(self, name: str) -> answers.AnswerMetric:
        return answers.answer_metric(name, self.lookalike_labels)

    @property
    def fingerprint(self) -> str:
        """Saved runs hold this, so the way that it is made must never change."""
        rows = (
            json.dumps([split, e.id, e.query, dict(e.inputs), e.answers, e.answer_ids])
            + e.scenario
            + e.image_key
            for split in SPLITS
            for e in self.split(split)
        )
        return digest([self.metric_name, *rows, self.kb.nodes.ids.key if self.kb else ""])

    def split(self, name: str) -> Sequence[Example]:
        own = {each: getattr(self, each) for each in SPLITS}
        splits = {**own, **(self.leaderboard.splits if self.leaderboard else {}), **own}
        if name not in splits:
            *some, last = splits
            raise InputError(f"there is no split {name!r}. Use {', '.join(some)} or {last}.")
        return splits[name]

    def answerable(self) -> "Task":
        """Without the training and validation queries that no node answers."""
        if self.on_answers or all(e.answer_ids or e.answer for e in (*self.train, *self.val)):
            return self
        train, val = (
            [e for e in split if e.answer_ids or e.answer] for split in (self.train, self.val)
        )
        return replace(self, train=train, val=val)

    def judge(self, example: Example, trajectory: Trajectory) -> Trajectory:
        """For any metric but a model's judgement. An episode that gave no answer scores 0.

        A score that the environment gave is kept.
        """
        if self.metric == ENVIRONMENT and trajectory.status not in UNSCORED:
            if trajectory.score is not None:
                return trajectory
            if trajectory.status == "ok":
                raise InputError(
                    f"{self.name} is scored by its environment, and this actor does not act in it."
                )
        if trajectory.status != "ok":
            return replace(trajectory, score=None if trajectory.status in UNSCORED else 0.0)
        feedback, parts = None, trajectory.parts
        if not (self.on_answers or example.answer_ids or example.absent_ids):  # it has no answer
            trajectory = replace(trajectory, ranks=(UNRANKED if trajectory.ids else 1,))
        if callable(self.metric):
            given = trajectory.answer if self.on_answers else list(trajectory.ids)
            seconds = self.metric_timeout
            score, feedback = call_metric(self.metric, example, given, trajectory, seconds)
        elif self.metric == TOOL_CALLS:
            score, feedback = tool_calls.score(
                example, scoring.calls_of(example), trajectory, self.ordered_calls, self.free_tools
            )
        elif self.metric == JSON_SCHEMA:
            score, feedback, parts = self.field_scorer(example, trajectory.answer)
        elif self.on_answers:
            score = self.answer_metric(self.metric_name)(example, trajectory.answer)
        else:
            score = rank_metric(self.metric_name, trajectory.grades)(trajectory.ranks)
        return replace(trajectory, score=score, feedback=feedback, parts=parts)

    def values(self, examples: Sequence[Example], trajectories: Sequence[Trajectory]) -> Array:
        """A value per example, whose mean is the metric; NaN where there is no score."""
        values = np.array([t.score for t in trajectories], dtype=float)
        kept = [n for n, trajectory in enumerate(trajectories) if trajectory.score is not None]
        if kept and answers.is_corpus_level(self.metric_name):
            scored, given = [examples[n] for n in kept], [trajectories[n].answer for n in kept]
            values[kept] = answers.pseudo_values(
                self.metric_name, scored, given, self.lookalike_labels
            )
        return values

    def _set(self, **values: object) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _settle_metric(self) -> None:
        if environment.defines(self.environment, "score"):
            if self.metric not in (None, ENVIRONMENT):
                log.warning("The environment has a score, so the metric is not used.")
            self._set(metric=ENVIRONMENT)
        elif self.metric == ENVIRONMENT:
            raise InputError("the metric environment needs an environment with a method score.")
        elif self.metric is None:
            unanswered = () if any(e.answer for e in self.examples) else self.examples
            self._set(metric=implied_metric(self.rubric, self.json_schema, unanswered))
        if isinstance(self.metric, str):
            self._set(metric=(name := answers.canonical_metric_name(self.metric)))
            self._set(on_answers=answers.is_answer_metric(name))
        elif not callable(self.metric) and self.metric is not None:
            raise InputError("metric must be a name, such as 'exact_match', or a function.")
        elif self.on_answers is None:
            self._set(on_answers=asks_for_answers(self.kb, self.examples, [*self.val, *self.test]))
        if self.metric is None and self.on_answers is not None:
            self._set(metric="exact_match" if self.on_answers else "hit@1")

    def _separate_splits(self) -> None:
        for name, later in (("train", [*self.val, *self.test]), ("val", self.test)):
            given = getattr(self, name)
            if not (given and later) or len(kept := without_overlap(given, later)) == len(given):
                continue
            if not kept:
                raise InputError(
                    f"every {name} row of {self.name} shares its query or its group with a later "
                    "split. Keep each query and each group in one split."
                )
            log.warning(
                "%d of %d %s rows share a query or a group with a later split, and are dropped "
                "from %s.",
                *(len(given) - len(kept), len(given), name, name),
            )
            self._set(**{name: kept})

    def _check_tools(self) -> None:
        if isinstance(self.tools, str) or callable(self.tools):
            raise InputError("tools must be a list of functions and names of built-in tools.")
        toolbox.check_names((t for t in self.tools if isinstance(t, str)), self.kb is not None)
        _check_distinct(self._tool_names)

    @property
    def _tool_names(self) -> list[str]:
        return [tool if isinstance(tool, str) else Tool(tool).name for tool in self.tools]

    def _check_metric_settings(self) -> None:
        if isinstance(self.free_tools, str):
            raise InputError("free_tools must be a list of the names of tools.")
        known = self._tool_names if self.free_tools and not self.environment else []
        for name in (name for name in self.free_tools if known and name not in known):
            log.warning("free_tools names %r, which is no tool.%s", name, suggest(name, known))
        if self.metric == RUBRIC:
            scoring.criteria_of(self.rubric)
        for example in self.examples if self.metric == JSON_SCHEMA else ():
            scorer = self.field_scorer
            try:
                scorer.check(example)
            except InputError as error:
                raise InputError(f"example {example.id!r}: {error}") from None

    def _check_classes(self) -> None:
        labels = answers.labels([*self.train, *self.val]) if self.on_answers else []
        if self.metric == "f1" and labels:
            raise InputError(
                f"the answers are class labels ({', '.join(labels[:5])}), on which the metric f1 "
                f'(word overlap) would only be accuracy. Use "f1:{labels[-1]}" for that class\'s '
                "F1 over the set, macro_f1, or token_f1 if you do mean word overlap."
            )
        if self.metric_name.startswith("f1:"):
            label, known = self.metric_name[3:], {e.answer or "" for e in self.val or self.test}
            named = {answers.label_of(each, self.lookalike_labels) for each in known}
            if answers.label_of(label, self.lookalike_labels) not in named:
                raise InputError(
                    f"no validation example has the answer {label!r}, so its F1 cannot be "
                    f"measured.{suggest(label, known)}"
                )


def implied_metric(
    rubric: scoring.Rubric, json_schema: object, unanswered: Sequence[Example] = ()
) -> str | None:
    """The one that a task's other settings or columns are for, if it names none."""
    if rubric and json_schema is not None:
        raise InputError("there is both a rubric and a json_schema. Say which is the metric.")
    if rubric or json_schema is not None:
        return RUBRIC if rubric else JSON_SCHEMA
    return TOOL_CALLS if any(tool_calls.EXPECTED in e.meta for e in unanswered) else None


def _check_distinct(tools: Sequence[str]) -> None:
    if twice := [name for name, count in Counter(tools).items() if count > 1]:
        raise InputError(f"two tools are called {twice[0]}. Rename or remove one.")


def with_scenarios(examples: Sequence[Example], kind: type | None) -> Sequence[Example]:
    """The same query is another problem with other later turns, or in another row's world."""

    def scenario(example: Example) -> str:
        talk = (user.TURNS, user.BRIEF)
        columns = {k: example.meta[k] for k in sorted(example.meta, key=str) if kind or k in talk}
        if not (columns or example.conversation_key):
            return ""
        row = json.dumps(columns, skipkeys=True, default=lambda value: type(value).__name__)
        return digest([row, *example.conversation_key])

    found = [scenario(example) for example in examples]
    if all(new == example.scenario for new, example in zip(found, examples, strict=True)):
        return examples
    return [replace(example, scenario=new) for new, example in zip(found, examples, strict=True)]


def split_off(examples: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Take a share of the units by a hash of their queries, so that row order does not matter."""
    pairs = list(zip(units(examples).tolist(), examples, strict=True))
    ordered = sorted(pairs, key=lambda pair: digest([as_typed(pair[1]) + pair[1].scenario]))
    order = list(dict.fromkeys(unit for unit, _ in ordered))
    taken = set(order[: max(1, round(share * len(order)))])
    return (
        [example for unit, example in pairs if unit in taken],
        [example for unit, example in pairs if unit not in taken],
    )


def without_overlap(examples: Sequence[Example], *others: Sequence[Example]) -> list[Example]:
    """Without those that share a query or a group with the `others`."""
    numbers = units([*examples, *(example for split in others for example in split)]).tolist()
    taken = set(numbers[len(examples) :])
    return [e for e, unit in zip(examples, numbers, strict=False) if unit not in taken]


def check_examples(
    splits: Mapping[str, Sequence[Located]],
    nodes: Nodes | None,
    metric: str | UserMetric | None,
    on_answers: bool | None,
) -> None:
    if on_answers is False and nodes is None:
        raise InputError(
            "this task ranks nodes, but has no knowledge base. Give it one, or give each "
            "example an answer and use a metric such as exact_match."
        )
    for split, examples in splits.items():
        check_images(examples)
        ids: dict[str, str] = {}
        has_ids = any(example.answer_ids for _, example in examples)
        for where, example in examples:
            if (first := ids.setdefault(example.id, where)) is not where:
                raise InputError(
                    f"{where}: the id {example.id!r} is already used at {first}. "
                    "Give each query its own id."
                )
            check_length(example, f"{where}: ")
            if not all(example.grades.get(node, 1) > 0 for node in example.answer_ids):
                raise InputError(f"{where}: a grade must be above 0. Leave out the other nodes.")
            if on_answers and not callable(metric) and metric not in WITHOUT_ANSWERS:
                _check_answer(where, example, metric)
            _check_columns(where, example, metric)
            found_by_answer = split == "train" and splits.get("val") and example.answer
            is_unanswerable = has_ids and not (example.answer or example.absent_ids)
            if on_answers is False and not (
                example.answer_ids or found_by_answer or is_unanswerable
            ):
                raise InputError(f"{where}: answer_ids must list at least one node's id.")
            for answer in example.answer_ids if nodes else ():
                if nodes and answer not in nodes:
                    raise InputError(
                        f"{where}: the answer id {answer!r} is not the id of any node."
                        f"{suggest(answer, nodes.ids[:50_000])} Correct it or add the node."
                    )
                if nodes and not nodes.is_candidate(nodes.position(answer)):
                    raise InputError(
                        f"{where}: the answer {answer!r} is of a type that is not among the "
                        "candidates. Add its type to them, or remove the answer."
                    )


def check_images(examples: Sequence[Located]) -> None:
    places = {example.image: where for where, example in reversed(examples) if example.image}
    try:
        checked_keys(list(reversed(places)))
    except ImageError as error:
        raise error.at(places[error.source]) from None


def _check_columns(where: str, example: Example, metric: object) -> None:
    try:
        if metric == TOOL_CALLS:
            scoring.calls_of(example)
        elif metric == RUBRIC:
            scoring.rating_of(example)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _check_answer(where: str, example: Example, metric: str | None) -> None:
    if not example.answer:
        raise InputError(f"{where}: the answer is empty. Fill it in or remove the row.")
    if metric == "numeric" and only_number(example.answer) is None:
        raise InputError(
            f"{where}: the metric is numeric, but {example.answer[:60]!r} is not a plain number. "
            "Write it like 1234.5, with no unit, or use the metric exact_match."
        )
    if metric == "choice" and not matching.picked_letter(
        example.answer, matching.offered_options(example.prompt)
    ):
        raise InputError(
            f"{where}: the answer {example.answer[:60]!r} is neither the letter nor the text of "
            "one of the options."
        )


def asks_for_answers(
    kb: KnowledgeBase | None, examples: Sequence[Example], held_out: Sequence[Example]
) -> bool | None:
    """None if the examples would do for either kind of metric."""
    if kb is None:
        return any(e.answer for e in examples) or not any(e.answer_ids for e in examples)
    if all(e.answer for e in examples):
        return None if all(e.answer_ids for e in held_out or examples) else True
    return not any(e.answer_ids for e in examples)
