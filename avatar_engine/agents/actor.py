"""Actors whose policy is a prompt: the base of all such, and the built-in agent."""

import json
import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial

from avatar_engine.agents import prompt, texts
from avatar_engine.agents.agent import Agent
from avatar_engine.agents.comparators import rules, thresholds
from avatar_engine.agents.comparators.contrast import Contrast
from avatar_engine.agents.comparators.deletions import Ablation
from avatar_engine.agents.comparators.demo_sets import DemoSets
from avatar_engine.agents.comparators.demos import DemoComparator, Recall, best_training_rows
from avatar_engine.agents.comparators.editor import Editor, built_in_texts
from avatar_engine.agents.comparators.mending import Mender
from avatar_engine.agents.components import TOOL_NOTES
from avatar_engine.core import tokens
from avatar_engine.core.answers import labels
from avatar_engine.core.errors import InputError
from avatar_engine.core.example import Example
from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.trajectory import RANKED, Trajectory
from avatar_engine.core.usage import Load, Workload
from avatar_engine.data import user
from avatar_engine.data.task import Task
from avatar_engine.models.budget import Budget
from avatar_engine.optimizer.actor import NEEDS_MODEL, Actor, Context, Numbered, numbered
from avatar_engine.optimizer.advisor import Advisor
from avatar_engine.optimizer.comparator import Comparator, Epoch, SearchContext, on_failures
from avatar_engine.retrieval.components import advice_in
from avatar_engine.retrieval.tools import toolbox

log = logging.getLogger(__name__)

_PROMPT_TIME = 0.04


class PromptActor(Actor):
    """An actor that shows its policy to a language model, as `system_prompt` writes it.

    It comes with the comparators that add rules, describe tools and choose demos.
    """

    needs_answers = False

    def system_prompt(self, policy: Policy, example: Example) -> str:
        """The policy's instructions and rules, and the demos that are nearest to this query."""
        return prompt.prompter(policy)(example.prompt)

    def check(self, task: Task) -> None:
        super().check(task)
        warn_of_unseen_columns(task)

    def initial_policy(self, task: Task) -> Policy:
        return prompt.first_policy(task)

    def comparators(self, search: SearchContext) -> Sequence[Comparator]:
        task, settings, models = search.task, self.context.settings, self.context.models
        editor, recorder = Editor(self.tools, search.guard), search.recorder
        if settings.comparator == "blind":
            return [on_failures(rules.UncontrastedComparator(editor, Advisor(models["actor"])))]
        if settings.student_model:  # demos would only repeat, at a cost, what its weights hold
            edits: Comparator = rules.CountingComparator(task, editor)
            if search.advisor:
                edits = rules.AdvisedComparator(task, editor, search.advisor, Contrast(editor))
            can_be_told = search.advisor or not settings.constrained
            return [on_failures(_sparing(edits, models.budget))] if can_be_told else []
        ablation = Ablation(editor, lambda policy: {texts.INSTRUCTIONS: task.instructions})
        if task.has_user:  # a demo has one query, and would act on what was said later
            return rules.editing(search, editor, ablation, Contrast(editor))
        recall = partial(best_training_rows, recorder.store, recorder.record, task)
        contrast, demos = self._from_experience(search, editor, recall)
        editing = rules.editing(search, editor, ablation, contrast)
        if labels(task.train) and not self.tools:  # the nearest rows tell more than single words
            return [on_failures(demos), *editing]
        return [*editing, on_failures(demos)]

    def _from_experience(
        self, search: SearchContext, editor: Editor, recall: Recall
    ) -> tuple[Contrast, Comparator]:
        """What contrasts its failures, and what proposes its demos."""
        shots, drew_on = self.context.settings.demos, search.recorder.drew_on
        return Contrast(editor), DemoComparator(search.task, editor, shots, recall, drew_on)

    def evidence(self, task: Task, epoch: Epoch) -> Sequence[str]:
        descriptions = {name: tool.description for name, tool in self.tools.items()}
        return rules.evidence(task, descriptions, epoch)

    def named_texts(self, policy: Policy) -> dict[str, str]:
        return super().named_texts(policy) | built_in_texts(self.tools, policy)

    def texts(self, policy: Policy) -> list[str]:
        """Demos are meant to be training examples, and a program is no prose."""
        others = policy.but(playbook=advice_in(policy), **dict.fromkeys(prompt.NOT_PROSE))
        return [*super().texts(others), *(note.description for note in policy[TOOL_NOTES])]

    def prompt_tokens(self, policy: Policy) -> int:
        return prompt.size(policy)

    def files(self, policy: Policy) -> dict[str, str]:
        described = {note.name: note.description for note in policy[TOOL_NOTES]}
        schemas = [tool.schema(described.get(name)) for name, tool in self.tools.items()]
        listed = json.dumps(schemas, indent=1, ensure_ascii=False) if schemas else ""
        readable = {"prompt.txt": prompt.prompter(policy)(""), "tools.json": listed}
        return readable | texts.files(policy)


