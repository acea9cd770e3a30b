"""A user's own agent, as a function or a command, against a scripted model."""

import asyncio
import json
import os
import re
import shlex
import shutil
import sqlite3
import sys
import threading
import time
from pathlib import Path

import httpx2
import pytest
from conftest import ROOT, avatar, avatar_json, model_options, numbered, numbered_folder, sql
from conftest import with_model as optimized
from openai.types.chat import ChatCompletionMessage
from scripted import advice, call, error

import avatar_engine as ae

HARMFUL = "Never look up an even item."
TEXTS = {
    "planner": "You plan for a clerk. Say what to look up.\nKeep it short.",
    "clerk": f"You are a clerk for {{shop}}. Be polite. {HARMFUL} Reply with the answer alone.",
    "about_lookup": "The word for an item. Give its number.",
}
MENDED = TEXTS | {"clerk": TEXTS["clerk"].replace(f" {HARMFUL}", "")}

AGENT = f"""
import json, os, sys, urllib.request

TEXTS = {TEXTS!r}

def complete(url, key, **body):
    headers = {{"Authorization": f"Bearer {{key}}"}}
    content = json.dumps(body).encode()
    request = urllib.request.Request(f"{{url}}/chat/completions", content, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]

def answer(query, texts, url, key, shop="Acme"):
    user = {{"role": "user", "content": query}}
    complete(url, key, messages=[{{"role": "system", "content": texts["planner"]}}, user])
    messages = [{{"role": "system", "content": texts["clerk"].format(shop=shop)}}, user]
    function = {{"name": "lookup", "description": texts["about_lookup"]}}
    tools = [{{"type": "function", "function": function}}]
    while (message := complete(url, key, messages=messages, tools=tools)).get("tool_calls"):
        [made] = message["tool_calls"]
        item = json.loads(made["function"]["arguments"]).get("item")
        result = f"w{{item}}x" if item else "Error: give the item."
        messages += [message, {{"role": "tool", "tool_call_id": made["id"], "content": result}}]
    return message["content"]

def agent(example, texts, llm):
    return answer(example.query, texts, llm.base_url, llm.api_key)

if __name__ == "__main__":
    query = sys.stdin.read()
    # hook
    url, key = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
    print(answer(query, TEXTS, url, key, shop=f"shop{{query[-5:-1]}}"))
"""
COMMAND = shlex.join([sys.executable, "-SE", "script.py"])


@pytest.fixture
def agent():
    exec(AGENT, names := {"__name__": "typed"})
    return names["agent"]


def obedient(asked):
    if not asked.get("tools"):
        return "Look it up."
    if HARMFUL in asked.system and asked.number % 2 == 0:
        return "I may not."
    return asked.results[-1] if asked.results else call("lookup", item=asked.number)


def with_coach(*replies, actor=obedient):
    def script(asked):
        if asked["model"] != "coach":
            return actor(asked)
        return replies[min(asked.text.count(": refused ("), len(replies) - 1)]

    return script


COACH = {"comparator_model": "openai:coach", "epochs": 1}


def test_a_harmful_sentence_among_three_texts_is_lost_and_nothing_else(serve, agent):
    run = optimized(numbered(12, 16, 8), serve(obedient), agent=agent, texts=TEXTS)
    assert run.texts == MENDED == json.loads((run.path / "texts.json").read_text())
    assert (run.test.before["exact_match"], run.test.after["exact_match"]) == (0.5, 1)
    changed = re.findall(r"^[-+](?![-+]).*", avatar("show", run.path, "--diff").stdout, re.M)
    assert changed == [f"-{HARMFUL}"]
    assert HARMFUL in (run.path / "report.html").read_text()
    assert sql("SELECT DISTINCT tool, observation[1] FROM steps") == [("lookup", "w")]
    assert sql("SELECT count(*) FROM trajectories ANTI JOIN policies USING (policy_id)") == [(0,)]

    assert ae.load_actor(run).ask("What is item 2?").answer == "w2x"
    assert ae.load_actor(run.path, agent=agent).ask("What is item 4?").answer == "w4x"
    with pytest.raises(ae.InputError, match="Give it as agent="):
        ae.load_actor(run.path)


