"""Comparators with models, the counted evidence for agents, the guards and the demos."""

import itertools
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import (
    avatar,
    avatar_json,
    downloaded,
    found,
    learner,
    model_options,
    numbered,
    numbered_folder,
    quick,
    sql,
    with_model,
)
from scripted import advice, call, error

import avatar_engine as ae
from avatar_engine.agents.components import DEMOS, TOOL_NOTES
from avatar_engine.core import tokens
from avatar_engine.optimizer.guards import LeakGuard
from avatar_engine.tools import sandbox

COACH = {"comparator_model": "openai:coach", "demos": 0}


def archive(item: int, units: str = "old") -> str:
    """Old records."""
    return "old"


def ledger(item: int) -> str:
    """Current records."""
    return "new"


def two_kinds():
    def split(start):
        return [
            ae.Example(n, f"{'refund' if n % 2 else 'delivery'} of item {n}", answer=f"w{n}x")
            for n in range(start, start + 60)
        ]

    return ae.Task(train=split(1000), val=split(2000), tools=[archive, ledger])


OLD, NEW = call("archive", item=1), call("ledger", item=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "good", "bad", "careless"),
    [
        ("Call `ledger`.", [NEW], [OLD], lambda n: n % 3),
        ("Call `ledger`.", [NEW], [OLD], lambda n: True),
        ("Call `archive` before `ledger`.", [OLD, NEW], [NEW, OLD], lambda n: n % 3),
        ("`units` of `archive`", [call("archive", item=1, units="si")], [OLD], lambda n: n % 3),
        ("Do not repeat a call of `archive`", [OLD], [OLD, OLD], lambda n: n % 3),
        ("Calls of `ledger` have failed", [NEW], [call("ledger", item="x")], lambda n: True),
    ],
    ids=["tool", "untried tool", "order", "argument", "repeat", "error"],
)
def test_counting_finds_what_separates_success_from_failure(serve, rule, good, bad, careless):
    def script(asked):
        plan = bad if careless(asked.number) and rule not in asked.system else good
        return [*plan, f"w{asked.number}x" if plan is good else "no"][len(asked.results)]

    run = with_model(two_kinds(), serve(script), demos=0)
    [learned] = run.policy.playbook
    assert (rule in learned.text, run.record.val) == (True, 1)
    assert (learned.evidence.broken_score, learned.evidence.broken >= 40) == (0, True)


@pytest.mark.slow
def test_counting_finds_on_which_queries(serve):
    def script(asked):
        kind = asked.query.split()[0]
        told = re.search(rf'says "{kind}", call `(\w+)`', asked.system)
        tool = told[1] if told else "ledger" if asked.number % 4 < 2 else "archive"
        right = (tool == "ledger") == (kind == "refund")
        return [call(tool, item=1), f"w{asked.number}x" if right else "no"][len(asked.results)]

    run = with_model(two_kinds(), serve(script), demos=0)
    assert {rule.text for rule in run.policy.playbook} == {
        'When the query says "refund", call `ledger`.',
        'When the query says "delivery", call `archive`.',
    }
    assert run.record.val == 1


@pytest.mark.slow
def test_a_tool_is_not_blamed_for_the_hard_queries_that_it_serves(serve):
    def script(asked):
        if "delivery" in asked.query:
            return [OLD, f"w{asked.number}x"][len(asked.results)]
        return [NEW, "no"][len(asked.results)]

    run = with_model(two_kinds(), serve(script), demos=0)
    proposed = {rule.text for comparison in run.record.comparisons for rule in comparison.added}
    assert proposed == {'When the query says "refund", call `archive`.'}


@pytest.mark.slow
def test_the_gate_takes_the_same_score_for_fewer_calls(serve):
    def script(asked):
        if asked["model"] == "coach":
            return advice("Look once.")
        return OLD if len(asked.results) < (1 if "once" in asked.system else 3) else learner(asked)

    run = with_model(numbered(tools=[archive]), serve(script), epochs=1, **COACH)
    assert run.record.comparisons[0].verdict.reason == "no worse, with fewer calls"


