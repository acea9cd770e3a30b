"""An agent on smolagents."""

import sys
from typing import Any

from shop_tools import MODEL, SYSTEM, get_order, list_orders
from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool

TOOLS = [tool(list_orders), tool(get_order)]


def answer(query: str, system: str, model: OpenAIModel) -> str:
    clerk = ToolCallingAgent(TOOLS, model, instructions=system, verbosity_level=LogLevel.OFF)
    return str(clerk.run(query, max_steps=8))


# Added for avatar-engine:
TEXTS = {"system": SYSTEM}


def agent(example: Any, texts: dict[str, str], llm: Any) -> str:
    model = OpenAIModel(llm.model, api_base=llm.base_url, api_key=llm.api_key)
    return answer(example.query, texts["system"], model)


if __name__ == "__main__":
    print(answer(sys.stdin.read(), SYSTEM, OpenAIModel(MODEL)))