def test_the_built_in_agent_loses_a_harmful_sentence_of_its_instructions(serve):
    def actor(asked):
        return "no" if HARMFUL in asked.system and asked.number % 2 == 0 else f"w{asked.number}x"

    task = numbered(12, 16, instructions=f"Be polite. {HARMFUL}\nBe quick.")
    run = optimized(task, serve(actor))
    assert run.texts["instructions"].startswith("Be polite.\nBe quick.\nEnd with")
    assert f"\n-{HARMFUL}\n" in avatar("show", run.record.id, "--diff").stdout

    reply = advice(edit=[{"old": HARMFUL, "new": "Look up any item."}])
    run = optimized(task, serve(with_coach(reply, actor=actor)), **COACH)
    assert run.policy.instructions.startswith("Be polite. Look up any item.\nBe quick.")


def test_a_model_edits_the_text_that_it_names_and_is_shown_what_each_step_read(serve, agent):
    edits = [
        {"old": "Never  look up an\neven item.", "new": ""},
        {"old": "Give its number.", "new": "Give its digits.", "text": "about_lookup"},
        {"old": "", "new": "Plan one step.", "text": "planner"},
        {"old": "clerk", "new": "cook"},
        {"old": "No such sentence.", "new": ""},
        {"old": "You are a clerk for {shop}.", "new": "You are a clerk."},
        {"old": "Be polite.", "new": "", "text": "clerc"},
    ]
    server = serve(with_coach(advice(edit=edits)))
    run = optimized(numbered(8, 16), server, agent=agent, texts=TEXTS, **COACH)
    assert run.texts == MENDED | {
        "about_lookup": "The word for an item. Give its digits.",
        "planner": TEXTS["planner"] + "\nPlan one step.",
    }
    notes = " ".join(run.record.comparisons[0].notes)
    for said in ("is in planner and clerk", "not in any text", "fills in {shop}", "mean 'clerk'"):
        assert said in notes
    [prompt] = (asked.text for asked in server.to("coach"))
    assert f'<text name="clerk">\n{TEXTS["clerk"]}\n</text>' in prompt
    assert 'lookup {"item": 1001}\nWritten under the texts: clerk, about_lookup\n' in prompt
    assert "Reply: I may not.\nWritten under the texts: clerk\n" in prompt


def test_a_new_rule_goes_to_the_text_that_the_failing_step_read(serve, agent):
    def forgetful(asked):
        if not asked.get("tools"):
            return "Look it up."
        if asked.results:
            return asked.results[-1]
        knows = asked.number % 2 or "Always give the item." in asked.system
        return call("lookup", item=asked.number if knows else None)

    server = serve(with_coach(advice("Always give the item."), actor=forgetful))
    run = optimized(numbered(8, 16), server, agent=agent, texts=TEXTS, **COACH)
    assert run.texts == TEXTS | {"clerk": TEXTS["clerk"] + "\nAlways give the item."}
    [prompt] = (asked.text for asked in server.to("coach"))
    assert "`planner` was read by the failing step of 0 misses" in prompt
    assert "`clerk` was read by the failing step of 4 misses" in prompt


def test_a_comparator_of_ones_own_adds_a_rule_and_tries_it_on_training_examples(serve, agent):
    def own(epoch):
        longer = epoch.policy.with_rule("Plan well.")
        assert [each.score for each in epoch.trial(longer, [epoch.positives[0][0]])] == [1]
        with pytest.raises(ae.InputError, match="training examples alone"):
            epoch.trial(longer, task.val)
        yield longer.with_rule("Plan well.")

    server, task = serve(obedient), numbered(4, 4)
    optimized(task, server, agent=agent, texts=TEXTS, comparators=[own], epochs=1)
    assert sum(asked.system == f"{TEXTS['planner']}\nPlan well." for asked in server.requests) == 5


