"""An agent on the bare `openai` client, with its own loop."""

import json
import sys
from typing import Any

from openai import OpenAI
from shop_tools import MODEL, SYSTEM, get_order, list_orders

TOOLS: dict[str, Any] = {"list_orders": (list_orders, "name"), "get_order": (get_order, "order")}
PROMPTS = {
    "system": SYSTEM,
    "list_orders": "The ids of a customer's orders.",
    "get_order": "The details of an order.",
}


def answer(query: str, prompts: dict[str, str], client: OpenAI, model: str) -> str:
    tools = [schema(name, prompts[name], argument) for name, (_, argument) in TOOLS.items()]
    messages: list[Any] = [
        {"role": "system", "content": prompts["system"]},
        {"role": "user", "content": query},
    ]
    for _ in range(8):
        reply = client.chat.completions.create(model=model, messages=messages, tools=tools)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return message.content or ""
        for call in message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": run(call)})
    return "I could not find out."


def schema(name: str, description: str, argument: str) -> Any:
    properties = {argument: {"type": "string"}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def run(call: Any) -> str:
    try:
        return TOOLS[call.function.name][0](**json.loads(call.function.arguments))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        return f"Error: {error!r}"


# Added for avatar-engine:
TEXTS = PROMPTS


def agent(example: Any, texts: dict[str, str], llm: Any) -> str:
    client = OpenAI(base_url=llm.base_url, api_key=llm.api_key)
    return answer(example.query, texts, client, llm.model)


if __name__ == "__main__":
    print(answer(sys.stdin.read(), PROMPTS, OpenAI(), MODEL))
