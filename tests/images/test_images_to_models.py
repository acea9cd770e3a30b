"""Images on their way to a model, in each API's form as the `openai` package's types give it."""

import json
import sys
from pathlib import Path

import openai
import pytest
from conftest import quick, sql, write_jsonl
from openai.types.chat import ChatCompletionMessageParam
from openai_wire import message, response, wire_fixture  # noqa: F401
from pictures import tile, tiles, tiny_encoder
from pydantic import TypeAdapter
from scripted import call, error

import avatar_engine as ae
from avatar_engine.config import Settings
from avatar_engine.core import images
from avatar_engine.core.messages import to_openai
from avatar_engine.models.budget import Budget, BudgetError, Limits
from avatar_engine.models.chat import ModelError, RefusedError, Request, images_of
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.store import trajectories

URLS = [images.source_of(tile(n)) for n in range(12)]
MESSAGES = TypeAdapter(list[ChatCompletionMessageParam])


def seen(asked):
    """The numbers of the tiles in a chat completion, once its form is checked."""
    MESSAGES.dump_json(MESSAGES.validate_python(asked["messages"], extra="forbid"))
    return [URLS.index(p["image_url"]["url"]) for m in asked["messages"] for p in images_of(m)]


def answering(asked):
    return f"Answer: {seen(asked)[-1]}"


def figures(**more):
    rows = [ae.Example(str(n), "Which tile?", answer=str(n), image=URLS[n]) for n in range(9)]
    return ae.Task(train=rows[:3], val=rows[3:6], test=rows[6:], **more)


def run_on(task, server, **settings):
    return quick(task, **{"model": "openai:m", "base_url": server.url, "epochs": 0, **settings})