@pytest.mark.parametrize("lock", ["clerk", "Never look up", [HARMFUL, "planner"]])
def test_what_is_locked_stays_whoever_proposes(serve, agent, lock):
    def own(epoch):
        yield epoch.policy.but(texts=MENDED)

    server = serve(with_coach(advice(edit=[{"old": HARMFUL, "new": ""}])))
    options = {"agent": agent, "texts": TEXTS, "comparators": [own, "default"], **COACH}
    run = optimized(numbered(4, 4), server, lock=lock, **options)
    first, second = run.record.comparisons
    assert run.texts == TEXTS
    assert "is locked" in first.verdict.reason and "is locked" in second.notes[0]
    with pytest.raises(ae.InputError, match="Did you mean 'clerk'"):
        optimized(numbered(4, 4), server, lock="clerks", **options)


def test_being_no_worse_does_not_delete_what_the_user_wrote(serve, agent):
    server = serve(with_coach(advice(edit=[{"old": "Be polite.", "new": ""}])))
    texts = TEXTS | {"planner": "Plan with care. " * 50}  # so that it saves too little
    options = {"agent": agent, "texts": texts, "lock": [HARMFUL, "planner"], **COACH}
    [only] = optimized(numbered(4, 8), server, **options).record.comparisons
    assert (only.verdict.accepted, only.verdict.examples) == (False, 8)


def test_texts_keep_to_their_limit_and_what_earns_nothing_is_pruned(serve, agent):
    def helped(asked):
        return obedient(asked) if "Ignore that" not in asked.system else f"w{asked.number}x"

    useful, padding = "Ignore that last order.", "Take care over every word. " * 20
    server = serve(with_coach(advice(useful, padding, "Too much. " * 400), actor=helped))
    options = COACH | {"epochs": 3, "max_prompt_tokens": 300}
    run = optimized(numbered(8, 16), server, agent=agent, texts=TEXTS, **options)
    added, pruned = run.record.comparisons
    assert len(added.added) == 2 and "over the limit of 300" in added.notes[0]
    assert (pruned.origin, pruned.verdict.accepted) == ("pruning", True)
    assert run.texts == TEXTS | {"clerk": f"{TEXTS['clerk']}\n{useful}"}


def test_an_agent_may_bring_its_own_model_and_transcript(tmp_path):
    async def own(example, texts):
        item = example.query[-5:-1]
        assert example.answer is None
        asked = [{"role": "system", "content": texts["skill"]}, {"role": "user", "content": "?"}]
        if HARMFUL in texts["skill"] and int(item) % 2 == 0:
            return ae.Rollout("no", asked)
        made = {"role": "assistant", **call("lookup", item=item)}
        return ae.Rollout(f"w{item}x", [*asked, made, {"role": "tool", "content": "found"}])

    (skill := tmp_path / "SKILL.md").write_text(
        f"# Items\n\n- Be kind.\n- {HARMFUL}\n- Be quick.\n"
    )
    run = ae.optimize(numbered(8, 16), agent=own, texts={"skill": skill})
    assert run.texts == {"skill": "# Items\n\n- Be kind.\n- Be quick.\n"}
    assert sql("SELECT DISTINCT tool, observation FROM steps") == [("lookup", "found")]


@pytest.mark.slow
def test_a_folders_agent_is_stopped_resumed_benchmarked_exported_and_served(serve, serving):
    server, task = serve(obedient), numbered_folder(12, 16, 8)
    (task / "agent.py").write_text(AGENT)
    estimate = avatar_json("optimize", task, *model_options(server, "--dry-run"))
    assert (estimate["actor"], server.requests) == ("agent-function", [])
    whole = avatar_json("optimize", task, *model_options(server, "--out", "whole"))
    calls = len(server.requests)

    avatar("optimize", task, *model_options(server, "--out", "run", "--max-calls", 110))
    assert json.loads(Path("run/texts.json").read_text()) == TEXTS
    resumed = avatar_json("resume", "run", "--max-calls", 10_000)
    assert (resumed["policy_id"], len(server.requests)) == (whole["policy_id"], 2 * calls)
    measured = ae.bench(task, "run", progress=False).model_dump_json()
    assert "original texts" in measured and "no-tools" not in measured

    (task / "agent.py").write_text(AGENT.replace("Keep it short.", "Be brief."))
    later = ae.optimize(task, from_run="run", epochs=0)
    assert later.texts == MENDED | {
        "planner": TEXTS["planner"].replace("Keep it short", "Be brief")
    }

    avatar("export", "run", "bundle")
    shutil.rmtree(task), shutil.rmtree("run")
    assert json.loads(Path("bundle/texts.json").read_text()) == MENDED
    assert HARMFUL in avatar("show", "bundle", "--diff").stdout
    assert serving("bundle").post("ask", query="What is item 2?")["answer"] == "w2x"


