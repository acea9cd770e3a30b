"""Metrics that see the trajectory, expected calls, JSON fields, a rubric, and a price."""

import json
import re
from functools import partial
from itertools import permutations
from pathlib import Path

import numpy as np
import openai
import pydantic
import pytest
from conftest import numbered, sql, with_model, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from scripted import advice, call

import avatar_engine as ae
from avatar_engine.core.price import Price
from avatar_engine.core.usage import Usage
from avatar_engine.optimizer import rubric
from avatar_engine.optimizer.gate import Gate


def judged(trajectory, answer=None, meta=None, **about):
    example = ae.Example("1", "Do it.", answer=answer, meta=meta or {})
    return ae.Task(train=[], test=[example], **about).judge(example, trajectory)


def calling(*calls):
    """As any agent's log has it. A call is a name, or a name and arguments."""
    messages = [{"role": "user", "content": "Do it."}]
    for n, made in enumerate(calls):
        name, arguments = (made, {}) if isinstance(made, str) else made
        function = {"name": name, "arguments": json.dumps(arguments)}
        messages.append({"role": "assistant", "tool_calls": [{"id": n + 1, "function": function}]})
        messages.append({"role": "tool", "tool_call_id": n + 1, "content": "ok"})
    return ae.Trajectory(answer="Done.", messages=messages)


def checks_first(example, answer, trajectory):
    tools = [step.tool for step in trajectory.steps]
    return "refund" not in tools or "get_order" in tools[: tools.index("refund")]


@given(st.lists(st.sampled_from(["get_order", "refund", "other"]), max_size=5))
def test_a_metric_can_ask_for_one_call_before_another(tools):
    first = next((tool for tool in tools if tool != "other"), None)
    assert judged(calling(*tools), metric=checks_first).score == (first != "refund")


def test_only_a_metric_that_asks_for_the_trajectory_gets_it():
    wanting = [
        lambda example, answer, t, /: t.tool_calls,
        lambda example, answer, *, trajectory=None: trajectory.tool_calls,
        partial(lambda scale, example, answer, run: scale * run.tool_calls, 1),
    ]
    others = [lambda example, answer, trace=None: trace is None, lambda *given: len(given) == 2]
    assert [judged(calling("a"), metric=each).score for each in wanting + others] == [1] * 5


def by_calls(expected, *made, **about):
    return judged(calling(*made), meta={"expected_calls": expected}, **about)


CALLS = st.lists(
    st.tuples(st.sampled_from("ab"), st.dictionaries(st.sampled_from("xy"), st.integers(0, 1))),
    max_size=4,
)


@given(CALLS, CALLS, st.booleans())
def test_the_score_for_calls_is_the_f1_of_the_best_matching(expected, made, ordered):
    def fits(wanted, place):
        name, arguments = made[place] if place < len(made) else (None, {})
        return wanted[0] == name and wanted[1].items() <= arguments.items()

    def size(places):
        hits = [p for wanted, p in zip(expected, places, strict=True) if fits(wanted, p)]
        return len(hits) if hits == sorted(hits) or not ordered else 0

    best = max(map(size, permutations(range(len(made) + len(expected)), len(expected))))
    listed = [{"name": name, "arguments": arguments} for name, arguments in expected]
    done = by_calls(listed, *made, ordered_calls=ordered)
    total = len(expected) + len(made)
    assert done.score == pytest.approx(2 * best / total if total else 1)
    assert (done.feedback is None) == (done.score == 1)


def test_the_feedback_says_what_was_missed_misplaced_or_extra():
    expected = ["look", {"name": "refund", "arguments": {"order": 7}}]
    wrong = by_calls(expected, "look", ("refund", {"order": 8}))
    assert wrong.feedback == 'Missed: refund {"order": 7}. Not expected: refund {"order": 8}.'
    swapped = [("refund", {"order": "7", "note": "x"}), "look"]
    assert by_calls(expected, *swapped).score == 1
    assert by_calls(expected, *swapped, ordered_calls=True).feedback.startswith("Out of order")
    assert by_calls(expected, "look", "look", *swapped, free_tools=["look"]).score == 1
    assert by_calls(expected, swapped[0], free_tools=["look"]).feedback == "Missed: look."


