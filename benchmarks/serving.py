"""`avatar serve` under load on loopback, while `avatar query` reads the same store.

python benchmarks/serving.py TASK RUN [--clients 8] [--seconds 30] [--repeat] [--reload]

The queries are the task's. Unless they `--repeat`, each gets a number, so that it is new to every
cache. Beside it are the same actor called in this process, and a route that does nothing.
"""

import argparse
import asyncio
import itertools
import json
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from ratios import record

import avatar_engine as ae

AVATAR = [sys.executable, "-m", "avatar_engine"]
COUNT = "SELECT count(*) AS rows, count(DISTINCT example_id) AS requests FROM trajectories"


async def client(port, requests, deadline, times):
    """Plain sockets, since the clients share the server's cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    while (started := time.perf_counter()) < deadline:
        writer.write(next(requests))
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        times.append(time.perf_counter() - started)
    writer.close()


async def load(port, requests, clients, seconds):
    times, started = [], time.perf_counter()
    await asyncio.gather(
        *(client(port, requests, started + seconds, times) for _ in range(clients))
    )
    return len(times) / (time.perf_counter() - started), 1000 * np.array(times)


def posted(query):
    body = json.dumps({"messages": [{"role": "user", "content": query}]}).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
    return head + b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(body) + body


def read(store):
    return json.loads(subprocess.check_output([*AVATAR, "query", COUNT, "--json", *store]))[0]


def measure(run, queries, store, given):
    command = [*AVATAR, "serve", run, "--port", "0", *store]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r":(\d+)/docs", line) for line in server.stderr)
            port, reads, done = int(next(filter(None, found))[1]), [], threading.Event()
            idle = itertools.repeat(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            ceiling, _ = asyncio.run(load(port, idle, given.clients, 2))

            def keep_reading():
                while not done.wait(1):
                    reads.append(read(store))
                    if given.reload:
                        server.send_signal(signal.SIGHUP)

            (reading := threading.Thread(target=keep_reading)).start()
            rate, times = asyncio.run(
                load(port, map(posted, queries), given.clients, given.seconds)
            )
            done.set()
            reading.join()
        finally:
            server.terminate()
        reloads = server.stderr.read().count("Now serving")
    print(
        f"{given.clients} clients: {rate:.0f} requests a second, median {np.median(times):.0f} ms, "
        f"p99 {np.quantile(times, 0.99):.0f} ms, with {len(reads)} runs of `avatar query` "
        f"and {reloads} reloads\n"
        f"{len(times):,} answered; stored: {read(store)}\n/health: {ceiling:.0f} a second"
    )
    return rate


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("run")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--repeat", action="store_true", help="cycle through the test queries")
    parser.add_argument("--reload", action="store_true", help="reload after each `avatar query`")
    given = parser.parse_args()
    examples = itertools.cycle(ae.load_task(given.task).examples)
    queries = (f"{example.query} {number}" for number, example in enumerate(examples))
    if given.repeat:
        queries = itertools.cycle(example.query for example in ae.load_task(given.task).test)
    with tempfile.TemporaryDirectory() as folder:
        rate = measure(given.run, queries, ["--store", str(Path(folder, "s.duckdb"))], given)
    (actor := ae.load_actor(given.run)).ask(next(queries))
    started = time.perf_counter()
    for query in itertools.islice(queries, 500):
        actor.ask(query)
    alone = 500 / (time.perf_counter() - started)
    record("A served query", 1000 / rate, "ms", "actor.ask, storing nothing", 1000 / alone)