def test_a_script_that_happens_to_be_called_agent_is_not_run(serve):
    ((task := numbered_folder(2, 2)) / "agent.py").write_text("raise SystemExit('it ran')")
    assert optimized(task, serve(lambda asked: "no"), epochs=0).record.actor == "agent"


@pytest.mark.slow
def test_a_command_is_optimized_with_no_change_to_its_code(serve, serving, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-real-0123456789abcdefghij")
    monkeypatch.setenv("COPY", f"Bearer {key}")
    server, task = serve(obedient), numbered_folder(8, 16, 4)
    Path("script.py").write_text(AGENT.replace("# hook", "assert 'sk-real' not in str(os.environ)"))
    options = model_options(server, "--out", "run", "--max-calls", 70)
    avatar("optimize", task, "--agent-command", COMMAND, *options)
    Path("elsewhere").mkdir(), os.chdir("elsewhere")
    run = ae.resume("../run", max_calls=10_000)
    assert run.texts == {
        "system": TEXTS["planner"],
        "system_2": MENDED["clerk"].replace("{shop}", "{varies}"),
        "lookup": TEXTS["about_lookup"],
    }
    assert run.test.after["exact_match"] == 1
    assert {asked.headers["Authorization"] for asked in server.requests} == {f"Bearer {key}"}

    avatar("export", run.path, "bundle")
    Path("../script.py").unlink()
    assert str(Path.cwd().parent) not in Path("bundle/run.json").read_text()
    assert serving("bundle").post("ask", query="What is item 5552?")["answer"] == "w5552x"
    assert server.requests[-1].system == MENDED["clerk"].format(shop="shop5552")


@pytest.mark.slow
def test_a_command_that_hangs_crashes_or_floods_costs_one_episode(serve):
    faults = """
    import subprocess, time
    if "1009" in query:
        open("child", "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)
    if "1011" in query:
        sys.exit("it broke")
    while "1013" in query:
        print("x" * 10_000)
"""
    Path("script.py").write_text(AGENT.replace("    # hook\n", faults))
    options = {"agent_command": COMMAND, "agent_timeout": 3, "epochs": 0, "concurrency": 3}
    optimized(numbered(8, 8), serve(obedient), **options)
    hang, crash, flood = sql(
        "SELECT example_id, score, error FROM trajectories WHERE error NOTNULL ORDER BY 1"
    )
    assert hang[:2] == ("1009", 0) and "raise agent_timeout" in hang[2]
    assert crash == ("1011", 0, "the command ended with status 1: it broke")
    assert flood[:2] == ("1013", 0) and "more than 1,000,000 bytes" in flood[2]
    state = Path(f"/proc/{Path('child').read_text()}/stat")
    assert not state.exists() or state.read_text().split()[2] == "Z"


def test_a_text_that_is_never_sent_stops_the_run(serve, agent):
    Path("script.py").write_text(AGENT)
    server, texts = serve(obedient), TEXTS | {"unused": "Nobody reads these words."}
    for given in ({"agent": agent}, {"agent_command": COMMAND}):
        with pytest.raises(ae.InputError, match="'unused' is in none of the agent's requests"):
            optimized(numbered(2, 2), server, texts=texts, **given)
    assert optimized(numbered(2, 2), server, agent=agent, texts=texts, lock="unused", epochs=0)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"agent_command": "echo hello"}, "no call through the gateway"),
        ({"agent_command": "false"}, "failed on every query: the command ended with status 1"),
        ({"agent_command": "no-such-program"}, "cannot run 'no-such-program'"),
        ({"agent_command": "cat | wc"}, "no shell"),
        ({"agent_command": "cat 'open"}, "No closing quotation"),
        ({"agent_command": "env API_KEY=sk-1a2B3c4D5e6F7g8H cat"}, "key in the environment"),
        ({"agent_command": "cat", "agent": print, "texts": TEXTS}, "not both"),
        ({"agent": lambda query: "", "texts": TEXTS}, r"takes \(query\)"),
        ({"agent": lambda example, texts: 1 / 0, "texts": TEXTS}, "ZeroDivisionError"),
        ({"agent": lambda example, texts: sys.exit(3), "texts": TEXTS}, "SystemExit"),
        ({"agent": lambda example, texts: object(), "texts": TEXTS}, "returned a object"),
        ({"agent": lambda example, texts: "", "texts": {"a": 1}}, "strings by name"),
        ({"agent": lambda example, texts: "", "texts": "absent.json"}, "cannot be read"),
        ({"agent": "absent.py"}, "there is no file"),
        ({"texts": TEXTS}, "Give --agent or --agent-command too"),
    ],
)
def test_a_wrong_agent_gets_a_clear_error(serve, given, said):
    with pytest.raises(ae.InputError, match=said):
        optimized(numbered(2, 2), serve(obedient), **given)


