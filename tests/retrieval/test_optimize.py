import os
import random
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import AVATAR, acting, avatar, avatar_json, hear_ctrl_c, quick, write_jsonl

import avatar_engine as ae
from avatar_engine.core.policy import Policy
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.models.embedding import OnnxEmbedder
from avatar_engine.optimizer.gate import Gate
from avatar_engine.retrieval.actor import baselines
from avatar_engine.retrieval.components import ANSWERED, PROGRAM
from avatar_engine.retrieval.learner.evidence import CandidatePairs
from avatar_engine.store.recorder import Recorder


def hits(policy, task):
    done = acting(policy, task.kb).ask_many(task.train)
    return np.array([t.ids[0] in e.answer_ids for e, t in zip(task.train, done, strict=True)])


def test_it_learns_and_the_gain_is_significant(learned):
    assert learned.test.before["hit@1"] < 0.3
    assert learned.test.after["hit@1"] > 0.85
    assert learned.test.gain.significant


def test_a_proposals_evidence_is_what_running_it_gives(learned):
    task, comparison = ae.load_task("starter"), learned.record.comparisons[0]
    before = hits(baselines(task.kb)["bm25"], task)
    after = hits(ae.open_store(learned.record.store).policy(comparison.candidate), task)
    counts = comparison.evidence
    expected = [np.sum(each) for each in (~before, ~before & after, before & ~after)]
    assert [counts.misses, counts.fixes, counts.breaks] == expected
    assert {rule.comparison for rule in comparison.added} == {comparison.id}


@pytest.mark.slow
def test_the_same_seed_gives_the_same_policy_in_any_process_and_cache(model, tmp_path):
    for run in "ab":
        env = {"PYTHONHASHSEED": str(ord(run)), "AVATAR_CACHE": str(tmp_path / f"cache-{run}")}
        avatar("optimize", "starter", "--out", run, "--seed", 5, env=env)
    assert Path("a/policy.json").read_bytes() == Path("b/policy.json").read_bytes()


@pytest.mark.slow
def test_the_test_split_has_no_say(learned):
    task = ae.load_task("starter")
    wrong = [replace(e, query=e.query + " quux", answer_ids=("dunmere",)) for e in task.test]
    assert quick(replace(task, test=wrong)).policy == learned.policy


@pytest.mark.slow
def test_it_never_ends_below_the_baseline_when_validation_disagrees_with_training():
    task = ae.load_task("starter")
    start = acting(baselines(task.kb)["bm25"], task.kb)
    val = [replace(e, answer_ids=start.ask(e.query, k=1).ids) for e in task.val]
    run = quick(replace(task, val=val))
    assert run.record.val == run.record.baselines["bm25"] == 1
    assert run.policy.parent == start.policy.id
    assert run.record.epochs <= 2
    assert run.record.comparisons
    first, second = (
        {r.id for c in run.record.comparisons if c.epoch == n for r in c.added} for n in (1, 2)
    )
    basics = {rule.id for rule in run.policy.playbook}
    assert first & second <= basics  # the memory bank keeps what failed from being tried again


def test_it_stops_at_once_when_there_is_nothing_to_contrast():
    names = ["apple", "pear", "plum", "fig", "lime", "date", "kiwi", "yuzu"]
    kb = ae.KnowledgeBase([ae.Node(name, name=name) for name in names])
    run = quick(ae.Task(kb=kb, train=[ae.Example(name, f"one {name}", (name,)) for name in names]))
    assert (run.record.epochs, run.record.comparisons, run.test) == (1, (), None)
    shown = avatar("show", run.path).stdout
    assert "nothing to contrast" in shown
    assert "claims no gain" in shown


@pytest.mark.slow
def test_it_learns_from_fields():
    rng = random.Random(0)
    kinds = [f"{a}{b}ware" for a in "bcdfghjk" for b in "aeiou"]
    prices = {kind: rng.sample(range(1, 500), 4) for kind in kinds}
    nodes = [
        ae.Node(f"{k}-{p}", name=k, fields={"price": str(p)}) for k in kinds for p in prices[k]
    ]
    examples = [
        ae.Example(f"{word}-{kind}", f"the {word} {kind}", (f"{kind}-{pick(prices[kind])}",))
        for kind in kinds
        for word, pick in (("cheapest", min), ("finest", max))
    ]
    run = quick(ae.Task(kb=ae.KnowledgeBase(nodes), train=examples[:60], test=examples[60:]))
    assert run.test.after["hit@1"] == 1
    assert any("price" in rule.text for rule in run.policy.playbook)


@pytest.mark.slow
def test_it_follows_a_relation_too_wide_for_a_walk():
    nodes = [ae.Node(f"s{n}", "shop", f"Shop{n}") for n in range(3)]
    nodes += [ae.Node(str(n), "item", text=f"kind{n // 3}") for n in range(3300)]
    kb = ae.KnowledgeBase(nodes, [(f"s{n % 3}", "sells", str(n)) for n in range(3300)])
    examples = [ae.Example(str(n), f"kind{n // 3} from Shop{n % 3}", (str(n),)) for n in range(120)]
    task = ae.Task(kb=kb, train=examples[:90], test=examples[90:])
    assert quick(task).test.after["hit@1"] == 1


