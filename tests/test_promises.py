"""What was released keeps working: the public surface, and what users have stored."""

import inspect
import json
import tarfile
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest
import typer.main
from conftest import ROOT, learner, numbered
from pydantic import BaseModel

import avatar_engine as ae
from avatar_engine.cli.app import app
from avatar_engine.config import EMBEDDING_KEYS, Settings
from avatar_engine.data.config import TaskConfig
from avatar_engine.retrieval.tools.toolbox import BUILT_IN
from avatar_engine.store.reader import named_queries

VIEWS = ("runs", "policies", "comparisons", "trajectories", "messages", "steps", "interventions")
KINDS = ("avatar", "setting", "task.toml", "view", "tool", "query", "json", "GET", "POST")
RETURNED = {
    "runs.supervising": ["Watch"],
    "core.policy": ["Policy", "Rule"],
    "core.record": ["RunRecord", "Outcome"],
    "core.stats": ["Difference"],
    "core.trajectory": ["Step", "Intervention"],
    "core.usage": ["Usage"],
    "optimizer.bench": ["Bench", "System"],
    "agents.comparators.diagnosis": ["Diagnosis", "Checked", "Fault"],
    "report.estimate": ["Estimate", "Spending"],
    "retrieval.tools.scoring": ["RetrievalTools"],
}
"""The classes of what public functions return. Their names and places are not promised."""


def parameters(name, function):
    """A position is promised only where it can be used."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        at = f" at {place}" * (each.kind is each.POSITIONAL_OR_KEYWORD)
        starred = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        given = str(each).partition(":")[0] if starred else each.name
        if given != "self":
            yield f"{name}({given}{at}){' required' * (each.default is each.empty and not starred)}"


def members(name, kind):
    fields = getattr(kind, "model_fields", ())
    for member in {*vars(kind), *vars(kind).get("__annotations__", ()), *fields}:
        yield f"{name}.{member}"
        public = member[0] != "_" or member == "__call__"
        if public and callable(method := getattr(kind, member, None)):
            yield from parameters(f"{name}.{member}", method)


def python(run):
    for name in ae.__all__:
        yield name
        value = getattr(ae, name)
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            yield from parameters(name, value)
        if inspect.isclass(value):
            yield from members(name, value)
    for module, names in RETURNED.items():
        for name in names:
            yield from members(name, getattr(import_module(f"avatar_engine.{module}"), name))
    for made in (ae.load_actor(run), ae.load_task("starter").kb, ae.DspyOptimizer(max)):
        yield from (f"{type(made).__name__}.{member}" for member in vars(made))


def keys(prefix, model):
    for name, field in model.model_fields.items():
        if prefix.endswith("embedding.") and name not in EMBEDDING_KEYS:
            continue
        yield f"{prefix}{name}"
        if inspect.isclass(kind := field.annotation) and issubclass(kind, BaseModel):
            yield from keys(f"{prefix}{name}.", kind)
        yield from (f"{prefix}{name} = {value}" for value in choices(kind))


def choices(kind):
    for each in get_args(kind):
        yield from [each] if isinstance(each, str) else choices(each)


def surface(run, schema):
    yield from python(run)
    yield from (f"tool {name}" for name in BUILT_IN)
    yield from (f"query {name}" for name in named_queries())
    yield from keys("setting ", Settings)
    yield from keys("task.toml ", TaskConfig)
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            yield from (f"avatar {name} {flag}" for flag in (*option.opts, *option.secondary_opts))
    for view in VIEWS:
        for column in ae.open_store(run.record.store).query(f"DESCRIBE {view}"):
            yield f"view {view}.{column['column_name']} {column['column_type']}"
    for path, methods in schema["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    for name, form in schema["components"]["schemas"].items():
        if not name.endswith("ValidationError"):  # FastAPI's own
            yield from (f"json {name}.{field}" for field in form["properties"])


def test_the_public_surface_only_grows(learned, serving):
    """Add a line to public_api.txt to promise something. None may change or go."""
    promised = set((ROOT / "tests/public_api.txt").read_text().splitlines())
    schema = serving(learned.path).http.get("/openapi.json").json()
    present = set(surface(learned, schema))
    assert promised - present == set()
    offered = {x for x in present if x.split()[0] in KINDS}  # whatever a user can type is promised
    assert {*ae.__all__, *offered} - promised == set()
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
