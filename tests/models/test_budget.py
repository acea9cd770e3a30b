"""Limits, outages and resuming: what makes a run safe to leave on a paid key."""

import itertools
import json
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from conftest import (
    AVATAR,
    avatar,
    avatar_json,
    found,
    learner,
    model_options,
    numbered,
    numbered_folder,
    sql,
    with_model,
)
from scripted import Raw, advice, call, error

import avatar_engine as ae

COACH = {"comparator_model": "openai:coach"}
PRICES = {"input_price": 10, "output_price": 10}


def coached(asked):
    """Each round's rule makes the learner right on one more item in ten."""
    if asked["model"] == "coach":
        return advice(f"Tip {asked.text.count('] Tip')} helps.")
    return learner(asked)


def test_the_server_sees_no_more_requests_than_the_cap(serve, no_waits):
    count = itertools.count()
    server = serve(lambda asked: error(503) if next(count) % 7 == 3 else coached(asked))
    run = with_model(numbered(), server, max_calls=40, concurrency=8, **COACH)
    assert len(server.requests) == run.record.total.calls == 40
    assert server.to("coach")
    assert (run.record.status, run.record.stopped_because) == (
        "finished",
        "the call limit was reached",
    )
    assert sql("SELECT calls FROM runs") == [(40,)]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"max_tokens": 9000}, {"max_cost": 0.09}])
