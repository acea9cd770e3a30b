"""The supervisor on the engine's agent, on smolagents and with a model. All models are scripted."""

import json
from pathlib import Path

import pytest
from conftest import avatar, avatar_json, model_options, numbered, numbered_folder, sql, with_model
from scripted import advice, call, error
from supervised import ARTICLE, FACT, FILLER, acts

import avatar_engine as ae
from avatar_engine.supervisor.triggers import SUPERVISOR

TOOLS = f'''
def read(item: int) -> str:
    """The page about an item."""
    filler = {FILLER!r}
    return "\\n".join([*filler[:45], f"Item {{item}} has the code w{{item}}x.", *filler[45:]])
'''


def read(item: int) -> str:
    """The page about an item."""
    return "\n".join([*FILLER[:45], f"Item {item} has the code w{item}x.", *FILLER[45:]])


def broken(item: int) -> str:
    """Fails."""
    raise ValueError("no such shelf")


def reader(asked):
    if not asked.get("tools"):
        return f"Answer: w{asked.number}x" if asked.number % 2 else "Answer: no idea"
    if not asked.results:
        return call("read", item=asked.number)
    code = f"w{asked.number}x"
    return f"Answer: {code if code in asked.results[-1] else 'no idea'}"


def verdict(action, **parameters):
    return json.dumps({"analysis": "scripted", "action": action, "parameters": parameters})


def watch(server, **settings):
    own = {"model": "openai:boss", "base_url": server.url, "store": False}
    return ae.Supervisor(**own | settings).watch("Who built the lighthouse at Orm?")


@pytest.mark.slow
def test_from_the_command_line_to_the_store_and_bench(serve):
    server, task = serve(reader), numbered_folder(test=4)
    (task / "tools.py").write_text(TOOLS)
    done = avatar("optimize", task, *model_options(server, "--supervise", "--out", "run"))
    assert "keeps up to 1,500 characters" in done.stderr and "fewer tokens" in done.stderr
    learned = ae.load_actor("run").policy[SUPERVISOR]
    assert learned.keep < 1500 and f"keep {learned.keep}" in done.stdout
    assert sql("SELECT DISTINCT original = observation, len(original) > 6000 FROM steps") == [
        (False, True)
    ]
    assert sql("SELECT DISTINCT trigger, action, tokens, saving > 0 FROM interventions") == [
        ("long", "correct_observation", 0, True)
    ]
    assert "supervisor: long → correct_observation, -" in avatar("show", 1).stdout
    assert "Supervisor" in avatar("ask", "run", "What is item 7?", "--explain").stdout
    assert "Supervisor" not in avatar("ask", "run", "Item 7?", "--explain", "--no-supervise").stdout
    assert f"keep={learned.keep} " in repr(ae.Supervisor("run"))

    names = "react,react+supervisor,no-tools"
    plain, first, alone, run = avatar_json("bench", task, "run", "--baselines", names)["systems"]
    assert run["tokens"] < first["tokens"] < plain["tokens"]
    assert (run["overuse"], alone["overuse"]) == (0.5, 0)
    assert run["tokens_per_correct"] == run["tokens"]
    assert alone["tokens_per_correct"] == 2 * alone["tokens"]
    assert "overuse" in avatar("bench", task, "run", "--baselines", names).stdout


@pytest.mark.slow
def test_options_override_a_runs_supervisor_and_asking_again_is_not_redundant(serve):
    def twice(asked):
        return reader(asked) if len(asked.results) != 1 else call("read", item=asked.number)

    task = numbered(tools=[read])
    run = with_model(task, serve(twice), supervise=True, epochs=0)
    assert sql("SELECT DISTINCT pattern FROM steps") == [(None,)]
    assert ae.load_actor(run, tools=[read], supervisor={"keep": 0}).policy[SUPERVISOR].keep == 0
    plain, off = ae.bench(task, run, baselines=["react"], supervise=False).systems
    assert plain.tokens == off.tokens > ae.bench(task, run, baselines=["react"]).systems[1].tokens


