"""Using a run's actor: asking it in Python, and serving it."""

import gc
import secrets
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from avatar_engine.config import Settings
from avatar_engine.core import images, workers
from avatar_engine.core.errors import AvatarError, InputError, missing_extra, suggest
from avatar_engine.core.example import Example
from avatar_engine.core.policy import ADAPTER, Policy
from avatar_engine.core.queries import check_length
from avatar_engine.core.record import RunRecord
from avatar_engine.core.trajectory import RANKED, UNSCORED, Step, Trajectory
from avatar_engine.models import keys, streaming
from avatar_engine.models.budget import Budget
from avatar_engine.models.chat import OutageError, RefusedError
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.optimizer.actor import Actor, Context, in_order
from avatar_engine.optimizer.run_folder import slug
from avatar_engine.report.terminal import Watcher, console, plain
from avatar_engine.retrieval.components import PROGRAM, advice_in, rule_for, senses_in
from avatar_engine.retrieval.encoders import Encoders
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.filters import allowed
from avatar_engine.retrieval.tools.kb_tools import RetrievalTools
from avatar_engine.runs.actors import ActorSource
from avatar_engine.runs.saved import Function, SavedRun, load_models
from avatar_engine.runs.settings import for_use, models_for
from avatar_engine.serving.conversation import ChatReply, Conversations, Messages
from avatar_engine.serving.deployment import Deployed, Deployment, remembering
from avatar_engine.serving.reloading import forget_modules, reloading_on_signals
from avatar_engine.serving.service import Service
from avatar_engine.store.reader import DEFAULT_STORE
from avatar_engine.store.spool import Spool
from avatar_engine.tools.tool import WITHIN, Result, Tool

T = TypeVar("T")

_REPORTED = 5
_PORT = 8000
_BATCH = 16
_QUICK_WORKERS = 2


class LoadedActor:
    """An actor with the policy that it learned, ready to answer. Get one from `load_actor`."""

    def __init__(
        self, source: ActorSource, context: Context, policy: Policy, inputs: tuple[str, ...] = ()
    ) -> None:
        self._source, self.actor = source, source.make(context)
        self.policy, self.inputs = self.actor.adapt(policy), inputs
        self._conversations = Conversations()

    @property
    def kb(self) -> KnowledgeBase | None:
        encoders = self.actor.context.encoders
        return encoders.loaded() if encoders else None

    def __repr__(self) -> str:
        return f"<LoadedActor {self.policy.id}: {len(self.policy.playbook)} rules>"

    def ask(
        self,
        query: str = "",
        *,
        k: int = RANKED,
        inputs: Mapping[str, str] | None = None,
        where: Mapping[str, Any] | None = None,
        image: Any = None,
    ) -> Trajectory:
        """`.answer` is the answer, `.ids` the best `k` nodes, and `.steps` how it got there.

        A program also gives `.scores` and a `.confidence`, and no ids where nothing matches. It
        ranks only the nodes that `where` allows, such as `{"price": {"$lt": 20}}`. If the model's
        server gives no proper reply, this raises `AvatarError`.

        `image` is a part of the query: a path, a `data:` URL, a file's bytes or a Pillow image.
        """
        example = Example("", query, inputs=inputs or {}, where=where or {}, image=image)
        return self._answered(example, k)

    def chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        on_text: Callable[[str], object] | None = None,
        k: int = _REPORTED,
        inputs: Mapping[str, str] | None = None,
    ) -> ChatReply:
        """The actor's next turn in a conversation. `messages` and `tools` are in OpenAI's form.

        The reply has `.text`, `.tool_calls` of those tools for you to run, the `.trajectory`, and
        the `.message` to add to `messages`. `on_text` gets the text in pieces, as it is written.
        """
        example = self._conversations.example(messages, tools, inputs or {})
        stream = streaming.AnswerStream(on_text) if on_text else None
        with _streaming(self, example, stream) if stream else nullcontext():
            trajectory = self._answered(example, k)
        ranked = self.kb if self.actor.ranks else None
        reply = self._conversations.reply(example, trajectory, ranked, k)
        if stream:
            stream.finish(reply.text)
        return reply

    def _answered(self, example: Example, k: int) -> Trajectory:
        [trajectory] = self.ask_many([example], k=k)
        if trajectory.status in (*UNSCORED, "exception"):
            raise AvatarError(f"{(trajectory.error or '').rstrip('.')}.")
        return trajectory

    def ask_many(
        self,
        queries: Iterable[str | Example],
        *,
        k: int = RANKED,
        where: Mapping[str, Any] | None = None,
    ) -> Iterator[Trajectory]:
        """The same for many queries, in order, and much faster. An outage shows in `.status`."""
        listed = [queries] if isinstance(queries, str) else queries
        given = (each if isinstance(each, Example) else Example("", each) for each in listed)
        examples = [self.checked(replace(each, where=where) if where else each) for each in given]
        if k < 1:
            raise InputError("k must be at least 1.")
        return in_order(self.actor.run_many(self.policy, examples, k))

    def as_tool(self, name: str, description: str) -> Callable[[str], str]:
        """A function from a query to this actor's answer, to be one of another agent's tools.

        Among a task's tools it shares that agent's budget, supervisor and trace.
        """

        def named(function: Callable[[str], T]) -> Callable[[str], T]:
            function.__name__, function.__doc__ = name, description
            return function

        def within(host: ModelRegistry) -> Callable[[str], Result]:
            context = self.actor.context
            actor = self._source.make(replace(context, models=context.models.within(host)))

            def inside(query: str) -> Result:
                return self._report(actor, query)

            return named(inside)

        def alone(query: str) -> str:
            return self._report(self.actor, query).text

        setattr(alone, WITHIN, within)
        Tool(named(alone))  # refuses a name that cannot be a tool's
        return alone

    def explain(self, query: str, node: str, *, image: Any = None) -> tuple[Step, ...]:
        """The parts of any node's score for a query under a program, largest first."""
        if not self.actor.scores_nodes:
            raise InputError(
                f"this {self.actor.name} gives nodes no scores. See the .steps of its answer."
            )
        return self.actor.explain(
            self.policy, Example("", query, image=image) if image else query, [node]
        )[0]

    def _report(self, actor: Actor, query: str) -> Result:
        [trajectory] = in_order(
            actor.run_many(self.policy, [self.checked(Example("0", query))], _REPORTED)
        )
        if trajectory.status in UNSCORED:
            raise (OutageError if trajectory.status == "outage" else RefusedError)(
                trajectory.error or ""
            )
        inner = tuple(trajectory.messages) if actor.tools else ()
        if trajectory.status != "ok":
            return Result(f"Error: {trajectory.error}.", "exception", inner=inner)
        if self.kb and trajectory.ids and actor.ranks:
            names = (
                f"[{n}] {self.kb.nodes.label(self.kb.nodes.position(n))}" for n in trajectory.ids
            )
            return Result("\n".join(names), inner=inner)
        return Result(trajectory.answer or "(empty)", inner=inner)

    def checked(self, example: Example) -> Example:
        """Without its answers, and with its inputs in the order that the policy learned."""
        if not isinstance(example.query, str):
            raise InputError("a query must be a string. For several, use ask_many.")
        if not (example.text.strip() or example.image):
            raise InputError("the query is empty. Give some text.")
        if example.image and not self.actor.takes_images(self.policy):
            raise InputError(
                "this actor reads only text: it was optimized on a task with no image."
            )
        if example.image:
            images.decode(example.image, side=1)
        check_length(example)
        if example.where:
            if not (self.actor.scores_nodes and self.kb and isinstance(example.where, Mapping)):
                raise InputError("where takes filters by field, and is for a program or a reader.")
            allowed(self.kb, example.where)
        order = [name for name in self.inputs if name in example.inputs]
        if self.inputs and (odd := [name for name in example.inputs if name not in order]):
            raise InputError(
                f"there is no input {odd[0]!r}.{suggest(odd[0], self.inputs)} "
                f"This actor's inputs are {', '.join(self.inputs)}."
            )
        inputs = {name: example.inputs[name] for name in order or example.inputs}
        return replace(example.without_gold(), inputs=inputs)


