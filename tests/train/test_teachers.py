"""From a teacher's prompt to a student's weights. The teachers are scripted: plumbing only."""

import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from conftest import avatar, numbered, sql, with_model
from scripted import advice, call

import avatar_engine as ae
from avatar_engine.core.trajectory import Step
from avatar_engine.train import operations
from avatar_engine.train.luck import Luck

RULE = "Always look the item up."


def find(item: int) -> str:
    """Look an item up."""
    return f"w{item}x"


def obedient(asked):
    """It uses its tool only under the rule, which the comparator gives."""
    if asked["model"] == "coach":
        return advice(RULE)
    if RULE not in asked.system:
        return "Answer: no idea"
    return f"Answer: {asked.results[0]}" if asked.results else call("find", item=asked.number)


def evolved(student, server, task=None, **settings):
    models = {"model": "openai:big", "comparator_model": "openai:coach", "base_url": server.url}
    usual = {"teacher_epochs": 1, "rl": {"rounds": 0}, "mend": 0, "demos": 0}
    return tiny.evolve(
        task or numbered(6, 6, 2, tools=[find]), student, **models | usual | settings
    )


@pytest.mark.slow
def test_the_teacher_is_optimized_first_and_its_prompt_stays_with_it(
    small, serve, monkeypatch, capsys
):
    seen, server = tiny.watch_training(monkeypatch), serve(obedient)
    prices = {"actor": {"input_price": 2, "output_price": 8}}
    run = evolved(small, server, roles=prices, progress=True)
    assert re.search(
        r"First the teacher, openai:big.*Now the student", capsys.readouterr().err, re.S
    )
    assert run.record.stages[0].notes[0].startswith("Successes for 6 of 6")
    assert seen and not any(RULE in prompt for prompt, _ in seen)
    start, optimized = run.record.teacher
    assert (start.val, start.test, optimized.val, optimized.test) == (0, 0, 1, 1)
    assert optimized.cost.dollars > start.cost.dollars > 0
    assert run.record.spent["teacher"]["calls"] == len(server.to("big"))
    assert RULE in (run.path / "teacher" / "policy.json").read_text()
    shown = avatar("show", run.path).stdout
    assert re.search(r"teacher, optimized +100.0 +\+100.0 +100.0 +\d+ +\d\.\d\d", shown)
    assert "untrained student" in shown and "epoch 0: fine-tuning" in shown
    assert "<td>teacher, optimized</td>" in (run.path / "report.html").read_text()


@pytest.mark.slow
def test_starting_from_a_teacher_asks_for_no_feedback(small, serve, caplog):
    task, server = replace(numbered(2, 2, tools=[find]), instructions=RULE), serve(obedient)
    teacher = ae.optimize(task, model="openai:big", base_url=server.url, epochs=0)
    run = tiny.evolve(task, small, from_run=teacher, base_url=server.url, rl={"rounds": 0})
    assert run.record.teacher_run == teacher.record.id and "no feedback" not in caplog.text


@pytest.mark.slow
def test_a_run_that_stops_while_its_teacher_is_optimized_goes_on(small, serve, monkeypatch):
    from avatar_engine.optimizer.search import Search

    def interrupted(*given):
        raise KeyboardInterrupt

    server, task = serve(obedient), numbered(6, 6, 2, tools=[find])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Search, "_try_proposals", interrupted)
        evolved(small, server, task, out="run")
    Path("run").rename("moved")
    run = ae.resume("moved", task=task, progress=False)
    assert run.record.teacher[-1].val == 1 and run.record.stages[0].rows == 6
    asked = [json.dumps(each["messages"]) for each in server.to("big")]
    assert len([each for each in asked if RULE not in each]) == 6 + 6 + 2  # none was asked twice


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompt", "trained_with_it", "verdicts"),
    [
        ("auto", {True, False}, ["distill", "prompt"]),
        ("short", {False}, ["distill"]),
        ("learned", {True}, ["distill"]),
    ],
)
def test_weights_are_tried_without_the_learned_prompt_first(
    small, serve, monkeypatch, prompt, trained_with_it, verdicts
):
    seen, task = tiny.watch_training(monkeypatch), numbered(6, 6, tools=[find])
    settings = {"comparator_model": "openai:coach", "epochs": 1, "mend": 0, "demos": 0}
    teacher = with_model(task, serve(obedient), **settings)
    distill = {"prompt": prompt, "batch_tokens": 20}
    run = ae.distill(teacher, task=task, **tiny.settings(small, distill=distill))
    assert ae.Policy.from_json((run.path / "training/teacher.json").read_text()).same_as(
        teacher.policy
    )
    assert {RULE in read for read, _ in seen} == trained_with_it
    assert [c.origin for c in run.record.comparisons] == verdicts
    assert ("playbook" in run.record.comparisons[0].changed) == (prompt != "learned")
    assert [each.name for each in run.record.teacher] == ["teacher", "teacher, optimized"]


