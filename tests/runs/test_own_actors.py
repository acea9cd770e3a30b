"""Actors and comparators that are not the engine's go through the same door as those that are."""

import json
import re
import shutil
import subprocess
import sys
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import ROOT, avatar, avatar_json, learner, numbered, numbered_folder, quick, sql
from conftest import with_model as optimize_with_model

import avatar_engine as ae
from avatar_engine import api
from avatar_engine.config import Settings


class Checked(ae.PromptActor):
    """Drafts an answer, and then is asked to check it."""

    def run(self, policy, example):
        assert (example.answer, example.meta) == (None, {})
        talk = [ae.Message("system", self.system_prompt(policy, example))]
        talk.append({"role": "user", "content": example.query})
        talk.append({"role": "assistant", "content": self.chat(talk)})
        return self.chat([*talk, {"role": "user", "content": f"Check. {example.query}"}])[8:]


class Counting(ae.Actor):
    """Right on the items whose last digit is below its one component."""

    def initial_policy(self, task):
        return ae.Policy(below=2)

    def run(self, policy, example):
        number = int(example.query[-5:-1])
        return f"w{number}x" if number % 10 < policy["below"] else "no idea"


def more(epoch):
    yield epoch.policy.but(below=epoch.policy["below"] + 4)


def stop_after(epoch):
    def on_event(event):
        if (event.kind, event.record.epochs) == ("epoch", epoch):
            raise KeyboardInterrupt

    return on_event


@pytest.mark.parametrize("name", ["graph_walker.py", "rewriter.py"])
def test_the_examples_are_short_and_use_public_names_alone(name):
    source = (ROOT / "examples" / name).read_text()
    assert len(source.splitlines()) < 40 and "from avatar_engine" not in source


@pytest.mark.slow
def test_an_outside_actor_is_optimized_stopped_resumed_benchmarked_and_served(serving):
    Path("mine").mkdir()
    shutil.copy(ROOT / "examples/graph_walker.py", "mine")
    given = {"actor": "mine/graph_walker.py:Walker", "patience": 1}
    whole = quick("starter", **given, epochs=12)
    with pytest.raises(KeyboardInterrupt):
        quick("starter", **given, epochs=12, out="run", on_event=stop_after(1))
    assert json.loads(Path("run/run.json").read_text())["status"] == "interrupted"

    shutil.rmtree("mine")  # the run has its own copy
    record = avatar_json("resume", "run")
    assert (record["actor"], record["policy_id"]) == ("Walker", whole.policy.id)
    assert record["test"]["after"]["hit@1"] > record["test"]["before"]["hit@1"]

    systems = {s["name"]: s["metrics"] for s in avatar_json("bench", "starter", "run")["systems"]}
    assert systems["run"] == pytest.approx(record["test"]["after"])
    assert systems["initial policy"] == pytest.approx(record["test"]["before"])
    assert "bm25" in systems

    avatar("export", "run", "bundle")
    shutil.rmtree("run")
    assert str(Path.cwd()) not in Path("bundle/run.json").read_text()
    server = serving("bundle")
    assert server.post("ask", query="Who wrote The Salt Road?")["ids"][0] == "mara-voss"
    server.stop()
    assert sql("SELECT actor FROM runs WHERE job = 'serve'") == [("Walker",)]


@pytest.mark.slow
def test_an_actor_with_a_prompt_gets_the_comparators_the_budget_and_a_transcript(serve):
    server = serve(learner)
    run = optimize_with_model(numbered(), server, actor=Checked, max_calls=30)
    assert len(server.requests) == run.record.total.calls <= 30 and not run.record.epochs
    run = ae.resume(run, task=numbered(), max_calls=500, epochs=1, progress=False)
    assert {c.origin for c in run.record.comparisons} >= {"memory"}
    assert len({json.dumps(asked["messages"]) for asked in server.requests}) == len(server.requests)

    reply = ae.load_actor(run.path).ask("What is item 1001?")
    assert [m.role for m in reply.messages] == ["system", "user", "assistant", "user", "assistant"]
    assert (reply.answer, reply.usage.calls) == ("w1001x", 2)
    assert ae.estimate(numbered(), actor=Checked, model="openai:actor").likely["actor"].calls