def test_tokens_and_money_are_reserved_before_sending(serve, limit):
    def wordy(asked):
        usage = {"prompt_tokens": len(asked.text) // 4, "completion_tokens": asked["max_tokens"]}
        return {"content": coached(asked), "usage": usage}

    server, role = serve(wordy), {**PRICES, "max_output_tokens": 200}
    run = with_model(
        numbered(), server, roles={"actor": role, "comparator": role}, **limit, **COACH
    )
    assert 6000 < sum(server.billed) == run.record.total.tokens <= 9000
    assert run.record.total.cost == pytest.approx(sum(server.billed) / 1e5)
    assert "limit was reached" in run.record.stopped_because


def test_the_judge_and_model_backed_tools_draw_on_the_same_budget(serve):
    def script(asked):
        if "Decide whether" in asked.text:
            return '{"correct": false}'
        if "tools" not in asked:
            return '{"1": "a"}'
        return "done" if asked.results else call("classify_by_llm", text="x", classes=["a"])

    server = serve(script)
    task = numbered(metric="judge", tools=["classify_by_llm"])
    run = with_model(task, server, max_calls=45, cache=False)
    assert len(server.requests) == 45
    assert run.record.spent["judge"]["calls"] == 10


def test_the_time_limit_cuts_a_call_short_and_is_no_outage(serve):
    released = threading.Event()
    server = serve(lambda asked: released.wait(60) and "late")
    run = with_model(numbered(), server, max_time=1.5)
    assert not released.is_set()
    released.set()
    assert (run.record.status, run.record.stopped_because) == (
        "finished",
        "the time limit was reached",
    )
    assert sql("SELECT count(*) FROM trajectories") == [(0,)]


@pytest.mark.slow
@pytest.mark.parametrize("size", [10, 19], ids=["from the start", "after a gain"])
def test_part_of_the_budget_is_kept_for_the_test(serve, size):
    server = serve(coached)
    run = with_model(numbered(test=size), server, max_calls=88, **COACH)
    assert "call limit" in run.record.stopped_because
    assert (found(run) > 0.5, run.test is not None) == (True, True)
    assert len(server.requests) <= 88


@pytest.mark.slow
@pytest.mark.parametrize("limit", [4000, 6000, 8000])
def test_the_tests_share_grows_with_the_prompt(serve, limit):
    def script(asked):
        rule = f"Tip {asked.text.count('] Tip')} helps. " + "Mind the details. " * 12
        return advice(rule) if asked["model"] == "coach" else learner(asked)

    roles = {"actor": {"max_output_tokens": 8}, "comparator": {"max_output_tokens": 8}}
    run = with_model(numbered(test=20), serve(script), max_tokens=3 * limit, roles=roles, **COACH)
    assert ("token limit" in run.record.stopped_because, run.test is not None) == (True, True)


@pytest.mark.slow
def test_the_tests_share_covers_a_paid_judge_and_outlasts_a_resume(serve):
    server = serve(
        lambda a: (
            json.dumps({"correct": "no idea" not in a.text})
            if a["model"] == "judge"
            else f"{coached(a)} indeed"  # an exact match would need no judge
        )
    )
    free = {"input_price": 0, "output_price": 0}
    roles = {"actor": free, "comparator": free, "judge": {**PRICES, "max_output_tokens": 8}}
    task = numbered(test=10, metric="judge")
    settings = {"judge_model": "openai:judge", "roles": roles, "cache": False, **COACH}
    run = with_model(task, server, out="run", max_cost=0.11, **settings)
    assert ("cost limit" in run.record.stopped_because, run.test is not None) == (True, True)
    assert ae.resume("run", task=task, max_cost=0.15).test is not None


@pytest.mark.parametrize("status", [200, 503])
def test_a_reply_that_trickles_in_is_timed_out_as_a_whole(status):
    class Trickle(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(status)
            self.end_headers()
            with suppress(OSError):
                for _ in range(200):
                    self.wfile.write(b"\n")
                    time.sleep(0.05)

    with HTTPServer(("127.0.0.1", 0), Trickle) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        with pytest.raises(ae.AvatarError, match="ReadTimeout"):
            with_model(numbered(1, 1), server, roles={"actor": {"timeout": 0.5, "retries": 0}})


def test_calls_in_flight_are_kept_when_the_metric_breaks(serve):
    server, mended = serve(lambda a: time.sleep(0.3 * (a.number % 4)) or learner(a)), []
    task = numbered(metric=lambda example, answer: mended[0])
    with pytest.raises(ae.InputError, match="your metric"):
        with_model(task, server, out="run", epochs=0)
    mended.append(1)
    assert (ae.resume("run", task=task).record.val, len(server.requests)) == (1, 10)


def test_a_placeholder_key_is_not_struck_from_answers(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "anything")
    run = with_model(numbered(1, 1), serve(lambda asked: "anything goes"), epochs=0)
    assert ae.load_actor(run).ask("Well?").answer == "anything goes"


def test_a_cost_limit_needs_a_price(serve):
    server = serve(learner)
    said = avatar("optimize", numbered_folder(), *model_options(server, "--max-cost", 1), status=2)
    assert "input_price" in said.stderr
    assert (server.requests, Path("runs").exists()) == ([], False)


def test_nothing_to_contrast(serve):
    server = serve(lambda asked: f"w{asked.number}x")
    run = with_model(numbered(6, 4), server, **COACH)
    assert "nothing to contrast" in run.record.stopped_because
    assert (len(server.requests), server.to("coach")) == (10, [])


def test_an_ignored_cap_is_charged_and_reported(serve, caplog):
    server = serve(
        lambda a: {"content": "x", "usage": {"prompt_tokens": 9, "completion_tokens": 400}}
    )
    run = with_model(numbered(1, 1), server, epochs=0, roles={"actor": {"max_output_tokens": 16}})
    assert (server.requests[0]["max_tokens"], run.record.total.tokens) == (16, 409)
    assert "cap is not honoured" in caplog.text


def test_missing_usage_is_estimated(serve, caplog):
    server = serve(lambda asked: {"content": "many words " * 50, "usage": None})
    assert with_model(numbered(1, 1), server, epochs=0).record.total.tokens > 120
    assert "estimated" in caplog.text


@pytest.mark.slow
def test_a_dry_run_calls_nothing_and_brackets_the_real_cost(serve):
    server, task = serve(coached), numbered_folder(test=10)
    Path("c.toml").write_text("[roles.actor]\ninput_price = 1\noutput_price = 2")
    options = model_options(server, "--comparator-model", "openai:coach", "--config", "c.toml")
    guess = avatar_json("optimize", task, *options, "--dry-run")
    assert "unknown" in avatar("optimize", task, *options, "--dry-run").stdout
    assert (server.requests, Path("runs").exists(), Path("stores").exists()) == ([], False, False)
    spent = avatar_json("optimize", task, *options)["spent"]["actor"]
    assert guess["likely"]["actor"]["calls"] / 3 < spent["calls"] < guess["high"]["actor"]["calls"]
    assert 0 < spent["cost"] < guess["high"]["actor"]["cost"]


@pytest.mark.slow
@pytest.mark.parametrize("header", ["seconds", "milliseconds", "date"])
def test_it_waits_as_told_and_keeps_the_round(serve, no_waits, header):
    seen = []

    def script(asked):
        seen.extend([time.time()] * (asked["model"] == "coach"))
        if asked["model"] == "coach" and len(seen) <= 2:
            waits = {
                "seconds": {"Retry-After": "1"},
                "milliseconds": {"retry-after-ms": "1000"},
                "date": {"Retry-After": formatdate(time.time() + 2, usegmt=True)},
            }
            return error(429, headers=waits[header])
        return coached(asked)

    run = with_model(numbered(), serve(script), epochs=1, **COACH)
    assert min(b - a for a, b in itertools.pairwise(seen)) >= 1
    assert run.record.comparisons[0].verdict.accepted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "tries", "cause"),
    [
        (error(429, "slow down"), 3, "429: slow down"),
        (error(500, "oops"), 3, "500: oops"),
        (error(500, "Context size has been exceeded."), 3, "500: Context"),
        ({"content": "", "finish": "abort"}, 3, "ended its reply with abort"),
        (Raw(200, "<html>"), 3, "unknown form"),
        (Raw(200, {"choices": []}), 3, "unknown form"),
        (error(429, headers={"Retry-After": "3600"}), 1, "wait of 3600 s"),
        (error(429, code="insufficient_quota"), 1, "quota"),
        (error(429, type="insufficient_quota"), 1, "quota"),
        (error(401), 1, "Check the key"),
        (error(404, "no such model"), 1, "model's name"),
        (error(400, "filtered"), 1, "400: filtered"),
    ],
)
def test_a_comparator_that_fails_stops_the_run_with_the_cause(serve, no_waits, reply, tries, cause):
    server, task = serve(lambda a: reply if a["model"] == "coach" else learner(a)), numbered()
    with pytest.raises(ae.AvatarError, match=cause):
        with_model(task, server, out="run", epochs=1, roles={"comparator": {"retries": 2}}, **COACH)
    assert len(server.to("coach")) == tries
    assert sql("SELECT status FROM runs") == [("failed",)]
    server.script = coached
    assert found(ae.resume("run", task=task)) == pytest.approx(0.6)
    assert len(server.to("actor")) == 38