@pytest.mark.slow
def test_the_flywheel_mends_a_teachers_misses_and_no_help_reaches_the_student(
    small, serve, monkeypatch
):
    def teacher(asked):
        item, told = asked.number, asked.text
        if "first step at which it went wrong" in told:
            fix = {"step": 1, "pattern": "insufficient_calls", "thought": f"Look w{item}x up."}
            return json.dumps(fix) if item == 1002 else "I cannot say."
        if "gave it nothing" in told:
            return json.dumps({"step": 1 if item == 1004 else 0})
        if "as few words" in told:
            return json.dumps({"texts": ["Look.", f"Answer: w{item}x"]})
        if item in (1002, 1003) and not asked.results:
            is_helped = "Go on from this" in told if item == 1002 else asked.demos
            thought = {"content": f"As I was told, it is w{item}x."}
            return call("find", item=item) | thought if is_helped else "Answer: no idea"
        if item == 1004 and not asked.results:
            return call("find", item=7) | {"content": "Perhaps 7."}
        if item == 1005 and asked.results:
            return "Answer: something else"
        if item == 1006 and not asked.demos:
            return "Answer: w1006x"  # from memory
        if len(asked.results) < (2 if item == 1000 else 1) or f"w{item}x" not in asked.results:
            return call("find", item=item) | {
                "content": "Well, let me think. " * 20 * (item == 1001)
            }
        return f"Answer: w{item}x"

    seen, server = tiny.watch_training(monkeypatch), serve(teacher)
    teaching = {"model": "openai:big", "base_url": server.url, "rl": {"rounds": 0}}
    run = tiny.evolve(numbered(14, 2, 2, tools=[find]), small, max_steps=4, **teaching)
    assert sql(
        "SELECT DISTINCT example_id, operation, tool_calls FROM trajectories "
        "WHERE parent_id IS NOT NULL AND score = 1 AND (operation, example_id) NOT IN "
        "(('correct', '1003'), ('correct', '1005'), ('correct', '1006')) ORDER BY ALL"
    ) == [
        ("1000", "prune", 1),
        ("1001", "shorten", 1),
        ("1002", "correct", 1),
        ("1003", "hint", 1),
        ("1004", "prune", 1),
        ("1005", "label", 1),
        ("1006", "hint", 1),
    ]
    first_turns = [turn for turn in seen if turn[0].count("assistant") == 1]
    assert len(first_turns) == 14 and not re.search(
        r"w\d+x|Go on|Use the tools b", str(first_turns)
    )
    assert max(asked.number for asked in server.requests) == 1013
    assert run.record.spent["teacher"]["calls"] == len(server.requests)


