"""From a query as it was typed to a `ParsedQuery`."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice, pairwise

import numpy as np
from scipy.special import softmax

from avatar_engine.core import text
from avatar_engine.core.memo import MB, ByteCache
from avatar_engine.retrieval.components import Lexicon, TypeClassifier
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.linking import MAX_NAMESAKES, Mention
from avatar_engine.retrieval.parsing import english, guesses, limits
from avatar_engine.retrieval.parsing.folds import CrossFitted
from avatar_engine.retrieval.parsing.query import (
    MAX_PARSED_CHARS,
    ParsedQuery,
    context_words,
    facts_of,
)
from avatar_engine.retrieval.parsing.schema import Schema
from avatar_engine.retrieval.parsing.spelling import Speller, is_everyday
from avatar_engine.retrieval.parsing.superlatives import Superlative, find_superlatives

_MAX_MENTIONS, _MAX_GUESSES = 6, 3
_CERTAIN_MENTION = 0.7
_EARLY_WORDS = 4
_STEEPNESS = 4
_NO_THINGS = english.FUNCTION_WORDS | english.NEGATIONS
_WORTH_A_ROUTE = 0.6
_AS_GOOD_AS_ITS_PARTS = 0.03
_NAMED = "_"  # stands for a word of a name
_PUNCTUATION = re.compile(r"[,;:.?!]\s|[()]")


class Parser:
    """Without a lexicon, it finds whole names as they are spelled, and no constraint."""

    def __init__(
        self, kb: KnowledgeBase, lexicon: Lexicon | None, classifier: TypeClassifier | None
    ) -> None:
        self.kb, self.lexicon, self._classifier = kb, lexicon, classifier
        self._cache = ByteCache[str, ParsedQuery](48 * MB, ParsedQuery.size)
        if lexicon:
            self.speller, self.schema = Speller(kb, dict(lexicon.words)), Schema(kb)
            self._frames = frozenset(lexicon.frames)
            self.is_frame = lru_cache(maxsize=1 << 12)(self._is_frame)
        if classifier:
            self._columns = {feature: n for n, feature in enumerate(classifier.features)}
            self._type_models = CrossFitted(classifier.folds)

    def __call__(self, queries: Sequence[str]) -> list[ParsedQuery]:
        """A very long query is not cached, where it would push out hundreds."""
        if max(map(len, queries), default=0) > MAX_PARSED_CHARS:
            return self._parse(queries)
        return self._cache.many(queries, self._parse)

    def warm(self) -> None:
        """Build or load what only some queries need."""
        self.speller.warm()
        if self.kb.edge_count:
            self.kb.names_index.document_share(["a"])
        if self.lexicon and self.lexicon.by_meaning and self.kb.vectors:
            next(guesses.by_meaning(self.kb, ["a"]))

    def _is_frame(self, word: str) -> bool:
        """Whether it helps to put a question, and so names nothing."""
        is_common = word in english.FUNCTION_WORDS or text.stem(word) in self._frames
        return is_common or self.schema.is_word(word)

    def _parse(self, queries: Sequence[str]) -> list[ParsedQuery]:
        drafts = [Draft(self, query) for query in queries]
        if unlinked := [(draft, span) for draft in drafts for span in draft.unlinked]:
            found = guesses.by_meaning(self.kb, [draft.written(*span) for draft, span in unlinked])
            for (draft, span), candidates in zip(unlinked, found, strict=True):
                by_words = draft.unlinked[span]
                both = {n: max(x, by_words.get(n, 0)) for n, x in (by_words | candidates).items()}
                draft.add_guess(guesses.guess(span, both, is_by_meaning=not by_words))
        return [self._classified(draft.finished()) for draft in drafts]

    def _classified(self, parsed: ParsedQuery) -> ParsedQuery:
        if not self._classifier:
            return parsed
        columns = [self._columns[each] for each in parsed.wording if each in self._columns]
        chances = softmax(self._type_models.for_query(parsed.typed)[columns].sum(axis=0))
        asked = self._classifier.types[chances.argmax()]
        return replace(
            parsed,
            answer_types=dict(zip(self._classifier.types, chances.tolist(), strict=True)),
            facts=parsed.facts | {("asks", asked): asked},
        )


class Draft:
    """One query being parsed. `free` has its words, but those of names and limits are blank."""

    def __init__(self, parser: Parser, typed: str) -> None:
        self._parser, self._kb, self._typed = parser, parser.kb, typed
        head, self._corrections = typed[:MAX_PARSED_CHARS], list[tuple[str, str]]()
        if parser.lexicon:
            head, self._corrections = parser.speller(head)
        self._head, self.words = head, text.words(head)
        self._spans = [match.span() for match in text.WORD.finditer(head)]
        starts = [start for start, _ in self._spans]
        marks = (bisect_left(starts, match.start()) for match in _PUNCTUATION.finditer(head))
        self._after_punctuation = sorted({place for place in marks if 0 < place < len(starts)})
        linked = self._kb.linker.link(head)
        linked = [m for m in linked if not (parser.lexicon and self._is_only_a_word(m))]
        strongest = sorted(linked, key=lambda mention: -mention.strength)
        self._mentions, self._guesses = strongest[:_MAX_MENTIONS], list[Mention]()
        # Words of names make no conditions or cues: a rule about one entity would not carry over.
        self.free = list(self.words)
        for mention in self._mentions:
            if mention.end - mention.start > 1 and mention.strength >= _CERTAIN_MENTION:
                self._blank(mention.start, mention.end)

        opening = english.WORD_FOR.match(head)
        self._opening = len(text.words(opening[0])) if opening else 0
        self._in_runs = [""] * self._opening + self.words[self._opening :]
        self._whole: guesses.Span | None = None
        self._alone: tuple[int, ...] = ()
        self._limits, self._cuts = list[limits.Limit](), list[guesses.Span]()
        self._negated, self._runs = list[guesses.Span](), list[guesses.Span]()
        self.bounds, self.superlatives = list[limits.Bound](), list[Superlative]()
        """`bounds` are those that limit nothing that is known."""
        self.unlinked: dict[guesses.Span, guesses.Candidates] = {}
        """The runs that may name something by their meaning, and what their words suggest."""
        if parser.lexicon:
            self._alone = self._named_alone()
        if parser.lexicon and not self._alone:
            self._find_limits(parser.lexicon)
            self._find_superlatives(parser.lexicon)
            self._find_negations()
            self._complete_names()
            self._runs = self._find_runs(self._in_runs)
            self._guess_by_words()

    @property
    def named(self) -> list[int]:
        return [node for mention in self._mentions for node in mention.nodes]

    @property
    def lone_words(self) -> list[str]:
        """Those that have only names and function words beside them, and are not negated."""
        named = {n for m in self._mentions for n in range(m.start, m.end)}
        named.update(n for span in self._negated for n in range(*span))
        is_content = [
            False,
            *(
                bool(word) and n not in named and word not in english.FUNCTION_WORDS
                for n, word in enumerate(self.free)
            ),
            False,
        ]
        return [
            word
            for n, word in enumerate(self.free)
            if is_content[n : n + 3] == [False, True, False]
        ]

    @property
    def unnamed(self) -> list[str]:
        """The words outside all names and limits."""
        named = {n for m in self._mentions for n in range(m.start, m.end)}
        return [word for n, word in enumerate(self.free) if word and n not in named]

    def written(self, start: int, end: int) -> str:
        return self._head[self._spans[start][0] : self._spans[end - 1][1]]

    def add_guess(self, mention: Mention | None) -> None:
        if (
            mention and (mention.start, mention.end) == self._whole
        ):  # "pins and needles" is one thing
            parts = [each.closeness[0] for each in self._guesses]
            if mention.closeness[0] >= max(parts, default=0) - _AS_GOOD_AS_ITS_PARTS:
                self._guesses, self._runs = [mention], [self._whole]
            return
        if mention and len(self._runs) > 1 and mention.closeness[0] < _WORTH_A_ROUTE:
            return
        if mention and self._is_plain():
            self._guesses.append(mention)
            return
        exact = (other.nodes for other in self._mentions if other.is_exact)
        if mention and not any(mention.nodes[0] in nodes for nodes in exact):
            self._guesses.append(mention)

    def finished(self) -> ParsedQuery:
        mentions = [
            replace(
                m,
                is_negated=any(start <= m.start < end for start, end in self._negated),
                stands_apart=m.is_exact
                and not any(a < m.start < b or a < m.end < b for a, b in self._runs),
            )
            for m in sorted([*self._mentions, *self._guesses], key=lambda m: m.start)
        ]
        names = [(self._spans[m.start][0], self._spans[m.end - 1][1]) for m in self._mentions]
        facts = facts_of(self._kb, self.free, mentions)
        if (is_plain := self._is_plain()) or self._alone:
            facts["is", "plain"] = "plain"
        return ParsedQuery(
            typed=self._typed,
            query=self._without(self._cuts),
            rest=" ".join(self._without([*self._cuts, *names]).split()),
            mentions=tuple(mentions),
            cues=tuple(context_words(self._kb, self.free, each, mentions) for each in mentions),
            facts=facts,
            corrections=tuple(self._corrections),
            alone=self._alone,
            closest=self._closest() if is_plain else {},
            limits=tuple(self._limits),
            orders=tuple(order for each in self.superlatives for order in each.orders),
            negated=tuple(self.written(*span) for span in self._negated),
            is_foreign=bool(self._parser.lexicon) and not (mentions or self._has_known_word()),
            wording=self._wording(mentions) if self._parser.lexicon else (),
        )

    def _is_only_a_word(self, mention: Mention) -> bool:
        """In a sentence, "son" is not the gene SON."""
        if mention.end - mention.start > 1 or len(self.words) == 1:
            return False
        word, name = (
            self.written(mention.start, mention.end),
            self._kb.nodes.names[mention.nodes[0]],
        )
        return name.isupper() and not word.isupper() and is_everyday(text.fold(word))

    def _blank(self, start: int, end: int) -> None:
        self.free[start:end] = [""] * (end - start)

    def _without(self, cuts: Sequence[guesses.Span]) -> str:
        kept, done = [], 0
        for start, end in sorted(cuts):
            kept.append(self._head[done:start])
            done = max(done, end)
        return "".join([*kept, self._head[done:], self._typed[MAX_PARSED_CHARS:]])

    def _named_alone(self) -> tuple[int, ...]:
        """Its type may follow the name, as in "the ASPM gene"."""
        nodes, schema = self._kb.nodes, self._parser.schema
        for mention in (each for each in self._mentions if each.is_exact):
            named, end = mention.nodes, mention.end
            following = " ".join(self.words[end : end + 1])
            if not following.endswith("s") and (kinds := schema.types(following)):
                named = tuple(n for n in named if nodes.type_names[nodes.types[n]] in kinds)
                end += 1
            if english.LOOKUP_WORDS.issuperset(
                [*self.words[self._opening : mention.start], *self.words[end:]]
            ):
                asked = self._head.strip().casefold()
                return tuple(n for n in named if nodes.names[n].casefold() == asked) or named
        return ()

    def _find_limits(self, lexicon: Lexicon) -> None:
        schema, spans = self._parser.schema, self._spans
        if not (schema.measures.fields or self._kb.edge_count):
            return
        for bound in limits.find_bounds(self._head):
            inside = [n for n, (a, b) in enumerate(spans) if a < bound.end and b > bound.start]
            is_idle = bound.floor is None and not schema.measures.fields and len(bound.numbers) < 2
            if is_idle or not all(self.free[n] for n in inside):
                continue
            if limit := limits.resolve(schema, lexicon.senses, bound, self.words):
                self._add_limit(limit, bound)
            else:
                self.bounds.append(bound)
        for mention in list(self._mentions) if "than" in self.words else ():
            place = spans[mention.start][0], spans[mention.end - 1][1]
            compared = limits.compared_with(self._head, *place)
            if compared and (
                limit := limits.by_entity(schema, compared, mention.nodes, self.words)
            ):
                self._add_limit(limit, compared)

    def _add_limit(self, limit: limits.Limit, bound: limits.Bound) -> None:
        inside = [n for n, (a, b) in enumerate(self._spans) if a < bound.end and b > bound.start]
        self._limits.append(limit)
        self._cuts.append((bound.start, bound.end))
        self._blank(inside[0], inside[-1] + 1)
        self._in_runs[inside[0] : inside[-1] + 1] = [""] * len(inside)
        self._mentions = [m for m in self._mentions if m.start not in inside]

    def _find_superlatives(self, lexicon: Lexicon) -> None:
        """One that comes after what is asked for names an entity: the capital of [the largest state]."""
        schema, beside = self._parser.schema, {mention.end for mention in self._mentions}
        for phrase in find_superlatives(schema, lexicon.senses, self.free, beside):
            self.superlatives.append(phrase)
            if phrase.orders:
                self._in_runs[phrase.start : phrase.end] = [
                    "" if english.superlative(word) else word
                    for word in self._in_runs[phrase.start : phrase.end]
                ]
            earlier = self.free[: phrase.start]
            is_inner = any(map(schema.is_word, earlier)) and not schema.is_word(earlier[-1])
            if is_inner and phrase.type and phrase.orders:
                measure, high, _ = phrase.orders[0]
                values = np.where(
                    self._kb.nodes.of_type(phrase.type), schema.measures.values(measure), np.nan
                )
                best = np.flatnonzero(values == (np.nanmax if high else np.nanmin)(values))
                nodes = tuple(best[:MAX_NAMESAKES].tolist())
                if not any(phrase.start <= m.start < phrase.end for m in self._mentions):
                    self._mentions.append(Mention(phrase.start, phrase.end, nodes, 1.0))
                    self._blank(phrase.start, phrase.end)

    def _find_runs(self, words: Sequence[str]) -> list[guesses.Span]:
        """Punctuation ends a run. A name of several words is never split."""
        words = [
            _NAMED if word and not free else word
            for word, free in zip(words, self.free, strict=True)
        ]
        breaks = [n for n in self._after_punctuation if {*words[n - 1 : n + 1]} != {_NAMED}]
        return [
            (first + start, first + end)
            for first, last in pairwise([0, *breaks, len(words)])
            for start, end in guesses.runs(words[first:last], self._parser.is_frame)
        ]

    def _complete_names(self) -> None:
        """In "Parkinson's disease", a word that elsewhere puts the question is part of a name."""
        named = {mention.end for mention in self._mentions if mention.is_exact}
        for start, end in self._find_runs(self._in_runs) if self._kb.edge_count else ():
            end += self.words[end : end + 1] == ["s"]
            following = " ".join(self._in_runs[end : end + 1])
            if (
                following
                and following not in english.FUNCTION_WORDS
                and named.isdisjoint((end, end - 1))
            ):
                if self._parser.is_frame(following) and guesses.by_words(
                    self._kb, self.written(start, end + 1)
                ):
                    self._in_runs[end] = _NAMED

    def _find_negations(self) -> None:
        """A negation takes in the name or the run that follows, and any joined to that by "or"."""
        if not (places := [*filter(self._negates, range(1, len(self.words)))]):
            return
        schema, known = self._parser.schema, self._kb.index().count
        named = [(mention.start, mention.end) for mention in self._mentions]
        runs = self._find_runs(["" if w in _NO_THINGS else w for w in self._in_runs])
        things = named + [
            (start, end)
            for start, end in runs
            if known(self.words[start]) and self.words[end : end + 1] != ["by"]
            if not any(start <= first < end for first, _ in named)
        ]
        for place in places:
            later = range(place + 1, len(self.words))
            end = next((n for n in later if self.words[n] in english.CLAUSE_STARTS), later.stop)
            scope = sorted(span for span in things if place < span[0] < end)
            if not scope and (count := schema.count(self.words[place + 1 : end], self.words)):
                self._limits.append(limits.Limit(count, high=0))
            elif scope and self._excludes(
                place, scope[0] in named, any(a < place for a, _ in things)
            ):
                self._negated.append(scope[0])
                self._in_runs[place] = ""
                for (_, last), following in pairwise(scope):
                    if {"or", "nor"}.isdisjoint(self.words[last : following[0]]):
                        break
                    self._negated.append(following)

    def _excludes(self, place: int, is_of_a_name: bool, follows_a_thing: bool) -> bool:
        """Whether a negation rules something out. In "no sense of smell" it describes something."""
        word, earlier = self.words[place], self.words[:place]
        if not (
            follows_a_thing or (word != "no" and any(map(self._parser.schema.is_word, earlier)))
        ):
            return False
        is_firm = word not in ("no", "not", "t", "never") or earlier[-1] in ("but", "and", "with")
        return is_firm or is_of_a_name or not self._kb.edge_count

    def _negates(self, place: int) -> bool:
        word, start = self.free[place], self._spans[place][0]
        if word == "t":
            return self._head[start - 1] in "'’" and self.words[place - 1] != "can"
        return word in english.NEGATIONS or self.free[place - 1 : place + 1] == ["other", "than"]

    def _guess_by_words(self) -> None:
        """Only routes need guesses: the text of other nodes is matched as it is."""
        if not (self._kb.edge_count and (lexicon := self._parser.lexicon)):
            return
        words, named, is_plain = list(self._in_runs), set[int](), self._is_plain()
        for mention in (each for each in self._mentions if each.is_exact):
            named.update(range(mention.start, mention.end))
            if mention.strength >= _CERTAIN_MENTION and not is_plain:
                words[mention.start : mention.end] = [""] * (mention.end - mention.start)
        spans = (
            (start, end)
            for start, end in filter(guesses.could_name, self._find_runs(words))
            if any(
                n not in named
                and words[n] not in english.FUNCTION_WORDS
                and not words[n].isdecimal()
                for n in range(start, end)
            )
        )
        spans_tried = list(islice(spans, _MAX_GUESSES))
        if len(self._runs) == 2 and spans_tried == self._runs and lexicon.by_meaning:
            (start, last), (first, end) = self._runs
            if {"and", "or"}.issuperset(self.words[last:first]) and self._is_bare(start, end):
                self._whole = (start, end)
        for span in spans_tried:
            content = [w for w in self.words[slice(*span)] if w not in english.FUNCTION_WORDS]
            is_telling = not all(map(is_everyday, content))
            if not (is_telling or is_plain or content[1:]):
                continue
            found = guesses.by_words(self._kb, self.written(*span)) if is_telling else {}
            if lexicon.by_meaning and max(found.values(), default=0) < guesses.WELL_COVERED:
                self.unlinked[span] = found
            else:
                self.add_guess(guesses.guess(span, found, is_by_meaning=False))
        if self._whole:
            self.unlinked[self._whole] = {}

    def _has_known_word(self) -> bool:
        parser = self._parser
        content = (word for word in self.words if word not in english.FUNCTION_WORDS)
        return any(parser.speller.knows(word) or parser.schema.is_word(word) for word in content)

    def _is_plain(self) -> bool:
        """Whether it has one thing to go by, and no word that asks for something else."""
        if len(self._runs) != 1 or sum(m.strength >= _CERTAIN_MENTION for m in self._mentions) > 1:
            return False
        return self._is_bare(*self._runs[0])

    def _is_bare(self, start: int, end: int) -> bool:
        return english.AROUND_PLAIN.issuperset(
            [*self.words[self._opening : start], *self.words[end:]]
        )

    def _closest(self) -> dict[int, float]:
        """What a plain query may mean: its guess, or else the one name that it has."""
        for guess in self._guesses[:1]:
            behind = (guess.closeness[0] - each for each in guess.closeness)
            return dict(zip(guess.nodes, (1 - _STEEPNESS * x for x in behind), strict=True))
        named = [m for m in self._mentions if m.is_exact and (m.start, m.end) in self._runs]
        return dict.fromkeys(named[0].nodes, 1.0) if named and self._kb.edge_count else {}

    def _wording(self, mentions: Sequence[Mention]) -> tuple[str, ...]:
        """Its words and pairs of words, with each name as its type, and its first words again."""
        nodes, tokens = self._kb.nodes, [text.stem(word) if word else "" for word in self.free]
        for mention in sorted(mentions, key=lambda mention: bool(mention.closeness), reverse=True):
            if not (self.free[mention.start] and self._parser.is_frame(self.free[mention.start])):
                tokens[mention.start : mention.end] = [""] * (mention.end - mention.start)
                tokens[mention.start] = f"<{nodes.type_names[nodes.types[mention.nodes[0]]]}>"
        kept = [(token, word) for token, word in zip(tokens, self.words, strict=True) if token]
        content = [t for t, word in kept if t[0] == "<" or word not in english.FUNCTION_WORDS]
        tokens = ["^", *(token for token, _ in kept), "$"]
        early = [f"early {token}" for token in content[:_EARLY_WORDS]]
        ends = [f"first {token}" for token in content[:1]] + [f"last {t}" for t in content[-1:]]
        return tuple(dict.fromkeys([*tokens, *text.pairs(tokens), *early, *ends]))
