"""Tools as people write them: with `Field`, under other frameworks, and with rich results."""

import asyncio
import json
import sqlite3
from collections import deque, namedtuple
from dataclasses import dataclass
from datetime import date
from enum import Enum
from typing import Annotated

import numpy as np
import pytest
from conftest import numbered, numbered_folder, sql, with_model
from pydantic import Field
from scripted import call

import avatar_engine as ae
from avatar_engine.tools.tool import Tool

STAND_INS = '''
"""The attributes and behaviour of each framework's tool class that matter here."""
import inspect, json
from pydantic import create_model

def _form(f):
    given = inspect.signature(f).parameters.items()
    return create_model("A", **{n: (p.annotation, ...) for n, p in given})

class _Base:
    def __init__(self, f):
        self.name, self.description = f.__name__, f.__doc__

class StructuredTool(_Base):  # LangChain
    def __init__(self, f):
        super().__init__(f)
        self.func, self.args_schema = f, _form(f)
    def invoke(self, arguments):
        return self.func(**arguments)

class FunctionTool(_Base):  # the OpenAI Agents SDK
    def __init__(self, f):
        super().__init__(f)
        self.params_json_schema = _form(f).model_json_schema()
        async def on_invoke_tool(context, arguments):
            return f(**json.loads(arguments))
        self.on_invoke_tool = on_invoke_tool

class CrewTool(_Base):
    def __init__(self, f):
        super().__init__(f)
        self.args_schema, self.run = _form(f), f
        self.description = f"Tool Name: x\\nTool Arguments: {{}}\\nTool Description: {f.__doc__}"

class McpTool(_Base):  # FastMCP 2
    def __init__(self, f):
        super().__init__(f)
        self.fn, self.parameters = f, _form(f).model_json_schema()

class WebSearchTool:  # it runs at OpenAI
    name = "web_search"
'''
ITEM = '''
def item(number: int) -> str:
    """Look up an item."""
    return f"w{number + 0}x"
'''
DECORATED = {
    "smolagents": "from smolagents import tool\n@tool"
    + ITEM.replace('item."""', 'item.\n\n    Args:\n        number: Which.\n    """'),
    "smolagents class": """
from smolagents import Tool
class Item(Tool):
    name, description, output_type = "item", "Look up an item.", "string"
    inputs = {"number": {"type": "integer", "description": "Which."}}
    def forward(self, number):
        return f"w{number + 0}x"
""",
    "dspy": f"import dspy\n{ITEM}\ntools = [dspy.Tool(item)]",
    "mcp": "from mcp.server.mcpserver import Context, MCPServer\n"
    "server = MCPServer('x', log_level='WARNING')\n"
    "@server.tool(name='item', description='Look up an item.')\n"
    "def get(number: int, context: Context) -> str:\n    return f'w{number + 0}x'",
    **{
        kind: f"from stand_ins import {kind}\n@{kind}{ITEM}"
        for kind in ("StructuredTool", "FunctionTool", "CrewTool", "McpTool")
    },
}


def using_item(asked):
    return asked.results[0] if asked.results else call("item", number=str(asked.number))


def task_with(source):
    folder = numbered_folder(2, 2)
    (folder / "stand_ins.py").write_text(STAND_INS)
    (folder / "tools.py").write_text(source)
    return folder


def result_of(value):
    def give() -> object:
        """Give it."""
        return value

    return Tool(give, own=True)({}, 30)


def test_a_field_gives_its_default_its_description_and_its_limits():
    def stock(
        item: str = Field(description="What to count."),
        depot: str = Field(default="north", description="Where."),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        most: Annotated[int, Field(ge=1, default=5)] = 5,
    ) -> list:
        """Count."""
        return [item, depot, tags, most]

    tool = Tool(stock, own=True)
    assert json.loads(tool({"item": "lamp"}, 30).text) == ["lamp", "north", [], 5]
    assert tool.parameters["required"] == ["item"]
    depot = {"default": "north", "description": "Where.", "type": "string"}
    assert tool.parameters["properties"]["depot"] == depot
    assert [tool(x, 30).error for x in ({}, {"item": "a", "most": 0})] == ["bad_arguments"] * 2


def test_a_null_counts_as_left_out_unless_the_hint_allows_it():
    def find(name: str, town: str = "any", most: int | None = 5) -> list:
        """Find."""
        return [name, town, most]

    tool = Tool(find, own=True)
    found = tool({"name": "Ann", "town": None, "most": None}, 30)
    assert json.loads(found.text) == ["Ann", "any", None]
    assert tool({"name": None}, 30).text.startswith("Error: name: Field required")


@pytest.mark.slow
@pytest.mark.parametrize("framework", DECORATED)
def test_another_frameworks_tool_is_used_from_tools_py(serve, framework):
    run = with_model(task_with(DECORATED[framework]), server := serve(using_item), epochs=0)
    [tool] = (each["function"] for each in server.requests[0]["tools"])
    assert (tool["name"], tool["description"]) == ("item", "Look up an item.")
    assert tool["parameters"]["properties"]["number"]["type"] == "integer"
    assert tool["parameters"]["required"] == ["number"]
    assert run.record.val == 1
    assert ae.load_actor(ae.export(run, "bundle")).ask("Item 7?").answer == "w7x"


@pytest.mark.parametrize("kind", ["StructuredTool", "FunctionTool"])
def test_another_frameworks_tool_can_be_given_in_python(serve, kind):
    exec(f"{STAND_INS}\n@{kind}{ITEM}", space := {"__name__": "mine"})
    run = with_model(numbered(2, 2, tools=[space["item"]]), serve(using_item), epochs=0)
    assert (run.record.val, run.record.task.own_tools) == (1, ("item",))
    assert ae.load_actor(run, tools=[space["item"]]).ask("Item 7?").answer == "w7x"


