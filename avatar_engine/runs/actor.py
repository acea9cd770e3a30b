"""Using an optimized actor."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from avatar_engine.agents.agent import Agent
from avatar_engine.agents.reader import Reader
from avatar_engine.core.errors import AvatarError, InputError, suggest
from avatar_engine.core.example import Example
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.queries import check_length
from avatar_engine.core.record import RunRecord
from avatar_engine.core.trajectory import RANKED, UNSCORED, Step, Trajectory
from avatar_engine.data.folder import tools_file
from avatar_engine.data.own_code import read_tools
from avatar_engine.models.budget import Budget
from avatar_engine.models.chat import OutageError, RefusedError
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.rollouts import Acts
from avatar_engine.optimizer.run_folder import RunFolder
from avatar_engine.retrieval.components import PROGRAM, SHORTLIST, advice_in, rule_for
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.program.ranker import Ranker
from avatar_engine.runs.acting import actor_for, models_for
from avatar_engine.runs.knowledge import for_run
from avatar_engine.runs.options import for_use, of_actor, supervised, usable
from avatar_engine.tools.tool import WITHIN, Result, Tool

T = TypeVar("T")

_REPORTED = 5


class Actor:
    """A policy with its knowledge base, tools and model. Get one from `load_actor`."""

    def __init__(
        self,
        policy: Policy,
        kb: KnowledgeBase | None,
        inputs: tuple[str, ...],
        acts: Acts,
        within: Callable[[ModelRegistry], Acts],
    ) -> None:
        self.policy, self.kb, self.inputs = policy, kb, inputs
        self._acts, self._within = acts, within

    def __repr__(self) -> str:
        return f"<Actor {self.policy.id}: {len(self.policy.playbook)} rules>"

    def ask(
        self, query: str = "", *, k: int = RANKED, inputs: Mapping[str, str] | None = None
    ) -> Trajectory:
        """`.answer` is the answer, `.ids` the best `k` nodes, and `.steps` how it got there.

        If a program's `.steps` is empty, nothing matched and the order means nothing. If the
        model's server gives no proper reply, this raises `AvatarError`.
        """
        [done] = self.ask_many([Example("", query, inputs=inputs or {})], k=k)
        if done.status in UNSCORED:
            raise AvatarError(f"{(done.error or '').rstrip('.')}.")
        return done

    def ask_many(
        self, queries: Iterable[str | Example], *, k: int = RANKED
    ) -> Iterator[Trajectory]:
        """The same for many queries, in order, and much faster. An outage shows in `.status`."""
        listed = [queries] if isinstance(queries, str) else queries
        examples = [self._bare(q if isinstance(q, Example) else Example("", q)) for q in listed]
        if k < 1:
            raise InputError("k must be at least 1.")
        return self._acts(self.policy, examples, k)

    def as_tool(self, name: str, description: str) -> Callable[[str], str]:
        """A function from a query to this actor's answer, to be one of another agent's tools.

        Among a task's tools it shares that agent's budget, supervisor and trace.
        """

        def named(function: Callable[[str], T]) -> Callable[[str], T]:
            function.__name__, function.__doc__ = name, description
            return function

        def within(host: ModelRegistry) -> Callable[[str], Result]:
            acts = self._within(host)

            def inside(query: str) -> Result:
                return self._report(acts, query)

            return named(inside)

        def alone(query: str) -> str:
            return self._report(self._acts, query).text

        setattr(alone, WITHIN, within)
        Tool(named(alone))  # refuses a name that cannot be a tool's
        return alone

    def explain(self, query: str, node: str) -> tuple[Step, ...]:
        """The parts of any node's score for a query under a program, largest first."""
        return self._why(query, [node])[0]

    def _why(self, query: str, nodes: Sequence[str]) -> list[tuple[Step, ...]]:
        program = self._acts.program if isinstance(self._acts, Reader) else self._acts
        if not isinstance(program, Ranker):
            raise InputError("an agent gives nodes no scores. See the .steps of its answer.")
        scored = program.score(self.policy, [query])
        explanations = (scored.why(0, program.kb.nodes.position(node)) for node in nodes)
        return [tuple(part.as_step() for part in parts) for parts in explanations]

    def _report(self, acts: Acts, query: str) -> Result:
        [done] = acts(self.policy, [self._bare(Example("0", query))], _REPORTED)
        if done.status in UNSCORED:
            raise (OutageError if done.status == "outage" else RefusedError)(done.error or "")
        inner = tuple(done.messages) if isinstance(acts, Agent) else ()
        if done.status != "ok":
            return Result(f"Error: {done.error}.", "exception", inner=inner)
        if self.kb and done.ids and not isinstance(acts, Reader):
            names = (f"[{n}] {self.kb.nodes.label(self.kb.nodes.position(n))}" for n in done.ids)
            return Result("\n".join(names), inner=inner)
        return Result(done.answer or "(empty)", inner=inner)

    def _bare(self, example: Example) -> Example:
        """Without its answers, and with its inputs in the order that the policy learned."""
        if not isinstance(example.query, str):
            raise InputError("a query must be a string. For several, use ask_many.")
        if not example.text.strip():
            raise InputError("the query is empty. Give some text.")
        check_length(example)
        order = [name for name in self.inputs if name in example.inputs]
        if self.inputs and (odd := [name for name in example.inputs if name not in order]):
            raise InputError(
                f"there is no input {odd[0]!r}.{suggest(odd[0], self.inputs)} "
                f"This actor's inputs are {', '.join(self.inputs)}."
            )
        inputs = {name: example.inputs[name] for name in order or example.inputs}
        return Example(example.id, example.query, inputs=inputs)


