"""An agent as a LangGraph graph."""

import sys
from typing import Any

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from shop_tools import MODEL, SYSTEM, get_order, list_orders

TOOLS = [list_orders, get_order]


def answer(query: str, system: str, model: ChatOpenAI) -> str:
    def think(state: MessagesState) -> dict[str, Any]:
        return {
            "messages": model.bind_tools(TOOLS).invoke([("system", system), *state["messages"]])
        }

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode(TOOLS))
    graph.add_edge(START, "think").add_edge("tools", "think")
    graph.add_conditional_edges("think", tools_condition)
    return graph.compile().invoke({"messages": [("user", query)]})["messages"][-1].content


# Added for avatar-engine:
TEXTS = {"system": SYSTEM}


def agent(example: Any, texts: dict[str, str], llm: Any) -> str:
    model = ChatOpenAI(model=llm.model, base_url=llm.base_url, api_key=llm.api_key)
    return answer(example.query, texts["system"], model)


if __name__ == "__main__":
    print(answer(sys.stdin.read(), SYSTEM, ChatOpenAI(model=MODEL)))