def test_expected_calls_come_from_a_table_and_a_failed_call_does_not_count(serve):
    Path("task").mkdir()
    cell = '"[{""name"": ""pay"", ""arguments"": {""amount"": 5}}]"'
    Path("task/train.csv").write_text(f"query,expected_calls\nPay 5.,{cell}\n")
    Path("task/val.csv").write_text(f"query,expected_calls\nSend 5.,{cell}\nHello.,[]\n")
    Path("task/tools.py").write_text('def pay(amount: int):\n    "Pay."')
    turns = [call("pay", amount="five"), call("pay", amount=5), "Paid."]
    server = serve(lambda asked: turns[len(asked.results)] if "5" in asked.query else "Hi.")
    run = with_model("task", server, epochs=0)
    assert (run.record.task.metric, run.record.val) == ("tool_calls", 1)

    for cell, told in (("", "is empty"), ("pay", "not a list"), ("[{}]", "no name")):
        Path("task/val.csv").write_text(f"query,expected_calls\nSend.,[]\nHello.,{cell}\n")
        with pytest.raises(ae.InputError, match=f"val.csv, line 3: expected_calls.*{told}"):
            ae.load_task("task")


def test_the_calls_of_a_users_own_agent_are_scored_too(serve):
    def agent(example, texts, llm):
        messages = [{"role": "system", "content": texts["system"]}]
        messages.append({"role": "user", "content": example.query})
        tools = [{"type": "function", "function": {"name": "pay"}}]
        client = openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key)
        client.chat.completions.create(model=llm.model, messages=messages, tools=tools)
        return "Paid."

    expected = {"expected_calls": [{"name": "pay", "arguments": {"amount": 5}}, "thank"]}
    task = ae.Task(train=[ae.Example(n, f"Pay bill {n}.", meta=expected) for n in range(2)])
    server = serve(lambda asked: call("pay", amount=5))
    run = with_model(task, server, agent=agent, texts={"system": "You pay bills."}, epochs=0)
    assert run.record.val == pytest.approx(2 / 3)


SCHEMA = {
    "type": "object",
    "properties": {name: {"$ref": "#/$defs/small"} for name in "abc"},
    "required": ["a", "b", "c"],
    "additionalProperties": False,
    "$defs": {"small": {"type": "integer", "maximum": 2}},
}


@given(st.dictionaries(st.sampled_from("abcd"), st.integers(0, 3)), st.booleans())
def test_each_field_is_scored_and_the_wrong_ones_are_named(answer, has_gold):
    gold = {"a": 0, "b": 1, "c": 2} if has_gold else None
    done = judged(ae.Trajectory(answer=f"Here: {json.dumps(answer)}"), gold, json_schema=SCHEMA)
    right = {n: answer.get(n) in ([gold[n]] if gold else [0, 1, 2]) for n in "abc"}
    assert done.parts == right
    assert done.score == pytest.approx(sum(right.values()) / (3 + ("d" in answer)))
    named = set(re.findall(r"\b([abc]) \(", done.feedback or ""))
    assert named == {name for name in right if not right[name]}


def test_a_pydantic_model_is_a_schema_and_each_field_is_reported(serve):
    class Invoice(pydantic.BaseModel):
        payee: str
        total: float

    rows = [ae.Example(n, f"Bill {n}", answer={"payee": "Ann", "total": n}) for n in range(4)]
    server = serve(lambda asked: "" if asked.number == 3 else '{"payee": "ann", "total": "?"}')
    task = ae.Task(train=rows[:1], val=rows[1:2], test=rows[2:], json_schema=Invoice)
    run = with_model(task, server, epochs=0)
    assert run.test.after == {"payee": 0.5, "total": 0, "json_schema": 0.25}
    assert '"total"' in server.requests[0].system


