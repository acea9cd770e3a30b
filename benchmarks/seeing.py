"""Whether images reach a real model: it names the colour of the ready example's drawings.

python benchmarks/seeing.py openai:NAME BASE_URL
"""

import re
import sys
import tempfile
from pathlib import Path

import openai

import avatar_engine as ae
from avatar_engine.core import images

COLOURS = ("red", "blue", "green", "yellow", "purple", "black")
QUESTION = "What colour is this? Reply with one word."


def names_it(example, answer):
    return float(set(re.findall("|".join(COLOURS), answer.lower())) == {example.answer})


def own_agent(example, texts, llm):
    shown = {"type": "image_url", "image_url": {"url": images.for_model(example.image)}}
    turn = {"role": "user", "content": [shown, {"type": "text", "text": texts["question"]}]}
    with openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        reply = client.chat.completions.create(model=llm.model, messages=[turn], max_tokens=12)
    return reply.choices[0].message.content


if __name__ == "__main__":
    model, url = sys.argv[1:]
    nodes = ae.load_task("crockery").kb.nodes  # by shape, then colour, then three patterns
    rows = [
        ae.Example(str(n), QUESTION, answer=COLOURS[n // 3 % 6], image=nodes.image(n))
        for n in (1, 2, *range(0, len(nodes), 3))
    ]
    task = ae.Task(train=rows[:1], val=rows[1:2], test=rows[2:], metric=names_it)
    ways = {
        "Chat Completions": ({}, {}),
        "Responses": ({"api": "responses"}, {}),
        "the gateway": ({}, {"agent": own_agent, "texts": {"question": QUESTION}}),
        "vision = false": ({"vision": False}, {}),
    }
    for name, (role, more) in ways.items():
        roles = {"actor": {"max_output_tokens": 16, **role}}
        with tempfile.TemporaryDirectory() as scratch:
            places = {"out": Path(scratch, "run"), "store": Path(scratch, "store.duckdb")}
            settings = {"model": model, "base_url": url, "roles": roles, "concurrency": 1}
            run = ae.optimize(task, epochs=0, progress=False, **places, **settings, **more)
        print(
            f"{name}: {len(task.test) * run.test.after['metric']:.0f} of {len(task.test)}",
            flush=True,
        )
