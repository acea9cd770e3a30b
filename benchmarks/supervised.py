"""The supervisor, live and with its default settings, on models that read real passages.

python benchmarks/supervised.py TASK FOLDER [--queries 100] [--model NAME --base-url URL]

TASK is QA over a knowledge base, and the one tool gives the best --passages whole. These actors
answer with and without the supervisor:

  agent    a server's model in the engine's agent loop, with the prompt that it starts with
  student  a small model in that loop, trained here to search and answer
  reader   a model whose one search is made for it, through `Supervisor.watch`
"""

import argparse
import random
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from counting_proxy import Proxy

import avatar_engine as ae
from avatar_engine.core.stats import paired
from avatar_engine.optimizer.run_folder import RunFolder

TAUGHT = 2  # passages; training on more would leave time for only a few dozen queries
INSTRUCTIONS = (
    "Always call `search` first. Then answer from its passages, in as few words as you can."
)
WHOLE = {"max_observation": 100_000}


def searching(kb, count):
    tools = ae.retrieval_tools(kb, "none")

    def search(query: str) -> str:
        """The passages that best match a query."""
        found = (kb.nodes[kb.nodes.position(node)] for node in tools.search(query, count))
        return "\n\n".join(f"{node.name}: {node.text}" for node in found)

    return search


def trained(task, given):
    """On the training queries whose answer the search shows."""
    search, run = searching(task.kb, TAUGHT), given.folder / "student"
    chain = "- Step 1: Look it up (tool: Search)\n{0.query}\n### Final Response\n{0.answer}".format
    shown = [e for e in task.train[:1000] if e.answer in search(e.query)]
    train = [ae.Example(e.id, e.query, answer=e.answer, meta={"chain": chain(e)}) for e in shown]
    val = [ae.Example(e.id, e.query, answer=e.answer) for e in task.val[:16]]
    if not run.exists():
        ae.evolve(
            ae.Task(train=train, val=val, tools=[search], metric="f1"),
            student=given.student,
            out=run,
            store=given.folder / "store.duckdb",
            epochs=0,
            max_steps=2,
            distill={"seconds": given.seconds},
            rl={"rounds": 0},
            roles={"student": {"max_output_tokens": 64}},
        )
    return run


def by_agent(task, examples, given, supervise):
    """Its replies are kept, so a stopped measurement goes on at no cost."""
    tools, run = [searching(task.kb, given.passages)], given.folder / "agent"
    server = {"base_url": Proxy(given.base_url, given.folder / "replies").url, "concurrency": 16}
    if not run.exists():
        rows = [ae.Example(e.id, e.query, answer=e.answer) for e in task.train[:2]]
        ae.optimize(
            ae.Task(train=rows, tools=tools, instructions=INSTRUCTIONS, metric="f1"),
            model=f"openai:{given.model}",
            out=run,
            store=given.folder / "store.duckdb",
            epochs=0,
            max_steps=4,
            roles={"actor": {"max_output_tokens": 256, "timeout": 3600}},
            **server,
        )
    return ae.load_actor(run, tools=tools, supervise=supervise, **server, **WHOLE).ask_many(
        examples
    )


def by_student(task, examples, given, supervise):
    tools = [searching(task.kb, given.passages)]
    run = trained(task, given)
    actor = ae.load_actor(run, tools=tools, supervise=supervise, **WHOLE)
    actor.policy = actor.policy.but(adapter=RunFolder(run).record().stages[-1].adapter)
    return actor.ask_many(examples)


def by_reader(task, examples, given, supervise):
    search, supervisor = searching(task.kb, given.passages), ae.Supervisor(store=False)

    def prompt(query):
        found = search(query)
        shown = supervisor.watch(query)("search", {"query": query}, found) if supervise else found
        return f"{shown}\n\nQuestion: {query}"

    plain = ae.Task(
        train=[ae.Example(e.id, e.query, answer=e.answer) for e in task.train[:2]],
        instructions="Answer the question from the passages.",
    )
    run = given.folder / "reader"
    if not run.exists():
        settings = {"max_output_tokens": 24, "window": 4096}
        places = {"out": run, "store": given.folder / "store.duckdb"}
        ae.optimize(plain, model=given.reader, roles={"actor": settings}, epochs=0, **places)
    return ae.load_actor(run, concurrency=1).ask_many([prompt(e.query) for e in examples])


if __name__ == "__main__":
    actors = {"agent": by_agent, "student": by_student, "reader": by_reader}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help="the agent's, by its name on the server")
    parser.add_argument("--base-url")
    parser.add_argument("--student", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--reader", default="hf:google/flan-t5-base")
    parser.add_argument("--actors", nargs="+", choices=list(actors))
    parser.add_argument("--seconds", type=float, default=150, help="of fine-tuning")
    parser.add_argument("--passages", type=int, default=10)
    parser.add_argument("--split", default="test")
    parser.add_argument("--queries", type=int, default=100)
    given = parser.parse_args()
    task = replace(ae.load_task(given.task), metric="f1")
    examples = random.Random(0).sample(task.split(given.split), given.queries)
    for name in given.actors or (["agent"] if given.model else ["student", "reader"]):
        f1, tokens, calls = {}, {}, {}
        for supervise in (False, True):
            done = [*actors[name](task, examples, given, supervise)]
            f1[supervise] = [task.judge(*case).score for case in zip(examples, done, strict=True)]
            tokens[supervise] = fmean(t.usage.tokens for t in done)
            calls[supervise] = fmean(t.tool_calls for t in done)
        gain = paired(f1[True], f1[False])
        print(
            f"{name}: tokens {tokens[False]:,.0f} → {tokens[True]:,.0f} "
            f"({tokens[True] / tokens[False] - 1:+.1%}), F1 {100 * fmean(f1[False]):.1f} → "
            f"{100 * fmean(f1[True]):.1f} ({100 * gain.mean:+.1f} [{100 * gain.low:+.1f}, "
            f"{100 * gain.high:+.1f}], p {gain.p_value:.2f}), "
            f"calls {calls[False]:.2f} → {calls[True]:.2f}",
            flush=True,
        )
