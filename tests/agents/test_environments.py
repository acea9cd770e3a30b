"""A world for each episode, a user who talks back, and a score from the end state."""

import asyncio
import json
import os
import re
import runpy
import signal
import sqlite3
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import (
    ROOT,
    avatar,
    avatar_json,
    model_options,
    sql,
    with_model,
    write_jsonl,
)
from forked import started
from scripted import advice, call

import avatar_engine as ae


def rows(count=2, **meta):
    return [ae.Example(str(n), f"Count to {n}.", meta={"goal": n, **meta}) for n in range(count)]


def played(serve, environment, *replies, meta=(), tools=(), user=None, **settings):
    """The one validation episode as the store has it, and the server, whose actor gives these
    replies in turn."""
    turns = iter(replies)
    server = serve(lambda asked: user(asked) if asked["model"] == "guest" else next(turns))
    train, _, val = rows(3, **dict(meta))
    task = ae.Task(train=[train], val=[val], environment=environment, tools=tools)
    with_model(task, server, epochs=0, **settings)
    return ae.open_store().query("SELECT * FROM trajectories")[-1], server


class Counter:
    def __init__(self, example):
        self.goal, self.count = example.meta["goal"], 0

    def add(self, amount: int = 1) -> str:
        """Add to the count."""
        self.count += amount
        return "ok"

    def helper(self):
        return "It has no docstring."

    def score(self, trajectory):
        """A docstring does not make this a tool."""
        return self.count == self.goal, f"the count is {self.count}"


def offered(asked):
    return [tool["function"]["name"] for tool in asked["tools"]]


def test_the_end_state_is_scored_and_the_agent_sees_no_gold(serve):
    done, server = played(serve, Counter, call("add"), call("add"), "Done.", meta={"x": "SECRET"})
    assert (done["score"], done["feedback"], done["pattern"]) == (1, "the count is 2", None)
    assert offered(server.requests[0]) == ["add"]
    assert "SECRET" not in json.dumps(server.requests)
    assert "Answer:" not in server.requests[0].system


def test_running_out_of_steps_leaves_an_end_state_but_breaking_off_does_not(serve):
    done, _ = played(serve, Counter, *[call("add")] * 3, max_steps=2)
    assert (done["status"], done["score"]) == ("step_limit", 1)
    done, _ = played(serve, Counter, call("add", amount=2), "", "")
    assert (done["status"], done["score"]) == ("format_error", 0)


def test_a_repeated_call_is_no_loop_to_the_supervisor(serve):
    done, server = played(serve, Counter, *[call("add")] * 8, "Done.", supervise=True, max_steps=9)
    assert server.requests[-1].results == ["ok"] * 8
    assert done["feedback"] == "the count is 8"


def test_a_connection_from_the_constructor_works_everywhere(serve):
    closed = []

    class Ledger:
        def __init__(self, example):
            self.db = sqlite3.connect(":memory:")
            self.db.execute("CREATE TABLE paid (amount)")

        def pay(self, amount: int):
            """Pay."""
            self.db.execute("INSERT INTO paid VALUES (?)", [amount])

        def score(self, trajectory):
            return self.db.execute("SELECT sum(amount) FROM paid").fetchone() == (5,)

        def close(self):
            closed.append(self.db.close())

    assert played(serve, Ledger, call("pay", amount=5), "Paid.")[0]["score"] == 1
    assert closed == [None]


def test_all_its_methods_may_be_async_and_tools_may_be_schemas(serve):
    events = []
    number = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}

    class Remote:
        def __init__(self, example):
            pass

        async def tools(self):
            return [
                {"type": "function", "function": {"name": "put", "parameters": number}},
                ({"name": "twice", "parameters": number}, lambda n: 2 * n),
                self.look,
            ]

        async def put(self, n):
            events.append(n)

        def look(self) -> str:
            """Look."""

        def hidden(self) -> str:
            """Not listed, so not offered."""

        async def reply(self, message):
            await asyncio.sleep(0)
            return "Again." if message == "One." else None

        async def score(self, trajectory):
            return {"score": 0.5, "feedback": trajectory.answer}

        async def close(self):
            events.append("closed")

    done, server = played(serve, Remote, call("put", n="3"), "One.", call("twice", n=4), "Two.")
    assert offered(server.requests[0]) == ["put", "twice", "look"]
    assert server.requests[-1].results[-1] == "8"
    assert (done["score"], done["feedback"], events[-2:]) == (0.5, "Two.", [3, "closed"])