def _streaming(
    loaded: LoadedActor, example: Example, stream: streaming.AnswerStream
) -> AbstractContextManager[None]:
    """Only an answer in words is a model's own text."""
    actor, models = loaded.actor, loaded.actor.context.models
    if actor.ranks or "actor" not in models:
        return nullcontext()
    model = models.actor(loaded.policy[ADAPTER])
    return streaming.listening(streaming.Listener(model, stream, example.caller_tool_names))


def load(
    saved: SavedRun,
    tools: Sequence[Function],
    config: str | Path | None,
    overrides: Mapping[str, Any],
    program: Sequence[Mapping[str, Any]] | None = None,
) -> LoadedActor:
    policy = saved.policy if program is None else _with_program(saved.policy, program)
    settings = for_use(config, overrides, saved.settings_for_use())
    context = saved.context(settings, saved.tools(tools))
    loaded = LoadedActor(saved.source(), context, policy, saved.record.task.inputs)
    saved.warn_if_changed(loaded.actor)
    load_models(loaded.actor, loaded.policy)
    return loaded


def _with_program(policy: Policy, signals: Sequence[Mapping[str, Any]]) -> Policy:
    if not (policy[PROGRAM] and signals):
        raise InputError("program is for a run that has one, and needs at least one signal.")
    program, known = Policy(program=signals)[PROGRAM], {rule.id: rule for rule in policy.playbook}
    rules = (known.get(signal.id) or rule_for(signal) for signal in program)
    if program == policy[PROGRAM]:
        return policy
    playbook = (
        *rules,
        *(known[x.id] for x in senses_in(policy) if x.id in known),
        *advice_in(policy),
    )
    return policy.but(program=program, playbook=playbook, calibration=None)


