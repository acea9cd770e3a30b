"""SMART's tools, files, judging and chains. Servers are scripted, and the student is tiny."""

import json
import os
import pty
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from conftest import AVATAR, avatar, numbered, sql, with_model, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from scripted import Raw, call, error

import avatar_engine as ae
from avatar_engine.core.policy import ADAPTER
from avatar_engine.data import chains
from avatar_engine.models.chat import Reply
from avatar_engine.models.local.hf import Transformers

KEY = "serper-key-123"
PAGES = {
    "answerBox": {"title": "Orm", "answer": "1871"},
    "organic": [
        {"title": f"Page {n}", "link": f"https://e.org/{n}", "snippet": "a\nb"} for n in range(12)
    ],
}


def once(tool, **arguments):
    return lambda asked: f"Answer: {asked.results[0]}" if asked.results else call(tool, **arguments)


@pytest.fixture
def serper(serve, monkeypatch):
    replies = []
    server = serve(None)
    server.respond = lambda asked: replies.pop(0) if replies else Raw(200, PAGES)
    server.replies = replies
    monkeypatch.setenv("SERPER_BASE_URL", server.url.removesuffix("/v1"))
    monkeypatch.setenv("SERPER_API_KEY", KEY)
    return server


def test_web_search_follows_serpers_contract(serve, serper, no_waits):
    serper.replies.append(error(429))
    task = numbered(val=3, tools=["web_search"])
    run = with_model(task, serve(once("web_search", query="Orm")), epochs=0, concurrency=1)
    asked = serper.requests[-1]
    assert (asked.path, asked.headers["X-API-KEY"]) == ("/search", KEY)
    assert asked == {"q": "Orm", "num": 10} and "Authorization" not in asked.headers
    assert len(serper.requests) == run.record.spent["search"]["calls"] == 2
    [(seen,)] = sql("SELECT DISTINCT observation FROM steps")
    assert seen.splitlines()[:2] == ["Orm - 1871", "Page 0 - https://e.org/0 - a b"]
    assert len(seen.splitlines()) == 11


def test_a_failing_search_is_never_a_miss(serve, serper, no_waits, monkeypatch):
    task, server = numbered(val=1, tools=["web_search"]), serve(once("web_search", query="Orm"))
    monkeypatch.setattr("avatar_engine.optimizer.rollouts._FIRST_WAIT", 0.001)
    serper.replies += [error(503)] * 25 + [Raw(403, {"message": f"Unauthorized {KEY}"})]
    with pytest.raises(ae.AvatarError, match="outage"):
        with_model(task, server)
    with pytest.raises(ae.AvatarError, match=r"Unauthorized \[key\].*SERPER_API_KEY"):
        with_model(task, server)
    monkeypatch.delenv("SERPER_API_KEY")
    with pytest.raises(ae.AvatarError, match="needs a key"):
        with_model(task, server)
    assert sql("SELECT count(score) FROM trajectories") == [(0,)]