def test_an_episode_cannot_change_its_row(serve):
    class Basket(Counter):
        def __init__(self, example):
            super().__init__(example)
            example.meta["items"].append("pear")

    items = ["fig"]
    played(serve, Basket, "Done.", meta={"items": items})
    assert items == ["fig"]


@pytest.mark.parametrize(
    ("method", "body", "told"),
    [
        ("score", lambda self, trajectory: 1 / 0, r"score failed on example '2'.*ZeroDivision"),
        ("score", lambda self, trajectory: 7, r"Broken.score returned 7"),
        ("reply", lambda self, message: 7, "Broken.reply returned a int"),
        ("tools", lambda self: ["nope"], "no method for the tool 'nope'"),
        ("tools", lambda self: ["score"], "no method for the tool 'score'"),
        ("tools", lambda self: None, "must give a list of tools"),
    ],
)
def test_a_fault_in_it_stops_the_run_and_it_is_still_closed(serve, method, body, told):
    closed = []
    broken = type("Broken", (Counter,), {method: body, "close": lambda self: closed.append(1)})
    with pytest.raises(ae.InputError, match=told):
        played(serve, broken, "Done.")
    assert closed == [1]


def test_what_cannot_be_an_environment_is_refused():
    with pytest.raises(ae.InputError, match="must be a class"):
        ae.Task(train=rows(), environment=Counter(rows()[0]))
    with pytest.raises(ae.InputError, match="takes the example alone"):
        ae.Task(train=rows(), environment=type("Bare", (), {}))


def test_a_hanging_call_ends_its_episode_and_close_still_runs(serve):
    made = []

    class Stuck(Counter):
        def __init__(self, example):
            super().__init__(example)
            made.append(self)
            self.freed = threading.Event()

        def wait(self):
            """Wait."""
            self.freed.wait(30)

        def close(self):
            self.freed.set()

    with pytest.raises(ae.InputError, match="every query: wait timed out"):
        played(serve, Stuck, call("wait"), tool_timeout=0.2)
    assert [world.freed.is_set() for world in made] == [True, True]


def test_after_an_outage_the_episode_starts_again_in_a_new_world(serve):
    failures = [ConnectionError("down")]

    class Flaky(Counter):
        def add(self, amount: int = 1) -> str:
            said = super().add(amount)
            if failures:
                raise failures.pop()
            return said

    done, _ = played(serve, Flaky, call("add", amount=2), "Done.")
    assert (done["status"], done["score"], failures) == ("ok", 1, [])


def said_by_user(asked):
    return [message["content"] for message in asked["messages"] if message["role"] == "user"]


@pytest.mark.parametrize("turns", [["More.", "Stop."], "More. | Stop.", '["More.", "Stop."]'])
def test_a_script_is_played_to_its_end_with_steps_for_each_turn(serve, turns):
    replies = [call("add"), "One.", call("add"), "Two.", "Bye."]
    settings = {"max_steps": 1, "max_user_turns": 1}
    done, server = played(serve, Counter, *replies, meta={"user_turns": turns}, **settings)
    assert said_by_user(server.requests[-1]) == ["Count to 2.", "More.", "Stop."]
    assert (done["score"], done["answer"]) == (1, "Bye.")


def test_a_model_plays_the_user_from_a_brief_that_the_agent_never_sees(serve):
    def guest(asked):
        return "[DONE]" if "Assistant: Added." in asked.text else "Two, please."

    options = {"meta": {"user_brief": "You want TWO."}, "user_model": "openai:guest"}
    replies = ["How many?", call("add", amount=2), "Added."]
    done, server = played(serve, Counter, *replies, user=guest, **options)
    assert said_by_user(server.to("actor")[-1]) == ["Count to 2.", "Two, please."]
    assert "TWO" not in json.dumps(server.to("actor"))
    assert all("TWO" in asked.text and "amount" not in asked.text for asked in server.to("guest"))
    assert done["score"] == 1

    _, server = played(serve, Counter, *"abc", user=lambda _: "More.", max_user_turns=2, **options)
    assert (len(server.to("actor")), len(server.to("guest"))) == (3, 2)
    with pytest.raises(ae.InputError, match="--user-model"):
        played(serve, Counter, meta=options["meta"])


