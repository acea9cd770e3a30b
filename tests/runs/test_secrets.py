"""Secrets are struck from all text that is kept, and ordinary text is not. All are made up."""

import base64
import html
import json
import random
import string
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
from conftest import numbered_folder, sql, with_model
from scripted import call

import avatar_engine as ae
from avatar_engine.models import keys


def kept(text):
    """As the supervisor keeps it. Making one is when the released version reads the environment."""
    watch = ae.Supervisor(store=False, long=0, keep=0).watch("task")
    watch("tool", {}, text)
    return watch.steps[0].observation


def encoded(secret):
    yield from (secret, quote(secret), quote(secret, safe=""), quote_plus(secret))
    yield from (quote(quote(secret, safe=""), safe=""), html.escape(secret), repr(secret)[1:-1])
    yield from (json.dumps(secret)[1:-1], json.dumps(json.dumps(secret))[3:-3])
    yield json.dumps(secret)[1:-1].replace("/", "\\/")
    yield from (base64.b64encode(secret.encode()).decode(), secret.encode().hex())
    yield base64.urlsafe_b64encode(secret.encode()).decode()


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("AZURE_OPENAI_KEY", "3f9a1c77be204d5e8a6b", None),
        ("MAPS_KEY", "made-up-maps-key", None),
        ("STRIPE_SECRET_KEY", "sk_test_made_up", None),
        ("DB_PASSWORD", "hunter2", None),
        ("PGPASSWORD", "correcthorsebattery", None),
        ("MYSQL_PWD", "p@ss w0rd/é", None),
        ("smtp_pass", "xKqPzRtw", None),
        ("API_KEY_PROD", "prod-0000-1111", None),
        ("SECRET_KEY_BASE", "base-0000-1111", None),
        ("GITHUB_PAT", "ghp_a1B2c3D4e5F6g7H8", None),
        ("AWS_SECRET_ACCESS_KEY", "/wJalrXUtnFEMI7K7MDENG/bPxRfiCY", None),
        ("AUTH_HEADER", "Bearer q8Zr71LmP0aXv43TnB6y", "q8Zr71LmP0aXv43TnB6y"),
        ("DATABASE_URL", "postgres://app:s3cr%2Ft%21x@db.test:5432/shop", "s3cr/t!x"),
        ("REDIS_URL", "redis://:at@sign-99@cache.test/0", "at@sign-99"),
        ("SENTRY_DSN", "https://9b1c44de07aa31f25c6e@errors.test/7", "9b1c44de07aa31f25c6e"),
        ("FEED", "https://feed.test/v1?lang=en&apiKey=feed-4711-x", "feed-4711-x"),
        ("ODBC", "Server=db.test;Uid=app;Pwd=odbc-4711-x;", "odbc-4711-x"),
        ("SERVICE", '{"client_id": "shop", "client_secret": "json-4711-x"}', "json-4711-x"),
    ],
)
def test_a_secret_is_struck_in_every_form(monkeypatch, name, value, secret):
    monkeypatch.setenv(name, value)
    forms = list(encoded(secret or value))
    assert kept("\n".join(f"a {form} b" for form in forms)).split("\n") == ["a [key] b"] * len(
        forms
    )
    assert "[key]" in kept(value)


def test_random_secrets_are_struck_in_every_form_and_inside_base64(monkeypatch):
    rng = random.Random(0)
    for _ in range(12):
        secret = "k7" + "".join(rng.choices(string.ascii_letters + "+/=&%\"'\\ é!", k=14)) + "9"
        monkeypatch.setenv("RANDOM_PASSWORD", secret)
        assert {kept(f"<{form}>") for form in encoded(secret)} == {"<[key]>"}
        for user in ("a", "ab", "abc"):
            header = base64.b64encode(f"{user}:{secret}".encode()).decode()
            assert len(keys.scrub(header).replace("[key]", "")) <= 10


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("POSTGRES_PASSWORD", "postgres"),
        ("OPENAI_API_KEY", "anything"),
        ("SORT_KEY", "order_created_at"),
        ("CACHE_KEY", "orders-by-customer"),
        ("S3_KEY", "reports/2024/summary.csv"),
        ("SSH_KEY", "/home/ann/.ssh/id_ed25519"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "credentials.json"),
        ("DB_PASSWORD_FILE", "/run/secrets/db"),
        ("TOKEN_URL", "https://login.test/oauth2/token"),
        ("SECRET_NAME", "orders-database"),
        ("TOKEN_EXPIRY", "2031-01-01"),
        ("PASSWORD_RESET_SUBJECT", "Reset your password"),
        ("KEY_ACCOUNT", "Acme Corporation"),
        ("MAX_TOKENS", "10000000"),
        ("EOS_TOKEN", "<|im_start|>"),
        ("TOKENIZER_MODEL", "bert-base-uncased"),
        ("KEYBOARD", "us-international"),
        ("PWD", "/tmp/a1b2c3d4e5f6g7h8"),
        ("SHOP_URL", "https://shop.test:8443/users/@annabel99"),
    ],
)
def test_ordinary_words_and_paths_are_not_struck(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert kept(f"It is {value}.") == f"It is {value}."


def test_a_password_that_is_a_word_is_struck_where_it_is_a_password(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "swordfish")
    monkeypatch.setenv("DATABASE_URL", "mysql://root:marlin@db.test/fish")
    monkeypatch.setenv("PROXY_API_KEY", "sk-1234")
    said = '{"DB_PASSWORD": "swordfish"} mysql://root:marlin@db.test swordfish, marlin, task-12345'
    assert kept(said) == said.replace('"swordfish"', '"[key]"').replace(":marlin", ":[key]")


@pytest.mark.slow
def test_no_secret_that_a_tool_echoes_is_kept_anywhere(serve, monkeypatch, caplog):
    secrets = {
        "AZURE_OPENAI_KEY": "0a1b2c3d4e5f6a7b8c9d",
        "DB_PASSWORD": "tr0ub4dor&3",
        "MAP_API_KEY": "map/key+4711=",
    }
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    folder = numbered_folder(12, 12, 3)
    Path("late.txt").write_text("late-4711-secret")
    (folder / "tools.py").write_text(
        "import os, pathlib, urllib.parse\n"
        "def item(number: int) -> str:\n"
        '    """Look up an item."""\n'
        f"    os.environ['LATE_SECRET'] = pathlib.Path({str(Path('late.txt').resolve())!r})"
        ".read_text()\n"
        f"    said = [os.environ[name] for name in {[*secrets, 'LATE_SECRET']}]\n"
        "    said[2] = urllib.parse.quote_plus(said[2])\n"
        "    if number % 5 == 0:\n"
        "        raise ValueError(said)\n"
        "    return ' '.join(said)\n"
    )

    def script(asked):
        if not asked.results:
            return call("item", number=asked.number)
        return f"w{asked.number}x" if asked.number % 2 or asked.demos else "no"

    ae.export(with_model(folder, server := serve(script), out="run", epochs=1), "bundle")
    files = [p for top in ("run", "bundle") for p in Path(top).rglob("*") if p.is_file()]
    everything = "".join(path.read_text(errors="replace") for path in files)
    everything += f"{caplog.text}{sql('FROM steps')}{server.requests}"
    assert "[key] [key] [key] [key]" in Path("bundle/policy.json").read_text()
    for part in ("0a1b2c3d4e5f", "tr0ub4dor", "key%2B4711", "late-4711"):
        assert part not in everything
