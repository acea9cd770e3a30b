"""An agent on pydantic-ai."""

import asyncio
import sys
from typing import Any

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from shop_tools import MODEL, SYSTEM, get_order, list_orders


async def answer(query: str, system: str, provider: OpenAIProvider, name: str) -> str:
    model = OpenAIChatModel(name, provider=provider)
    clerk = Agent(model, instructions=system, tools=[list_orders, get_order])
    return (await clerk.run(query)).output


# Added for avatar-engine:
TEXTS = {"system": SYSTEM}


async def agent(example: Any, texts: dict[str, str], llm: Any) -> str:
    provider = OpenAIProvider(base_url=llm.base_url, api_key=llm.api_key)
    return await answer(example.query, texts["system"], provider, llm.model)


if __name__ == "__main__":
    print(asyncio.run(answer(sys.stdin.read(), SYSTEM, OpenAIProvider(), MODEL)))
