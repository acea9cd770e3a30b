"""What a run learns besides weights: senses, the encoder, confidence, and the basics."""

import json
import random
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, avatar, avatar_json, downloaded, quick, write_jsonl

import avatar_engine as ae
from avatar_engine.models.embedding import OnnxEmbedder
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.components import ANSWERED, PROGRAM, QUERY_MAP

TOPICS = {
    "refund": ["I want my money back", "please reimburse me", "return the payment to me"],
    "password": ["I cannot log in", "my login is forgotten", "locked out of my account"],
    "delivery": ["where is my parcel", "the courier never came", "my package is late"],
    "invoice": ["send me the bill", "I need a receipt for tax", "a copy of the statement"],
}
OPENINGS = ["", "hi, ", "hello, ", "sorry but ", "urgent: ", "hey ", "good morning, ", "listen, "]
ENDINGS = ["", " today", " please", " again", " thanks"]


def helpdesk(names):
    """Each topic's node has the name that `names` gives it."""
    rows = [
        (opening + words + ending, topic)
        for topic, wordings in TOPICS.items()
        for words in wordings
        for opening in OPENINGS
        for ending in ENDINGS
    ]
    drawn = random.Random(0).sample(rows, 240)
    examples = [ae.Example(str(n), query, (topic,)) for n, (query, topic) in enumerate(drawn)]
    kb = ae.KnowledgeBase(ae.Node(topic, name=names(topic)) for topic in TOPICS)
    return ae.Task(kb=kb, train=examples[:160], val=examples[160:200], test=examples[200:])


def queue_name(topic):
    return f"queue {'ABCD'[list(TOPICS).index(topic)]}"


def right(actor, examples):
    replies = actor.ask_many(examples)
    return np.array(
        [bool({*t.ids[:1]} & {*e.answer_ids}) for e, t in zip(examples, replies, strict=True)]
    )


def test_each_rules_counts_are_what_running_without_it_gives(learned):
    train, program = ae.load_task("starter").train, learned.policy["program"]
    after = right(ae.load_actor(learned), train)
    assert [rule.id for rule in learned.policy.playbook] == [x.id for x in learned.policy[PROGRAM]]
    for place, rule in enumerate(learned.policy.playbook):
        rest = ae.load_actor(learned, program=program[:place] + program[place + 1 :])
        before, counts = right(rest, train), rule.evidence
        expected = [np.sum(each) for each in (~before, ~before & after, before & ~after)]
        assert [counts.misses, counts.fixes, counts.breaks] == expected, rule.text
        assert counts.fixes >= counts.breaks


def test_every_node_is_found_by_its_name_and_most_by_their_text(learned):
    actor = ae.load_actor(learned)
    nodes = [actor.kb.nodes[n] for n in range(len(actor.kb.nodes))]
    assert all(actor.ask(f"what is {node.name.lower()}?").ids[0] == node.id for node in nodes)
    assert np.mean([actor.ask(node.text).ids[0] == node.id for node in nodes if node.text]) >= 0.9


@pytest.mark.parametrize(
    ("query", "kind"),
    [("Mara Voss's books", "book"), ("Low Tide's author", "author"), ("Tobin Hale's town", "town")],
)
def test_a_small_task_answers_wordings_that_it_never_saw(learned, query, kind):
    actor = ae.load_actor(learned)
    [name] = ae.retrieval_tools(actor.kb, "none").link_entities(query)
    first = actor.ask(query).ids[0]
    assert actor.kb.nodes[actor.kb.nodes.position(first)].type == kind
    assert any({name, first} == {source, target} for source, _, target in actor.kb.edges())


def test_the_gate_refuses_a_gain_that_loses_the_basics():
    route = s.Signal(recipe=s.Walk(length=1), weight=12)
    asked = s.Signal(recipe=s.OfType(), weight=5)
    run = quick(
        "starter", epochs=1, comparators=[lambda epoch: epoch.policy.but(program=[route, asked])]
    )
    [verdict] = (comparison.verdict for comparison in run.record.comparisons)
    assert verdict.after > verdict.before
    assert (verdict.accepted, "by their names" in verdict.reason) == (False, True)