class AgentActor(PromptActor):
    """The built-in agent: a model in a short loop with the task's tools."""

    name = "agent"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings, models, kb = context.settings, context.models, None
        if context.encoders:  # only tools use vectors
            kb = context.kb if context.tools else context.encoders.kb(None)
        brief = bool(settings.constrained)
        tools = toolbox.for_agent(context.tools, kb, models, settings.reranker, brief)
        retrieves, self._kb = None if context.on_answers else kb, kb
        self.agent = Agent(models, tools, settings, retrieves, context.environment)
        self.tools = {tool.name: tool for tool in context.environment_tools} | self.agent.tools

    def run(self, policy: Policy, example: Example) -> Trajectory:
        return next(self.agent(policy, [example]))

    def run_many(
        self, policy: Policy, examples: Sequence[Example], k: int = RANKED, scored: bool = False
    ) -> Generator[Numbered, None, None]:
        if scored:
            return self.agent.as_completed(policy, examples, k)
        return numbered(self.agent(policy, examples, k))

    def check(self, task: Task) -> None:
        require_model(self.context)
        if task.needs_user_model and "user" not in self.context.models:
            raise InputError(user.NEEDS_MODEL)
        if self.tools:
            warn_of_unseen_columns(task)
        else:
            super().check(task)

    def initial_policy(self, task: Task) -> Policy:
        tools, constrained = bool(self.tools), bool(self.context.settings.constrained)
        return self.adapt(prompt.first_policy(task, tools=tools, constrained=constrained))

    def baselines(self, task: Task) -> Mapping[str, Policy]:
        self.warm(first := self.initial_policy(task), "")  # here, where its progress shows
        return {"react" if self.tools else "no-tools": first}

    def comparators(self, search: SearchContext) -> Sequence[Comparator]:
        """The supervisor's thresholds can gain by saving tokens, so they need no failure."""
        return [thresholds.proposals, *super().comparators(search)]

    def _from_experience(
        self, search: SearchContext, editor: Editor, recall: Recall
    ) -> tuple[Contrast, Comparator]:
        """With no tools, a failure's given answer is already all that mending could make."""
        task, settings, drew_on = search.task, self.context.settings, search.recorder.drew_on
        if self.ranks or settings.constrained:
            return super()._from_experience(search, editor, recall)
        mend = None
        if settings.mend and (self.tools or not all(example.answer for example in task.train)):
            mend = Mender(search, self.agent, self.tools, self.context.models, settings.mend)
        if not self.tools:
            pool = DemoComparator(task, editor, settings.demos, recall, drew_on, as_turns=True)
            return Contrast(editor, mend), pool
        sets = DemoSets(task, editor, settings.demos, recall, drew_on)
        return Contrast(editor, mend, sets.added_to), sets

    def mending_episodes(self, high: bool) -> int:
        settings = self.context.settings
        if not self.tools or settings.student_model:
            return 0
        return settings.mend if high else settings.mend // 3

    def cost(self, task: Task, work: Workload) -> dict[str, Load]:
        settings, models = self.context.settings, self.context.models
        first = work.query_tokens + prompt.size(self.initial_policy(task)) + work.learned_tokens
        first += 16 + sum(tokens.estimate(json.dumps(t.schema())) for t in self.tools.values())
        turns = (settings.max_steps + 1 if work.high else 3) if self.tools else 1
        user_turns = task.user_turns(settings.max_user_turns, work.high)
        turns = round(turns * (1 + user_turns))
        observation = settings.max_observation / 4 if work.high else 250
        history = (turns - 1) / 2 * (min(work.output_tokens("actor", 80), 200) + observation)
        loads = {"actor": work.calls("actor", work.rollouts * turns, first + history, 80)}
        if "supervisor" in models:  # at most, it is asked about every step
            calls = work.rollouts * (turns - 1) * (1 if work.high else 0.25)
            loads["supervisor"] = work.calls("supervisor", calls, observation + 800, 200)
        if "user" in models:
            calls = work.rollouts * (turns - 1 if work.high else 1)
            if task.needs_user_model and "ask_user" not in self.tools:
                calls = work.rollouts * (1 + user_turns)
            loads["user"] = work.calls("user", calls, work.query_tokens + 200, 40)
        if "embedding" in models and self._kb and work.high:  # each search embeds its query alone
            loads["embedding"] = Load(work.texts_to_embed, 0, 0)
        return loads

    def adapt(self, policy: Policy) -> Policy:
        settings = self.context.settings
        return policy.but(supervisor=settings.supervisor if settings.supervised else None)

    def warm(self, policy: Policy, query: str) -> None:
        if self._kb:
            self._kb.warm()


def require_model(context: Context) -> None:
    if "actor" not in context.models:
        who = "answering in words" if context.on_answers else "an agent"
        raise InputError(f"{context.task_name}: {who} needs a language model. {NEEDS_MODEL}")


def warn_of_unseen_columns(task: Task) -> None:
    if unseen := task.unread_columns:
        message = "The model is not shown these columns: %s. See inputs in task.toml."
        log.warning(message, ", ".join(unseen))


def _sparing(comparator: Comparator, budget: Budget) -> Comparator:
    """Under a time limit, an epoch's proposals take little of it: training needs it more."""

    def proposals(epoch: Epoch) -> Iterator[Proposal | Policy]:
        floor = (1 - _PROMPT_TIME) * budget.seconds_left
        for proposal in comparator(epoch):
            yield proposal
            if budget.seconds_left < floor:
                break

    return proposals