@pytest.mark.slow
def test_the_example_comparator_rewrites_the_built_in_agents_instructions(serve):
    better = 'Care helps. Thought helps. Time helps. Rest helps. End with a line "Answer:".'
    server = serve(lambda asked: better if asked["model"] == "coach" else learner(asked))
    models = ["--model", "openai:actor", "--comparator-model", "openai:coach"]
    options = [*models, "--base-url", server.url, "--epochs", 1, "--out", "run"]
    mine = ["--comparator", ROOT / "examples/rewriter.py:rewrite"]
    shown = avatar("optimize", numbered_folder(10, 40), *options, *mine).stderr
    assert "changed instructions" in shown
    assert "5 of 10 training queries missed" in json.dumps(server.to("coach"))
    assert sql("SELECT origin, accepted FROM comparisons") == [("rewrite", True)]
    assert quick("items", from_run="run", epochs=0).policy.instructions == better


@pytest.mark.slow
def test_events_tell_of_the_whole_run():
    events = []
    run = quick(
        numbered(10, 40), actor=Counting, comparators=[more], on_event=events.append, epochs=3
    )
    assert [e.kind for e in events] == ["start", *["comparison", "epoch"] * 3, "finish"]
    assert events[1].comparison.changed == ("below",) and events[1].comparison.verdict.accepted
    assert events[-1].policy == run.policy and run.policy["below"] == 10


@pytest.mark.slow
def test_what_was_given_in_python_comes_along_with_the_run_or_is_asked_for():
    task, actor = numbered(10, 40), Counting(None)
    run = quick(task, actor=actor, comparators=[lambda epoch: more(epoch)], epochs=1)
    with pytest.raises(ae.InputError, match=r"Counting was given in Python.*actor="):
        ae.load_actor(run.path)
    with pytest.raises(ae.InputError, match=r"given in Python.*comparators="):
        ae.resume(run.path, task=task, actor=actor, epochs=2)
    assert ae.load_actor(run.path, actor=Counting).ask("What is item 1005?").answer == "w1005x"
    assert ae.resume(run, task=task, epochs=2, progress=False).policy["below"] == 10


@pytest.mark.slow
@pytest.mark.parametrize("guard", ["if True:", 'if __name__ == "__main__":'])
def test_a_script_is_run_again_only_if_it_guards_its_work(guard):
    numbered_folder()
    Path("script.py").write_text(
        "import avatar_engine as ae\n"
        "class Echo(ae.Actor):\n"
        "    def run(self, policy, example): return example.query\n"
        f"{guard}\n"
        "    open('ran', 'a').write('x')\n"
        "    ae.optimize('items', actor=Echo, epochs=0, out='run', progress=False)\n"
    )
    subprocess.run([sys.executable, "script.py"], check=True)
    if "True" in guard:
        assert "module of its own" in avatar("ask", "run", "Hello", status=2).stderr
    else:
        assert avatar("ask", "run", "Hello").stdout.strip() == "Hello"
    assert Path("ran").read_text() == "x"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"instructions": "For item 1007, say w1007x."}, "answer of training example 1007"),
        ({"table": {"1007": "w1007x"}}, "answer of training example 1007"),
        ({"instructions": "Be careful. " * 2000}, "over the limit"),
    ],
)
def test_the_guards_cover_any_comparator(serve, change, reason):
    server, comparators = serve(learner), [lambda epoch: [epoch.policy.but(**change)]]
    run = optimize_with_model(numbered(), server, comparators=comparators, epochs=1)
    [verdict] = [comparison.verdict for comparison in run.record.comparisons]
    assert reason in verdict.reason and (verdict.accepted, verdict.examples) == (False, 0)


def test_a_metric_that_never_gives_a_full_score_has_successes_and_failures():
    sides, task = [], numbered(10, 40, metric=lambda e, answer: 0.2 + 0.4 * (answer == e.answer))

    def counted(epoch):
        sides.append((len(epoch.positives), len(epoch.negatives)))
        return more(epoch)

    assert quick(task, actor=Counting, comparators=[counted], epochs=2).record.val == pytest.approx(
        0.6
    )
    assert sides == [(2, 8), (6, 4)]


