"""An actor as an MCP server, with the tools `ask` and `feedback`."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.transport_security import TransportSecuritySettings
from pydantic import ValidationError
from starlette.applications import Starlette

from avatar_engine.core import workers
from avatar_engine.core.errors import invalid
from avatar_engine.serving.schemas import Answer, Question, Receipt, RequestError, Verdict
from avatar_engine.serving.service import Service


def server(service: Service) -> MCPServer:
    task = service.current.record.task
    mcp = MCPServer(task.name, version=version("avatar-engine"), log_level="WARNING")
    description = [
        f"Search {task.name}; the results are best first."
        if service.current.actor.ranks
        else f"Ask {task.name}.",
        task.description,
    ]
    if task.inputs:
        description.append(f"Its further inputs are {', '.join(task.inputs)}.")

    @mcp.tool(description=" ".join(filter(None, description)))
    async def ask(
        query: str = "",
        k: int = 5,
        explain: bool = False,
        inputs: dict[str, str] | None = None,
        where: dict[str, Any] | None = None,
        image: str | None = None,
    ) -> Answer:
        with _as_tool_errors():
            return await service.ask(
                Question(
                    query=query,
                    k=k,
                    explain=explain,
                    inputs=inputs or {},
                    where=where or {},
                    image=image,
                )
            )

    @mcp.tool()
    async def feedback(
        id: str,
        score: float | None = None,
        answer: str = "",
        answer_ids: list[str] | None = None,
        comment: str = "",
    ) -> Receipt:
        """Say how good the reply with this id was: a score from 0 to 1, or the right answer."""
        with _as_tool_errors():
            given = Verdict(
                id=id, score=score, answer=answer or None, answer_ids=answer_ids, comment=comment
            )
            return await service.feedback(given)

    return mcp


def over_stdio(service: Service) -> None:
    """Until the input ends. Reading it cannot be interrupted, so that is left to another thread."""
    workers.started(server(service).run).result()


def over_http(service: Service, max_bytes: int) -> Starlette:
    """At /mcp. The server's own guard checks the key and the host."""
    return server(service).streamable_http_app(
        json_response=True,
        stateless_http=True,
        max_request_body_size=max_bytes,
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
    )


@contextmanager
def _as_tool_errors() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise ToolError(str(error)) from None
    except ValidationError as error:
        raise ToolError(str(invalid("the arguments", error))) from None