@pytest.mark.slow
def test_it_sees_the_missed_ones_among_many_answers():
    nodes, edges, examples = [], [], []
    for topic in range(30):
        ids = [f"{n}-{topic}" for n in range(50)]  # the last 15 are found only through an edge
        nodes += [ae.Node(i, text=f"topic{topic}" if n < 35 else "x") for n, i in enumerate(ids)]
        nodes.append(ae.Node(f"t{topic}", name=f"topic{topic}"))
        edges += [(f"t{topic}", "covers", i) for i in ids[35:]]
        examples.append(ae.Example(str(topic), f"about topic{topic}", tuple(ids)))
    kb = ae.KnowledgeBase(nodes, edges)
    test = quick(ae.Task(kb=kb, train=examples[:24], test=examples[24:], metric="recall@60")).test
    assert (test.before["recall@60"], test.after["recall@60"]) == (pytest.approx(0.7), 1)


@pytest.mark.slow
def test_a_store_that_fails_at_the_end_does_not_cost_the_result(monkeypatch):
    commit = Recorder.commit

    def failing(self, record, wait=True):
        if record.status == "finished":
            raise ae.AvatarError("the store is held")
        commit(self, record, wait)

    monkeypatch.setattr(Recorder, "commit", failing)
    with pytest.raises(ae.AvatarError, match="held"):
        quick("starter", out="run")
    record = avatar_json("show", "run")
    assert (record["status"], record["test"]["gain"]["significant"]) == ("finished", True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["many-relations", "two-conditions"])
def test_generated_graphs(generated, name):
    assert quick(generated(name)).test.after["hit@1"] >= 0.93


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_nothing_is_lost_where_there_is_nothing_to_learn(generated, seed):
    run = quick(generated("nothing-to-learn"), seed=seed)
    assert run.test.after["hit@1"] >= run.test.before["hit@1"] > 0.4
    assert run.record.epochs <= 3


@pytest.mark.slow
def test_contrast_beats_the_same_number_of_blind_proposals(learned):
    budget = len(learned.record.comparisons)
    blind = quick("starter", comparator="blind", epochs=budget, patience=budget)
    assert len(blind.record.comparisons) == budget
    assert blind.record.val < learned.record.val


@pytest.mark.slow
def test_real_questions(data, model):
    assert ae.optimize(data / "tasks/pathquestion-2hop").test.after["hit@1"] >= 0.93


@pytest.mark.slow
def test_priors_are_reported_apart_and_can_be_turned_off(data):
    run = quick(data / "tasks/scifact", epochs=1)
    plain = quick(data / "tasks/scifact", epochs=1, priors=False)
    assert {demo.query for demo in run.policy[ANSWERED]} == {
        example.query for example in ae.load_task(data / "tasks/scifact").train
    }
    assert run.test.without_priors is not None
    assert (plain.policy[ANSWERED], plain.test.without_priors) == ((), None)
    assert all(x.recipe.tool != "prior" for x in plain.policy[PROGRAM])


@pytest.mark.slow
def test_a_task_with_its_own_model_and_ready_vectors(model, tmp_path):
    pairs = {"dog": "puppy", "violin": "fiddle", "car": "automobile", "doctor": "physician"}
    vectors = OnnxEmbedder(str(model)).embed(list(pairs)).tolist()
    nodes = [{"id": n, "vector": vector} for n, vector in enumerate(vectors)]
    queries = [{"query": query, "answer_ids": n} for n, query in enumerate(pairs.values())]
    write_jsonl(tmp_path / "task/nodes.jsonl", nodes)
    write_jsonl(tmp_path / "task/train.jsonl", queries[:1])
    write_jsonl(tmp_path / "task/val.jsonl", queries[1:])
    shutil.copytree(model, "task/minilm")
    Path("task/task.toml").write_text('embedding_model = "minilm"')
    run = ae.optimize("task")
    assert (run.record.baseline, run.record.val) == ("vector", 1)
    assert run.record.embedding_model == str(Path("task/minilm").resolve())
    assert ae.load_actor(run).ask("a nurse").ids[0] == "3"


@pytest.mark.slow
def test_own_metric_with_feedback(task):
    (task / "tools.py").write_text(
        "def metric(example, answer):\n"
        "    return answer[0] in example.answer_ids, f'got {answer[0]}'\n"
    )
    run = quick(task)
    assert run.test.after["metric"] == run.test.after["hit@1"] > 0.85
    sql = "SELECT bool_and(feedback = 'got ' || ids[1]) AS kept FROM trajectories"
    assert ae.open_store().query(sql) == [{"kept": True}]


@pytest.mark.slow
@pytest.mark.parametrize("body", ["1 / 0", "float('nan')", "7", "None"])
def test_a_broken_metric_is_named(task, body):
    (task / "tools.py").write_text(f"def metric(example, answer):\n    return {body}\n")
    assert "your metric" in avatar("optimize", task, "--embedding-model", "none", status=2).stderr
    assert ae.open_store().query("SELECT status FROM runs") == [{"status": "failed"}]