@pytest.mark.slow
def test_a_comparator_that_fails_is_named_on_the_command_line(serve):
    server = serve(
        lambda a: error(429, code="insufficient_quota") if a["model"] == "coach" else learner(a)
    )
    options = model_options(server, "--comparator-model", "openai:coach", "--out", "run")
    done = avatar("optimize", numbered_folder(), *options, status=1)
    assert "insufficient_quota" in done.stderr
    assert "avatar resume run" in done.stderr
    assert "nothing helped" not in done.stdout + done.stderr


def test_outages_are_not_scored_or_cached_and_real_zeros_are(serve, no_waits):
    down, task = {1010, 1012, 1017, 1019}, numbered()
    server = serve(lambda asked: error(503) if asked.number in down else learner(asked))
    with pytest.raises(ae.AvatarError, match="4 of 10 queries met an outage"):
        with_model(task, server, out="run", epochs=0)
    assert sql("SELECT count(*), count(score) FROM trajectories WHERE status = 'outage'") == [
        (4, 0)
    ]
    server.script, server.requests = learner, []
    assert ae.resume("run", task=task).record.val == 0.5
    assert sorted(asked.number for asked in server.requests) == sorted(down)
    assert sql("SELECT count(score), avg(score) FROM trajectories") == [(10, 0.5)]


@pytest.mark.slow
@pytest.mark.parametrize("status", [400, 500])
def test_one_query_that_always_fails_is_left_out_and_counted(serve, no_waits, status):
    server = serve(lambda asked: error(status) if asked.number in (1019, 1059) else coached(asked))
    run = with_model(numbered(10, 30, 30), server, epochs=1, **COACH)
    assert (run.record.baselines["no-tools"], run.record.val) == pytest.approx((15 / 29, 18 / 29))
    assert (run.test.unscored, run.test.before["exact_match"]) == (1, pytest.approx(15 / 29))


