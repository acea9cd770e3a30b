"""Whose failure it is, and the episode as the unit of resuming."""

import itertools
import json
import shutil
import tarfile
import time
import urllib.error
from collections import Counter
from dataclasses import replace
from pathlib import Path

import httpx2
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
)
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from scripted import advice, call, error

import avatar_engine as ae

COACH = {"comparator_model": "openai:coach", "demos": 0}


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch, no_waits):
    monkeypatch.setattr("avatar_engine.optimizer.rollouts._FIRST_WAIT", 0.001, raising=False)


def looks_up(asked):
    """It ignores its prompt, so nothing can make it better."""
    if asked["model"] == "coach":
        return advice("Try harder.")
    return f"Answer: {asked.results[0]}" if asked.results else call("look", item=asked.number)


def http_error(status):
    request = httpx2.Request("GET", "http://127.0.0.1/")
    return httpx2.HTTPStatusError("no", request=request, response=httpx2.Response(status))


def wrapped(cause):
    outer = RuntimeError("the look-up failed")
    outer.__cause__ = cause
    return outer


@pytest.mark.slow
@pytest.mark.parametrize(
    "failure",
    [
        ConnectionError("down"),
        TimeoutError(),
        httpx2.ConnectError("down"),
        http_error(503),
        urllib.error.HTTPError("http://127.0.0.1/", 429, "slow down", {}, None),
        wrapped(ConnectionResetError()),
        "it hangs",
    ],
    ids=repr,
)
def test_a_service_that_is_down_at_first_makes_no_gain(serve, failure):
    calls = itertools.count()

    def look(item: int) -> str:
        """Look an item up."""
        if next(calls) < 6:
            if isinstance(failure, Exception):
                raise failure
            time.sleep(3)
        return f"w{item}x" if item % 10 else "unknown"

    task, limit = numbered(tools=[look]), 1 if failure == "it hangs" else 30
    run = with_model(task, serve(looks_up), epochs=1, tool_timeout=limit, **COACH)
    assert (run.record.baselines["react"], run.policy.playbook) == (0.9, ())
    assert [each.verdict.accepted for each in run.record.comparisons] == [False]


@pytest.mark.slow
@pytest.mark.parametrize("failure", [KeyError("item"), http_error(404)], ids=repr)
def test_a_call_that_its_tool_rejects_is_the_models_own_failure(serve, failure):
    def look(item: int) -> str:
        """Look an item up."""
        raise failure

    assert with_model(numbered(tools=[look]), serve(looks_up), epochs=0).record.val == 0
    assert sql("SELECT status, count(*) FROM trajectories GROUP BY 1") == [("ok", 10)]


def test_a_service_that_stays_down_stops_the_run_and_a_deployed_agent_is_told(serve):
    down = [True]

    def look(item: int) -> str:
        """Look an item up."""
        if down[0]:
            raise ConnectionError("refused")
        return f"w{item}x"

    server, task = serve(looks_up), numbered(tools=[look])
    with pytest.raises(ae.AvatarError, match=r"outage.*service behind look.*ConnectionError"):
        with_model(task, server, out="run", epochs=0)
    assert sql("SELECT count(score) FROM trajectories") == [(0,)]
    assert "refused" in ae.load_actor("run", tools=[look]).ask("Item 1?").answer
    down[0] = False
    assert (ae.resume("run", task=task).record.val, len(server.requests)) == (1, 22)


def test_an_outage_behind_a_users_metric_is_tried_again(serve):
    calls = itertools.count()

    def metric(example, answer):
        if next(calls) < 3:
            raise ConnectionError("down")
        return 1

    assert with_model(numbered(metric=metric), serve(learner), epochs=0).record.val == 1


REJECTED = error(400, "Failed to call a function.", code="tool_use_failed", failed_generation="<f")


@pytest.mark.slow
@pytest.mark.parametrize(
    "failure", [REJECTED, error(400, "filtered"), error(503)], ids=["malformed", "refused", "down"]
)
def test_queries_that_a_rule_loses_stay_in_the_comparison(serve, failure):
    """It mends 3 queries of 80, and brings a failure on 4 others."""

    def look(item: int) -> str:
        """Look an item up."""
        return ""

    def script(asked):
        if asked["model"] == "coach":
            return advice("It helps.")
        place, ruled = asked.number % 80, "helps" in asked.system
        if ruled and 3 <= place < 7:
            return failure
        return "no" if place < 3 and not ruled else f"w{asked.number}x"

    task = numbered(80, 80, tools=[look])
    run = with_model(task, serve(script), epochs=1, roles={"actor": {"retries": 0}}, **COACH)
    assert [each.verdict.accepted for each in run.record.comparisons] == [False]


