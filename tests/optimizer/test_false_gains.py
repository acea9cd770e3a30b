"""What is shipped, and what is called significant, is more than luck."""

import json
import random
import re
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import (
    ROOT,
    avatar,
    learner,
    model_options,
    numbered,
    numbered_folder,
    sql,
    with_model,
    write_jsonl,
)
from hypothesis import given
from hypothesis import strategies as st
from scripted import advice, call

import avatar_engine as ae
from avatar_engine.agents.components import DEMOS
from avatar_engine.retrieval.components import ANSWERED

COACH = {"comparator_model": "openai:coach", "demos": 0}


def coached(asked):
    return advice("It helps.") if asked["model"] == "coach" else learner(asked)


def coin(asked):
    return random.Random(asked.text).choice(["yes", "no"])


@pytest.mark.slow
def test_a_gain_that_luck_explains_is_not_shipped_and_the_run_says_what_would_settle_it(serve):
    options = model_options(serve(coached), "--comparator-model", "openai:coach", "--epochs", 1)
    said = avatar("optimize", numbered_folder(test=10), *options, "--out", "run").stdout
    more = int(re.search(r"from 50.0 to 60.0.* about (\d+) more validation examples", said)[1])
    assert "50.0 (no-tools) → 50.0" in said
    assert not ae.load_actor("run").policy.playbook
    assert "starting policy is kept" in Path("run/report.html").read_text()
    assert with_model(numbered(10, 10 + more), serve(coached), epochs=1, **COACH).policy.playbook


@pytest.mark.slow
def test_a_run_that_is_stopped_ships_no_lucky_gain_either(serve):
    def script(asked):
        return (
            advice(f"Tip {asked.text.count('] Tip')} helps.") if "playbook" in asked.text else None
        )

    server = serve(lambda asked: script(asked) or learner(asked))
    run = with_model(numbered(), server, out="run", max_calls=45, **COACH)
    assert run.record.comparisons[0].verdict.accepted
    assert (run.policy.playbook, run.record.val) == ((), 0.5)
    run = ae.resume("run", task=numbered(), max_calls=500, epochs=5)
    assert (len(run.policy.playbook), run.record.val) == (5, 1)  # small steps add up


@pytest.mark.slow
def test_a_coin_seldom_ships_anything(serve):
    server, shipped = serve(coin), 0
    for seed in range(6):
        rng = random.Random(seed)
        rows = [
            ae.Example(n, f"Row {seed} {n}", answer=rng.choice(["yes", "no"])) for n in range(50)
        ]
        run = with_model(ae.Task(train=rows[:20], val=rows[20:]), server, progress=False)
        shipped += bool(run.policy.playbook or run.policy[DEMOS])
    assert shipped <= 1


@pytest.mark.slow
def test_the_simulation_runs():
    simulate = runpy.run_path(str(ROOT / "benchmarks" / "false_gains.py"))["simulate"]
    assert simulate("a real gain", seeds=3)["shipped"] >= 2


@pytest.mark.slow
@pytest.mark.parametrize("how", ["repeats", "a group"])
def test_rows_that_are_not_independent_count_once_in_every_interval(serve, how):
    """Four queries gain, each 20 times over, which shows nothing."""

    def copies(example):
        if how == "repeats":
            return [replace(example, id=f"{example.id}-{n}") for n in range(20)]
        asked = [(f"{example.id}-{n}", f"{example.query} Take {n}.") for n in range(20)]
        return [ae.Example(*x, answer=example.answer, meta={"group": example.id}) for x in asked]

    task = numbered(10, 60, 40)
    task = replace(
        task, test=[copy for e in task.test[5::10] + task.test[:3] for copy in copies(e)]
    )
    run = with_model(task, serve(coached), epochs=1, **COACH)
    benched = ae.bench(task, run, baselines=["no-tools"]).systems[-1].gains["exact_match"]
    for gain in (run.test.gain, benched):
        assert (gain.mean, gain.significant) == (pytest.approx(4 / 7), False)
        assert gain.low <= 0


@pytest.mark.slow
def test_repeats_on_validation_ship_nothing(serve):
    task = numbered()
    val = [replace(e, id=f"{e.id}-{n}") for e in task.val for n in range(20)]
    assert not with_model(replace(task, val=val), serve(coached), epochs=1, **COACH).policy.playbook