@pytest.mark.slow
def test_the_comparator_sees_contrast_evidence_and_memory_but_nothing_held_out(serve):
    rounds = iter([advice("This hurts."), advice("This helps.", "Filler."), "```json\n{}\n```"])

    def script(asked):
        if asked["model"] != "coach":
            return learner(asked) if asked.results else OLD
        if filler := re.search(r"\[(\w+)\] Filler", asked.text):
            return f"Well:\n```json\n{advice(remove=[filler[1]])}\n```"
        return next(rounds)

    server = serve(script)
    run = with_model(numbered(10, 50, 10, tools=[archive]), server, epochs=3, **COACH)
    assert [rule.text for rule in run.policy.playbook] == ["This helps."]
    first, second, _ = (asked.text for asked in server.to("coach"))
    assert all(
        part in first for part in ("# Successes", "Expected: w1009x", "`archive` was called for 10")
    )
    assert re.search(r"refused .*\n  \+ This hurts", second)
    assert not re.search(r"(item |w)10[1-6]\d", "".join(asked.text for asked in server.to("coach")))


@pytest.mark.slow
@pytest.mark.parametrize(
    "reply", ["Sorry.", '{"add": [{"a": 1}]}', '{"add": ["\\ud800"]}', '{"add": ["cut']
)
def test_an_unreadable_reply_is_asked_for_again_and_then_recorded(serve, reply):
    server = serve(lambda asked: reply if asked["model"] == "coach" else learner(asked))
    run = with_model(numbered(), server, epochs=1, **COACH)
    assert len(server.to("coach")) == 2
    assert "No edit" in run.record.comparisons[0].notes[0]


INVOICES = ae.Task(
    train=[
        ae.Example(n, f"Who owns invoice {88231 + n}?", answer=["Northwind", "Contoso"][n % 2])
        for n in range(12)
    ]
    + [
        ae.Example(
            "a",
            "Which river runs through the old town of the capital that has nine gates?",
            answer="Silver Run",
        ),
        ae.Example("b", "How many crates left the depot?", answer="2"),
        ae.Example("c", "What is the total?", answer="48,213"),
    ],
    val=[ae.Example("v", "Who owns invoice 1?", answer="Contoso")],
)


@pytest.mark.parametrize(
    ("rule", "copies"),
    [
        ("invoice 88231 belongs to Northwind", True),
        ("For #88231, say NORTHWIND.", True),
        ("If in doubt, answer silver run.", True),
        ("The total is usually 48,213.", True),
        ("There were 2 crates.", True),
        (
            "For 'which river runs through the old town of the capital that has', search twice.",
            True,
        ),
        ("Look the invoice up before you name its owner.", False),
        ("Call at most 2 tools, and multiply shares by 100.", False),
    ],
)
def test_the_guard_finds_a_copied_answer(rule, copies):
    assert bool(LeakGuard(INVOICES)(rule)) == copies


def test_labels_may_be_named_but_not_for_one_example():
    guard = LeakGuard(replace(INVOICES, train=INVOICES.train[:12]))
    assert guard("Odd invoices tend to be Northwind's, even ones Contoso's.") is None
    assert guard("invoice 88231 belongs to Northwind")


@pytest.mark.slow
def test_a_copied_answer_reaches_no_prompt(serve):
    leaky = advice("Item 1007 is w1007x.", "Care helps.", tools={"archive": "Gives w1008x."})
    server = serve(lambda asked: leaky if asked["model"] == "coach" else learner(asked))
    run = with_model(numbered(10, 40, tools=[archive]), server, epochs=1, **COACH)
    assert ([rule.text for rule in run.policy.playbook], run.policy[TOOL_NOTES]) == (
        ["Care helps."],
        (),
    )
    assert not re.search("w100[78]x", json.dumps(server.to("actor")))
    assert "training example 1007" in avatar("show", run.path).stdout


def likes_demos(asked):
    return f"w{asked.number}x" if asked.demos else learner(asked)


@pytest.mark.slow
def test_demos_come_from_training_alone_by_similarity(serve):
    server = serve(likes_demos)
    run = with_model(numbered(test=10), server)
    shown = {int(n) for a in server.requests for n in re.findall(r"item (\d+)", str(a.demos))}
    assert set() < shown <= set(range(1000, 1010))
    assert not any(str(asked.number) in str(asked.demos) for asked in server.requests)
    drawn = sql("SELECT split, score FROM trajectories JOIN runs ON trajectory_id IN drawn_on")
    assert drawn == [("train", 1)] * 5
    ae.load_actor(run).ask("Is it like 1003?")
    assert server.requests[-1].demos[-1]["content"] == "Answer: w1003x"
    assert re.search(
        r"Validation exact_match.*Test exact_match", avatar("show", run.path).stdout, re.S
    )


