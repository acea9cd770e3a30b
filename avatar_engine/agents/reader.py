"""QA over a knowledge base: a program retrieves passages, and a model answers from them."""

from collections.abc import Generator, Sequence
from dataclasses import replace

from avatar_engine.agents.agent import Agent
from avatar_engine.core.example import Example
from avatar_engine.core.messages import Message
from avatar_engine.core.policy import Policy
from avatar_engine.core.tokens import shorten
from avatar_engine.core.trajectory import RANKED, Step, Trajectory, messages_of
from avatar_engine.retrieval.program.ranker import Ranker
from avatar_engine.retrieval.signals import WHOLE

_KEPT_CHARACTERS = 300


class Reader:
    def __init__(self, program: Ranker, agent: Agent, passages: int) -> None:
        self.program, self.agent, self._passages = program, agent, passages

    def __call__(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED
    ) -> Generator[Trajectory, None, None]:
        nodes = self.program.kb.nodes
        found = list(self.program(policy, examples, max(k, self._passages)))
        episodes = self.agent.episodes(policy, examples)
        passages = [
            [nodes.column(WHOLE)[nodes.position(node)] for node in ranked.ids[: self._passages]]
            for ranked in found
        ]
        for episode, texts in zip(episodes, passages, strict=True):
            if texts:
                question = f"Question: {episode.example.prompt}"
                episode.messages[-1] = Message("user", [*texts, question])
        for done, ranked, texts in zip(self.agent.play(episodes), found, passages, strict=True):
            if ranked.status != "ok":  # a signal's model refused the query
                yield ranked
                continue
            shown = zip(ranked.ids, texts, strict=False)
            seen = "\n".join(f"[{node}] {shorten(text, _KEPT_CHARACTERS)}" for node, text in shown)
            retrieval = Step("", "retrieve", {"k": self._passages}, seen)
            yield replace(
                done,
                ids=ranked.ids[:k],
                ranks=ranked.ranks,
                grades=ranked.grades,
                messages=(*messages_of([retrieval]), *done.messages),
                seconds=done.seconds + ranked.seconds,
                usage=done.usage.plus(ranked.usage),
            )
