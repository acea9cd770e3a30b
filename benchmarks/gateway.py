"""What the gateway adds to a model call: the same calls, direct and through it, in one run.

    python benchmarks/gateway.py

The server is scripted and answers at once, in a process of its own. The calls through the gateway
are made inside a real run, so they are counted, cached and recorded.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import threading
from pathlib import Path

import openai
import ratios

import avatar_engine as avatar

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import scripted

SYSTEM = "You answer questions about a shop's orders. Look everything up with the tools. " * 20
PARAMETERS = {"type": "object", "properties": {"order": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": f"tool{n}", "parameters": PARAMETERS}}
    for n in range(5)
]
TURNS = 5


def serve(addresses):
    addresses.put(scripted.Server(lambda asked: "Here is what I found. " * 10).url)
    threading.Event().wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100)
    episodes, addresses = parser.parse_args().episodes, multiprocessing.Queue()
    multiprocessing.Process(target=serve, args=(addresses,), daemon=True).start()
    url, seconds = addresses.get(), {"direct": [], "gateway": []}
    direct = openai.OpenAI(base_url=url, api_key="none")

    def agent(example, texts, llm):
        clients = {
            "direct": direct,
            "gateway": direct.copy(base_url=llm.base_url, api_key=llm.api_key),
        }
        messages = [{"role": "system", "content": texts["system"]}]
        for turn in range(TURNS):
            messages.append({"role": "user", "content": f"{example.query} Part {turn}. " * 10})
            for name in sorted(clients, reverse=bool(turn % 2)):
                create = clients[name].chat.completions.create
                taken = ratios.seconds(create, model="m", messages=messages, tools=TOOLS)
                if example.id != "first":  # its calls come again, from the cache
                    seconds[name].append(taken)
            messages.append({"role": "assistant", "content": "Here is what I found."})
        return "done"

    rows = [avatar.Example(n, f"Where is order {n}?", answer="done") for n in range(episodes)]
    task = avatar.Task(train=[avatar.Example("first", "Hello", answer="done")], val=rows)
    with tempfile.TemporaryDirectory() as folder:
        places = {"out": Path(folder, "run"), "store": Path(folder, "store.duckdb")}
        settings = {"model": "openai:m", "base_url": url, "epochs": 0, "concurrency": 1}
        avatar.optimize(
            task, agent=agent, texts={"system": SYSTEM}, progress=False, **places, **settings
        )
    through, straight = (1000 * statistics.median(seconds[name]) for name in ("gateway", "direct"))
    ratios.record("a call through the gateway", through, "ms", "a direct call", straight)
    print(f"added at the median of {len(seconds['gateway'])} calls: {through - straight:.2f} ms")


if __name__ == "__main__":
    main()
