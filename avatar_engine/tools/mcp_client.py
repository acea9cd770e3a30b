"""The tools of an MCP server, as a task's tools."""

import asyncio
import atexit
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from typing import Any

from avatar_engine.core import failures
from avatar_engine.core.errors import InputError, missing_extra, suggest
from avatar_engine.core.messages import Fault
from avatar_engine.models import keys
from avatar_engine.tools.frameworks import described
from avatar_engine.tools.tool import Result, resolve_async

_PATIENCE_SECONDS = 60
_HTTP_ERROR = "Server returned an error response"
"""The SDK's stand-in for an HTTP error with no JSON-RPC reply, as a gateway sends."""


def mcp_tools(
    server: str | Sequence[str | PathLike[str]],
    *,
    only: Sequence[str] | None = None,
    env: Mapping[str, str] | None = None,
    api_key_env: str | None = None,
) -> list[Callable[..., Any]]:
    """The tools of an MCP server: its URL, or the command that starts it, as a list.

    Give them to a `Task`, or keep the list under any public name in tools.py. `only` picks some by
    name. `env` is added to a command's environment, and `api_key_env` holds a URL's bearer token.
    """
    connection = _Connection(server, env, api_key_env)
    try:
        listed = {tool.name: tool for tool in resolve_async(connection.tools(), _PATIENCE_SECONDS)}
    except Exception as error:  # noqa: BLE001 - each transport has errors of its own
        raise InputError(f"cannot list the tools of {connection.name}: {_cause(error)}.") from None
    if unknown := [name for name in only or () if name not in listed]:
        raise InputError(
            f"{connection.name} has no tool {unknown[0]!r}.{suggest(unknown[0], listed)} "
            f"It has {', '.join(listed)}."
        )
    return [_function(connection, listed[name]) for name in only or listed]


class _Connection:
    """One connection, on the tools' shared event loop. If it breaks, the next call reopens it."""

    def __init__(
        self, server: str | Sequence[Any], env: Mapping[str, str] | None, key_env: str | None
    ) -> None:
        try:
            import mcp
        except ImportError as error:
            raise missing_extra("mcp_tools", "mcp", error) from None
        self._mcp, self._options = mcp, dict[str, Any]()
        self._target: Any = server
        if isinstance(server, str) and server.startswith(("http://", "https://")):
            self.name = f"the MCP server at {server.partition('?')[0].rpartition('@')[2]}"
            self._options = {"auth": _bearer(key_env)} if key_env else {}
        elif isinstance(server, str) or not server:
            raise InputError('give mcp_tools a URL, or a command such as ["python", "server.py"].')
        else:
            command, *arguments = map(str, server)
            self.name = f"the MCP server {command}"
            parameters = mcp.StdioServerParameters(
                command=command, args=arguments, env=dict(env or {})
            )
            self._target = parameters
        self._holder: asyncio.Task[None] | None = None
        self._opened: asyncio.Future[Any]
        atexit.register(self._close_at_exit)

    async def tools(self) -> list[Any]:
        client, found, cursor = await self._client(), [], None
        while True:
            page = await client.list_tools(cursor=cursor)
            found += page.tools
            if not (cursor := page.next_cursor):
                return found

    async def call(self, name: str, arguments: Mapping[str, Any], again: bool = True) -> Result:
        holder = None
        try:
            client, holder = await self._client(), self._holder
            result = await client.call_tool(name, dict(arguments))
        except Exception as error:  # noqa: BLE001 - each transport has errors of its own
            forgotten = isinstance(error, self._mcp.SessionNotFoundError)
            if holder and (forgotten or "closed" in f"{type(error).__name__} {error}".lower()):
                holder.cancel()
                await asyncio.wait([holder])
            if forgotten and again:  # so the call was not made
                return await self.call(name, arguments, again=False)
            down = holder is None or forgotten or self._is_down(error)
            message = f"Error: {self.name} failed: {_cause(error)}"
            return Result(message, "outage" if down else "exception")
        parts = list(map(_text, result.content))
        if result.structured_content is not None and all(p.type != "text" for p in result.content):
            parts.append(json.dumps(result.structured_content, ensure_ascii=False))
        text = "\n".join(parts)
        shown = (f"data:{p.mime_type};base64,{p.data}" for p in result.content if p.type == "image")
        fault: Fault | None = "exception" if result.is_error else None
        return Result(keys.scrub(text) or "(empty)", fault, images=tuple(shown))

    def _is_down(self, error: Exception) -> bool:
        """A server that answers with an error of its own is up, and has rejected the call."""
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError

        if not isinstance(error, MCPError):
            return failures.is_outage(error)
        lost = isinstance(error, ConnectionClosedError | RequestTimeoutError)
        return lost or error.message == _HTTP_ERROR

    async def _client(self) -> Any:
        if self._holder is None or self._holder.done():
            self._opened = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(self._opened))
        return await asyncio.shield(self._opened)

    async def _hold(self, opened: asyncio.Future[Any]) -> None:
        """A client must be closed by the task that opened it."""
        target = self._target
        if not isinstance(target, str):  # a notebook's standard error is no file
            target = self._mcp.stdio_client(target, errlog=sys.__stderr__ or sys.stderr)
        try:
            async with self._mcp.Client(target, **self._options) as client:
                opened.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:  # noqa: BLE001 - whoever waits for the client gets it
            if not opened.done():
                opened.set_exception(error)

    def _close_at_exit(self) -> None:
        async def close(holder: asyncio.Task[None]) -> None:
            holder.cancel()
            await asyncio.wait([holder])

        with suppress(TimeoutError):
            if self._holder:
                resolve_async(close(self._holder), 5)


def _function(connection: _Connection, tool: Any) -> Callable[..., Any]:
    async def call(**arguments: Any) -> Result:
        return await connection.call(tool.name, arguments)

    return described(call, tool.name, tool.description, tool.input_schema)


def _bearer(variable: str) -> Any:
    from mcp.client.oauth import BearerAuth

    if not (key := keys.read(variable)):
        raise InputError(f"{variable} is not set. Put the MCP server's key in it.")
    return BearerAuth(key)


def _text(part: Any) -> str:
    text = getattr(getattr(part, "resource", part), "text", None)
    return f"[{getattr(part, 'uri', part.type)}]" if text is None else str(text)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return keys.scrub(str(error)).rstrip(".") or type(error).__name__