def test_a_sub_agent_is_kept_when_its_caller_answers_at_once():
    watched = ae.Supervisor(store=False).watch("Orm?")
    watched.under("clerk", "Read about Orm.")("read", "Orm", ARTICLE, tokens=30)
    done = watched.finish("Ilse", tokens=5)
    assert (done.steps[0].tool, len(done.interventions), done.usage.tokens) == ("clerk", 1, 35)


@pytest.mark.slow
def test_it_learns_to_keep_more_when_it_cuts_answers(serve):
    def read(item: int) -> str:
        """The page about an item."""
        return "\n".join(
            [*FILLER[:5], f"w{item}x comes late, in a line as long as the others are."]
        )

    run = with_model(
        numbered(tools=[read]), serve(reader), supervise=True, supervisor={"keep": 230}
    )
    first = run.record.comparisons[0]
    assert (first.origin, first.verdict.before, first.verdict.after) == ("supervisor", 0, 1)
    assert run.policy[SUPERVISOR].keep == 460 and "what it cut" in first.diagnosis


@pytest.mark.slow
def test_its_findings_reach_the_comparator(serve):
    def script(asked):
        if asked["model"] == "coach":
            return advice()
        return call("broken", item=1) if len(asked.results) < 4 else "Answer: no"

    server = serve(script)
    options = {"comparator_model": "openai:coach", "supervisor": {"hints": 1}, "epochs": 1}
    with_model(numbered(tools=[broken]), server, supervise=True, **options)
    told = server.to("coach")[0].text
    assert "`loop` fired for 10, 10 of them misses" in told
    assert "Supervisor, on loop: provide_guidance" in told


def test_a_supervisor_needs_an_agent_with_tools():
    with pytest.raises(ae.InputError, match="--actor agent"):
        ae.optimize("starter", supervise=True, embedding_model="none")
    assert not Path("runs").exists()


def test_each_action_of_a_model(serve):
    replies = [
        verdict("provide_guidance", guidance="Use the id."),
        verdict("correct_observation", new_observation="No such shelf."),
        verdict("run_verification", task="Is there a shelf 9?"),
        FACT,
        verdict("approve"),
    ]
    server = serve(lambda asked: replies.pop(0))
    watched = watch(server, interval=4, verifier=lambda question: (f"{question} No.", 700))
    shown = [watched("get", {"shelf": n}, "Error: 404", error=True) for n in range(3)]
    assert shown == [
        "Error: 404\n\n[Supervisor's guidance] Use the id.",
        "[Corrected by the supervisor]\nNo such shelf.",
        "Error: 404\n\n[Verification] Is there a shelf 9? No.",
    ]
    assert watched("read", {}, ARTICLE).startswith(f"{FACT}\n[Supervisor: shortened")
    assert acts(watched)[-1] == [("long", "correct_observation"), ("interval", "approve")]
    compression, review = server.requests[-2:]
    assert "lighthouse at Orm?" in review.text and '3. get {"shelf": 2}' in review.text
    assert "lighthouse at Orm?" not in compression.text and ARTICLE in compression.text
    done = watched.finish()
    assert done.usage.tokens == sum(server.billed) + 700
    long = done.interventions[-2]
    assert long.saving == long.removed - server.billed[-2] < long.removed


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (verdict("approve"), "not allowed"),
        (verdict("run_verification", task="?"), "not allowed"),
        (verdict("provide_guidance", guidance=7), "without its guidance"),
        (json.dumps({"action": ["approve"]}), "not allowed"),
        ("I would rather not.", "not understood"),
        (error(500), "500"),
        (error(401), "401"),
    ],
)
def test_a_failed_intervention_changes_nothing(serve, no_waits, reply, why):
    watched = watch(serve(lambda asked: reply))
    assert watched("get", {}, "Error: 404", error=True) == "Error: 404"
    [failed] = watched.finish().interventions
    assert failed.action is None and why in failed.note and failed.saving <= 0