def test_settings_come_from_the_file_then_the_options():
    Path("c.toml").write_text('epochs = 0\nseed = 3\nembedding_model = "none"')
    record = avatar_json("optimize", "starter", "--config", "c.toml", "--seed", 4)
    assert (record["settings"]["seed"], record["epochs"]) == (4, 0)
    assert record["test"]["before"] == record["test"]["after"]
    Path("c.toml").write_text("epoch = 1")
    error = avatar("optimize", "starter", "--config", "c.toml", status=2).stderr
    assert "c.toml: unknown setting 'epoch'" in error


def test_a_time_limit_is_a_normal_end():
    run = quick("starter", max_time=1e-6)
    assert (run.record.status, run.record.epochs) == ("finished", 0)
    assert "time limit" in run.record.stopped_because


@pytest.mark.slow
def test_a_run_never_overwrites_another():
    first, second = quick("starter", epochs=0), quick("starter", epochs=0)
    assert (first.path, second.path) == (Path("runs/starter-1"), Path("runs/starter-2"))
    before = (first.path / "run.json").read_bytes()
    assert (
        "never overwritten" in avatar("optimize", "starter", "--out", first.path, status=2).stderr
    )
    assert (first.path / "run.json").read_bytes() == before


@pytest.mark.slow
def test_a_chosen_embedding_model_that_cannot_be_had_is_named(tmp_path):
    env = {"HF_HUB_CACHE": str(tmp_path / "no-models")}
    error = avatar("optimize", "starter", "--embedding-model", "no/such", env=env, status=2).stderr
    assert "no/such" in error


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_during_a_run_the_store_answers_and_ctrl_c_keeps_the_best_policy(task):
    # The metric stalls at the first training query after an accepted epoch.
    (task / "tools.py").write_text(
        "import json, pathlib, time\n"
        "def metric(example, answer):\n"
        "    if json.loads(pathlib.Path('run/policy.json').read_text())['parent']:\n"
        "        pathlib.Path('stalled').touch()\n"
        "        time.sleep(120)\n"
        "    return answer[0] in example.answer_ids\n"
    )
    command = [*AVATAR, "optimize", task, "--out", "run", "--embedding-model", "none"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c
    ) as process:
        try:
            while not Path("stalled").exists() and process.poll() is None:
                time.sleep(0.05)
            [live] = avatar_json("query", "SELECT status, policy_id FROM runs")
        finally:
            process.send_signal(signal.SIGINT)
        error = process.communicate()[1]
    assert (live["status"], process.returncode) == ("running", 130)
    assert "best policy so far is in run" in error
    assert ae.load_actor("run").policy.id == live["policy_id"]
    assert ae.load_actor("run").ask("Who is the writer of Low Tide?").answer == "Rafi Okoro"
    assert avatar_json("show", "run")["status"] == "interrupted"


@pytest.mark.parametrize(
    ("ranks", "rules", "accepted", "examples"),
    [
        ([1] * 230 + [2] * 170, 2, True, 400),
        ([2] * 400, 2, False, 128),
        ([1] * 200 + [2] * 200, 2, False, 400),
        ([1] * 200 + [2] * 200, 1, True, 400),
        ([1] * 180 + [2] * 20 + [1] * 21 + [2] * 179, 2, False, 400),
        ([1] * 199 + [2] * 201, 1, False, 400),
    ],
    ids=["better", "clear loser", "same", "same but smaller", "noise", "smaller but worse"],
)
def test_the_gate(learned, ranks, rules, accepted, examples):
    def outcomes(ranks):
        return [Trajectory("", (), "", ranks=(rank,), score=float(rank == 1)) for rank in ranks]

    incumbent = Policy(playbook=learned.policy.playbook[:2])
    candidate = Policy(playbook=learned.policy.playbook[-rules:])

    def run(policy, some):
        known = [1] * 200 + [2] * 200 if policy is incumbent else ranks
        return outcomes(known[int(e.id)] for e in some)

    values = lambda examples, done: np.array([t.score for t in done])  # noqa: E731
    val = [ae.Example(n, f"query {n}") for n in range(400)]
    gate = Gate(run, values, val, incumbent, margin=0.5)
    verdict = gate(candidate, simpler=rules < 2)
    assert (verdict.accepted, verdict.examples) == (accepted, examples)
    assert gate.incumbent is (candidate if accepted else incumbent)


def test_the_losses_gradient_is_its_derivative():
    rng = np.random.default_rng(0)
    gold = np.array([1, 0, 0, 0, 1, 1, 0, 0, 0, 1], bool)
    pairs = CandidatePairs(
        np.repeat([0, 1, 2], [3, 4, 3]), gold, rng.uniform(1, 5, 10), np.arange(10) > 2, "hit@1"
    )
    scores = rng.normal(size=10)
    numeric = [(pairs.loss(scores + h) - pairs.loss(scores - h)) / 2e-6 for h in 1e-6 * np.eye(10)]
    assert pairs.loss_and_gradient(scores)[1] == pytest.approx(numeric, abs=1e-6)