@pytest.mark.slow
def test_rows_of_earlier_runs_are_used_if_they_are_training_rows_here(serve):
    earlier = numbered(train=30, tools=[archive])
    wise = serve(lambda asked: f"w{asked.number}x" if asked.results else OLD)
    first = with_model(earlier, wise)
    with_model(replace(earlier, train=numbered(60).train[40:]), wise)

    task = numbered(train=5, test=10, tools=[archive])  # 1005 to 1024 are held out now
    task = replace(task, test=[replace(e, query=e.query.upper().strip("?")) for e in task.test])
    run = with_model(task, serve(lambda asked: likes_demos(asked) if asked.demos else "no"))
    pool = sorted(int(demo.answer[1:5]) for demo in run.policy[DEMOS])
    assert pool == [*range(1000, 1005)]
    assert run.policy[DEMOS][0].steps[0].tool == "archive"
    assert sql(
        f"SELECT DISTINCT run_id FROM trajectories WHERE trajectory_id IN {run.record.drawn_on}"
    ) == [(first.record.id,)]


@pytest.mark.slow
def test_no_demo_is_the_query_itself_or_a_respelled_held_out_one(serve):
    task = numbered(test=1)
    long = [replace(e, query=e.query + " and furthermore" * 130) for e in task.train]
    twin = ae.Example("twin", "what is item 1020", answer="secret")
    server = serve(likes_demos)
    assert with_model(replace(task, train=[*long, twin]), server, max_prompt_tokens=5000).policy[
        DEMOS
    ]
    assert not any(f"w{a.number}x" in a.text or "secret" in a.text for a in server.requests)


@pytest.mark.slow
def test_one_refusal_does_not_sink_a_proposal(serve):
    def script(asked):
        if asked["model"] == "coach":
            return advice("It helps.")
        return error(400) if "helps" in asked.system and asked.number == 1011 else learner(asked)

    assert with_model(numbered(10, 60), serve(script), epochs=1, **COACH).policy.playbook


@pytest.mark.slow
def test_no_prompt_passes_the_limit_and_no_rule_is_cut(serve):
    rules = (
        f"Advice {chr(97 + n % 26) * (1 + n // 26)} helps. " + "Mind the details. " * 48
        for n in itertools.count()
    )
    written = []

    def script(asked):
        if asked["model"] == "coach":
            written.append(next(rules).strip())
            return advice(written[-1])
        return f"w{asked.number}x" if asked.number % 40 < asked.system.count("helps") else "no"

    server = serve(script)
    run = with_model(
        numbered(10, 40), server, epochs=30, patience=30, max_prompt_tokens=1000, **COACH
    )
    assert len(written) == 30
    assert [rule.text for rule in run.policy.playbook] == written[:4]
    assert 800 < max(tokens.estimate(asked.system) for asked in server.to("actor")) <= 1000
    assert "over the limit of 1,000" in server.to("coach")[-1].text
    assert re.search(r"a prompt of 8\d\d tokens", avatar("show", run.path).stdout)


def test_the_input_and_each_step_appear_once(serve):
    def page(number: int) -> str:
        """Read."""
        return f"page-{number}-starts " + "text " * 700

    def script(asked):
        if asked["model"] == "coach":
            return advice()
        return call("page", number=len(asked.results)) if len(asked.results) < 10 else "no"

    long = ae.Example("1", "word " * 1000 + "MIDDLE " + "word " * 1000, answer="x")
    server, task = serve(script), ae.Task(train=[long], val=numbered(1, 1).val, tools=[page])
    with_model(task, server, epochs=1, max_steps=10, **COACH)
    [prompt] = (asked.text for asked in server.to("coach"))
    assert [prompt.count(f"page-{n}-starts") for n in range(10)] == [1] * 10
    assert (prompt.count("MIDDLE"), prompt.count("characters cut")) == (1, 10)


def test_the_comparators_prompt_shrinks_to_its_window(serve):
    def script(asked):
        if asked["model"] != "coach":
            return learner(asked)
        return (
            error(400, "exceed_context_size_error")
            if asked.text.count("<case") > 6
            else advice("It helps.")
        )

    assert found(with_model(numbered(), serve(script), epochs=1, **COACH)) == pytest.approx(0.6)