def test_a_task_whose_queries_are_names_of_other_things_is_not_held_to_names():
    nodes = [
        ae.Node(f"{kind}{n}", kind, f"{kind}{n}x") for kind in ("book", "author") for n in range(60)
    ]
    kb = ae.KnowledgeBase(
        nodes, [(f"book{n}", "by", f"author{(7 * n + 1) % 60}") for n in range(60)]
    )
    examples = [ae.Example(n, f"book{n}x", (f"author{(7 * n + 1) % 60}",)) for n in range(60)]
    assert quick(ae.Task(kb=kb, train=examples[:45], test=examples[45:])).test.after["hit@1"] == 1


def test_a_run_that_learns_nothing_still_reads_typos_and_limits():
    fruit = ["apple", "pear", "plum", "damson", "lime", "melon", "kiwi", "yuzu"]
    nodes = [
        ae.Node(f"{f}{p}", text=f"ripe {f}", fields={"price": p}) for f in fruit for p in (9, 3)
    ]
    train = [ae.Example(f, f"one {f}", (f"{f}3", f"{f}9")) for f in fruit]
    ask = ae.load_actor(quick(ae.Task(kb=ae.KnowledgeBase(nodes), train=train))).ask
    assert [ask(q).ids[0] for q in ("damsno over 5", "most expensive melon")] == [
        "damson9",
        "melon9",
    ]


@pytest.mark.slow
def test_it_learns_what_a_tasks_own_words_mean(tmp_path):
    folder = runpy.run_path(str(ROOT / "benchmarks/catalogue.py"))["write"](tmp_path / "shop")
    run = quick(folder, epochs=1)
    rules = {rule.text: rule.evidence for rule in run.policy.playbook}
    assert rules['Read "flagship" as the node with the highest price'].fixes > 10
    assert rules['Read a number beside "budget" as the most price'].fixes > 10
    assert run.test.after["hit@1"] > 0.95
    reply = avatar_json(
        "ask", run.path, "red tent", "--where", "price<100", "--where", "year>=2020"
    )
    nodes = ae.load_actor(run).kb.nodes
    found = [nodes[nodes.position(node)].fields for node in reply["ids"]]
    assert len(found) == 20
    assert all(float(each["price"][1:]) < 100 and int(each["year"]) >= 2020 for each in found)
    assert "such as type=book" in avatar("ask", run.path, "tent", "--where", "red", status=2).stderr


@pytest.mark.slow
def test_the_encoder_is_learned_out_of_fold(model):
    task = helpdesk(queue_name)
    run = ae.optimize(task, priors=False)
    assert run.test.before["hit@1"] < 0.5 < 0.95 < run.test.after["hit@1"]
    assert (len(run.policy[QUERY_MAP]), run.policy[ANSWERED]) == (4, ())
    assert task.train[0].query not in (run.path / "policy.json").read_text()

    rng = random.Random(0)  # where there is nothing to learn, training queries are no easier
    noise = [replace(e, answer_ids=(rng.choice(list(TOPICS)),)) for e in task.train]
    run = ae.optimize(replace(task, train=noise), priors=False, epochs=2)
    assert right(ae.load_actor(run), noise).mean() < 0.5


@pytest.mark.slow
def test_a_fine_tuned_encoder_passes_the_gate_and_goes_with_the_bundle(model):
    pytest.importorskip("onnx")
    base = str(downloaded("cross-encoder/ms-marco-MiniLM-L6-v2"))
    task = helpdesk(queue_name)
    run = ae.optimize(
        task, priors=False, learn_encoder=False, finetune=base, embedding_model="none"
    )
    assert run.policy["encoder"].startswith("tuned:")
    assert run.test.after["hit@1"] > 0.9
    bundle = ae.export(run, "bundle")
    run.path.rename("gone")
    assert right(ae.load_actor(bundle), task.test).mean() == run.test.after["hit@1"]
    with pytest.raises(ae.InputError, match="--finetune takes"):
        ae.optimize(task, finetune="no/such")


@pytest.mark.slow
def test_a_new_node_can_win_under_priors_and_only_it_is_embedded(model, tmp_path, monkeypatch):
    task = helpdesk(str)
    run = ae.optimize(task, learn_encoder=False)
    assert run.policy[ANSWERED]
    bundle, embedded, embed = ae.export(run, "bundle"), [], OnnxEmbedder.embed
    monkeypatch.setenv("AVATAR_CACHE", str(tmp_path / "another-machine"))
    monkeypatch.setattr(OnnxEmbedder, "embed", lambda self, x: embedded.extend(x) or embed(self, x))
    write_jsonl(Path("new.jsonl"), [{"id": "cancel", "name": "cancel subscription"}])
    updated = ae.update(bundle, "new.jsonl", out="updated")
    assert (updated.added, updated.changed, updated.removed, updated.unchanged) == (1, 0, 0, 4)
    assert set(embedded) <= {"cancel subscription", "query"}
    actor = ae.load_actor(updated)
    assert actor.policy == run.policy
    assert actor.ask("how do I end my membership").ids[0] == "cancel"
    assert right(actor, task.test).all()