def test_an_actors_own_error_costs_one_episode_and_shows_no_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-" + "a1b2c3d4" * 4)

    class Fragile(Counting):
        def run(self, policy, example):
            if example.query.endswith("0?"):
                raise ValueError(key)
            return ae.Trajectory("", answer=key, messages=[ae.Message("assistant", key)])

    run = quick(numbered(), actor=Fragile, epochs=0)
    failures = run.record.failures
    assert failures.own == 1
    assert re.fullmatch(r"test_own_actors.py, line \d+: ValueError: \[key\]", failures.first_own)
    assert key not in str(sql("FROM trajectories"))


def test_a_file_with_a_key_in_it_is_not_copied_into_the_run(monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-" + "a1b2c3d4" * 4)
    source = "import avatar_engine as ae\nclass A(ae.Actor):\n    def run(self, p, e): return 'a'\n"
    Path("mine.py").write_text(f"{source}KEY = {key!r}\n")
    tool = 'def look(word: str) -> str:\n    """Look it up."""\n    return word\n'
    (numbered_folder() / "tools.py").write_text(f"{tool}KEY = {key!r}\n")
    run = quick("items", actor="mine.py:A", epochs=0)
    assert not any(key.encode() in f.read_bytes() for f in run.path.rglob("*") if f.is_file())
    assert "holds a key" in caplog.text and ae.load_actor(run.path).ask("b").answer == "a"
    with pytest.raises(ae.InputError, match="seems to hold a key"):
        ae.export(run.path, "bundle", progress=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"actor": "agnet"}, "Did you mean 'agent'"),
        ({"actor": "lost.py:A"}, "there is no file"),
        ({"actor": "json:Nothing"}, "defines no 'Nothing'"),
        ({"actor": dict}, "is not an actor"),
        ({"actor": ae.Actor}, "cannot be made"),
        ({"actor": Counting, "comparators": [lambda e: e.policy["blow"]]}, r"line \d+: KeyError"),
        ({"actor": type("Broken", (Counting,), {"run": lambda *_: 1 / 0})}, "on every query"),
        ({"actor": Counting, "on_event": 5}, "must be a function"),
        ({"actor": Counting, "comparators": [lambda e: e.policy.but(encoder="a")]}, "engine's"),
        ({"actor": Counting, "comparators": [lambda e: e.policy.but(demos="a")]}, "built-in form"),
        ({"actor": Counting, "comparators": more}, "must be a list"),
        ({"actor": Counting, "comparators": [lambda epoch: ["text"]]}, "gave a str"),
        ({"actor": Counting, "comparators": [lambda e: [e.policy.but(x=open)]]}, "must be JSON"),
        ({"actor": Counting, "comparators": [lambda e: e.ask("Why?")]}, "needs a model"),
    ],
)
def test_a_wrong_actor_or_comparator_is_named(given, message):
    with pytest.raises(ae.InputError, match=message):
        quick(numbered(), **given)


@pytest.mark.slow
def test_the_gate_compares_two_encoders(serve, model, tmp_path):
    from avatar_engine.models.embedding import DEFAULT_MODEL, OnnxEmbedder

    (other := tmp_path / "other").mkdir()
    for name, file in OnnxEmbedder(DEFAULT_MODEL).files.items():
        (other / name).parent.mkdir(exist_ok=True)
        shutil.copy(file, other / name)
    nodes = [ae.Node(word, name=word) for word in ("dog", "car", "apple", "violin", "river")]
    asked = {"puppy": "dog", "automobile": "car", "fruit": "apple", "fiddle": "violin"}
    val = [ae.Example(query, query, (node,)) for query, node in asked.items()]
    train = [ae.Example("a", "stream", ("car",)), ae.Example("b", "hound", ("dog",))]
    task = ae.Task(kb=ae.KnowledgeBase(nodes), train=train, val=val)
    run = ae.optimize(task, encoders=[str(other)], epochs=1, progress=False)
    [tried] = [c for c in run.record.comparisons if c.changed == ("encoder",)]
    assert (tried.verdict.examples, tried.verdict.after) == (4, tried.verdict.before)
    assert run.policy["encoder"] == DEFAULT_MODEL
    Path("new.toml").write_text(f"embedding_model = {str(other)!r}")
    assert ae.optimize(task, from_run=run, config="new.toml", epochs=0).policy["encoder"] == str(
        other
    )