def test_a_conversation_needs_no_environment_and_may_always_open_alike(serve):
    examples = [ae.Example(n, "Hi.", answer=n, meta={"user_turns": [f"Say {n}."]}) for n in "1234"]
    server = serve(lambda asked: f"Answer: {said_by_user(asked)[-1][-2]}")
    task = ae.Task(train=examples)
    assert (len(task.train), len(task.val)) == (3, 1)
    assert with_model(task, server, epochs=0).record.val == 1


def test_the_estimate_counts_the_users_turns():
    task = ae.Task(train=rows(4), environment=Counter)
    talking = replace(task, train=rows(4, user_turns=["a", "b"])[:3], val=rows(4)[3:])
    alone, longer = (ae.estimate(each, model="openai:x") for each in (task, talking))
    assert longer.likely["actor"].calls == 3 * alone.likely["actor"].calls


def test_an_actor_that_ignores_the_environment_is_refused():
    class Outside(ae.Actor):
        def run(self, policy, example):
            return "Done."

    with pytest.raises(ae.InputError, match="does not act in it"):
        ae.optimize(ae.Task(train=rows(), environment=Counter), actor=Outside, epochs=0)


def receptionist(asked):
    """It cancels what it is asked to, and looks first only if a rule says so."""
    if asked["model"] == "coach":
        return advice("Look first.", tools={"get_booking": "Read a booking."})
    if not (number := re.search(r"B\d+", " ".join(said_by_user(asked)))):
        return "What is the number?"
    wants = "cancel" in asked.query
    if "Look first" in asked.system and not asked.results:
        return call("get_booking", booking=number[0])
    if wants and not any("saver" in each or "Cancelled" in each for each in asked.results):
        return call("cancel_booking", booking=number[0])
    return "That is all."


@pytest.mark.slow
def test_the_example_is_optimized_benchmarked_exported_and_asked(serve):
    server = serve(receptionist)
    avatar("init", "desk", "--example", "hotel")
    options = model_options(server, "--comparator-model", "openai:coach", "--epochs", 1)
    assert "not shown" not in avatar("optimize", "desk", *options, "--out", "run").stderr
    run = ae.resume("run")
    assert run.test.after["environment"] > run.test.before["environment"]
    assert "User: " in server.to("coach")[0].text
    assert server.to("actor")[-1]["tools"][0]["function"]["description"] == "Read a booking."

    systems = avatar_json("bench", "desk", "run", "--baselines", "react")["systems"]
    assert [each["metrics"] for each in systems] == [run.test.before, run.test.after]
    assert "Python" not in str(avatar_json("export", "run", "bundle")["needs"])
    Path("desk").rename("gone")
    asked = ae.load_actor("bundle").ask("Please cancel B201.")
    assert ([step.observation for step in asked.steps][1:], asked.score) == (["Cancelled."], None)

    def get_booking(booking: str) -> str:
        """The real one."""
        return "a saver"

    real = ae.load_actor("bundle", tools=[get_booking]).ask("Please cancel B201.")
    assert [step.observation for step in real.steps] == ["a saver"]
    avatar("distill", "run", "--task", "gone", "--export", "rows")
    chat = json.loads(Path("rows/chat.jsonl").read_text().splitlines()[0])
    assert "get_booking" in [tool["function"]["name"] for tool in chat["tools"]]


def test_an_environment_that_needs_its_row_says_so_when_it_is_asked(serve):
    write_jsonl(Path("task/train.jsonl"), [{"query": n, "word": n, "notes": []} for n in "ab"])
    Path("task/tools.py").write_text(NOTEBOOK)
    run = with_model("task", serve(lambda asked: "Done."), epochs=0)
    with pytest.raises(ae.InputError, match=r"KeyError: 'word'.*example.meta is empty"):
        ae.load_actor(run).ask("Hello.")


def test_a_librarys_class_of_that_name_is_no_environment():
    write_jsonl(Path("task/train.jsonl"), [{"query": f"q{n}", "answer": "a"} for n in range(4)])
    Path("task/tools.py").write_text("from jinja2 import Environment\ndef metric(e, a): return 1")
    assert ae.load_task("task").environment is None