def test_an_outage_is_not_scored_even_if_the_agent_apologizes(serve, no_waits):
    def polite(example, texts, llm):
        body = {"messages": [{"role": "user", "content": f"{texts['a']} {example.query}"}]}
        headers = {"Authorization": f"Bearer {llm.api_key}"}
        reply = httpx2.post(f"{llm.base_url}/chat/completions", json=body, headers=headers)
        return reply.json()["choices"][0]["message"]["content"] if reply.is_success else "Sorry."

    def flaky(asked):
        is_first = sum(each.number == 1003 for each in server.requests) == 1
        return error(503) if asked.number == 1003 and is_first else f"w{asked.number}x"

    server, options = serve(flaky), {"epochs": 0, "roles": {"actor": {"retries": 0}}}
    run = optimized(numbered(2, 2), server, agent=polite, texts={"a": "Hello."}, **options)
    assert (run.record.val, run.record.failures.outages) == (1, 1)


@pytest.mark.slow
def test_an_agent_that_hangs_or_loops_is_given_up(serve, agent):
    def stuck(example, texts, llm):
        time.sleep(20 if example.id == "1002" else 0)
        return agent(example, texts, llm)

    server = serve(lambda asked: call("lookup") if asked.number == 1003 else obedient(asked))
    options = {"epochs": 0, "agent_timeout": 2, "max_agent_calls": 5}
    optimized(numbered(2, 4), server, agent=stuck, texts=MENDED, **options)
    [(hang,), (loop,)] = sql(
        "SELECT error FROM trajectories WHERE error NOTNULL ORDER BY example_id"
    )
    assert "raise agent_timeout" in hang and "more than 5 model calls" in loop


class Counter:
    def __init__(self, example):
        self.db, self.wanted = sqlite3.connect(":memory:"), example.meta["wanted"]
        self.db.execute("CREATE TABLE marks (n)")

    def mark(self) -> None:
        """Make a mark."""
        self.db.execute("INSERT INTO marks VALUES (1)")

    def score(self, trajectory):
        return self.db.execute("SELECT count(*) FROM marks").fetchone()[0] == self.wanted


def talks(**more):
    meta = {"user_turns": ["Again.", "Once more."], "wanted": 3}
    rows = [ae.Example(n, f"Mark {n}.", answer="5", meta=meta) for n in range(4)]
    return ae.Task(train=rows[:2], val=rows[2:], **more)


def test_a_function_acts_in_each_episodes_environment_and_hears_each_turn():
    async def marker(example, texts, environment, **others):
        assert not example.meta
        environment.mark()
        made = ChatCompletionMessage(role="assistant", **call("mark", turn=example.query))
        messages = [{"role": "user", "content": example.query}, made]
        return ae.Rollout(f"{example.query} {len(example.messages)}", messages)

    task = talks(environment=Counter)
    assert ae.optimize(task, agent=marker, texts={"a": "b"}, epochs=0).record.val == 1
    assert sql("SELECT DISTINCT answer FROM trajectories") == [("Once more. 5",)]
    assert sql("SELECT DISTINCT tool_calls FROM trajectories") == [(3,)]
    with pytest.raises(ae.InputError, match="llm, environment"):
        ae.optimize(task, agent=lambda example, texts: "", texts={"a": "b"})