def stems(examples):
    return {re.search(r"\d+", example.query)[0] for example in examples}


def test_respellings_of_a_query_stay_in_one_split():
    endings = ["", "?", ".", " ?", "!"]
    rows = [{"query": f"What’s item {n}{end}", "answer": "x"} for n in range(30) for end in endings]
    rows += [{"query": f"what's  ITEM {n}", "answer": "x"} for n in range(30)]
    write_jsonl(Path("q.jsonl"), rows)
    task = ae.load_task("q.jsonl")
    assert [len(stems(task.split(name))) for name in ("train", "val", "test")] == [18, 6, 6]


def test_rows_of_a_group_stay_in_one_split():
    lines = [f"Page {n} wording {m},x,doc{n}\n" for n in range(30) for m in range(4)]
    Path("q.csv").write_text("query,answer,Group\n" + "".join(lines))
    task = ae.load_task("q.csv")
    assert [len(stems(task.split(name))) for name in ("train", "val", "test")] == [18, 6, 6]


def test_queries_that_differ_in_a_symbol_are_different_queries():
    rows = [ae.Example(n, f"What is 7 {sign} 2?", answer="1") for n, sign in enumerate("+-*/<>")]
    rows += [ae.Example(text, text, answer="1") for text in ("1.5", "15", "1,5", "-15", "$15")]
    assert len(ae.Task(train=rows[1:], val=rows[:1]).train) == len(rows) - 1


def test_a_query_in_both_train_and_test_is_dropped_from_train_and_counted(caplog):
    folder = numbered_folder(test=10)
    with (folder / "train.jsonl").open("a") as file:
        for n in (1020, 1021, 1010):
            file.write(json.dumps({"id": n, "query": f"what is item {n}", "answer": "x"}) + "\n")
    task = ae.load_task(folder)
    assert [len(task.train), len(task.val), len(task.test)] == [10, 10, 10]
    assert "3 of 13 train rows" in caplog.text


@pytest.mark.slow
def test_no_rule_is_proposed_against_its_evidence(serve):
    def look(item: int) -> str:
        """Look."""
        return "something"

    def script(asked):
        return (
            "no"
            if asked.results
            else call("look", "{" if asked.number % 12 == 0 else '{"item": 1}')
        )

    run = with_model(numbered(36, 6, tools=[look]), serve(script))
    assert [str(rule) for each in run.record.comparisons for rule in each.added] == []