NOTEBOOK = '''
class Environment:
    def __init__(self, example):
        self.own, self.notes = example.meta["word"], example.meta["notes"]

    def write(self, word: str) -> list[str]:
        """Add a word, and read all."""
        self.notes.append(word)
        return self.notes

    def score(self, trajectory):
        return self.notes == [self.own] * 3
'''


class Writers:
    """Holds each turn's 64 requests until all are in, so that the episodes truly overlap."""

    def __init__(self):
        self.together, self.halfway, self.seen = threading.Barrier(64), threading.Event(), []
        self.stalls = False

    def __call__(self, asked):
        self.seen += [(f"w{asked.number}", json.loads(result)) for result in asked.results]
        if self.stalls and len(asked.results) == 2 and asked.number % 2:
            self.halfway.wait(30)
        elif self.together and len(asked.results) < (2 if self.stalls else 4):
            self.together.wait(30)
        return "Done." if len(asked.results) == 3 else call("write", word=f"w{asked.number}")

    def saw_only_their_own(self):
        return {(own, *notes) for own, notes in self.seen} == {
            (f"w{n}",) * (1 + count) for n in range(64) for count in (1, 2, 3)
        }


def notebooks(server, code=NOTEBOOK):
    listed = [{"query": f"Write w{n}.", "word": f"w{n}", "notes": []} for n in range(65)]
    write_jsonl(Path("notes/val.jsonl"), listed[:64])
    write_jsonl(Path("notes/train.jsonl"), listed[64:])
    Path("notes/tools.py").write_text(code)
    options = ["--concurrency", 64, "--epochs", 0, "--out", "run"]
    return ["optimize", "notes", *model_options(server, *options)]


def finished_episodes():
    return Path("run/replies.jsonl").read_text().count('"episode ')


@pytest.mark.slow
def test_64_episodes_at_once_never_see_each_others_state(serve):
    avatar(*notebooks(serve(writers := Writers())))
    assert not writers.together.broken
    assert writers.saw_only_their_own()
    assert sql("SELECT count(*), min(score) FROM trajectories") == [(64, 1)]


def stopped_halfway(server, writers, number, code=NOTEBOOK):
    """32 episodes are over, and the other 32 have changed their worlds twice."""
    writers.stalls = True
    process = started(notebooks(server, code))
    while len(server.requests) < 64 * 3 + 32 or finished_episodes() < 32:
        assert process.wait(0.02) is None
    os.kill(process.pid, number)
    process.join()
    writers.stalls, writers.together = False, None
    writers.halfway.set()
    return process.exitcode


@pytest.mark.slow
def test_nor_do_they_across_a_kill_and_a_resume(serve):
    server = serve(writers := Writers())
    assert stopped_halfway(server, writers, signal.SIGKILL) == -signal.SIGKILL
    server.requests.clear()
    avatar("resume", "run")
    assert writers.saw_only_their_own()
    assert sql("SELECT count(*), min(score) FROM trajectories") == [(64, 1)]
    # Only the unfinished ones went on, and their first two calls were made again in new worlds.
    assert sorted((a.number % 2, len(a.results)) for a in server.requests) == (
        [(1, 2)] * 32 + [(1, 3)] * 32
    )


@pytest.mark.slow
def test_stopping_closes_the_open_worlds_and_an_edit_drops_the_saved_episodes(serve):
    closing = "\n    def close(self):\n        open(f'closed-{self.own}', 'w').close()\n"
    server = serve(writers := Writers())
    assert stopped_halfway(server, writers, signal.SIGTERM, NOTEBOOK + closing) == 130
    assert len([*Path().glob("closed-*")]) == 64
    Path("notes/tools.py").write_text(NOTEBOOK.replace("] * 3", "] * 4"))
    assert ae.resume("run").record.val == 0


def test_workbenchs_gold_actions_score_and_doing_nothing_only_where_it_should(data):
    workbench = runpy.run_path(str(ROOT / "benchmarks/workbench.py"))
    found = workbench["check"](workbench["load"](data / "tasks/workbench"))
    assert (len(found["gold"]), len(found["nothing"])) == (265, 42)
    assert found["nothing"] == found["unchanged"]