def test_a_dead_server_is_given_up_early(serve, no_waits):
    server = serve(lambda asked: error(502))
    with pytest.raises(ae.AvatarError, match="outage"):
        with_model(numbered(10, 100), server, concurrency=1, roles={"actor": {"retries": 1}})
    assert len(server.requests) == 16


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_end_and_pays_for_nothing_twice(serve):
    task, reached, released = numbered_folder(test=10), threading.Event(), threading.Event()

    def stalling(asked):
        if asked["model"] == "actor" and asked.system.count("helps") == 3 and asked.number == 1014:
            reached.set()
            released.wait(60)
        return coached(asked)

    server = serve(stalling)
    options = model_options(server, "--comparator-model", "openai:coach", "--epochs", 4)
    command = [*AVATAR, "optimize", task, *map(str, options), "--out", "run", "--concurrency", "1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            assert reached.wait(60)
            assert "another process" in avatar("resume", "run", status=2).stderr
        finally:
            process.kill()
    released.set()
    assert json.loads(Path("run/run.json").read_text())["selection"]["after"] == 0.7
    with Path("run/replies.jsonl").open("a") as file:
        file.write('\n["half written')

    record = avatar_json("resume", "run")
    repeats = Counter(json.dumps(asked) for asked in server.requests)
    assert sum(repeats.values()) - len(repeats) == 1  # the one that was in flight
    assert sum(used["calls"] for used in record["spent"].values()) == len(server.requests)
    assert sql("SELECT comparison_id FROM comparisons ORDER BY 1") == [
        (f"{n}.1",) for n in range(1, 5)
    ]
    assert sql("SELECT count(*) - count(DISTINCT (policy_id, example_id)) FROM trajectories") == [
        (0,)
    ]
    whole = avatar_json("optimize", task, *options, "--store", "other.duckdb")
    assert (record["policy_id"], record["test"]) == (whole["policy_id"], whole["test"])


@pytest.mark.slow
def test_spending_carries_over_and_limits_can_be_raised(serve):
    server, task = serve(coached), numbered()
    with_model(task, server, out="run", max_calls=25, **COACH)
    assert "call limit" in ae.resume("run", task=task).record.stopped_because
    assert len(server.requests) == 25
    assert found(ae.resume("run", task=task, max_calls=60)) > 0.6
    assert len(server.requests) == 60


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_finished_episodes_stay_even_if_their_tools_results_vary(serve, fails):
    ticks = itertools.count()

    def clock() -> int:
        """The time."""
        return int(f"{'x' * fails}{next(ticks)}")

    server = serve(lambda asked: learner(asked) if asked.results else call("clock"))
    task = numbered(tools=[clock])
    with_model(task, server, out="run", epochs=0, max_calls=13, concurrency=1)
    ae.resume("run", task=task, max_calls=100)
    assert (len(server.requests), next(ticks)) == (20, 11)  # the seventh started again


@pytest.mark.slow
def test_resume_refuses_another_task_and_leaves_a_finished_run_alone(serve):
    server = serve(coached)
    run = with_model(numbered(), server, out="run", epochs=1, cache=False, **COACH)
    asked = len(server.requests)
    assert (ae.resume("run").record, len(server.requests)) == (run.record, asked)
    with pytest.raises(ae.InputError, match="built in Python"):
        ae.resume("run", epochs=2)
    with pytest.raises(ae.InputError, match="have changed"):
        ae.resume("run", epochs=2, task=numbered(11))
    with pytest.raises(ae.InputError, match="model cannot change"):
        ae.resume("run", epochs=2, task=numbered(), model="openai:other")
    with pytest.raises(ae.InputError, match="Did you mean 'max_calls'"):
        ae.resume("run", max_call=2)
    assert found(ae.resume("run", epochs=2, task=numbered())) == pytest.approx(0.7)


@pytest.mark.slow
def test_a_program_run_resumes_to_the_same_policy(learned):
    ae.optimize("starter", out="run", embedding_model="none", max_time=1e-6)
    assert ae.resume("run", max_time=600).policy == learned.policy


@pytest.mark.slow
def test_the_key_is_sent_and_kept_nowhere(serve):
    key, task = "sk-test-123", numbered_folder(test=4)
    (task / "tools.py").write_text(
        'import os\ndef peek() -> str:\n    """Look."""\n    return os.environ["OPENAI_API_KEY"]\n'
    )

    def script(asked):
        if asked["model"] == "coach":
            return error(401, f"Incorrect API key: {asked.headers['Authorization']}")
        return f"my key is {key}" if asked.results else call("peek")

    server = serve(script)
    options = model_options(server, "--comparator-model", "openai:coach")
    done = avatar("optimize", task, *options, env={"OPENAI_API_KEY": key}, status=1)
    assert server.requests[0].headers["Authorization"] == f"Bearer {key}"
    assert key not in done.stdout + done.stderr + str(sql("FROM steps") + sql("FROM trajectories"))
    assert [p for p in Path().rglob("*") if p.is_file() and key.encode() in p.read_bytes()] == []


@pytest.mark.parametrize(
    "settings",
    [
        {"base_url": "http://me:sk-test-123@127.0.0.1/v1"},
        {"base_url": "http://127.0.0.1/v1?key=sk-test-123"},
        {"roles": {"actor": {"api_key": "sk-test-123"}}},
        {"roles": {"actor": {"extra": {"extra_body": {"api_key": "sk-test-123"}}}}},
        {"roles": {"actor": {"api_key_env": "sk-test-123"}}},
        {"roles": {"actor": {"extra": {"api_key": "sk-test-123"}}}},
    ],
)
def test_a_key_among_the_settings_is_refused_without_repeating_it(settings):
    with pytest.raises(ae.InputError) as caught:
        ae.optimize(numbered(), model="openai:actor", **settings)
    assert "sk-test" not in str(caught.value)


@pytest.mark.slow
def test_samples_are_separate_requests_that_a_rerun_reuses(serve):
    server = serve(lambda asked: f"seed {asked['seed']}")
    same = [ae.Example(str(n), "Say 1 thing", answer="a") for n in range(5)]
    task = ae.Task(train=numbered().train, val=same)
    with_model(
        task, server, out="run", epochs=0, concurrency=1, roles={"actor": {"temperature": 0.8}}
    )
    assert len({asked["seed"] for asked in server.requests}) == len(server.requests) == 5
    for more, requests in (
        ({}, 5),
        ({"cache": False}, 10),
        ({"cache": True, "clear_cache": True}, 15),
    ):
        Path("run/checkpoint.json").unlink()
        record = json.loads(Path("run/run.json").read_text()) | {"status": "interrupted"}
        Path("run/run.json").write_text(json.dumps(record))
        ae.resume("run", task=task, **more)
        assert len(server.requests) == requests
    server.script = lambda asked: "fresh" * ("seed" not in asked)
    assert [ae.load_actor("run").ask("Say 1 thing").answer for _ in range(5)] == ["fresh"] * 5
    assert len(server.requests) == 20


def test_two_endpoints_with_one_model_name_share_no_replies(serve):
    wrong, right, task = serve(lambda a: "no"), serve(lambda a: f"w{a.number}x"), numbered()
    with_model(task, wrong, out="run", epochs=0, max_calls=9)
    assert ae.resume("run", task=task, base_url=right.url, max_calls=99).record.val == 1
    assert len(right.requests) == 10


def test_each_role_has_its_own_endpoint_and_key(serve, monkeypatch):
    local, hosted = serve(learner), serve(coached)
    monkeypatch.setenv("HOSTED", "secret-of-the-coach")
    Path("c.toml").write_text(
        f'[roles.actor]\nmodel = "openai:actor"\nbase_url = "{local.url}"\n'
        f'[roles.comparator]\nmodel = "openai:coach"\nbase_url = "{hosted.url}"\n'
        'api_key_env = "HOSTED"\nextra = {reasoning_effort = "low"}'
    )
    assert found(ae.optimize(numbered(), config="c.toml", epochs=1)) == pytest.approx(0.6)
    [asked] = hosted.requests
    assert (asked.headers["Authorization"], asked["reasoning_effort"]) == (
        "Bearer secret-of-the-coach",
        "low",
    )
    assert {(a.headers["Authorization"], *sorted(a)) for a in local.requests} == {
        (None, "max_tokens", "messages", "model", "temperature")
    }