@pytest.mark.slow
def test_giving_the_answer_after_a_lucky_call_does_not_make_it_a_lesson(small, serve, monkeypatch):
    def teacher(asked):
        if asked.results:
            return f"Answer: {asked.results[0]}"
        return call("find", item=asked.number) | {
            "content": "It is w1001x." * (asked.number == 1001)
        }

    seen, server = tiny.watch_training(monkeypatch), serve(teacher)
    settings = {"rl": {"rounds": 0}, "flywheel": {"operations": ["teach", "label"]}}
    task = numbered(14, 2, tools=[find])
    run = tiny.evolve(task, small, model="openai:big", base_url=server.url, **settings)
    assert run.record.stages[0].notes[0].startswith("Successes for 13 of 14")
    assert seen and "w1001x" not in str(seen)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "taught"), [("token_f1", "b c; c; a1"), ("exact_match", "a1; b c; c")]
)
def test_a_list_is_taught_in_the_results_order_if_the_metric_allows(
    small, serve, monkeypatch, metric, taught
):
    def members(item: int) -> str:
        """List an item's members."""
        return "b c\nc\na1"

    def teacher(asked):
        return "Answer: none" if asked.results else call("members", item=asked.number)

    seen, server = tiny.watch_training(monkeypatch), serve(teacher)
    rows = [ae.Example(str(n), f"Item {1000 + n}?", answer="a1; b c; c") for n in range(4)]
    task = ae.Task(train=rows[:3], val=rows[3:], tools=[members], metric=metric)
    settings = {"rl": {"rounds": 0}, "flywheel": {"operations": ["teach", "label"]}}
    tiny.evolve(task, small, model="openai:big", base_url=server.url, **settings)
    assert set(re.findall(r"Answer: ([\w; ]+)", str([reply for _, reply in seen]))) == {taught}


def asking(condition, result, thought=""):
    return [Step(thought, "sql", {"query": f"SELECT x WHERE {condition}"}, result)]


USUAL = [
    (ae.Example(n, f"capital of land{n}", answer=f"town{n}"), asking(f"l = 'land{n}'", f"town{n}"))
    for n in range(12)
]


@pytest.mark.parametrize(
    ("steps", "is_lucky"),
    [
        (asking("l = 'peru'", "lima"), False),
        (asking("l = 'Peru' LIMIT 1", "Lima; 9000000"), False),
        ([], True),
        (asking("l = 'peru'", "(no rows)"), True),
        (asking("l = 'peru'", "cusco\nlima\npuno"), True),
        (asking("town = 'lima'", "lima"), True),
        (asking("l = 'peru'", "lima", thought="It is Lima."), True),
    ],
)
def test_a_success_is_lucky_if_its_calls_did_not_earn_it(steps, is_lucky):
    assert Luck(USUAL)(ae.Example("p", "capital of peru", answer="lima"), steps) == is_lucky


def test_what_is_usual_in_a_task_is_no_sign_of_luck():
    worked_out = [(ae.Example(e.id, e.query, answer="yes"), steps) for e, steps in USUAL]
    assert not Luck(worked_out)(*worked_out[0]) and Luck(USUAL)(*worked_out[0])
    assert not Luck(USUAL[:3])(*worked_out[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("read_only", "size", "is_simplified", "keeps_reply"),
    [(True, "", True, True), (True, " | 9", True, False), (False, " | 9", False, True)],
)
def test_a_call_with_no_effects_is_simplified_and_keeps_a_reply_that_still_fits(
    small, serve, monkeypatch, read_only, size, is_simplified, keeps_reply
):
    def select(query: str) -> str:
        """Run a query."""
        found = re.fullmatch(r"SELECT word(, size)? WHERE item = (\d+)", query)
        return f"w{found[2]}x{size if found[1] else ''}" if found else "(no rows)"

    def teacher(asked):
        if asked.results:
            return f"One row came back.\nAnswer: w{asked.number}x"
        return call("select", query=f"SELECT word, size WHERE item = {asked.number}")

    select.read_only, seen = read_only, tiny.watch_training(monkeypatch)
    server = serve(teacher)
    clock = SimpleNamespace(monotonic=lambda: 1e6 * len(server.requests))
    monkeypatch.setattr(operations, "time", clock)  # the teacher uses up the flywheel's time
    settings = {"rl": {"rounds": 0}, "flywheel": {"operations": ["teach", "simplify"]}}
    teaching = {"model": "openai:big", "base_url": server.url, "max_time": 600}
    tiny.evolve(numbered(2, 2, tools=[select]), small, **teaching, **settings)
    assert ("size" not in str(seen), "One row" in str(seen)) == (is_simplified, keeps_reply)