@pytest.mark.slow
def test_queries_that_the_final_policy_loses_lower_its_test_score(serve):
    def script(asked):
        if asked["model"] == "coach":
            return advice("It helps, helps, helps, helps and helps.")
        refused = asked.number in (1020, 1021) and "helps" in asked.system
        return error(400, "filtered") if refused else learner(asked)

    task = numbered(test=20)
    run = with_model(task, serve(script), epochs=1, **COACH)
    assert (run.test.before["exact_match"], run.test.after["exact_match"]) == (0.5, 0.9)
    assert ae.bench(task, run, baselines=["no-tools"]).systems[-1].metrics["exact_match"] == 0.9


@pytest.mark.slow
def test_an_outage_under_the_start_cannot_hide_a_loss(serve):
    def script(asked):
        if asked["model"] == "coach":
            return advice("It helps.")
        if "helps" in asked.system:
            return "no" if asked.number in (1010, 1011) else f"w{asked.number}x"
        if asked.number in (1010, 1011):
            return error(503)
        return "no" if asked.number in (1000, 1012) else f"w{asked.number}x"

    run = with_model(
        numbered(10, 40), serve(script), epochs=1, roles={"actor": {"retries": 0}}, **COACH
    )
    assert run.record.comparisons[0].verdict.reason == "a lower score"


@pytest.mark.slow
def test_the_summary_counts_both_kinds_of_failure_and_names_the_first(serve):
    flaky = iter([error(503, "overloaded")])

    def script(asked):
        return "" if asked.number % 4 == 0 else next(flaky, None) or learner(asked)

    Path("c.toml").write_text("[roles.actor]\nretries = 0")
    options = model_options(serve(script), "--epochs", 0, "--config", "c.toml", "--out", "run")
    said = avatar("optimize", numbered_folder(4, 4, 4), *options).stdout
    for shown in (said, avatar("show", "run").stdout, Path("run/report.html").read_text()):
        assert "2 episodes ended in an error" in shown
        assert "The first: the reply had no answer" in shown
        assert "1 episode met an outage" in shown
        assert "overloaded" in shown