def test_nothing_like_a_tool_is_dropped_in_silence(caplog):
    source = "import functools, stand_ins\nhosted = stand_ins.WebSearchTool()\n"
    source += f"bound = functools.partial(print, 1)\n@stand_ins._Base{ITEM}"
    assert ae.load_task(task_with(source)).tools == ()
    assert all(f"{name} is not a tool" in caplog.text for name in ("hosted", "bound", "item"))


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (DECORATED["mcp"].replace("number + 0", "context.request_id"), "get uses context"),
        (DECORATED["FunctionTool"] + "item.needs_approval = True", "item has needs_approval"),
    ],
)
def test_a_tool_that_needs_its_framework_is_refused_before_the_run(source, said):
    with pytest.raises(ae.InputError, match=said):
        ae.load_task(task_with(source))


def test_two_tasks_import_their_own_modules_of_the_same_name(tmp_path):
    for word in ("first", "second"):
        folder = numbered_folder(2, 2).rename(tmp_path / word)
        (folder / "word_list.py").write_text(f"WORD = {word!r}")
        (folder / "tools.py").write_text(
            'from word_list import WORD\ndef word() -> str:\n    "Say."\n    return WORD'
        )
        assert ae.load_task(folder).tools[0]() == word


class Colour(Enum):
    RED = "red"


@dataclass
class Box:
    sizes: object


class Order:
    def __init__(self):
        self.lines, self._connection = np.arange(2000), "private"

    @property
    def day(self):
        return date(2024, 5, 1)

    def __repr__(self):
        return "<Order with 2000 lines>"


def test_a_rich_result_gives_its_data():
    import pandas as pd
    import pyarrow as pa
    import torch

    numbers, rows = list(range(2000)), [{"n": n, "s": f"r{n}"} for n in range(2000)]
    database = sqlite3.connect(":memory:", check_same_thread=False)
    cursor = database.execute("SELECT 1 AS a, 'x' AS b")
    database.row_factory = sqlite3.Row
    frame = pd.DataFrame({"shop": ["a", "a", "b"], "sold": [1, 2, None]})
    for value, data in [
        (pd.DataFrame(rows), rows),
        (frame[frame.shop == "b"], [{"index": 2, "shop": "b", "sold": None}]),
        (frame.groupby("shop").sum(), [{"shop": "a", "sold": 3}, {"shop": "b", "sold": 0}]),
        (frame.shop.value_counts(), {"a": 2, "b": 1}),
        (pa.Table.from_pylist(rows), rows),
        ({np.int64(1): np.arange(2000), (1, 2): np.bool_(1)}, {"1": numbers, "[1, 2]": True}),
        (np.array([0.1], np.float32), [0.1]),
        (np.array(["2024-05-01"], "datetime64[ns]"), ["2024-05-01T00:00:00.000000000"]),
        (np.array([(1, 0.5)], [("a", int), ("b", float)]), [{"a": 1, "b": 0.5}]),
        (torch.tensor([0.1], requires_grad=True), [0.1]),
        (cursor, [{"a": 1, "b": "x"}]),
        (database.execute("SELECT 1 AS a").fetchall(), [{"a": 1}]),
        (namedtuple("Row", "a b")(1, 2), {"a": 1, "b": 2}),
        ([map(int, "12"), range(2), deque([b"x"]), {3: 4}.values()], [[1, 2], [0, 1], ["x"], [4]]),
        (Box(x for x in (Colour.RED, {2, 1})), {"sizes": ["red", [1, 2]]}),
        (Order(), {"lines": numbers, "day": "2024-05-01"}),
    ]:
        assert json.loads(result_of(value).text) == data
    database.close()


def test_a_result_that_holds_itself_or_is_awaited_item_by_item_gives_its_data():
    async def pages():
        yield 1
        yield 2

    box = Box(None)
    box.sizes = [1, box]
    assert json.loads(result_of(box).text) == {"sizes": [1, "(the Box that holds this)"]}
    assert result_of(pages()).text == "[1, 2]"


def test_a_services_time_out_is_an_outage_and_the_tools_own_limit_is_not():
    async def wait(limit: float) -> None:
        """Wait for a service that never answers."""
        await asyncio.wait_for(asyncio.Event().wait(), limit)

    tool = Tool(wait, own=True)
    assert (tool({"limit": 0}, 30).error, tool({"limit": 30}, 0.01).error) == ("outage", "timeout")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "score"),
    [
        (1.0000000000000002, 1),
        (sum([0.1] * 9) + 0.1, 1),
        (0.3 - 0.1 - 0.2, 0),
        (np.float32(1.0000001), 1),
        (np.array([0.5]), 0.5),
        ((np.bool_(True), "fine"), 1),
    ],
)
def test_a_metrics_rounding_error_is_forgiven(serve, given, score):
    task = numbered(2, 2, metric=lambda example, answer: given)
    with_model(task, serve(lambda asked: "a"), epochs=0)
    assert sql("SELECT DISTINCT score FROM trajectories") == [(score,)]


def test_a_metric_that_is_out_of_range_or_cut_off_from_its_service_gives_no_score(serve):
    def cut_off(example, answer):
        raise ConnectionError("the judge is down")

    server = serve(lambda asked: "a")
    with pytest.raises(ae.InputError, match=r"returned 1\.001"):
        with_model(numbered(2, 2, metric=lambda example, answer: 1.001), server)
    with pytest.raises(ae.AvatarError, match="the judge is down") as raised:
        with_model(numbered(2, 2, metric=cut_off), server)
    assert not isinstance(raised.value, ae.InputError)