def test_a_command_is_given_the_earlier_turns_by_the_gateway(serve):
    Path("script.py").write_text(AGENT)
    server = serve(lambda asked: str(len(asked["messages"]) - 1))
    assert optimized(talks(), server, agent_command=COMMAND, epochs=0).record.val == 1
    said = [message["content"] for message in server.requests[-1]["messages"][2:]]
    assert said == ["1", "Again.", "3", "Once more."]


@pytest.mark.slow
def test_an_async_agent_that_hangs_is_cancelled_and_one_that_blocks_stops_the_run():
    async def hanging(example, texts):
        try:
            await asyncio.sleep(60 if example.id == "1002" else 0)
        except asyncio.CancelledError:
            cancelled.append(example.id)
            raise
        return f"w{example.id}x"

    async def blocking(example, texts):
        released.wait(60)

    cancelled, released = [], threading.Event()
    options = {"texts": {"a": "b"}, "epochs": 0, "agent_timeout": 2}
    assert ae.optimize(numbered(2, 2), agent=hanging, **options).record.val == 0.5
    assert cancelled == ["1002"]
    with pytest.raises(ae.InputError, match="blocked the event loop"):
        ae.optimize(numbered(2, 2), agent=blocking, **options)
    released.set()


def test_a_text_with_a_key_in_it_is_refused(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", key := "sk-shop-0123456789abcdefghij")
    with pytest.raises(ae.InputError, match="holds a key"):
        ae.optimize(numbered(2, 2), agent=lambda example, texts: "", texts={"a": f"Send {key}."})


@pytest.mark.slow
@pytest.mark.parametrize("command", ["./script.py", ".venv/bin/python3 {here}/script.py"])
def test_a_commands_bundle_runs_by_itself(serve, command):
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/python3").symlink_to(sys.executable)
    Path("script.py").write_text(f"#!{sys.executable}\nimport tools\nassert tools.OWN\n{AGENT}")
    Path("script.py").chmod(0o755)
    Path("tools.py").write_text("OWN = True")
    avatar("init", "shop", "--example", "shop")
    given = {"agent_command": command.format(here=Path.cwd()), "epochs": 0}
    ae.export(optimized("shop", serve(lambda asked: "Yes."), **given), "bundle")
    Path("script.py").unlink(), Path("tools.py").unlink(), shutil.rmtree(".venv")
    assert ae.load_actor("bundle").ask("Is it there?").answer == "Yes."


EXAMPLES = ROOT / "examples" / "own_agents"


def clerk(asked):
    """Looks one order up, in whatever way the framework gives results and takes answers."""
    if "Mention the price" not in asked.system:
        found = "Unknown"
    elif "teapot" not in asked.text:
        return call("get_order", order="A101")
    else:
        found = "teapot"
    is_a_tool = any(tool["function"]["name"] == "final_answer" for tool in asked["tools"])
    return call("final_answer", answer=found) if is_a_tool else found


@pytest.mark.slow
@pytest.mark.parametrize(
    "file",
    [path.name for path in sorted(EXAMPLES.glob("with_*"))],
)
def test_an_example_agent_is_connected_and_its_calls_are_steps(serve, file):
    if file.endswith(".py"):
        added = re.search(r"# Added.*?\n(.*)if __name__", (EXAMPLES / file).read_text(), re.S)[1]
        assert len([*filter(None, added.splitlines())]) <= 5
        given = {"agent": EXAMPLES / file}
    elif shutil.which("node"):
        given = {"agent_command": ["node", EXAMPLES / file]}
    else:
        pytest.skip("node is not installed")
    rows = [ae.Example(n, f"What is in the parcel {n}?", answer="teapot") for n in range(6)]
    server = serve(with_coach(advice("Mention the price."), actor=clerk))
    run = optimized(ae.Task(train=rows[:2], val=rows[2:]), server, **given, **COACH)
    assert run.record.val == 1 and run.texts["system"].endswith("alone.\nMention the price.")
    [(arguments, observation)] = sql(
        "SELECT DISTINCT arguments, observation FROM steps WHERE tool = 'get_order'"
    )
    assert json.loads(arguments) == {"order": "A101"} and "teapot" in observation
