"""The commands that ship an actor, and their options."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from avatar_engine.cli.options import (
    BaseUrl,
    Concurrency,
    Config,
    Json,
    MaxCalls,
    MaxCost,
    MaxTokens,
    Merge,
    Model,
    RunPath,
    StorePath,
    Supervise,
    SupervisorModel,
    UserModel,
    dispatch,
)

app = Typer()


@app.command()
def export(
    run: RunPath,
    folder: Annotated[Path, Argument(metavar="DIR", help="A new folder.")],
    merge: Merge = False,
    include: Annotated[
        list[Path] | None, Option(metavar="PATH", help="A file or folder that the tools read.")
    ] = None,
    json: Json = False,
) -> None:
    """Write a run's actor as a bundle that works by itself."""
    dispatch("export", locals())


@app.command()
def serve(
    run: RunPath,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but loopback needs a key in AVATAR_API_KEY.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None,
        Option(min=0, max=65535, metavar="N", help="0 takes a free one. [default: 8000]"),
    ] = None,
    mcp: Annotated[
        bool, Option("--mcp", help="Speak MCP on standard input and output; with --port, at /mcp.")
    ] = False,
    store: StorePath = None,
    max_queue: Annotated[int, Option(min=1, metavar="N", help="Requests that may wait.")] = 256,
    max_bytes: Annotated[int, Option(min=1, metavar="N", help="Of a request.")] = 1_000_000,
    max_rate: Annotated[int, Option(min=1, metavar="N", help="Requests a second.")] = 5000,
    model: Model = None,
    supervise: Supervise = None,
    supervisor_model: SupervisorModel = None,
    user_model: UserModel = None,
    base_url: BaseUrl = None,
    concurrency: Concurrency = None,
    max_calls: MaxCalls = None,
    max_tokens: MaxTokens = None,
    max_cost: MaxCost = None,
    config: Config = None,
) -> None:
    """Serve an actor over OpenAI's API or MCP, and store its traffic and the feedback on it."""
    dispatch("serve", locals())