def test_an_update_replaces_or_adds_and_keeps_the_edges_that_it_can(learned):
    nodes = ae.load_task("starter").kb.nodes
    rows = [vars_of(nodes[n]) for n in range(len(nodes)) if nodes.ids[n] != "dunmere"]
    rows[0]["text"] = "Rewritten."
    write_jsonl(Path("all.jsonl"), rows)
    counts = avatar_json("update", learned.path, "--nodes", "all.jsonl", "--out", "whole")
    assert counts == {"folder": "whole", "added": 0, "changed": 1, "removed": 1, "unchanged": 38}
    assert "dunmere" not in ae.load_actor("whole").kb.nodes
    assert avatar_json("ask", "whole", "Who wrote Low Tide?")["answer"] == "Rafi Okoro"
    assert avatar_json("show", "whole")["test"] is None

    Path("book.csv").write_text("id,type,name\nnew-book,book,Winter Orchard\n")
    Path("by.csv").write_text("source,relation,target\nnew-book,written_by,mara-voss\n")
    avatar("update", "whole", "--nodes", "book.csv", "--edges", "by.csv", "--out", "more")
    ask = ae.load_actor("more").ask
    assert [ask(f"Who wrote {b}?").answer for b in ("Winter Orchard", "Low Tide")] == [
        "Mara Voss",
        "Rafi Okoro",
    ]

    Path("by.csv").write_text("source,relation,target\nnew-book,written_by,nobody\n")
    for options, message in [
        (["--nodes", "book.csv", "--edges", "by.csv", "--out", "bad"], "nobody"),
        (["--nodes", "absent.csv", "--out", "bad"], "no file absent.csv"),
        (["--nodes", "book.csv", "--out", "more"], "never overwritten"),
    ]:
        assert message in avatar("update", "whole", *options, status=2).stderr
    assert not Path("bad").exists()


def vars_of(node):
    return {"id": node.id, "type": node.type, "name": node.name, "text": node.text, **node.fields}


@pytest.mark.slow
def test_confidence_is_about_the_chance_of_being_right(generated):
    task = ae.load_task(generated("nothing-to-learn"))
    actor = ae.load_actor(quick(task))
    confidence = np.mean([reply.confidence for reply in actor.ask_many(task.test)])
    assert confidence == pytest.approx(right(actor, task.test).mean(), abs=0.08)


@pytest.mark.slow
def test_queries_with_no_answer_teach_it_when_to_give_none(tmp_path):
    rng = random.Random(0)
    pairs = [(colour, thing) for colour in range(20) for thing in range(20)]
    stocked = set(rng.sample(pairs, 250))
    nodes = [{"id": f"{c}-{t}", "text": f"hue{c} thing{t}"} for c, t in sorted(stocked)]
    rows = [
        {"query": f"any hue{c} thing{t}?", "answer_ids": [f"{c}-{t}"] * ((c, t) in stocked)}
        for c, t in rng.sample(pairs, 300)
    ]
    for name, some in {"nodes": nodes, "train": rows[:200], "test": rows[200:]}.items():
        write_jsonl(tmp_path / f"shop/{name}.jsonl", some)
    run = quick("shop")
    assert run.test.before["hit@1"] < 0.75 < 0.95 < run.test.after["hit@1"]
    lines = avatar("ask", run.path, "--input", "shop/test.jsonl").stdout.splitlines()
    for row, reply in zip(rows[200:], map(json.loads, lines), strict=True):
        assert (reply["ids"][:1], len(reply["scores"])) == (row["answer_ids"], len(reply["ids"]))
        assert (reply["confidence"] > 0.5) == bool(row["answer_ids"])

    (tmp_path / "shop/test.jsonl").unlink()
    (tmp_path / "shop/test.csv").write_text(f"query,answer_ids\na,{nodes[0]['id']}\nb,[]\nc,\n")
    assert "line 4" in avatar("optimize", "shop", status=2).stderr