def serve(
    saved: SavedRun,
    tools: Sequence[Function],
    config: str | Path | None,
    overrides: Mapping[str, Any],
    *,
    host: str,
    port: int | None,
    mcp: bool,
    store: str | Path | None,
    max_queue: int,
    max_bytes: int,
    max_rate: int,
) -> None:
    try:
        from avatar_engine.serving import app

        if mcp:
            from avatar_engine.serving import mcp_server
    except ImportError as error:
        raise missing_extra("serving", "mcp" if mcp else "serve", error) from None
    if min(max_queue, max_bytes, max_rate) < 1:
        raise InputError("max_queue, max_bytes and max_rate must be at least 1.")
    key, place = keys.read(app.KEY), Path(store or DEFAULT_STORE).expanduser()
    admin_key = keys.read(app.ADMIN_KEY)
    budget = Budget(for_use(config, overrides, saved.settings_for_use()).limits)

    def deploy() -> Deployment:
        with redirect_stdout(sys.stderr):
            return _deployment(_reopened(saved), tools, config, overrides, budget, place, max_queue)

    with ExitStack() as stack:
        listener = None
        if port is not None or not mcp:
            listener = stack.enter_context(
                app.listening(host, _PORT if port is None else port, key)
            )
        gc.freeze()  # or each full collection would go through every module, and stall requests
        stack.callback(gc.unfreeze)
        with Watcher(True).bars():
            service = stack.enter_context(closing(Service(deploy, budget)))
        stack.enter_context(reloading_on_signals(service))
        if listener is None:
            return mcp_server.over_stdio(service)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        record = service.current.record
        message = f"Serving {record.task.name} at {url}/v1{f' and {url}/mcp' * mcp}"
        message += f"\nThe routes are at {url}/docs. Requests go to {place} as {record.id}."
        console(stderr=True).print(plain(message), soft_wrap=True)
        extra = mcp_server.over_http(service, max_bytes) if mcp else None
        routes = app.application(service, key, admin_key, max_bytes, max_rate, extra)
        return app.run(routes, listener)


def _reopened(first: SavedRun) -> SavedRun:
    """What is at its path now. A link is followed once, so that moving it disturbs no actor.

    An actor that was given in Python stays, if the run there is one of that actor's.
    """
    now = SavedRun(path := first.folder.path.resolve())
    same_actor = now.record.actor == first.record.actor
    return SavedRun(replace(first.as_run(), path=path)) if same_actor else now


def _deployment(
    saved: SavedRun,
    tools: Sequence[Function],
    config: str | Path | None,
    overrides: Mapping[str, Any],
    budget: Budget,
    store: Path,
    max_queue: int,
) -> Deployment:
    """Loaded and warm, with a run of its own in the store. `budget` is the whole server's."""
    folder = saved.folder.path
    source = folder, (folder / "run.json").stat().st_mtime_ns, saved.record.id, saved.policy.id
    forget_modules(folder)
    loaded = load(saved, tools, config, overrides)
    models = loaded.actor.context.models
    models.budget.part_of = budget
    try:
        loaded.actor.warm(loaded.policy, saved.record.task.sample or "query")
        actor, record = _deployed(loaded, source), _serving_record(saved.record, loaded, store)
        return Deployment(actor, Spool(store, record, loaded.policy, models.budget), max_queue)
    except BaseException:
        models.close()
        raise


def _deployed(loaded: LoadedActor, source: Hashable) -> Deployed:
    """An actor that calls a model mostly waits. Any other is fastest in batches, and a second
    thread helps only a large knowledge base, whose searches release the interpreter's lock."""
    actor, policy = loaded.actor, loaded.policy
    is_quick = actor.is_deterministic(policy)
    threads = min(_QUICK_WORKERS, workers.cores()) if loaded.kb and loaded.kb.nodes.is_large else 1

    def ask(examples: Sequence[Example], k: int) -> list[Trajectory]:
        return list(loaded.ask_many(examples, k=k))

    return Deployed(
        kb=loaded.kb,
        ranks=actor.ranks,
        check=loaded.checked,
        ask=remembering(ask) if is_quick else ask,
        streaming=partial(_streaming, loaded),
        why=partial(actor.explain, policy),
        close=actor.context.models.close,
        source=source,
        workers=threads if is_quick else actor.context.models.concurrency,
        batch=_BATCH if is_quick else 1,
    )


def _serving_record(run: RunRecord, loaded: LoadedActor, store: Path) -> RunRecord:
    task = run.task.model_copy(update={"examples": {}, "synthetic": False})
    return RunRecord.watching(
        "serve",
        f"{slug(task.name)}-served-{secrets.token_hex(4)}",
        task,
        loaded.policy.id,
        store,
        status="running",
        actor=loaded.actor.name,
        parent=run.id,
        settings=loaded.actor.context.settings.model_dump(mode="json"),
    )


def retrieval_tools(kb: KnowledgeBase, embedding_model: str | None) -> RetrievalTools:
    models = models_for(Settings(embedding_model=embedding_model), Budget())
    encoders = Encoders(kb, models, embedding_model)
    return RetrievalTools(encoders.kb(encoders.default))