@pytest.mark.parametrize("reply", ["", ARTICLE * 2, {"content": "Para", "finish": "length"}])
def test_a_failed_compression_changes_nothing(serve, reply):
    assert watch(serve(lambda asked: reply))("read", {}, ARTICLE) == ARTICLE


def test_a_result_that_gets_a_hint_is_still_shortened():
    watched = ae.Supervisor(store=False, window=4).watch("Who built the lighthouse at Orm?")
    *_, last = [watched("read", {}, ARTICLE) for _ in range(4)]
    assert last.startswith("[Supervisor: the same result as call 2.]") and "Do not repeat" in last
    assert acts(watched)[-1] == [("long", "correct_observation"), ("loop", "provide_guidance")]
    assert watched.finish("Ilse").steps[-1].given == ARTICLE


def test_a_loop_cannot_be_rewritten_and_a_spent_budget_leaves_the_rules(serve, caplog):
    server = serve(lambda asked: verdict("correct_observation", new_observation="Found it."))
    watched = watch(server, max_calls=1)
    assert [watched("get", {}, "Nothing.") for _ in range(4)] == ["Nothing."] * 4
    assert acts(watched)[2:] == [[("loop", None)], []]
    assert FACT in watched("read", {}, ARTICLE) and len(server.requests) == 1
    assert "without its model" in caplog.text


def test_the_engines_verifier_uses_the_tools_and_is_paid_for(serve, monkeypatch):
    monkeypatch.setattr(read, "read_only", True, raising=False)

    def script(asked):
        if asked["model"] == "actor":
            return (
                f"Answer: {asked.results[0].split()[-1]}"
                if asked.results
                else call("broken", item=1)
            )
        if "You supervise" in asked.text:
            return verdict("run_verification", task="What is item 1010?")
        return "It is w1010x" if asked.results else call("read", item=1010)

    server = serve(script)
    task = numbered(10, 1, tools=[broken, read])
    run = with_model(task, server, supervisor_model="openai:boss", epochs=0)
    assert run.record.val == 1 and run.record.spent["supervisor"]["calls"] == 3
    assert sql("SELECT tokens FROM trajectories") == [(sum(server.billed),)]
    assert sql("SELECT model_calls, tokens FROM interventions") == [
        (3, run.record.spent["supervisor"]["tokens"])
    ]


def manager(asked):
    if asked["model"] == "actor":
        return reader(asked)
    return f"Answer: {asked.results[0]}" if asked.results else call("clerk", query=asked.query)


@pytest.mark.slow
def test_an_actor_as_a_tool_shares_the_trace_supervisor_budget_and_cache(serve):
    server, task = serve(manager), numbered_folder(val=4)
    with_model(numbered(tools=[read]), server, epochs=0, out="clerk", store="other.duckdb")
    (task / "tools.py").write_text(
        f"import avatar_engine\n{TOOLS}\nclerk = avatar_engine.load_actor('clerk', tools=[read])"
        ".as_tool('clerk', 'Knows the items.')"
    )
    server.requests.clear(), server.billed.clear()
    options = {"model": "openai:head", "supervise": True, "epochs": 0, "concurrency": 1}
    stopped = with_model(task, server, max_calls=7, **options)
    assert "call limit" in stopped.record.stopped_because and len(server.requests) == 7
    run = ae.resume(stopped, max_calls=100)
    assert run.record.val == 1 and len(server.requests) == 16
    assert sql("SELECT sum(tokens), max(tool_calls) FROM trajectories") == [(sum(server.billed), 1)]
    assert sql("SELECT DISTINCT step, tool, agent, parent_step FROM steps ORDER BY step") == [
        (1, "clerk", None, None),
        (2, "read", "clerk", 1),
    ]
    assert sql("SELECT DISTINCT step, trigger FROM interventions") == [(2, "long")]
    assert "   1.1. read" in avatar("show", 1).stdout
    assert ae.load_actor("clerk", tools=[read]).as_tool("a", "b")("Item 5?") == "w5x"