@pytest.mark.slow
def test_a_manual_comparator_waits_for_each_reply(serve):
    server = serve(learner)
    options = model_options(server, "--comparator-model", "manual", "--epochs", 2, "--out", "run")
    assert "reply-1.json" in avatar("optimize", numbered_folder(), *options).stdout
    assert avatar_json("resume", "run")["status"] == "waiting"
    assert "Expected: w1009x" in Path("run/manual/prompt-1.md").read_text()
    for reply, said in (
        ('{"add":\n["Oops"', "line 2"),
        ('{"diagnosis": "x", "rules": []}', "'rules'"),
    ):
        Path("run/manual/reply-1.json").write_text(reply)
        assert re.search(f"reply-1.json.*{said}", avatar("resume", "run", status=2).stderr)
    Path("run/manual/reply-1.json").write_text(advice("One helps."))
    assert "prompt-2.md" in avatar("resume", "run").stdout
    Path("run/manual/reply-2.txt").write_text(advice("Two helps."))
    record = avatar_json("resume", "run")
    assert (record["status"], record["selection"]["after"], len(server.requests)) == (
        "finished",
        0.7,
        58,
    )


def backwards():
    """Each query spells its answer's text backwards, which no built-in signal can see."""
    words = ["".join(letters) + "o" for letters in itertools.permutations("bcdf", 3)][:18]
    kb = ae.KnowledgeBase([ae.Node(f"n{n}", text=word) for n, word in enumerate(words)])
    examples = [ae.Example(n, f"find {word[::-1]}", f"n{n}") for n, word in enumerate(words)]
    return ae.Task(kb=kb, train=examples[:10], val=examples[10:14], test=examples[14:])


MIRROR = '''def score(query, candidates):
    """the text, read backwards"""
    return {node: float(get_text_info(node)[::-1] in query) for node in candidates}'''


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "told"),
    [
        ("while True: pass", "TimeoutError"),
        ("return [0] * 10**10", "MemoryError"),
        ("return open('notes.txt').read()", "PermissionError"),
        ("import socket", "ModuleNotFoundError"),
        ("debug_print('got', 6 * 7); return 1 / 0", "got 42"),
        ("return {'nobody': 1}", "not a node's id"),
        ("return {c: float('nan') for c in candidates}", "no finite number"),
        ("return {c: 1 for c in candidates}", "one score"),
        ("return {'n3': 1}", "must be general"),
        ("return [get_scores_by_llm([c], query)[0] for c in candidates]", "at most 4 model calls"),
        ("return (", "SyntaxError"),
    ],
)
def test_the_actor_writes_a_signal_from_advice_and_is_told_its_errors(
    serve, monkeypatch, body, told
):
    def script(asked):
        if asked["model"] == "coach":
            return advice("Try reading it backwards.")
        mended = "reading it backwards" in asked.text and told in asked["messages"][-1]["content"]
        first = f"def score(query, candidates):\n    {body}"
        return (
            f"Here:\n```python\n{MIRROR if mended and len(asked['messages']) > 1 else first}\n```"
        )

    monkeypatch.setattr(sandbox, "SECONDS", 0.5)
    run = with_model(backwards(), serve(script), **COACH)
    assert (run.test.before["hit@1"], run.test.after["hit@1"]) == (0, 1)
    assert "the text, read backwards" in ae.load_actor(run).ask("find odcb").steps[0].thought


@pytest.mark.slow
def test_code_for_a_rare_kind_of_query_is_valid(serve):
    rare = MIRROR.replace("    return", "    if 'seldom' not in query: return {}\n    return")
    task = backwards()
    common = [ae.Example(f"c{n}", f"plain {n}", "n5") for n in range(60)]
    seldom = [replace(e, query=f"seldom {e.query}") for e in task.train[1:3]]
    server = serve(lambda asked: advice(signals=[{"code": rare}]))
    run = quick(replace(task, train=common + seldom), base_url=server.url, epochs=1, **COACH)
    assert "failed" not in run.record.comparisons[0].notes[0]


def test_a_signal_that_fails_on_one_query_is_left_out_there(serve, caplog):
    fragile = MIRROR.replace("    return", "    assert 'boom' not in query\n    return")
    run = quick(
        backwards(), base_url=serve(lambda a: advice(signals=[{"code": fragile}])).url, **COACH
    )
    done = list(ae.load_actor(run).ask_many(["boom bcdo", "find odcb"]))
    assert [one.ids[0] for one in done] == ["n0", "n0"]
    assert "AssertionError" in caplog.text