def load_actor(
    run: str | PathLike[str],
    *,
    tools: Sequence[Callable[..., Any]] = (),
    program: Sequence[Mapping[str, Any]] | None = None,
    config: str | Path | None = None,
    **settings: Any,
) -> Actor:
    """Load the best policy of a run or a bundle. Its folder can be moved.

    Pass `tools` again if the task was given them in Python, or to replace any by name. `program`
    replaces the policy's signals, as in a bundle's program.py. `settings`, such as `model` and
    `base_url`, override the run's. A program whose task had answers reads them with a model.
    """
    return Loaded(RunFolder(Path(run)), config, settings, program).actor(tools)


class Loaded:
    """A saved run, opened as far as can be done without loading a language model."""

    def __init__(
        self,
        folder: RunFolder,
        config: str | Path | None,
        settings: Mapping[str, Any],
        program: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        record, policy = usable(folder), folder.policy()
        policy = policy if program is None else _with_program(policy, program)
        chosen = for_use(config, settings, of_actor(folder))
        models = models_for(chosen.deployed(), Budget(chosen.limits), saved_url=record.base_url)
        models.adapters = folder.adapters
        self.kb = for_run(folder.knowledge(), folder, models, policy) if record.task.nodes else None
        self.kind = record.actor
        if record.task.reading and "actor" in models:
            self.kind, policy = "reader", policy.but(instructions=record.task.reading)
        self.policy = supervised(policy, chosen) if self.kind == "agent" else policy
        self.folder, self.record, self.settings, self.models = folder, record, chosen, models

    def actor(self, tools: Sequence[Callable[..., Any]] = (), warm: bool = False) -> Actor:
        if self.kind != "program":
            self.models.actor(self.policy[ADAPTER])
        given = _tools(self.folder, self.record, tools)
        acts = self.acts(given, self.models)
        if warm:
            self.warm(acts)
        inputs, within = self.record.task.inputs, self.models.within
        return Actor(
            self.policy, self.kb, inputs, acts, lambda host: self.acts(given, within(host))
        )

    def acts(self, tools: Sequence[str | Callable[..., Any]], models: ModelRegistry) -> Acts:
        on_answers = self.record.task.on_answers
        return actor_for(self.kind, self.kb, tools, self.settings, models, on_answers)

    def warm(self, acts: Acts) -> None:
        program = acts.program if isinstance(acts, Reader) else acts
        if isinstance(program, Ranker):
            program.warm(self.policy, self.record.task.sample or "query")
        if self.kb and (self.kind == "agent" or self.policy[SHORTLIST]):
            self.kb.warm()


def _with_program(policy: Policy, signals: Sequence[Mapping[str, Any]]) -> Policy:
    if not (policy[PROGRAM] and signals):
        raise InputError("program is for a run that has one, and needs at least one signal.")
    new = Policy(program=signals)[PROGRAM]
    known = {rule.id: rule for rule in policy.playbook}
    rules = (known.get(signal.id) or rule_for(signal) for signal in new)
    return policy.but(program=new, playbook=(*rules, *advice_in(policy)))


def _tools(
    folder: RunFolder, record: RunRecord, given: Sequence[Callable[..., Any]]
) -> list[str | Callable[..., Any]]:
    """The run's copy of tools.py runs as if in the task's folder, if that is still there."""
    task, own = record.task, {Tool(tool).name: tool for tool in given}
    if set(task.own_tools) - set(own) and folder.tools.is_file():
        original = tools_file(task.source)
        try:
            saved, _ = read_tools(folder.tools, original.parent if original else None)
        except InputError as error:
            home = folder.tools.parent
            hint = f" The task's folder is gone: copy what tools.py needs into {home}."
            raise InputError(f"{error}.{hint * (not original)}") from None
        own = {Tool(tool).name: tool for tool in saved} | own
    if missing := [name for name in task.own_tools if name not in own]:
        raise InputError(
            f"this run's agent needs tools that were given in Python: {', '.join(missing)}. "
            f"Use load_actor(run, tools=[...]), or put them in {folder.tools}."
        )
    return [own.get(name, name) for name in task.tools]
