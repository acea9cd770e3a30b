"""From a query as it was typed to a `ParsedQuery`.

1. Correct its spelling (spelling.py), and link the names in it (draft.py).
2. Unless it is only a name, mark its limits, superlatives and negations (constraints.py).
3. Guess what its other words name (guesses.py).
4. Classify the type of its answer.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from avatar_engine.core import text
from avatar_engine.core.example import Example
from avatar_engine.core.memo import MB, ByteCache
from avatar_engine.retrieval.components import Lexicon, TypeClassifier
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.linking import Mention
from avatar_engine.retrieval.parsing import constraints, english, guesses
from avatar_engine.retrieval.parsing.draft import Draft, blank
from avatar_engine.retrieval.parsing.folds import CrossFitted
from avatar_engine.retrieval.parsing.query import (
    MAX_PARSED_CHARS,
    ParsedQuery,
    context_words,
    facts_of,
)
from avatar_engine.retrieval.parsing.schema import Schema
from avatar_engine.retrieval.parsing.spelling import Speller

_EARLY_WORDS = 4

Corrections = Sequence[tuple[str, str]]


class Parser:
    """Without a lexicon, it finds whole names as they are spelled, and no constraint."""

    def __init__(
        self, kb: KnowledgeBase, lexicon: Lexicon | None, classifier: TypeClassifier | None
    ) -> None:
        self.kb, self.lexicon, self._classifier = kb, lexicon, classifier
        self.schema = Schema(kb, lexicon.frames if lexicon else ())
        self._speller = Speller(kb, dict(lexicon.words if lexicon else ()))
        self._cache = ByteCache[str, ParsedQuery](48 * MB, ParsedQuery.size)
        if classifier:
            self._columns = {feature: n for n, feature in enumerate(classifier.features)}
            self._type_models = CrossFitted(classifier.folds)

    def __call__(self, queries: Sequence[str | Example]) -> list[ParsedQuery]:
        texts = [each if isinstance(each, str) else each.text for each in queries]
        return [*map(_with_image, self._of_texts(texts), queries)]

    def _of_texts(self, queries: Sequence[str]) -> list[ParsedQuery]:
        """A very long query is not cached, where it would push out hundreds."""
        if max(map(len, queries), default=0) > MAX_PARSED_CHARS:
            return self._parse(queries)
        return self._cache.many(queries, self._parse)

    def warm(self) -> None:
        """Build or load what only some queries need."""
        if self.lexicon:
            self._speller.warm()
            self.schema.fields("")
        if self.lexicon and self.kb.edge_count:
            guesses.warm(self.kb, self.lexicon.by_meaning)

    def draft(self, typed: str) -> tuple[Draft, Corrections]:
        """Up to its guesses."""
        if not self.lexicon:
            return Draft(self.schema, typed[:MAX_PARSED_CHARS], is_careful=False), ()
        corrected, corrections = self._speller(typed[:MAX_PARSED_CHARS])
        draft = Draft(self.schema, corrected, is_careful=True)
        draft.alone = _named_alone(draft)
        if not draft.alone:
            constraints.mark_limits(draft, self.lexicon.senses)
            constraints.mark_superlatives(draft, self.lexicon.senses)
            constraints.mark_negations(draft)
            if self.kb.edge_count:
                guesses.complete_names(draft)
            draft.runs = draft.find_runs(draft.in_runs)
        return draft, corrections

    def _parse(self, queries: Sequence[str]) -> list[ParsedQuery]:
        drafts = [*map(self.draft, queries)]
        if self.lexicon and self.kb.edge_count:
            guesses.add_guesses(self.kb, [draft for draft, _ in drafts], self.lexicon.by_meaning)
        return [self._finished(typed, *each) for typed, each in zip(queries, drafts, strict=True)]

    def _finished(self, typed: str, draft: Draft, corrections: Corrections) -> ParsedQuery:
        found = sorted([*draft.mentions, *draft.guesses], key=lambda mention: mention.start)
        mentions, tail = [_placed(draft, mention) for mention in found], typed[MAX_PARSED_CHARS:]
        names = [draft.characters(mention.start, mention.end) for mention in draft.mentions]
        facts, is_plain = facts_of(self.kb, draft.free, mentions), draft.is_plain
        if is_plain or draft.alone:
            facts["is", "plain"] = "plain"
        wording = _wording(draft, mentions) if self.lexicon else ()
        if answer_types := self._answer_types(typed, wording):
            asked = max(answer_types, key=answer_types.__getitem__)
            facts["asks", asked] = asked
        return ParsedQuery(
            typed=typed,
            query=draft.without(draft.cuts) + tail,
            affirmed=_affirmed(draft) if draft.negated else None,
            rest=" ".join((draft.without([*draft.cuts, *names]) + tail).split()),
            mentions=tuple(mentions),
            cues=tuple(context_words(self.kb, draft.free, each, mentions) for each in mentions),
            facts=facts,
            corrections=tuple(corrections),
            alone=draft.alone,
            closest=guesses.closest(draft) if is_plain and self.kb.edge_count else {},
            limits=tuple(draft.limits),
            orders=tuple(order for each in draft.superlatives for order in each.orders),
            negated=tuple(draft.written(*span) for span in draft.negated),
            is_foreign=bool(self.lexicon) and not (mentions or self._knows_a_word(draft)),
            wording=wording,
            answer_types=answer_types,
        )

    def _knows_a_word(self, draft: Draft) -> bool:
        content = (word for word in draft.words if word not in english.FUNCTION_WORDS)
        return any(self._speller.knows(word) or self.schema.is_word(word) for word in content)

    def _answer_types(self, typed: str, wording: Sequence[str]) -> dict[str, float]:
        if not self._classifier:
            return {}
        columns = [self._columns[feature] for feature in wording if feature in self._columns]
        logits = self._type_models.for_query(typed)[columns].sum(axis=0)
        odds = np.exp(logits - logits.max())
        return dict(zip(self._classifier.types, (odds / odds.sum()).tolist(), strict=True))


def _with_image(parsed: ParsedQuery, asked: str | Example) -> ParsedQuery:
    """Beside an image, a name is not all that the query says."""
    if isinstance(asked, str) or not asked.image:
        return parsed
    facts = {fact: value for fact, value in parsed.facts.items() if fact[0] != "is"}
    facts["has", "image"] = "image"
    return replace(
        parsed, facts=facts, alone=(), closest={}, image=asked.image, image_key=asked.image_key
    )


def _named_alone(draft: Draft) -> tuple[int, ...]:
    """The nodes whose name is all that it asks for. Their type may follow: "the ASPM gene"."""
    nodes, asked = draft.kb.nodes, draft.text.strip().casefold()
    for mention in (each for each in draft.mentions if each.is_exact):
        named, end, following = mention.nodes, mention.end, draft.word(mention.end)
        if not following.endswith("s") and (types := draft.schema.types(following)):
            named, end = (
                tuple(n for n in named if nodes.type_names[nodes.types[n]] in types),
                end + 1,
            )
        if draft.has_only(english.LOOKUP_WORDS, mention.start, end):
            return tuple(node for node in named if nodes.names[node].casefold() == asked) or named
    return ()


def _affirmed(draft: Draft) -> str:
    """Its text without its limits, and without each negation up to the end of what that denies."""
    cuts = list(draft.cuts)
    for start, end in draft.negated:
        before = (n for n in range(start, -1, -1) if draft.words[n] in english.NEGATIONS)
        cuts.append(draft.characters(next(before, start), end))
    return draft.without(cuts).strip()


def _placed(draft: Draft, mention: Mention) -> Mention:
    start, end = mention.start, mention.end
    is_inside = any(first < start < last or first < end < last for first, last in draft.runs)
    is_negated = any(first <= start < last for first, last in draft.negated)
    return replace(mention, is_negated=is_negated, stands_apart=mention.is_exact and not is_inside)


def _wording(draft: Draft, mentions: Sequence[Mention]) -> tuple[str, ...]:
    """Its words and pairs of words, with each name as its type, and its first and last again."""
    nodes, tokens = draft.kb.nodes, [text.stem(word) if word else "" for word in draft.free]
    for mention in sorted(mentions, key=lambda mention: not mention.closeness):
        if not ((first := draft.free[mention.start]) and draft.schema.is_frame(first)):
            blank(tokens, mention.start, mention.end)
            tokens[mention.start] = f"<{nodes.type_names[nodes.types[mention.nodes[0]]]}>"
    kept = [(token, word) for token, word in zip(tokens, draft.words, strict=True) if token]
    content = [t for t, word in kept if t[0] == "<" or word not in english.FUNCTION_WORDS]
    tokens = ["^", *(token for token, _ in kept), "$"]
    early = [f"early {token}" for token in content[:_EARLY_WORDS]]
    ends = [f"first {content[0]}", f"last {content[-1]}"] if content else []
    return tuple(dict.fromkeys([*tokens, *text.pairs(tokens), *early, *ends]))
