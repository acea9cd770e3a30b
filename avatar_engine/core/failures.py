"""Whose failure it is.

The actor's own failures are scored: a malformed call, a call that its tool rejects, an empty or cut
reply. An outage of a model's server, or of the service behind a tool, says nothing about the
policy. It is not scored, and the episode is tried again.
"""

import errno
import socket

_UNREACHABLE = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}
_TRANSPORT_ERRORS = {
    "ConnectionError",  # Python, requests, redis, botocore
    "TimeoutError",  # Python, urllib3, redis
    "Timeout",  # requests
    "ChunkedEncodingError",  # requests
    "NetworkError",  # httpx
    "TimeoutException",  # httpx
    "RemoteProtocolError",  # httpx
    "ClientConnectionError",  # aiohttp
    "APIConnectionError",  # openai, anthropic
    "ConnectionFailure",  # pymongo
}
"""By name, since a tool may use any client, and none of them can be imported here."""


def is_outage_status(status: int) -> bool:
    """Whether an HTTP status blames the service, and not the request."""
    return status in (408, 429) or status >= 500


def is_outage(error: BaseException | None) -> bool:
    """Whether an exception, or one that it was raised from, says that a service is down."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        if (status := _http_status(error)) is not None:
            return is_outage_status(status)
        if isinstance(error, socket.gaierror) or getattr(error, "errno", None) in _UNREACHABLE:
            return True
        if any(kind.__name__ in _TRANSPORT_ERRORS for kind in type(error).__mro__):
            return True
        if isinstance(error, BaseExceptionGroup):
            return any(map(is_outage, error.exceptions))
        seen.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return False


def _http_status(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
                return status
    return None