@pytest.mark.slow
def test_the_user_is_a_model_a_callback_or_the_terminal(serve):
    def script(asked):
        if asked["model"] == "user":
            return asked.text.split("I want ")[-1].split()[0]
        return once("ask_user", question="Which one?")(asked)

    def wanting(examples):
        return [replace(e, meta={"persona": f"I want {e.answer}"}) for e in examples]

    server, task = serve(script), numbered(tools=["ask_user"])
    task = replace(task, train=wanting(task.train), val=wanting(task.val))
    run = with_model(task, server, user_model="openai:user", epochs=0)
    assert run.record.val == 1 and all("I want" not in x.text for x in server.to("actor"))

    def ask_user(question: str) -> str:
        """Ask the user."""
        return question.upper()

    assert ae.load_actor(run, tools=[ask_user]).ask("A lamp.").answer == "WHICH ONE?"

    with pytest.raises(ae.AvatarError, match="--user-model"):
        with_model(task, server, out="alone")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"the red one\n")
    command = [*AVATAR, "ask", "alone", "A lamp."]
    done = subprocess.run(command, stdin=terminal, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "the red one" and "The agent asks: Which one?" in done.stderr


@pytest.mark.parametrize(
    ("name", "rows", "tools", "chained"),
    [
        ("domain_math_smart", 400, ("python",), 0),
        ("domain_time_smart", 100, ("web_search",), 100),
        ("domain_intention_smart", 100, ("web_search", "ask_user"), 100),
        ("ood_mint_smart", 97, ("web_search",), 0),
    ],
)
def test_the_published_files(data, name, rows, tools, chained):
    task = ae.load_task(data / "samples" / "smart" / f"{name}.json")
    assert (len(task.examples), task.tools, task.metric) == (rows, tools, "judge")
    assert not any("###" in e.query or "### Final" in e.answer for e in task.examples)
    links = [chains.parse(e.meta["chain"])[0] for e in task.examples if "chain" in e.meta]
    assert len(links) == chained and all(link.text for own in links for link in own)
    assert sum(bool(link.tool) for own in links for link in own) == sum(
        e.meta.get("chain", "").count("(tool: ") for e in task.examples
    )


def test_a_chain_that_was_cut_at_its_calls_is_one_example():
    def rows(n):
        start = f"### Task\nWhat is {n} squared?\n\n### Reasoning Steps\n"
        step = f"- Step 1: Square it (tool: Code)\n```python\nprint({n}**2)\n```"
        about = {"instruction": "Use Code(snippet) to run code."}
        yield about | {"input": start, "output": step}
        rest = f"- Step 2: Read it (general reasoning)\nDone.\n\n### Final Response\n{n * n}"
        yield about | {"input": f"{start}{step}\n- Output: {n * n}\n\n", "output": rest}

    write_jsonl(Path("t/train.jsonl"), [row for n in range(8) for row in rows(n)])
    [three] = [e for e in ae.load_task("t").examples if e.answer == "9"]
    assert chains.parse(three.meta["chain"]) == (
        [("Square it", "print(3**2)", "Code"), ("Read it", "Done.", None)],
        "9",
    )
    write_jsonl(
        Path("t/train.jsonl"), [{"instruction": "a", "input": "b", "output": "c"}, *rows(1)]
    )
    with pytest.raises(ae.InputError, match="line 1: unlike the others"):
        ae.load_task("t")


pieces = st.sampled_from(
    ["- Step 1: a", " (tool: Code)", "\n", "### Final Response", "```", "- Output:"]
)


@given(st.lists(pieces | st.text(max_size=9), max_size=20).map("".join))
def test_any_chain_parses(chain):
    links, final = chains.parse(chain)
    assert len(links) <= chain.count("- Step") and (final is None or "### Final Response" in chain)


def test_the_three_domains_are_judged(data, serve):
    def script(asked):
        if asked["model"] == "judge":
            vague = {"asked": [1, "2", 99], "stated": 4, "covered": 3}
            return json.dumps(vague if "vague request" in asked.text else {"correct": False})
        if asked["model"] == "user" or asked.results or "ask_user" not in str(asked.get("tools")):
            return "Answer: georgetown"
        return call("ask_user", question="How often?")

    server = serve(script)
    models = {f"{role}_model": f"openai:{role}" for role in ("judge", "user")}
    models |= {"model": "openai:actor", "base_url": server.url, "baselines": ["react"]}

    def measured(name, pick):
        task = ae.load_task(data / "samples" / "smart" / f"{name}.json")
        test = [e for e in task.examples if pick(e)][:1]
        rest = [e for e in task.examples if e not in test]
        return ae.bench(replace(task, train=rest, val=(), test=test), **models).systems[0].metrics

    assert measured("domain_time_smart", lambda e: e.answer == "Georgetown")["judge"] == 1
    assert not server.to("judge")
    assert measured("domain_math_smart", bool)["judge"] == 0 and server.to("judge")
    found = measured("domain_intention_smart", lambda e: "monitor CPU and memory" in e.query)
    assert [found[name] for name in ("asked@2", "covered", "judge")] == [0.5, 0.75, 0.375]
    assert "How often?" in server.to("judge")[-1].text


def sums():
    """Two steps each, of which the first is the same small sum."""
    rows = [
        {
            "query": f"Add 1 and 1, times {n}.",
            "answer": str(2 * n),
            "chain": f"- Step 1: a (tool: Code)\n1 + 1\n- Step 2: b (tool: Code)\n2 * {n}\n"
            f"### Final Response\n{2 * n}",
        }
        for n in (2, 3, 4, 500, 600, 700, 800, 900)
    ]
    write_jsonl(Path("sums/train.jsonl"), rows[:6])
    write_jsonl(Path("sums/val.jsonl"), rows[6:])
    Path("sums/task.toml").write_text('metric = "numeric"\ntools = ["python"]')
    return "sums"


@pytest.fixture
def knows_small_sums(monkeypatch):
    """Random weights know nothing, so the replies without tools are scripted."""
    send = Transformers.send

    def scripted(self, request, seconds):
        asked = request.messages[-1]["content"]
        if "python(" in request.messages[0]["content"]:
            return send(self, request, seconds)
        n = int(asked.strip(".?").split()[-1])
        return Reply("It is 2." if n == 1 else f"That makes {2 * n}" if n < 9 else "No idea")

    monkeypatch.setattr(Transformers, "send", scripted)


@pytest.mark.slow
def test_chains_fit_what_the_student_knows_and_indicators_give_a_confidence(
    small, knows_small_sums
):
    options = {"smart": True, "rl": {"rounds": 0}, "distill": {"passes": 4}}
    run = tiny.evolve(sums(), small, **options)
    assert "it knew 3 of 6" in run.record.stages[0].notes[1]
    made = "SELECT operation, tool_calls, count(*), min(score) FROM trajectories"
    assert sql(f"{made} WHERE operation IN ('follow', 'chain') GROUP BY ALL ORDER BY ALL") == [
        ("chain", 0, 3, 1),
        ("chain", 1, 3, 1),
        ("follow", 2, 6, 1),
    ]
    avatar("distill", run.path, "--export", "data")
    chats = [
        json.loads(line)["messages"] for line in Path("data/chat.jsonl").read_text().splitlines()
    ]
    known = "[[Reasoning]] I know this, so no tool is needed."
    assert chats[0][2]["content"] == f"{known}\nThat makes 4\nAnswer: 4"
    assert [message["content"] for message in chats[-1][2:]] == [
        f'{known} 1 + 1: 2\n[[Code]] I am not sure of this, so I use a tool.\npython("2 * 700")',
        "1400",
        "[[Reasoning]] Answer: 1400",
    ]

    def asked(sure):
        actor = ae.load_actor(run, smart={"sure": sure})
        actor.policy = actor.policy.but(adapter=run.record.stages[0].adapter)
        return actor.ask("Add 1 and 1, times 5.")

    more = ae.rl(run, rl={"rounds": 1}, reward=lambda example, done: len(done.reply or ""))
    assert more.record.stages[0].adapter.indicators == bool(run.policy[ADAPTER])
    bold, careful = asked(0), asked(1)
    assert 0 < bold.confidence == careful.confidence < 1
    first = [t.steps[0].thought if t.steps else t.reply for t in (bold, careful)]
    assert first[0].startswith("[[Reasoning]]") and first[1].startswith("[[Code]]")


@pytest.mark.slow
def test_a_teacher_names_the_subgoals_and_justifies_them(small, serve, knows_small_sums):
    first = {"question": "What is 1 and 1?", "answer": 2, "known": "Anyone can add these."}
    steps = [first, {"needed": "Large products go wrong."}]
    server = serve(
        lambda asked: json.dumps({"steps": steps if "stands alone" in asked.text else 0})
    )
    teacher = {"model": "openai:teacher", "base_url": server.url}
    tiny.evolve(
        sums(), small, smart={"chains": True, "indicators": False}, rl={"rounds": 0}, **teacher
    )
    joined = "FROM steps JOIN trajectories USING (trajectory_id) WHERE operation = 'chain'"
    assert sql(f"SELECT DISTINCT thought {joined}") == [
        ("Anyone can add these. What is 1 and 1?: 2\nLarge products go wrong.",)
    ]


def test_smart_needs_tools_and_answers(small):
    done = avatar("evolve", tiny.people(), "--student", f"hf:{small}", "--smart", status=2)
    assert "needs tools and answers" in done.stderr


@pytest.mark.slow
def test_the_threshold_is_chosen_on_validation_and_passes_the_gate(small, monkeypatch, caplog):
    """The student's replies are scripted: it is surer of small numbers, and knows those below 5."""

    def scripted(self, request, seconds):
        last = request.messages[-1]["content"]
        if not (request.adapter and request.openers):
            return Reply("No idea")
        if last.isdigit():
            return Reply(f"[[Reasoning]] Answer: {last}", confidence=0.99)
        n = int(last.strip(".").split()[-1])
        if (confidence := 1 - n / 10) < request.sure:
            return Reply(f'[[Code]] python\npython("2 * {n}")', confidence=confidence)
        return Reply(f"[[Reasoning]] Answer: {2 * n * (n < 5)}", confidence=confidence)

    monkeypatch.setattr(Transformers, "send", scripted)
    task = ae.load_task(sums())
    val = [ae.Example(f"v{n}", f"Double {n}.", answer=str(2 * n)) for n in range(1, 9)]
    run = tiny.evolve(replace(task, val=val), small, smart=True, rl={"rounds": 0})
    verdicts = [(c.origin, c.verdict.accepted, c.verdict.after) for c in run.record.comparisons]
    assert verdicts == [("distill", True, 1), ("threshold", True, 1)]
    assert run.policy[ADAPTER].sure == pytest.approx(0.55)
    done = ae.load_actor(run).ask_many(["Twice 4.", "Twice 5."])
    assert [(each.answer, each.tool_calls) for each in done] == [("8", 0), ("10", 1)]

    assert "no threshold" not in caplog.text
    run = tiny.evolve(replace(task, val=val[4:]), small, smart=True, rl={"rounds": 0})
    assert run.policy[ADAPTER].sure == 1 and "no threshold" in caplog.text