def test_any_loop_is_stored_without_its_keys(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-test-12345")
    watched = ae.Supervisor().watch("Orm?")
    helper = watched.under("clerk", "Read about Orm.")
    helper("read", "Orm", ARTICLE, tokens=30)
    helper.finish("Ilse", tokens=50)
    secret = "Ilse, key sk-test-12345"
    assert watched("clerk", {"at": Path("x"), "n": float("nan")}, secret, tokens=20) == secret
    watched.finish("Ilse", 1, tokens=10)
    assert sql("SELECT split, score, tokens, tool_calls FROM trajectories") == [("live", 1, 110, 1)]
    assert sql("SELECT agent, observation FROM steps WHERE step = 1") == [(None, "Ilse, key [key]")]
    assert "supervised-" in avatar("show").stdout
    assert "Supervised: long" in avatar("show", sql("SELECT run_id FROM runs")[0][0]).stdout


def scripted_smolagents(*replies):
    from smolagents import ChatMessage, Model, TokenUsage

    class Scripted(Model):
        def generate(self, messages, **options):
            self.seen = "\n".join(part["text"] for m in messages for part in m.content)
            reply = replies[next(self.turns) % len(replies)]
            text = reply if isinstance(reply, str) else json.dumps(reply)
            return ChatMessage("assistant", text, token_usage=TokenUsage(90, 10))

    model = Scripted()
    model.turns = iter(range(1000))
    return model


def test_smolagents_with_a_managed_agent():
    from smolagents import CodeAgent, ToolCallingAgent, tool

    @tool
    def page(name: str) -> str:
        """Reads a page.

        Args:
            name: Its name.
        """
        return {"Orm": ARTICLE}[name]

    def calls(name, /, **arguments):
        return {"name": name, "arguments": arguments}

    steps = calls("page", name="x"), calls("page", name="Orm"), calls("final_answer", answer="Ilse")
    about = {"name": "clerk", "description": "Reads.", "provide_run_summary": True}
    clerk = ToolCallingAgent([page], scripted_smolagents(*steps), verbosity_level=-1, **about)
    code = "<code>print(clerk('Who built the lighthouse?'))</code>", "<code>final_answer(1)</code>"
    head = CodeAgent([], scripted_smolagents(*code), managed_agents=[clerk], verbosity_level=-1)
    ae.supervise(head)
    ae.supervise(head, keep=400)
    assert [head.run(f"Orm, time {n}?") for n in range(2)] == [1, 1]

    assert FACT in clerk.model.seen and FILLER[80] not in clerk.model.seen
    assert clerk.model.seen.count("KeyError") == 1 and "Find the cause" in clerk.model.seen
    assert "Ilse" in head.model.seen and "<summary_of_work>" not in head.model.seen
    assert sql("SELECT query, answer, tokens FROM trajectories") == [
        ("Orm, time 0?", "1", 500),
        ("Orm, time 1?", "1", 500),
    ]
    joined = "FROM steps JOIN interventions USING (trajectory_id, step) WHERE trajectory_id = 2"
    assert sql(f"SELECT agent, parent_step, tool, trigger {joined} ORDER BY step") == [
        (None, None, "python_interpreter", "report"),
        ("clerk", 1, "page", "error"),
        ("clerk", 1, "page", "long"),
    ]
    with pytest.raises(ae.InputError, match="use Supervisor"):
        ae.supervise(print)


def test_a_correction_clears_smolagents_error_and_a_step_limit_is_stored(serve):
    from smolagents import CodeAgent

    server = serve(lambda asked: verdict("correct_observation", new_observation="Divide by 2."))
    agent = CodeAgent(
        [], scripted_smolagents("<code>1 / 0</code>"), max_steps=2, verbosity_level=-1
    )
    ae.supervise(agent, model="openai:boss", base_url=server.url)
    agent.run("Divide.")
    assert "Divide by 2." in agent.model.seen and "ZeroDivision" not in agent.model.seen
    assert sql("SELECT status, tokens FROM trajectories") == [
        ("step_limit", 300 + sum(server.billed))
    ]