@pytest.mark.slow
def test_mended_code_is_scored_anew_and_a_bundle_can_be_started_from():
    Path("helper.py").write_text("def answer(query): return 'wrong'")
    Path("mine.py").write_text(
        "import avatar_engine as ae, helper\n"
        "class Mine(ae.Actor):\n"
        "    def run(self, policy, example): return helper.answer(example.query)\n"
    )
    options = ["--actor", "mine.py:Mine", "--epochs", 0, "--out", "run"]
    assert avatar_json("optimize", numbered_folder(), *options)["val"] == 0
    Path("form.txt").write_text("w%s")
    Path("helper.py").write_text(
        "from pathlib import Path\n"
        "def answer(query): return Path(__file__).with_name('form.txt').read_text() % query[-5:-1]"
    )
    assert "has changed" in avatar("ask", "run", "What is item 1234?").stderr

    def stop(epoch):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ae.resume("run", epochs=1, comparators=[stop])
    Path("form.txt").write_text("w%sx")
    assert avatar_json("resume", "run", "--comparator", "default")["val"] == 1

    assert "has changed" not in avatar("export", "run", "bundle", "--include", "form.txt").stderr
    Path("mine.py").unlink(), Path("helper.py").unlink()
    avatar("optimize", "items", "--from", "bundle", "--epochs", 0, "--out", "again")
    avatar("export", "again", "second", "--include", "bundle/tools/form.txt")
    assert avatar("ask", "second", "What is item 1234?").stdout.strip() == "w1234x"


@pytest.mark.slow
def test_an_actor_given_to_bench_is_only_for_the_run_that_lacks_one():
    class Mute(Counting):
        def run(self, policy, example):
            return ""

    task = numbered(10, 10, 10)
    runs = [quick(task, actor=actor, epochs=0).path for actor in (Mute, Counting)]
    systems = ae.bench(task, *runs, actor=Mute, progress=False).systems
    assert [system.metrics["exact_match"] for system in systems] == [0, 0, 0.2]


def test_calls_from_an_actors_own_threads_and_coroutines_count(serve):
    class Voting(ae.PromptActor):
        async def run(self, policy, example):
            self.asked = True
            with ThreadPoolExecutor() as threads:
                return max(*threads.map(self.chat, [example.query] * 2), self.chat(example.query))

    run = optimize_with_model(numbered(), serve(learner), actor=Voting, epochs=0)
    loaded = ae.load_actor(run)
    reply = loaded.ask("What is item 1001?")
    assert (reply.usage.calls, len(reply.messages), loaded.actor.asked) == (3, 6, True)


@pytest.mark.slow
def test_a_comparator_can_add_a_rule_and_hears_of_a_misspelt_component(serve):
    def comparator(epoch):
        yield epoch.policy.but(instruction="Be good.")
        yield epoch.policy.with_rule("Care helps.")

    run = optimize_with_model(numbered(10, 40), serve(learner), comparators=[comparator], epochs=1)
    slip, rule = run.record.comparisons
    assert "Did you mean 'instructions'" in slip.notes[0]
    assert rule.verdict.accepted and [each.text for each in rule.added] == ["Care helps."]


def test_a_label_that_only_feedback_brings_reaches_the_instructions(serve):
    from avatar_engine.optimizer.run_folder import RunFolder

    kinds = {"refund": "billing", "login": "other"}
    rows = [ae.Example(f"{k}{n}", f"{k} {n}", answer=kinds[k]) for n in range(20) for k in kinds]
    task, server = ae.Task(train=rows[:30], val=rows[30:]), serve(lambda asked: "Answer: other")
    first = optimize_with_model(task, server, epochs=0)
    served = [ae.Example(f"s{n}", f"parcel {n}", answer="shipping") for n in range(10)]
    RunFolder(first.path).save_feedback([(e, ae.Trajectory(e.query, score=0.0)) for e in served])
    assert "billing, other, shipping" in quick(task, from_run=first, epochs=0).policy.instructions


def test_every_setting_is_a_typed_keyword():
    typed = typing.get_type_hints(api.TrainingOptions).keys() | {"actor"}
    assert typed == Settings.model_fields.keys()