@pytest.mark.slow
def test_model_backed_tools_see_shortlists_and_an_outage_is_not_a_zero(serve, no_waits):
    asking = "def score(query, candidates):\n    return get_scores_by_llm(candidates, query)"

    def script(asked):
        if "def score" in asked.text:
            return asking
        items, query = (
            re.findall(r"\[(\d+)\] (\w+)", asked.text),
            re.search("find (.*)", asked.text)[1],
        )
        return json.dumps({number: float(text == query[::-1]) for number, text in items})

    server, task = (
        serve(lambda asked: asking if "def score" in asked.text else error(503)),
        backwards(),
    )
    with pytest.raises(ae.AvatarError, match="503"):
        with_model(task, server, out="run", shortlist=16, priors=False)
    server.script, failed = script, len(server.requests)
    run = ae.resume("run", task=task)
    assert run.record.val == run.test.after["hit@1"] == 1
    scoring = [asked.text for asked in server.requests[failed:] if "def score" not in asked.text]
    assert [len(re.findall(r"\[\d+\] ", text)) for text in scoring] == [16] * 18  # once a query
    assert run.record.total.calls == len(server.requests)
    assert sql("SELECT max(model_calls) FROM trajectories") == [(1,)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments", "reply", "result"),
    [
        (
            "parse_query",
            {"query": "q", "attributes": ["a", "b"]},
            '{"1": "x"}',
            '{"a": "x", "b": "NA"}',
        ),
        (
            "check_req_by_llm",
            {"nodes": ["n0", "n1"], "requirement": "r"},
            '{"2": true}',
            "[false, true]",
        ),
        (
            "get_scores_by_llm",
            {"nodes": ["n0", "n1"], "query": "q"},
            '{"1": 7, "2": "?"}',
            "[1.0, 0.0]",
        ),
        ("classify_by_llm", {"text": "t", "classes": ["Cat"]}, '{"1": "cat"}', "Cat"),
        ("extract_relevant_info_by_llm", {"texts": ["t"], "term": "x"}, "junk", '["NA"]'),
        ("summarize_texts_by_llm", {"texts": ["t"]}, '{"1": "short"}', '["short"]'),
        (
            "summarize_texts_by_llm",
            {"texts": ["t"] * 51},
            "",
            "Error: give a list of at most 50 items.",
        ),
    ],
)
def test_each_model_backed_tool(serve, name, arguments, reply, result):
    server = serve(
        lambda a: reply if "tools" not in a else "n0" if a.results else call(name, **arguments)
    )
    with_model(replace(backwards(), tools=[name]), server, epochs=0)
    assert sql("SELECT DISTINCT observation FROM steps") == [(result,)]


@pytest.mark.slow
def test_a_comparator_edits_a_program_and_hears_what_became_of_each_edit(serve):
    signals = [
        {"recipe": {"tool": "path", "hops": ["writen_by"]}},
        {"recipe": {"tool": "match", "method": "bm25", "field": "colour"}},
        {"recipe": {"tool": "rerank", "model": "some/model"}},
        {"recipe": {"tool": "type", "type": "town"}, "when": {"test": "says", "value": "zzz"}},
        {"recipe": "?"},
    ]
    server = serve(lambda asked: advice(signals=signals))
    run = quick("starter", base_url=server.url, epochs=1, **COACH)
    model, counted = run.record.comparisons[:2]
    assert (model.origin, model.verdict.examples, counted.verdict.accepted) == ("model", 0, True)
    wanted = (
        "Did you mean 'written_by",
        "no field 'colour'",
        "only the counting",
        "needs a",
        "Dropped",
    )
    assert all(part in note for part, note in zip(wanted, model.notes, strict=True))
    held_out = ae.load_task("starter")
    assert not any(e.query in server.requests[0].text for e in (*held_out.val, *held_out.test))


@pytest.mark.slow
def test_a_real_cross_encoder_reranks_a_shortlist_within_the_budget():
    pairs = {
        "puppy": "dog",
        "fiddle": "violin",
        "automobile": "car",
        "physician": "doctor",
        "sofa": "couch",
    }
    pairs |= {
        "infant": "baby",
        "ocean": "sea",
        "film": "movie",
        "kitten": "cat",
        "attorney": "lawyer",
    }
    kb = ae.KnowledgeBase(
        [ae.Node(n, text=f"All about the {word}.") for n, word in enumerate(pairs.values())]
    )
    examples = [ae.Example(n, f"what is a {word}", n) for n, word in enumerate(pairs)]
    task = ae.Task(kb=kb, train=examples[:6], val=examples[6:])
    settings = {"reranker": str(downloaded("cross-encoder/ms-marco-MiniLM-L6-v2")), "priors": False}
    assert "call limit" in quick(task, out="run", max_calls=3, **settings).record.stopped_because
    run = ae.resume("run", task=task, max_calls=10)
    assert (run.record.val >= 0.75, run.record.spent["reranker"]["calls"]) == (True, 10)
    assert ae.load_actor(run).ask("what is a fiddle").ids[0] == "1"