@pytest.mark.parametrize(
    ("schema", "told"),
    [
        ({"properties": {"a": {"$ref": "URL/schema.json"}}}, "Nothing is fetched"),
        ({"properties": {"a": {"$ref": "#/$defs/gone"}}}, "not in it"),
        ({"properties": {"a": {"type": "whole"}}}, "not valid"),
        ({"$ref": "#"}, "not valid"),
        ({"type": "array"}, "no properties"),
        ({"properties": {"a": {"type": "string"}}}, "the answer does not fit"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused(schema, told, serve, monkeypatch):
    server, heard = serve(lambda asked: "{}"), []
    monkeypatch.setattr(server, "verify_request", lambda *request: heard.append(request))
    write_jsonl(Path("task/test.jsonl"), [{"query": "q", "answer": {"a": 1}}])
    Path("task/task.toml").write_text('json_schema = "schema.json"')
    Path("task/schema.json").write_text(json.dumps(schema).replace("URL", server.url))
    with pytest.raises(ae.InputError, match=told):
        ae.load_task("task")
    assert not heard


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1))
def test_kappa_follows_the_table_of_counts(pairs):
    a, b, c, d = (pairs.count((x, y)) for x in (True, False) for y in (True, False))
    share, kappa = rubric.agreement(*zip(*pairs, strict=True))
    assert share == pytest.approx((a + d) / len(pairs))
    if a + b and c + d:
        assert kappa == pytest.approx(2 * (a * d - b * c) / ((a + b) * (b + d) + (a + c) * (c + d)))
    else:
        assert kappa is None


def letters(rated):
    rows = [{"query": f"Write letter {n}."} for n in range(13)]
    ratings = [{"rated_answer": rated(n), "rating": ("fail", "pass")[n % 2]} for n in range(12)]
    write_jsonl(Path("task/train.jsonl"), map(dict.__or__, rows, ratings))
    write_jsonl(Path("task/val.jsonl"), rows[12:])
    Path("task/task.toml").write_text('[rubric]\ngreets = "It greets."\nthanks = "It thanks."')
    return "task"


def marker(asked):
    if asked["model"] == "actor":
        return "Dear Ann."
    answer = asked.text.partition("<answer>")[2]
    return json.dumps({"reason": "Read it.", "1": "Dear" in answer, "2": "Thanks" in answer})


def test_a_rubric_is_checked_against_the_ratings_before_the_actor_is_paid(serve, caplog):
    server = serve(marker)
    task = letters(lambda n: "Dear Bo. Thanks." if n % 2 or n == 4 else "No.")
    run = with_model(task, server, judge_model="openai:judge", epochs=0)
    assert "11 of 12 rated answers (92%, Cohen's kappa 0.83). It differs on train-5." in caplog.text
    assert [asked["model"] for asked in server.requests] == ["judge"] * 12 + ["actor", "judge"]
    assert run.record.val == 0.5
    assert sql("SELECT feedback FROM trajectories") == [("Not met: It thanks.\nRead it.",)]


def test_a_judge_that_is_no_better_than_chance_stops_the_run(serve):
    server = serve(marker)
    with pytest.raises(ae.InputError, match="no better than chance"):
        with_model(letters(lambda n: "Dear Bo. Thanks."), server, judge_model="openai:judge")
    assert not server.to("actor")


def test_the_rubrics_judge_sees_any_actors_calls_and_must_rule_on_each_criterion(serve):
    class Logged(ae.Actor):
        def run(self, policy, example):
            return calling(("refund", {"order": 7}))

    server = serve(lambda asked: '{"1": true}')
    with pytest.raises(ae.AvatarError, match="no verdict"):
        with_model(numbered(1, 1, rubric=["Polite.", "Careful."]), server, actor=Logged)
    assert 'Called refund with {"order": 7}' in server.requests[0].text


def verdict_on(old, new, price):
    """Each side is a score, or None for an outage, and the tokens on every query."""
    examples = numbered(1, 30).val

    def run(policy, some):
        score, tokens = new if policy.instructions else old
        return [
            ae.Trajectory(
                status="outage" if score is None and n else "ok",
                score=score if score is not None or n else 0.0,
                usage=Usage(1, tokens if score is not None or n else old[1]),
            )
            for n in map(examples.index, some)
        ]

    def values(_, trajectories):
        return np.array([each.score for each in trajectories])

    gate = Gate(run, values, examples, ae.Policy(), 0.5, price)
    return gate(ae.Policy(instructions="new")), gate


SIDES = st.tuples(st.sampled_from([0.25, 0.5, 1.0]), st.sampled_from([100, 400, 900, 4000]))


@given(SIDES, SIDES, st.sampled_from([0.011, 0.31]))
def test_the_gate_goes_by_score_less_price_and_reports_the_score_alone(old, new, price):
    verdict, gate = verdict_on(old, new, Price(tokens=price))
    wins = new[0] - price * new[1] / 1000 > old[0] - price * old[1] / 1000
    assert (verdict.accepted, verdict.before, verdict.after) == (wins, old[0], new[0])
    assert f"{old[1]:,} → {new[1]:,} tokens" in verdict.reason
    assert not wins or (gate.selection().shipped, gate.selection().after) == (True, new[0])


def test_failing_or_being_cut_off_saves_nothing():
    assert not verdict_on((0.25, 4000), (0.0, 100), Price(tokens=1))[0].accepted
    assert not verdict_on((0.0, 4000), (None, 100), Price(tokens=1))[0].accepted


def test_a_slightly_worse_but_much_faster_policy_ships_only_if_time_has_a_price(caplog):
    class Timed(ae.Actor):
        def run_many(self, policy, examples, k=20, scored=False):
            for n, example in enumerate(examples):
                fast = bool(policy.instructions)
                answer = "?" if fast and example.id.endswith("00") else example.answer
                yield n, ae.Trajectory(answer=answer, seconds=1 if fast else 9)

        def run(self, policy, example):
            return next(self.run_many(policy, [example]))[1]

    def hurry(epoch):
        yield epoch.policy.but(instructions="Hurry.")

    def optimized(**price):
        task = numbered(90, 20, 5, **price)
        return ae.optimize(task, actor=Timed, comparators=[hurry], epochs=1, sample=2)

    assert not optimized().policy.instructions
    run = optimized(time_price=0.05)
    assert (run.policy.instructions, run.record.val) == ("Hurry.", 0.95)
    assert "Cost on the test split: 9 → 1 s a query." in caplog.text


def test_with_a_price_the_comparator_is_asked_although_nothing_fails(serve):
    def script(asked):
        if asked["model"] == "coach":
            return advice("Be short.")
        usage = {"prompt_tokens": 50, "completion_tokens": 5 if "Be short" in asked.system else 500}
        return {"content": f"Answer: w{asked.number}x", "usage": usage}

    task = numbered(2, 6, token_price=0.02)
    run = with_model(task, serve(script), comparator_model="openai:coach", epochs=1)
    assert ([rule.text for rule in run.policy.playbook], run.record.val) == (["Be short."], 1)
    assert run.record.comparisons[0].verdict.reason.endswith("550 → 55 tokens a query")


def test_with_a_price_on_time_no_reply_is_replayed(serve):
    def unseen_edit(epoch):
        yield epoch.policy.but(shots=1)

    server = serve(lambda asked: f"Answer: w{asked.number}x")
    with_model(numbered(1, 1, time_price=0.1), server, comparators=[unseen_edit], epochs=1)
    assert [asked.number for asked in server.requests] == [1001, 1000, 1001]
