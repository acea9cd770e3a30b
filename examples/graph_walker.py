"""An actor of your own. Try: avatar optimize starter --actor examples/graph_walker.py:Walker"""

from collections import Counter

import avatar_engine as avatar


class Walker(avatar.Actor):
    """Follows one relation from the entity that a query names. Cue words say which."""

    def __init__(self, context: avatar.Context) -> None:
        super().__init__(context)
        assert context.kb is not None, "this actor needs a task with nodes and edges"
        self.graph = avatar.retrieval_tools(context.kb, "none")

    def initial_policy(self, task: avatar.Task) -> avatar.Policy:
        return avatar.Policy(cues={})

    def run(self, policy: avatar.Policy, example: avatar.Example) -> list[str]:
        votes = Counter(policy["cues"].get(word) for word in example.query.lower().split())
        ways = sorted(self.ways(example.query), key=lambda way: -votes[way[0]])
        return [node for _, nodes in ways for node in nodes]

    def ways(self, query: str) -> list[tuple[str, list[str]]]:
        named = self.graph.link_entities(query)
        return [way for node in named for way in self.graph.get_relation_dict(node).items()]

    def comparators(self, search: avatar.SearchContext) -> list[avatar.Comparator]:
        return [self.new_cues]

    def new_cues(self, epoch: avatar.Epoch) -> list[avatar.Policy]:
        fixes = Counter[tuple[str, str]]()
        for example, _ in epoch.negatives:
            for relation, nodes in self.ways(example.query):
                if set(nodes) & set(example.answer_ids):
                    fixes.update((word, relation) for word in example.query.lower().split()[:3])
        cues = epoch.policy["cues"]
        return [epoch.policy.but(cues=cues | {w: r}) for (w, r), _ in fixes.most_common(8)]