@pytest.mark.parametrize(
    "model", ["openai:m", pytest.param("dspy:openai/m", marks=pytest.mark.slow)]
)
def test_arxivqa_is_asked_with_its_figures(model, serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    Path("images").mkdir()
    rows = []
    for n in range(10):
        tile(n).save(f"images/{n}.png")
        about = {"options": ["A) even", "B) odd"], "label": "AB"[n % 2], "rationale": "Count."}
        rows.append({"id": n, "image": f"images/{n}.png", "question": "Which is it?", **about})
    write_jsonl(Path("arxivqa.jsonl"), rows)
    server = serve(lambda asked: "Answer: " + "AB"[seen(asked)[0] % 2])
    assert run_on("arxivqa.jsonl", server, model=model).test.after["choice"] == 1
    assert "Count." not in json.dumps(server.requests)


def test_the_store_and_the_run_keep_each_image_once(serve):
    server = serve(answering)
    first, second = (run_on(figures(), server) for _ in range(2))
    [(count, distinct)] = sql("SELECT count(*), count(DISTINCT data) FROM images")
    assert count == distinct == sql("SELECT count(DISTINCT image) FROM trajectories")[0][0] == 6
    assert sql("SELECT count(*) FROM messages JOIN images ON images[1] = image_id") == [(12,)]
    [stored] = trajectories.read(ae.open_store().path, [1])
    own = URLS[int(stored.example.id)]
    assert stored.example.image == stored.trajectory.messages[-2].images[0].url == own
    assert (first.path / "replies.jsonl").read_text().count(URLS[3]) == 1
    for run, left in ((first, 6), (second, 0)):
        ae.open_store().prune(run.record.id)
        assert sql("SELECT count(*) FROM images") == [(left,)]


def test_a_query_with_an_image_makes_no_demo(serve):
    run = run_on(figures(), serve(lambda asked: "Answer: 0"), epochs=2)
    assert not any("demos" in json.loads(row) for (row,) in sql("SELECT policy FROM policies"))
    assert run.status == "finished"


def draw(number: int):
    """Draw a tile."""
    tile(number + 1).save("drawn.png")
    return {"first": tile(number), "others": [ae.Image("drawn.png")]}


@pytest.mark.parametrize("protocol", ["native", "text"])
def test_a_tools_images_follow_all_the_results_as_a_users_turn(protocol, serve):
    def script(asked):
        if len(seen(asked)) > 1:
            return answering(asked)
        if protocol == "text":
            return '<tool_call>{"name": "draw", "arguments": {"number": 10}}</tool_call>' * 2
        return {"tool_calls": call("draw", number=10)["tool_calls"] * 2}

    roles, server = {"actor": {"tool_protocol": protocol}}, serve(script)
    run_on(figures(tools=[draw]), server, roles=roles, concurrency=1)
    asked = server.requests[-1]
    assert seen(asked) == [8, 10, 11, 10, 11]
    expected = (
        ["assistant", "tool", "tool", "user"] if protocol == "native" else ["assistant", "user"]
    )
    assert [each["role"] for each in asked["messages"][2:]] == expected
    assert sql("SELECT DISTINCT observation FROM steps") == [
        ('{"first": "[image 1]", "others": ["[image 2]"]}',)
    ]


def model_on(server, budget=None, model="openai:m", **role):
    settings = Settings(model=model, base_url=server.url, roles={"actor": role})
    return ModelRegistry(settings.endpoints(None), budget)["actor"]


def test_the_responses_api_gets_input_images(wire):
    server = wire(lambda asked: response(message("Seen.")))
    turns = [
        ae.Message("user", [ae.Image(URLS[0]), "Look."]),
        ae.Message("assistant", ae.ToolCall("draw", {}, "c1")),
        ae.Message("tool", [ae.ToolResult("Drawn.", "c1"), ae.Image(URLS[1])]),
    ]
    assert model_on(server, api="responses")(Request(to_openai(turns))).text == "Seen."
    question, _, result, shown = server.requests[0]["input"]
    assert question["content"][0] == {"type": "input_image", "image_url": URLS[0], "detail": "auto"}
    assert (result["output"], shown["content"][1]["image_url"]) == ("Drawn.", URLS[1])


def test_the_budget_counts_images(serve):
    usage = [None]
    server, asked = (
        serve(lambda _: {"content": "Yes", "usage": usage[0]}),
        Request.of("?", URLS[:2]),
    )
    with pytest.raises(BudgetError):
        model_on(server, Budget(Limits(tokens=8000)))(asked)
    assert not server.requests
    model = model_on(server, Budget(Limits(tokens=100_000)))
    assert 1500 < model(asked).prompt_tokens < 1700  # estimated, as the server gave no count
    usage[0] = {"prompt_tokens": 60_000, "completion_tokens": 1}
    model(asked)
    with pytest.raises(BudgetError):  # it has learned what this model charges for them
        model(asked)
    assert len(server.requests) == 2


def test_a_model_that_cannot_see_is_told_what_it_misses(serve):
    with pytest.raises(RefusedError, match="set vision = false"):
        model_on(serve(lambda _: error(400, "no multimodal support")))(Request.of("?", URLS[:1]))
    server = serve(lambda asked: asked.text)
    reply = model_on(server, vision=False)(Request.of("What is it?", URLS[:1]))
    assert reply.text == "[An image is left out here.]\nWhat is it?"


@pytest.mark.slow
def test_a_model_in_this_process_refuses_an_image(serve, small):
    with pytest.raises(ModelError, match=r"cannot be shown an image.*vision = false"):
        model_on(serve(answering), model=f"hf:{small}")(Request.of("?", URLS[:1]))


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_the_gateway_passes_on_and_records_an_agents_images(api, serve):
    def agent(example, texts, llm):
        with openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
            if api == "responses":
                part = {"type": "input_image", "image_url": example.image, "detail": "low"}
                turns = [{"role": "user", "content": [part]}]
                return client.responses.create(
                    model="m", instructions=texts["a"], input=turns
                ).output_text
            part = {"type": "image_url", "image_url": {"url": example.image, "detail": "low"}}
            turns = [{"role": "system", "content": texts["a"]}, {"role": "user", "content": [part]}]
            return (
                client.chat.completions.create(model="m", messages=turns).choices[0].message.content
            )

    server = serve(lambda asked: str(seen(asked)[0]))
    run = run_on(figures(), server, agent=agent, texts={"a": "Name the tile."})
    assert run.test.after["exact_match"] == 1
    assert server.requests[-1]["messages"][1]["content"][0]["image_url"]["detail"] == "low"
    assert sql("SELECT count(*) FROM messages WHERE images[1] IN (SELECT image_id FROM images)")[0][
        0
    ]


COMMAND = """
import base64, json, os, urllib.request
with open(os.environ["AVATAR_IMAGE"], "rb") as file:
    url = "data:image/png;base64," + base64.b64encode(file.read()).decode()
turns = [
    {"role": "system", "content": "Name the tile that you see."},
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]},
]
request = urllib.request.Request(
    os.environ["OPENAI_BASE_URL"] + "/chat/completions",
    json.dumps({"messages": turns}).encode(),
    {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
)
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""


def test_a_command_is_given_the_querys_image_as_a_file(serve):
    Path("agent.py").write_text(COMMAND)
    server = serve(lambda asked: str(seen(asked)[0]))
    run = run_on(figures(), server, agent_command=f"{sys.executable} agent.py")
    assert run.test.after["exact_match"] == 1


def test_a_served_agent_sees_a_callers_image_and_learns_from_feedback(serve, serving):
    run = run_on(figures(), serve(answering))
    server = serving(run.path)
    content = [
        {"type": "text", "text": "Which?"},
        {"type": "image_url", "image_url": {"url": URLS[9]}},
    ]
    said = server.post("chat/completions", messages=[{"role": "user", "content": content}])
    assert said["choices"][0]["message"]["content"] == "9"
    for n in (6, 10):
        reply = server.post("ask", query="Which tile?", image=URLS[n])
        server.post("feedback", id=reply["id"], answer=str(n))
    server.stop()
    again = quick(figures(), from_run=run, epochs=0)
    assert sum(again.record.task.examples.values()) == 10  # one was a test query already


@pytest.mark.slow
def test_an_agent_searches_looks_at_and_asks_about_images(serve, tmp_path):
    steps = [
        call("search_images", like="query", k=1),
        call("get_images", nodes=["t5"]),
        call("get_image_patch_by_phrase_id", node="query", patch="left"),
        call("vqa_by_llm", question="What colour?", nodes=["t2"]),
        call("extract_visual_attributes_by_llm", attributes=["colour", "size"], node="t2"),
        "Answer: t5",
    ]

    def script(asked):
        return steps[len(asked.results)] if "tools" in asked else f'{{"colour": {seen(asked)[0]}}}'

    tools = [step["tool_calls"][0]["function"]["name"] for step in steps[:-1]]
    (tiles("task") / "task.toml").write_text(f"tools = {json.dumps(tools)}")
    run = run_on("task", serve(script), image_model=tiny_encoder(tmp_path, "siglip"))
    trajectory = ae.load_actor(run).ask(image="task/asked/5.jpg")
    found, _, _, answer, attributes = (step.observation for step in trajectory.steps)
    assert "[t5]" in found and answer == '{"colour": 2}'
    assert json.loads(attributes) == {"colour": "2", "size": "NA"}
    _, whole, half = (image.url for each in trajectory.messages for image in each.images)
    assert (whole, images.size_of(half), trajectory.ids[0]) == (URLS[5], (16, 32), "t5")


@pytest.mark.slow
def test_a_reader_is_shown_its_passages_images(serve, tmp_path):
    nodes = [ae.Node(str(n), text=f"tile number{n}", image=URLS[n]) for n in range(9)]
    rows = [ae.Example(str(n), f"number{n}", (str(n),), str(n)) for n in range(9)]
    task = ae.Task(kb=ae.KnowledgeBase(nodes), train=rows[:3], val=rows[3:6], test=rows[6:])
    server = serve(answering)
    run = run_on(task, server, image_model=tiny_encoder(tmp_path, "siglip"), passages=1)
    assert run.test.after["exact_match"] == 1
    assert "Image 1: tile number" in server.requests[-1]["messages"][-1]["content"][1]["text"]
