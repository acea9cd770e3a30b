"""What the `openai` client would do on its own, and must not do here."""

import logging
import socket
import subprocess
import sys

import pytest
from scripted import Raw, error

from avatar_engine.models.chat import ModelError, OutageError, Request
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.registry import ModelRegistry

KEY = "sk-test-4f9Qz81LmX27"
PLAIN_HEADERS = {
    "accept",
    "accept-encoding",
    "connection",
    "content-length",
    "content-type",
    "host",
    "user-agent",
}


def ask(url, **settings):
    endpoint = Endpoint(model="openai:actor", base_url=url, max_output_tokens=64, **settings)
    return ModelRegistry({"actor": endpoint})["actor"](Request.of("Hello?"))


@pytest.mark.parametrize(("variable", "sent"), [("", None), ("OWN_KEY", f"Bearer {KEY}")])
def test_a_server_gets_its_own_key_and_nothing_else_from_the_environment(
    serve, monkeypatch, variable, sent
):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "for-another-server")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: other\nAuthorization: Bearer other")
    monkeypatch.setenv("OWN_KEY", KEY)
    server = serve(lambda asked: "Hi.")
    assert ask(server.url, api_key_env=variable).text == "Hi."
    [request] = server.requests
    assert request.headers["Authorization"] == sent
    assert {name.lower() for name in request.headers} - {"authorization"} == PLAIN_HEADERS


def test_a_redirect_is_not_followed(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    other = serve(lambda asked: "Hi.")
    server = serve(lambda asked: Raw(307, "", {"Location": f"{other.url}/chat/completions"}))
    with pytest.raises(ModelError, match="answered 307"):
        ask(server.url)
    assert (len(server.requests), other.requests) == (1, [])


@pytest.mark.parametrize("wait", ["0", "soon", "nan", "9" * 400])
def test_only_the_engine_retries_and_no_log_holds_the_key(
    serve, monkeypatch, no_waits, caplog, wait
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    headers = {"x-should-retry": "true", "Retry-After": wait}
    server = serve(lambda asked: error(503, f"busy with {KEY}", headers))
    with pytest.raises(OutageError, match="answered 503") as raised:
        ask(server.url, retries=0)
    assert len(server.requests) == 1
    assert KEY not in caplog.text + str(raised.value)


def test_a_server_that_is_down_is_told_from_one_that_is_silent():
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{own.getsockname()[1]}/v1"
        with pytest.raises(OutageError, match="cannot reach"):
            ask(url, retries=0)
        own.listen()
        with pytest.raises(OutageError, match=r"gave no reply \(ReadTimeout\)"):
            ask(url, retries=0, timeout=0.2)


@pytest.mark.slow
def test_a_run_with_no_server_does_not_import_the_client():
    run = "ae.optimize('starter', epochs=0, embedding_model='none', progress=False)"
    code = f"import sys, avatar_engine as ae; {run}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "avatar_engine.models.registry" in loaded
    assert "openai" not in loaded
