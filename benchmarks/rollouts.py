"""The engine's cost per rollout beside `dspy.ReAct`'s, and its rate with many at a time.

python benchmarks/rollouts.py

A scripted server in another process gives every rollout one tool call and then an answer.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

from ratios import record

import avatar_engine as avatar

CONCURRENT, DELAY = 64, 0.2
Reply = Callable[[dict[str, Any]], dict[str, Any]]


def lookup(key: str) -> str:
    """Find the value of a key."""
    return f"value of {key}"


def reply(body: dict[str, Any]) -> dict[str, Any]:
    said = json.dumps(body["messages"])
    key, found = re.findall(r"key\d+", said)[-1], "value of key" in said
    if "tools" in body:  # DSPy describes its tools in the prompt instead
        call = {"name": "lookup", "arguments": json.dumps({"key": key})}
        calls = [{"id": "1", "type": "function", "function": call}]
        return {"content": f"value of {key}"} if found else {"content": None, "tool_calls": calls}
    made = {"name": "submit", "args": {"answer": f"value of {key}"}}
    made = made if found else {"name": "lookup", "args": {"key": key}}
    fields = {"next_thought": "Next.", "tool_calls": json.dumps({"tool_calls": [made]})}
    return {"content": "\n\n".join(f"<{name}>\n{text}\n</{name}>" for name, text in fields.items())}


def serve(delay: float, pipe: Connection, count: Any, reply: Reply) -> None:
    async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while head := await reader.readuntil(b"\r\n\r\n"):
                size = int(re.findall(rb"content-length: (\d+)", head.lower())[0])
                message = {"role": "assistant", **reply(json.loads(await reader.readexactly(size)))}
                count.value += 1
                await asyncio.sleep(delay)
                answer = {
                    "id": "1",
                    "model": "m",
                    "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
                    "usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110},
                }
                body = json.dumps(answer).encode()
                head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d"
                writer.write(head % len(body) + b"\r\n\r\n" + body)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def main() -> None:
        server = await asyncio.start_server(talk, "127.0.0.1", 0, backlog=512)
        pipe.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(main())


@contextmanager
def server(delay: float, reply: Reply = reply) -> Iterator[tuple[str, Any]]:
    """Its address, and its count of requests."""
    context = multiprocessing.get_context("spawn")
    (ours, theirs), count = context.Pipe(), context.RawValue("i", 0)
    process = context.Process(target=serve, args=(delay, theirs, count, reply), daemon=True)
    process.start()
    try:
        yield f"http://127.0.0.1:{ours.recv()}/v1", count
    finally:
        process.terminate()


def engine(url: str, rollouts: int, concurrency: int = 8) -> None:
    """A whole run: its folder, budget, reply cache, scoring and store are all in the time."""
    examples = [
        avatar.Example(str(n), f"What is key{n}?", answer=f"value of key{n}")
        for n in range(rollouts + 1)
    ]
    task = avatar.Task(train=examples[:1], val=examples[1:], tools=[lookup])
    with tempfile.TemporaryDirectory() as folder:
        places: dict[str, Any] = {"out": Path(folder, "run"), "store": Path(folder, "s.duckdb")}
        settings = {"model": "openai:m", "base_url": url, "epochs": 0, "concurrency": concurrency}
        assert avatar.optimize(task, progress=False, **places, **settings).record.val == 1


def react(url: str, rollouts: int) -> None:
    """It makes two calls too. Its cache is off, and it stores nothing."""
    import dspy

    model = dspy.LM("openai/m", api_base=url, api_key="none", model_type="chat", cache=False)
    agent = dspy.ReAct("question -> answer", tools=[lookup])
    with dspy.context(lm=model):
        for n in range(rollouts):
            assert agent(question=f"What is key{n}?").answer == f"value of key{n}"


def cpu_ms(job: Callable[[str, int], None], url: str, count: Any, rollouts: int) -> float:
    calls, started = count.value, time.process_time()
    job(url, rollouts)
    assert count.value - calls == 2 * rollouts
    return 1000 * (time.process_time() - started) / rollouts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=500)
    rollouts = parser.parse_args().rollouts
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    os.environ["OPENAI_API_KEY"] = "none"
    with server(0) as (url, count):
        engine(url, 5)  # imports are left out
        react(url, 5)
        pairs = [[cpu_ms(job, url, count, rollouts) for job in (engine, react)] for _ in range(3)]
    ours, theirs = map(median, zip(*pairs, strict=True))
    record("CPU per rollout of two calls", ours, "ms", "dspy.ReAct", theirs)
    with server(DELAY) as (url, _):
        started = time.perf_counter()
        engine(url, 20 * CONCURRENT, CONCURRENT)
        rate, ideal = 20 * CONCURRENT / (time.perf_counter() - started), CONCURRENT / (2 * DELAY)
    print(f"{CONCURRENT} at a time, with replies after {1000 * DELAY:.0f} ms:")
    print(f"  {rate:.0f} rollouts a second, {rate / ideal:.0%} of the ideal {ideal:.0f}")
    record(f"A rollout, {CONCURRENT} at a time", 1000 / rate, "ms", "the ideal", 1000 / ideal)


if __name__ == "__main__":
    main()
