"""Serving a run's or a bundle's actor."""

import secrets
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, redirect_stdout
from os import PathLike
from pathlib import Path
from typing import Any

from avatar_engine.core.errors import InputError, missing_extra
from avatar_engine.core.example import Example
from avatar_engine.core.record import RunRecord
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.models import keys
from avatar_engine.optimizer.run_folder import RunFolder, slug
from avatar_engine.report.terminal import Watcher, console, plain
from avatar_engine.retrieval.components import SHORTLIST
from avatar_engine.runs.actor import Actor, Loaded
from avatar_engine.serving.service import Deployed, Service, remembering
from avatar_engine.store.reader import DEFAULT_STORE
from avatar_engine.store.spool import Spool

_PORT = 8000
_BATCH = 16


def serve(
    run: str | PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int | None = None,
    mcp: bool = False,
    store: str | Path | None = None,
    max_queue: int = 256,
    max_bytes: int = 1_000_000,
    max_rate: int = 5000,
    tools: Sequence[Callable[..., Any]] = (),
    config: str | Path | None = None,
    **settings: Any,
) -> None:
    """Answer requests with a run's or a bundle's actor until SIGTERM or Ctrl-C, and store each.

    With `mcp` and no `port`, it speaks MCP on standard input and output; with both, it adds /mcp.
    `tools`, `config` and `settings` are as in `load_actor`.
    """
    try:
        from avatar_engine.serving import app

        if mcp:
            from avatar_engine.serving import mcp_server
    except ImportError as error:
        raise missing_extra("serving", "mcp" if mcp else "serve", error) from None
    if min(max_queue, max_bytes, max_rate) < 1:
        raise InputError("max_queue, max_bytes and max_rate must be at least 1.")
    key, place = keys.read(app.KEY), Path(store or DEFAULT_STORE).expanduser()
    with ExitStack() as stack:
        listener = None
        if port is not None or not mcp:
            listener = stack.enter_context(
                app.listening(host, _PORT if port is None else port, key)
            )
        with Watcher(True).bars(), redirect_stdout(sys.stderr):
            loaded = Loaded(RunFolder(Path(run)), config, settings)
            stack.callback(loaded.models.close)
            actor = _deployed(loaded.actor(tools, warm=True), loaded)
        spool = Spool(place, _record(loaded, place), loaded.policy, loaded.models.budget)
        service = Service(actor, stack.enter_context(closing(spool)), max_queue)
        if listener is None:
            return mcp_server.over_stdio(service)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        said = f"Serving {spool.record.task.name} at {url}/v1{f' and {url}/mcp' * mcp}"
        said += f"\nThe routes are at {url}/docs. Requests go to {place} as {spool.record.id}."
        console(stderr=True).print(plain(said), soft_wrap=True)
        extra = mcp_server.over_http(service, max_bytes) if mcp else None
        return app.run(app.application(service, key, max_bytes, max_rate, extra), listener)


def _deployed(actor: Actor, loaded: Loaded) -> Deployed:
    """A program that calls no model is fastest in batches on one thread. Others mostly wait."""
    plain_program = loaded.kind == "program" and not loaded.policy[SHORTLIST]

    def ask(examples: Sequence[Example], k: int) -> list[Trajectory]:
        return list(actor.ask_many(examples, k=k))

    return Deployed(
        kb=actor.kb,
        check=actor._bare,
        ask=remembering(ask) if plain_program else ask,
        why=actor._why if loaded.kind != "agent" else None,
        workers=1 if plain_program else loaded.models.concurrency,
        batch=_BATCH if plain_program else 1,
    )


def _record(loaded: Loaded, store: Path) -> RunRecord:
    task = loaded.record.task.model_copy(update={"examples": {}, "synthetic": False})
    return RunRecord.watching(
        "serve",
        f"{slug(task.name)}-served-{secrets.token_hex(4)}",
        task,
        loaded.policy.id,
        store,
        status="running",
        actor=loaded.kind,
        parent=loaded.record.id,
        settings=loaded.settings.model_dump(mode="json"),
    )
