"""What every learned program has, whatever its training queries: a lexicon and built-in rules."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.components import PROGRAM, Lexicon, TypeClassifier, rule_for, senses_in
from avatar_engine.retrieval.learner.lexicon import learn_lexicon
from avatar_engine.retrieval.learner.linear_models import fit_type_classifier
from avatar_engine.retrieval.learner.probes import DESCRIBED, make_probes
from avatar_engine.retrieval.parsing.query import ParsedQuery
from avatar_engine.retrieval.program.ranker import Ranker

IMAGE_WEIGHT = 10.0
"""With it, a score is about the logit that the image encoder was trained on."""
_DECISIVE = 30.0
_AS_GOOD = 3.0  # how far below the best score a node may be, for a superlative to choose it
_MAX_QUERIES = 5000
_BEARABLE = 0.25
_PROBES_PER_QUERY, _PROBES = 0.08, (12, 80)  # of each kind; the fewest and the most


class Basics:
    """Each part is made from the training queries when it is first needed."""

    def __init__(self, ranker: Ranker, train: Sequence[Example]) -> None:
        self.ranker, self._train = ranker, train[:_MAX_QUERIES]

    def added_to(self, policy: Policy) -> Policy:
        own = {signal.id for signal in policy[PROGRAM]}
        program = (*policy[PROGRAM], *(x for x in self._signals if x.id not in own))
        was, now = ({x.id for x in senses} for senses in (senses_in(policy), self._lexicon.senses))
        playbook = [rule for rule in policy.playbook if rule.id not in was - now]
        playbook += [
            *map(rule_for, program[len(own) :]),
            *(rule_for(x) for x in self._lexicon.senses if x.id not in was),
        ]
        return policy.but(program=program, lexicon=self._lexicon, playbook=playbook)

    @cached_property
    def probes(self) -> list[Example]:
        count = int(np.clip(_PROBES_PER_QUERY * len(self._train), *_PROBES))
        kinds = make_probes(self.ranker.kb, self._train, count, seed=0)
        return [probe for probes in kinds.values() for probe in probes]

    @cached_property
    def classifier(self) -> TypeClassifier | None:
        parser = self.ranker.parser(Policy(lexicon=self._lexicon))
        return fit_type_classifier(parser, [*self._train, *self.probes])

    @cached_property
    def _lexicon(self) -> Lexicon:
        return learn_lexicon(self.ranker.kb, self._train)

    @cached_property
    def _signals(self) -> s.Program:
        return _built_in_signals(self.ranker, self._lexicon, self._train)


def _built_in_signals(ranker: Ranker, lexicon: Lexicon, train: Sequence[Example]) -> s.Program:
    """Those that can apply to this knowledge base, and that its training queries bear out."""
    kb = ranker.kb
    by_image = (
        [s.Signal(recipe=s.ImageMatch(query="image"), weight=IMAGE_WEIGHT)]
        if kb.nodes.has_images
        else []
    )
    if not (kb.nodes.has_text or kb.edge_count):
        return tuple(by_image)
    signals = [s.Signal(recipe=s.Alone(), weight=2 * _DECISIVE)] if any(kb.nodes.names) else []
    signals.append(s.Signal(recipe=s.Negated(), weight=-_DECISIVE))
    if has_measures := bool(kb.measures.fields or kb.edge_count):
        signals.append(s.Signal(recipe=s.Limits(), weight=_DECISIVE))
    policy = Policy(lexicon=lexicon)
    parsed_queries = ranker.parser(policy)(train)
    cases = list(zip(train, parsed_queries, strict=True))
    kept = [signal for signal in signals if _is_borne_out(ranker, policy, signal, cases)]
    kept += by_image  # a search by image works, whether or not any training query was one
    if kb.edge_count and any(isinstance(signal.recipe, s.Alone) for signal in kept):
        kept.append(s.Signal(recipe=s.Closest(), weight=_DECISIVE))
    if any(kb.nodes.texts):
        kept.append(DESCRIBED)
    return (*kept, *([s.Signal(recipe=s.Superlative(), weight=_AS_GOOD)] if has_measures else ()))


def _is_borne_out(
    ranker: Ranker, policy: Policy, signal: s.Signal, cases: Sequence[tuple[Example, ParsedQuery]]
) -> bool:
    """Whether it seldom puts other nodes before all the answers."""
    assert isinstance(signal.recipe, s.NodeRecipe)
    applied = against = 0
    for example, parsed in (
        case for case in cases if case[1].alone or case[1].limits or case[1].negated
    ):
        values = ranker.node_signals(policy, [parsed])(signal.recipe)
        scores = signal.weight * (values if isinstance(values, np.ndarray) else values.toarray())[0]
        answers = [*map(ranker.kb.nodes.position, example.answer_ids)]
        applied += bool(np.any(scores))
        against += bool(scores[answers].max() < scores.max())
    return against <= _BEARABLE * applied
