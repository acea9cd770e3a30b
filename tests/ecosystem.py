"""An MCP server's source, and the data and scripted model of a DSPy program."""

import json
import os
import re

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
SERVER = '''
import os
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("items", log_level="CRITICAL")

@server.tool(name="items.get")
def get(number: int) -> str:
    """Look up an item."""
    if number == 0:
        os._exit(1)
    if number < 0:
        raise ToolError("no such item")
    return f"w{number}{os.environ['SUFFIX']}"

@server.tool()
def wipe() -> str:
    return "wiped"

server.run()
'''


def lm(dspy, server):
    options = {"api_key": "none", "model_type": "chat", "cache": False, "num_retries": 0}
    return dspy.LM("openai/actor", api_base=server.url, **options)


def fields(**values):
    return "".join(f"<{name}>{value}</{name}>\n" for name, value in values.items())


def examples(dspy, numbers):
    rows = ({"question": f"What is item {n}?", "answer": f"w{n}x"} for n in numbers)
    return [dspy.Example(**row).with_inputs("question") for row in rows]


def item(number: int) -> str:
    """Look up an item."""
    return f"w{number}x"


def reacting(asked):
    """It calls its tool for half of the items, and for all once it is told to."""
    number = int(re.findall(r"What is item (\d+)", asked["messages"][1]["content"])[-1])
    told = re.search("Call `item`|Use the tools before", asked.system)
    known = f"w{number}x" in asked.text.removeprefix(asked.system)
    made = {"name": "submit", "args": {"answer": f"w{number}x" if known else "no idea"}}
    if not known and (told or number % 2):
        made = {"name": "item", "args": {"number": number}}
    return fields(next_thought="I will see.", tool_calls=json.dumps({"tool_calls": [made]}))


def same(example, prediction, trace=None):
    return example.answer == prediction.answer
