"""Mending failures, the rules that twins and counts give, and demos as turns.

The scripted agent writes 'City7' where the register has 'city7', and puts its answer in a sentence.
"""

import json
import random
import re
from dataclasses import replace

import pytest
from conftest import avatar, sql, with_model
from scripted import advice, call

import avatar_engine as ae
from avatar_engine.agents.comparators import content, mistakes, repairs
from avatar_engine.agents.comparators.hints import Hints
from avatar_engine.agents.comparators.lessons import lessons
from avatar_engine.agents.components import DEMOS, TOOL_NOTES
from avatar_engine.core.trajectory import Step, transcript
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.optimizer.advisor import seems_small

LOWER = "Write names and values in `where` in lower case."


def register(read_only=False):
    def find(where: str) -> str:
        """Look a town up. Fields: county, town"""
        find.calls.append(where)
        found = re.fullmatch(r"town is 'city(\d+)'", where)
        return f"mayor{found[1]}x" if found else "no matches"

    find.calls, find.read_only = [], read_only
    return find


def towns(tool):
    rows = [ae.Example(n, f"who runs city{n}", answer=f"mayor{n}x") for n in range(1000, 1036)]
    return ae.Task(train=rows[:12], val=rows[12:], tools=[tool])


def clerk(field="town"):
    def script(asked):
        told = json.dumps([asked["tools"], asked.results])
        last = asked.results[-1] if asked.results else ""
        if asked.results and "again" not in last:
            return last if asked.demos else f"It is run by {last}."
        name = "town" if "use `town`" in told.lower() else field
        city = "city" if "lower case" in told else "City"
        return call("find", where=f"{name} is '{city}{asked.number}'")

    return script


@pytest.mark.slow
def test_with_no_success_at_all_the_cause_is_found_and_shown(serve):
    server, find = serve(clerk()), register()
    run = with_model(towns(find), server, epochs=1)
    assert (run.record.baselines["react"], run.record.val) == (0, 1)
    assert run.policy[TOOL_NOTES][0].description.endswith(LOWER)
    assert sql(
        "SELECT DISTINCT operation FROM trajectories WHERE score = 1 AND operation > ''"
    ) == [("hint",)]
    shown = avatar("show", run.path).stdout
    assert "In 12 failures, `find` found nothing. 12 of them could be mended." in shown
    assert "fixed 4 of 4 failures" in shown
    assert re.search(r"before .*'City\d+'.* → no matches\n.*\n +after .*'city\d+'", shown)
    changed = re.findall(r"^[-+](?![-+]).*", avatar("show", run.path, "--diff").stdout, re.M)
    assert changed == [f"+{LOWER}"]
    assert "no matches" in (run.path / "report.html").read_text()

    written = [clerk()(asked) for asked in server.requests]
    assert len(find.calls) == sum(isinstance(reply, dict) for reply in written)  # the model's alone


