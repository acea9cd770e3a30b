"""What was released keeps working: the public surface, and what users have stored."""

import inspect
import json
import tarfile
from pathlib import Path

import pytest
import typer.main
from conftest import ROOT, learner, numbered
from pydantic import BaseModel

import avatar_engine as ae
from avatar_engine.cli.app import app
from avatar_engine.runs.settings import Settings
from avatar_engine.task.config import TaskConfig

VIEWS = ("runs", "policies", "comparisons", "trajectories", "steps", "interventions")


def parameters(name, function):
    """A position is promised only where it can be used."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        at = f" at {place}" * (each.kind is each.POSITIONAL_OR_KEYWORD)
        starred = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        given = str(each).partition(":")[0] if starred else each.name
        if given != "self":
            yield f"{name}({given}{at}){' required' * (each.default is each.empty and not starred)}"


def python():
    for name in ae.__all__:
        yield name
        value = getattr(ae, name)
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            yield from parameters(name, value)
        if inspect.isclass(value):
            for member in {*vars(value), *vars(value).get("__annotations__", ())}:
                yield f"{name}.{member}"
                if callable(method := getattr(value, member, None)) and member[0] != "_":
                    yield from parameters(f"{name}.{member}", method)


def keys(prefix, model):
    for name, field in model.model_fields.items():
        yield f"{prefix}{name}"
        if inspect.isclass(kind := field.annotation) and issubclass(kind, BaseModel):
            yield from keys(f"{prefix}{name}.", kind)


def surface(store, schema):
    yield from python()
    yield from keys("setting ", Settings)
    yield from keys("task.toml ", TaskConfig)
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            yield from (f"avatar {name} {flag}" for flag in (*option.opts, *option.secondary_opts))
    for view in VIEWS:
        for column in store.query(f"DESCRIBE {view}"):
            yield f"view {view}.{column['column_name']} {column['column_type']}"
    for path, methods in schema["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    for name, form in schema["components"]["schemas"].items():
        yield from (f"json {name}.{field}" for field in form["properties"])


def test_the_public_surface_only_grows(learned, serving):
    """Add a line to public_api.txt to promise something. None may change or go."""
    promised = set((ROOT / "tests/public_api.txt").read_text().splitlines())
    schema = serving(learned.path).http.get("/openapi.json").json()
    present = set(surface(ae.open_store(learned.record.store), schema))
    assert promised - present == set()
    assert set(ae.__all__) <= promised
    calls = {line.partition("(")[0] for line in promised if "(" in line}
    required = {x for x in present if x.endswith(" required") and x.partition("(")[0] in calls}
    assert required - promised == set()


@pytest.mark.parametrize(
    "archive", sorted(ROOT.glob("tests/fixtures/*.tar.xz")), ids=lambda p: p.name
)
def test_what_an_earlier_version_stored_opens_whole(archive, serve):
    with tarfile.open(archive) as files:
        files.extractall(filter="data")
    expected, store = json.loads(Path("expected.json").read_text()), ae.open_store("store.duckdb")
    for sql, rows in expected["queries"].items():
        assert json.loads(json.dumps(store.query(sql), default=str)) == rows, sql
    for run in ("program", "bundle"):
        for query, ids in expected["answers"].items():
            assert list(ae.load_actor(run).ask(query, k=3).ids) == ids
        assert ae.write_report(run, f"{run}.html", store="store.duckdb").stat().st_size
    assert ae.resume("program", task="task", store="store.duckdb", epochs=2).record.epochs == 2

    server = serve(learner)
    ae.load_actor("agent", base_url=server.url).ask("What is item 1001?")
    assert "Tip 0 helps." in server.requests[0].system
    moved = {"task": numbered(), "store": "store.duckdb", "base_url": server.url}
    assert ae.resume("agent", epochs=2, **moved).record.val >= 0.6