@pytest.mark.slow
def test_a_fault_that_successes_share_is_no_evidence(serve):
    def look(item: int) -> str:
        """Look."""
        return "nothing"

    def script(asked):
        return (
            learner(asked)
            if asked.results
            else call("look", "{" if asked.number // 10 % 2 else '{"item": 1}')
        )

    run = with_model(numbered(40, 6, tools=[look]), serve(script), demos=0)
    assert [str(rule) for each in run.record.comparisons for rule in each.added] == []


@pytest.mark.slow
def test_a_sample_without_a_miss_does_not_end_the_search(serve):
    def script(asked):
        if asked["model"] == "coach":
            return advice("It helps.")
        hard = asked.number % 40 == 0 or asked.number >= 1400
        return "no" if hard and "helps" not in asked.system else f"w{asked.number}x"

    run = with_model(numbered(400, 6), serve(script), sample=5, epochs=40, patience=1, **COACH)
    assert (run.record.comparisons[0].epoch > 1, run.record.val) == (True, 1)


@pytest.mark.slow
def test_the_interval_of_three_rows_fits_its_verdict(serve):
    task = numbered(10, 60, 30)
    run = with_model(replace(task, test=task.test[5::10]), serve(coached), epochs=1, **COACH)
    assert (run.test.gain.mean, run.test.gain.significant) == (1, False)
    assert run.test.gain.low <= 0


@given(st.lists(st.sampled_from([-1, -0.3, 0, 0, 0.5, 1, 1]), min_size=1, max_size=30))
def test_an_interval_excludes_zero_just_when_the_change_is_significant(gains):
    from avatar_engine.core.stats import paired

    gain = paired(gains, [0] * len(gains))
    assert -1 <= gain.low <= gain.mean <= gain.high <= 1
    assert gain.significant == (gain.p_value < 0.05) == (not gain.low <= 0 <= gain.high)


@pytest.mark.slow
def test_the_report_counts_the_uses_of_a_test_split(serve):
    task, options = numbered_folder(test=10), model_options(serve(learner), "--epochs", 0)
    assert "has been used" not in avatar("optimize", task, *options, "--out", "a").stdout
    assert (
        "used 2 times"
        in avatar("optimize", task, "--from", "a", "--epochs", 0, "--out", "b").stdout
    )
    ae.optimize(task, from_run="b", out="c", store="other.duckdb", epochs=0)
    assert "used 3 times" in Path("c/report.html").read_text()


def test_test_queries_that_an_earlier_run_learned_from_are_left_out(serve):
    server = serve(learner)
    earlier = with_model(numbered(), server, epochs=0)
    task = numbered(5, 10, 10)  # 1015 to 1019 were the earlier run's validation queries
    run = with_model(task, server, from_run=earlier, epochs=0)
    assert (run.test.after["exact_match"], ae.bench(task, run, baselines=["no-tools"]).queries) == (
        1,
        5,
    )


def likes_demos(asked):
    return f"w{asked.number}x" if asked.demos else learner(asked)


@pytest.mark.slow
@pytest.mark.parametrize("start", [[], ["--from", "first"]], ids=["afresh", "from the earlier run"])
def test_a_deleted_or_corrected_row_does_not_come_back_as_a_demo(serve, start):
    task, options = numbered_folder(), model_options(serve(likes_demos))
    avatar("optimize", task, *options, "--out", "first")
    assert "w1001x" in Path("first/policy.json").read_text()
    rows = (task / "train.jsonl").read_text().replace("w1002x", "mended").splitlines(keepends=True)
    (task / "train.jsonl").write_text("".join(row for row in rows if "1001" not in row))
    run = ae.optimize(
        task, from_run=start[1] if start else None, model="openai:actor", base_url=options[3]
    )
    ae.export(run, "bundle")
    held = "".join(path.read_text() for path in Path("bundle").rglob("*") if path.is_file())
    assert ("w1003x" in held, "item 1001" in held, "w1002x" in held) == (True, False, False)


@pytest.mark.slow
def test_a_program_from_an_earlier_run_forgets_the_answers_of_deleted_rows(task):
    from avatar_engine.retrieval.components import Answered

    first = ae.optimize(task, out="first", embedding_model="none", epochs=0)
    kept, gone = ae.load_task(task).train[:2]
    answered = [Answered(query=e.text, answer_ids=e.answer_ids) for e in (kept, gone)]
    Path("first/policy.json").write_text(first.policy.but(answered=tuple(answered)).to_json())
    now = ae.load_task(task)
    now = replace(now, train=[e for e in now.train if e != gone])
    assert ae.optimize(now, from_run="first", epochs=0).policy[ANSWERED] == (answered[0],)


@pytest.mark.slow
def test_every_comment_on_served_answers_is_shown_to_the_comparator(serve, serving):
    server = serve(lambda asked: advice() if asked["model"] == "coach" else "no")
    ae.export(with_model(numbered(100), server, epochs=0), "bundle")
    served = serving("bundle")
    for n in range(6):
        reply = served.post("ask", query=f"And item {n}?")
        served.post("feedback", id=reply["id"], score=0, comment=f"remark-{n}")
    served.stop()
    run = with_model(numbered(100), server, from_run="bundle", epochs=1, **COACH)
    assert run.record.feedback == {"shown to the comparator": 6}
    assert all(f"remark-{n}" in server.to("coach")[0].text for n in range(6))


@pytest.mark.slow
def test_a_budget_that_is_too_small_is_named_before_anything_is_spent(serve, caplog):
    told = []
    server = serve(lambda asked: told.append(caplog.text) or coached(asked))
    with_model(numbered(6, 6), server, max_calls=8, **COACH)
    least = int(re.search(r"smallest useful budget is --max-calls (\d+)", told[0])[1])
    for limit, tried in ((least - 1, 0), (least, 1)):
        run = with_model(numbered(6, 6), server, max_calls=limit, **COACH)
        assert len(run.record.comparisons) == tried
    assert sql("SELECT max(calls) FROM runs") == [(least,)]