@pytest.mark.slow
def test_demos_are_clean_turns_that_every_query_shares_and_no_transcript_holds(serve):
    server = serve(clerk())
    run = with_model(towns(register()), server, epochs=1)
    shown = {json.dumps(a.demos) for a in server.requests if a.demos and a.number >= 1012}
    [turns] = map(json.loads, shown)
    assert [turn["role"] for turn in turns] == ["user", "assistant", "tool", "assistant"] * 6
    assert not re.search("City|no matches|again", json.dumps(turns))
    assert not any(f"city{a.number}" in json.dumps(a.demos) for a in server.requests)

    actor = ae.load_actor(run, tools=[register()])
    assert [step.observation for step in actor.ask("who runs city7").steps] == ["mayor7x"]
    talk = [{"role": role, "content": "city7"} for role in ("user", "assistant", "user")]
    actor.chat(talk)
    assert (
        server.requests[-1]["messages"][1]["content"],
        "Solved" in server.requests[-1].system,
    ) == (
        "city7",
        True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("read_only", [True, False])
def test_changed_calls_are_tried_only_on_a_tool_with_no_effects(serve, read_only, caplog):
    find = register(read_only)
    run = with_model(towns(find), serve(clerk("county")), epochs=1)
    assert run.record.val == read_only
    assert any(where.startswith("town") for where in find.calls) == read_only
    assert ("find.read_only = True" in caplog.text) != read_only
    if read_only:
        assert "Use `town` where you would use `county`." in run.policy[TOOL_NOTES][0].description
        assert sql("SELECT sum(model_calls) FROM trajectories WHERE operation > ''") == [(0,)]


@pytest.mark.slow
def test_an_answer_that_a_result_holds_is_put_on_with_no_call_at_all(serve):
    def script(asked):
        if asked.results:
            return asked.results[0] if asked.demos else "I am not sure."
        return call("find", where=f"town is 'city{asked.number}'")

    run = with_model(towns(register()), serve(script), epochs=1)
    made = "SELECT DISTINCT operation, model_calls, score FROM trajectories WHERE operation > ''"
    assert (sql(made), run.record.val) == ([("label", 0, 1)], 1)


@pytest.mark.slow
def test_a_stopped_run_stores_each_attempt_once_and_ends_the_same(serve):
    server, task = serve(clerk()), towns(register())
    whole = with_model(task, server, epochs=1, store="other.duckdb")
    stopped = with_model(task, server, epochs=1, max_calls=whole.record.total.calls - 30)
    resumed = ae.resume(stopped.path, task=task, max_calls=1000, progress=False)
    counts = sql("SELECT count(*) FROM trajectories WHERE operation > '' GROUP BY run_id")
    assert (counts, resumed.record.total.calls) == ([(12,)], whole.record.total.calls)
    assert resumed.policy[DEMOS] == whole.policy[DEMOS]


@pytest.mark.slow
def test_a_tight_budget_runs_fewer_training_queries_and_so_reaches_a_verdict(serve):
    rows = [ae.Example(n, f"who runs city{n}", answer=f"mayor{n}x") for n in range(1000, 1112)]
    task = ae.Task(train=rows[:100], val=rows[100:], tools=[register()])
    assert with_model(task, serve(clerk()), epochs=1, max_calls=220).record.val == 1


class Drawer:
    def __init__(self, example):
        self._key, self._opened = f"k{example.id}z", []

    def search(self) -> str:
        """The key that fits."""
        return self._key

    def unlock(self, key: str) -> str:
        """Turn a key."""
        self._opened.append(key)
        return "turned"

    def score(self, trajectory):
        return self._opened == [self._key], f"Unlock with {self._key} alone."


@pytest.mark.slow
@pytest.mark.parametrize("looks", [True, False])
def test_feedback_mends_in_a_fresh_world_but_what_only_it_told_is_no_success(serve, looks):
    def script(asked):
        told = re.search(r"k\d+z", asked.query)
        plan = [call("unlock", key=told[0] if told else "guess")]
        if looks and (told or "result of `search`" in str(asked["tools"])):
            plan = [call("search"), call("unlock", key="".join(asked.results[:1]))]
        return [*plan, "Done."][len(asked.results)]

    rows = [ae.Example(n, f"open drawer {n}") for n in range(1000, 1022)]
    task = ae.Task(train=rows[:8], val=rows[8:], environment=Drawer)
    run = with_model(task, serve(script), epochs=1)
    hinted = sql("SELECT DISTINCT score FROM trajectories WHERE operation = 'hint'")
    assert hinted == [(1 if looks else None,)]
    learned = ["Turn a key.\nNever make up `key`. Take it from a result of `search`."]
    notes = [note.description for note in run.policy[TOOL_NOTES]]
    assert (notes, run.record.val) == ((learned, 1) if looks else ([], 0))


class Desk:
    """Even rows are about tickets, and odd ones about parcels."""

    def __init__(self, example):
        self._number, self._done = int(example.id), []
        self._rows = [{"note": "n" * 900}, {"id": f"{7 * self._number}"}, {"note": "n" * 900}]

    def tools(self):
        return ["find_parcels", "send_parcel"] if self._number % 2 else ["find_tickets", "shut"]

    def find_tickets(self, title: str = "", owner: str = "", queue: str = "") -> list[dict]:
        """The tickets with all that is given."""
        return self._rows if (title, owner, queue) == ("", f"user{self._number}", "") else []

    def find_parcels(self, owner: str) -> list[dict]:
        """Someone's parcels."""
        return self._rows

    def shut(self, ticket_id: str) -> str:
        """Close one."""
        self._done.append(ticket_id)
        return "closed"

    def send_parcel(self, parcel_id: str) -> str:
        """Send one."""
        self._done.append(parcel_id)
        return "sent"

    def score(self, trajectory):
        return self._done == [self._rows[1]["id"]]


def desk_clerk(asked):
    """It guesses ids, unless it can only search or has seen a demo. Its own search is wrong."""
    search, *others = (tool["function"]["name"] for tool in asked["tools"])
    user, last = f"user{asked.number}", "".join(asked.results[-1:])
    if last.startswith(("closed", "sent")):
        return "Done."
    if others and (last or not asked.demos):
        found = re.search(r'"id": "(\d+)"', last)
        name = "ticket_id" if others == ["shut"] else "parcel_id"
        return call(others[0], **{name: found[1] if found else "12345"})
    if asked.demos or search == "find_parcels":
        return call(search, owner=user)
    return call(search, title=f"{user} things", owner=None, queue="general")


@pytest.mark.slow
def test_a_made_up_id_is_looked_up_and_each_episode_sees_demos_of_its_own_tools(serve):
    rows = [ae.Example(n, f"see to user{n}") for n in range(1000, 1022)]
    task, server = ae.Task(train=rows[:8], val=rows[8:], environment=Desk), serve(desk_clerk)
    run = with_model(task, server, epochs=1, demos=4, max_prompt_tokens=5000)
    assert (run.record.baselines["react"], run.record.val) == (0, 1)
    assert {note.name: note.description.split("\n")[-1] for note in run.policy[TOOL_NOTES]} == {
        "shut": "Never make up `ticket_id`. Take it from a result of `find_tickets`.",
        "send_parcel": "Never make up `parcel_id`. Take it from a result of `find_parcels`.",
    }
    for demo in run.policy[DEMOS]:
        search, change = demo.steps
        assert list(json.loads(search.arguments)) == ["owner"]
        assert all(id in search.observation for id in json.loads(change.arguments).values())
    for asked in (asked for asked in server.requests if asked.demos):
        assert ("find_parcels" in json.dumps(asked.demos)) == bool(asked.number % 2)
        assert ("find_tickets" in json.dumps(asked.demos)) != bool(asked.number % 2)


@pytest.mark.slow
@pytest.mark.parametrize("read_only", [True, False])
def test_only_a_tool_with_no_effects_is_pressed_on_the_model(serve, read_only):
    def all_orders() -> str:
        """Do something to all orders."""
        return "none"

    def status(order_id: str) -> str:
        """An order's status."""
        raise LookupError(order_id)

    all_orders.read_only = read_only
    server = serve(lambda asked: "Sorry." if asked.results else call("status", order_id="guess"))
    rows = [ae.Example(n, f"where is parcel {n}", answer="here") for n in range(1000, 1008)]
    with_model(ae.Task(train=rows[:4], val=rows[4:], tools=[all_orders, status]), server, epochs=1)
    assert any(len(asked["tools"]) == 1 for asked in server.requests) == read_only


@pytest.mark.slow
def test_a_success_whose_calls_all_failed_is_no_demo(serve):
    class Idle(Drawer):
        def score(self, trajectory):
            return self._key < "k1004"

    def script(asked):
        return "I cannot." if asked.results else call("unlock", wrong="x")

    rows = [ae.Example(n, f"open drawer {n}") for n in range(1000, 1012)]
    with_model(ae.Task(train=rows[:8], val=rows[8:], environment=Idle), server := serve(script))
    assert all(sum(m["role"] == "user" for m in a["messages"]) == 1 for a in server.requests)


@pytest.mark.slow
def test_a_small_comparator_is_asked_briefly_about_one_group(serve):
    def script(asked):
        return advice("Tidy up.") if asked["model"] == "coach:3b" else clerk("county")(asked)

    server = serve(script)
    with_model(towns(register()), server, epochs=1, comparator_model="openai:coach:3b")
    [prompt] = (asked.text for asked in server.to("coach:3b"))
    assert "In 12 failures, `find` found nothing." in prompt
    assert (LOWER in prompt, prompt.count("Query:"), len(prompt) < 1800) == (True, 3, True)


@pytest.mark.slow
def test_a_large_comparator_sees_twins_and_may_rewrite_a_text(serve):
    def script(asked):
        if asked["model"] == "coach":
            return advice(rewrite={"instructions": "Be exact.", "nowhere": "Hello."})
        if "Be exact." in asked.system:
            return f"mayor{asked.number}x"
        return "no" if "lower case" in json.dumps(asked["tools"]) else clerk()(asked)

    server = serve(script)
    run = with_model(towns(register()), server, epochs=1, demos=0, comparator_model="openai:coach")
    assert (run.policy.instructions, run.record.val) == ("Be exact.", 1)
    assert "There is no text 'nowhere'" in run.record.comparisons[-1].notes[0]
    assert re.search(r"The same query, mended:\n(.*\n)?.*'city\d+'", server.to("coach")[0].text)


@pytest.mark.parametrize(
    ("name", "url", "small"),
    [
        ("qwen3:8b", "https://models.example/v1", True),
        ("Llama-3.1-70B-Instruct", "http://localhost:1/v1", False),
        ("Qwen3-235B-A22B", "http://localhost:1/v1", False),
        ("SmolLM2-360M", "https://models.example/v1", True),
        ("same", "http://localhost:1/v1", True),
        ("same", "https://models.example/v1", False),
        ("other", "http://localhost:1/v1", False),
    ],
)
def test_which_models_seem_small(name, url, small):
    comparator = Endpoint(model=f"openai:{name}", base_url=url)
    assert seems_small(comparator, Endpoint(model="openai:same")) == small


def step(observation, tool="find", error=None, **arguments):
    return Step("", tool, arguments, observation, error=error)


def case(number, *steps, answer="x", score=0):
    example = ae.Example(number, f"query {number} of Ann", answer="right")
    messages = transcript(example.query, steps, answer)
    return example, ae.Trajectory(example.query, answer=answer, messages=messages, score=score)


@pytest.mark.parametrize(
    "result", ["[]", "{}", "", "(empty)", "None", "0", "No results found.", '{"hits": []}']
)
def test_results_that_say_nothing(result):
    assert content.is_empty(step(result))


@pytest.mark.parametrize(
    "result", ["0.5", "10", "Norway", "Deleted.", "stock 0", '{"note": null, "id": 7}', "No. 5"]
)
def test_results_that_say_something(result):
    assert not content.is_empty(step(result))


@pytest.mark.parametrize(
    "result",
    [
        '{"fare": 1200.0, "boat": "O\'Hara"}',
        '[{"boat":"O\'Hara","fare":1200}]',
        "{'boat': \"O'Hara\", 'fare': 1200}",
        '[(1200, "O\'Hara")]',
        "|O'Hara|1200|",
        "1200,O'Hara",
    ],
)
@pytest.mark.parametrize("answer", ["o'hara", "1200"])
def test_an_answer_is_found_in_a_result_of_any_form(result, answer):
    assert content.answer_share(ae.Example("1", "q", answer=answer), step(result)) == 0.5


def test_a_result_may_be_a_number_of_any_length():
    assert not content.is_empty(step("7" * 5000))


def test_failures_are_grouped_by_their_first_wrong_step_the_largest_first():
    failures = [
        case(1, step("Error: no", error="exception"), step("[]")),
        case(2, step("[]"), step("right; 7")),
        case(3, step("other"), step("[]")),
        case(4, step("[]")),
        case(5),
        case(6, step("right " + " ".join(f"w{n}" for n in range(30)))),
    ]
    found = {group.kind: group.ids for group in mistakes.groups(failures, ["find"])}
    assert next(iter(found.items())) == ("empty", ("3", "4"))
    assert found == {
        "empty": ("3", "4"),
        "error": ("1",),
        "misread": ("2",),
        "no call": ("5",),
        "wrong call": ("6",),
    }


def test_counts_alone_give_rules_about_form_guessing_and_giving_up():
    listed = step('[{"ticket": "T-0042"}, {"ticket": "T-0077"}]', "search")
    cases = [case(0, listed, step("closed", "close", ticket="T-0042"), score=1)]
    cases += [case(n, step("Error: unknown", "close", "exception", ticket="first")) for n in (1, 2)]
    tools = {"search": "", "close": ""}
    found = lessons(cases, mistakes.groups(cases[1:], tools), (), tools)
    assert {(lesson.tool, lesson.text, lesson.ids) for lesson in found} == {
        ("close", 'Write `ticket` like "T-0042".', ("1", "2")),
        ("close", "Never make up `ticket`. Take it from a result of `search`.", ("1", "2")),
        ("", "If `close` gives an error, change the call and try once more.", ("1", "2")),
    }


def test_the_search_for_a_call_is_bounded_and_takes_no_answer_among_other_rows():
    rng, example = random.Random(0), ae.Example("1", "q", answer="right")
    pieces = ["alpha", "beta", "'Two Words'", '"x"', ",", "(", "'", "=", "é", "\n", "gamma, alpha"]
    for _ in range(100):
        calls = []
        written = {name: " ".join(rng.choices(pieces, k=rng.randrange(12))) for name in "ab"}

        def tool(arguments, calls=calls):
            calls.append(json.dumps(arguments))
            return replace(step("right\nwrong"), arguments=arguments)

        wrong = step("[]", number=3, **written)
        assert repairs.repaired(example, wrong, rng.choice(["", "alpha beta gamma"]), tool) is None
        assert len(set(calls)) == len(calls) <= repairs.MOST_CALLS


def test_hints_name_what_to_change_and_first_what_has_mended_another_call():
    hints = Hints({"find": "Find rows. Lists: towns(town, county, mayor); roads(road, miles)"})

    def first(query, steps):
        return next(hints.after(query, steps))

    empty = step("[]", where="towns where county is 'ayr'")
    assert "In place of `county`, use `town` or `mayor`." in first("who runs ayr", [empty])
    failed = step("Error: no miles here", error="exception", where="miles of towns")
    assert "`miles`, use `town` or `county` or `mayor`." in first("how far", [failed])
    guessed = step("[]", where="town is 'ayr' and county is 'kent'")
    assert 'does not say "kent"' in first("who runs ayr", [guessed])

    example, failure = case(1, empty)
    _, mended = case(1, step("right", where="towns where town is 'AYR'"))
    hints.learn(mistakes.Twin(mistakes.first_mistake(example, failure, ["find"]), mended))
    tries = [step("[]", where=f"towns where county is '{name}'") for name in ("rye", "RYE")]
    assert first("who runs rye", tries[:1]).startswith("Write the values in upper case.")
    assert "In place of `county`, use `town`. " in first("who runs rye", tries)


@pytest.mark.slow
@pytest.mark.parametrize("read_only", [True, False])
def test_a_case_that_no_query_or_result_shows_is_found_for_all_arguments(serve, read_only):
    def route(start: str, end: str) -> str:
        """A road."""
        return f"road{start[1:]}x" if (start + end).isupper() else "none"

    def script(asked):
        last = asked.results[-1] if asked.results else "again"
        told = json.dumps([asked["tools"], last])
        to = str.upper if "upper case" in told else str.lower if "lower case" in told else str
        places = {"start": to(f"a{asked.number}"), "end": to("Rye")}
        return call("route", **places) if "again" in last else last

    route.read_only = read_only
    rows = [ae.Example(n, f"from a{n} to Rye", answer=f"road{n}x") for n in range(1000, 1022)]
    task = ae.Task(train=rows[:8], val=rows[8:], tools=[route])
    run = with_model(task, serve(script), epochs=1)
    assert run.record.val == 1 and "`end` in upper case" in run.policy[TOOL_NOTES][0].description


def test_a_rule_about_a_name_says_beside_which_other_it_holds():
    tools = {"find": "LIST some rows. Lists: towns(town, county); roads(road, passes)"}
    twins = []
    for n in (1, 2):
        failure = case(n, step("[]", where="LIST roads with county 'ayr'"))
        _, mended = case(n, step("right", where="LIST roads with passes 'ayr'"))
        twins.append(mistakes.Twin(mistakes.first_mistake(*failure, tools), mended))
    [lesson] = lessons([], [], twins, tools)
    assert lesson.text == "With `roads`, use `passes` where you would use `county`."