def test_the_summary_counts_a_dspy_modules_errors(serve):
    dspy = pytest.importorskip("dspy")

    class Fragile(dspy.Module):
        def __init__(self):
            self.unused = dspy.Predict("question -> answer")

        def forward(self, question):
            return dspy.Prediction(answer=str(1 // (int(question) % 4)))

    rows = [dspy.Example(question=str(n), answer="1").with_inputs("question") for n in range(8)]
    optimizer = ae.DspyOptimizer(lambda example, prediction: 1, epochs=0, out="run")
    with dspy.context(lm=dspy.LM("openai/x", api_base=serve(learner).url, api_key="x")):
        optimizer.compile(Fragile(), trainset=rows[:4], valset=rows[4:])
    said = avatar("show", "run").stdout
    assert ("1 episode ended in an error" in said, "by zero" in said) == (True, True)


def test_each_of_ten_calls_in_one_turn_gets_a_result(serve):
    def look(item: int) -> int:
        """Look an item up."""
        return item

    calls = [call("look", item=n)["tool_calls"][0] for n in range(10)]
    server = serve(lambda a: " ".join(a.results) or {"content": None, "tool_calls": calls})
    with_model(numbered(1, 1, tools=[look]), server, epochs=0)
    assert sql("SELECT answer FROM trajectories") == [("0 1 2 3 4 5 6 7 8 9",)]


class Shop:
    """A tool that changes state, and a metric that reads it."""

    def __init__(self):
        self.refunded, self.calls = set(), Counter()

    def refund(self, item: int) -> str:
        """Refund an item."""
        self.refunded.add(item)
        self.calls[item] += 1
        return "done"

    def metric(self, example, answer):
        right = int(example.id) in self.refunded
        self.refunded.discard(int(example.id))
        return right

    def task(self):
        return numbered(6, 6, 6, tools=[self.refund], metric=self.metric)


def refunds(asked):
    if asked["model"] == "coach":
        return advice(f"Tip {asked.text.count('] Tip')} helps.")
    willing = asked.number % 6 < 1 + 2 * asked.system.count("helps")
    return call("refund", item=asked.number) if willing and not asked.results else "Done."


def result(run):
    verdicts = [(each.candidate, each.verdict) for each in run.record.comparisons]
    return run.policy, run.test, run.record.baselines, run.record.val, verdicts


@pytest.mark.slow
def test_stopping_at_any_call_and_resuming_gives_the_uninterrupted_result(serve):
    server, options = serve(refunds), {"epochs": 2, "progress": False, **COACH}
    whole = with_model(Shop().task(), server, **options)
    paid, runs = len(server.requests), itertools.count()
    assert whole.test.gain.mean == pytest.approx(4 / 6)

    @settings(max_examples=4, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, paid - 1), st.sampled_from([1, 4]), st.booleans())
    @example(4, 1, True)
    @example(paid - 2, 4, False)
    def stopped(at, concurrency, by_limit):
        server.requests.clear()
        out, count = f"run{next(runs)}", itertools.count()
        given = {"out": out, "concurrency": concurrency, **options}
        if by_limit:
            with_model(Shop().task(), server, max_calls=at, **given)
        else:
            server.script = lambda asked: error(401) if next(count) == at else refunds(asked)
            with pytest.raises(ae.AvatarError):
                with_model(Shop().task(), server, **given)
            server.script = refunds
        resumed = ae.resume(out, task=Shop().task(), max_calls=1000, progress=False)
        assert result(resumed) == result(whole)
        assert len(server.requests) == paid + (not by_limit)

    stopped()


def test_a_finished_episode_is_not_run_again_and_an_unfinished_one_is(serve):
    shop, server = Shop(), serve(lambda a: "Done." if a.results else call("refund", item=a.number))
    with_model(
        replace(shop.task(), test=()), server, out="run", epochs=0, concurrency=1, max_calls=7
    )
    ae.resume("run", task=replace(shop.task(), test=()), max_calls=100)
    assert (sorted(shop.calls.values()), len(server.requests)) == ([1, 1, 1, 1, 1, 2], 12)


@pytest.mark.slow
def test_a_mended_tool_makes_no_gain_over_a_start_that_was_measured_without_it(serve):
    task, code = numbered_folder(), 'def look(item: int) -> str:\n    """Look."""\n    return {}\n'
    (task / "tools.py").write_text(code.format('"broken"'))
    with_model(task, serve(looks_up), out="run", epochs=0, **COACH)
    (task / "tools.py").write_text(code.format('f"w{item}x" * bool(item % 10)'))
    run = ae.resume("run", epochs=1)
    assert (run.record.baselines["react"], run.record.val, run.policy.playbook) == (0.9, 0.9, ())


@pytest.mark.slow
@pytest.mark.parametrize("move", [shutil.move, shutil.copytree], ids=["renamed", "copied"])
def test_a_run_goes_on_in_the_store_that_moved_with_it(serve, monkeypatch, tmp_path, move):
    Path("old").mkdir()
    monkeypatch.chdir("old")
    with_model(numbered_folder(), serve(learner), epochs=0, max_calls=4)
    monkeypatch.chdir(tmp_path)
    move("old", "new")
    before = {path: path.stat().st_mtime for path in Path().glob("old/**/*")}
    avatar("resume", "new/runs/items-1", "--task", "new/items", "--max-calls", 100)
    assert {path: path.stat().st_mtime for path in Path().glob("old/**/*")} == before
    assert ae.open_store("new/stores/avatar.duckdb").query("SELECT calls FROM runs") == [
        {"calls": 10}
    ]


def test_resume_asks_for_a_store_that_is_gone(serve):
    with_model(numbered_folder(), serve(learner), out="run", epochs=0, max_calls=4)
    shutil.rmtree("stores")
    assert "--store" in avatar("resume", "run", "--max-calls", 100, status=2).stderr
    assert not Path("stores").exists()


def test_a_run_from_before_the_metric_changed_is_scored_anew_and_its_scores_stay(serve):
    """That release took `w1015x!` for `w1015x`, so its rule must be judged again."""
    with tarfile.open(ROOT / "tests/fixtures/0.1.0.tar.xz") as files:
        files.extractall(filter="data")
    store, old = ae.open_store("store.duckdb"), json.loads(Path("agent/run.json").read_text())
    rows = "SELECT * FROM trajectories WHERE run_id = ? ORDER BY trajectory_id"
    stored = store.query(rows, [old["id"]])

    def script(asked):
        return f"{learner(asked)}{'!' * ('helps' in asked.system)}"

    moved = {"task": numbered(), "store": "store.duckdb", "base_url": serve(script).url}
    run = ae.resume("agent", epochs=2, **moved)
    assert store.query(rows, [old["id"]]) == stored
    assert (run.record.continues, run.record.val) == (old["id"], 0.5)
    assert not any("helps" in rule.text for rule in run.policy.playbook)
    assert {row["score"] for row in store.query(rows, [run.record.id]) if "!" in row["answer"]} == {
        0
    }
