"""An agent on the OpenAI Agents SDK, which calls the Responses API."""

import asyncio
import sys
from typing import Any

from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI
from shop_tools import MODEL, SYSTEM, get_order, list_orders

TOOLS = [function_tool(list_orders), function_tool(get_order)]


async def answer(query: str, system: str, client: AsyncOpenAI, model: str) -> str:
    clerk = Agent(
        "clerk", instructions=system, tools=TOOLS, model=OpenAIResponsesModel(model, client)
    )
    result = await Runner.run(clerk, query, run_config=RunConfig(tracing_disabled=True))
    return result.final_output


# Added for avatar-engine:
TEXTS = {"system": SYSTEM}


async def agent(example: Any, texts: dict[str, str], llm: Any) -> str:
    async with AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        return await answer(example.query, texts["system"], client, llm.model)


if __name__ == "__main__":
    print(asyncio.run(answer(sys.stdin.read(), SYSTEM, AsyncOpenAI(), MODEL)))
