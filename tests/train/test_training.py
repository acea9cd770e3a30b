"""evolve, distill and rl, on real models. The teachers are scripted, and test plumbing only."""

import json
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import tiny
import transformers
from conftest import SMOL, avatar, avatar_json, downloaded, numbered, quick, sql, with_model
from safetensors.torch import load_file, save_file

import avatar_engine as ae
from avatar_engine.config import Settings
from avatar_engine.core.policy import ADAPTER
from avatar_engine.models import adapters
from avatar_engine.models.chat import Request
from avatar_engine.models.local import decoding
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.retrieval.components import PROGRAM
from avatar_engine.train.stage import StageTrainer

CONFIG = """
embedding_model = "none"
max_steps = 2
roles.student.dtype = "float32"
distill = {passes = 12, learning_rate = 0.01, batch_tokens = 200}
rl = {rounds = 1, pool = 4, batch = 4, group = 4, passes = 1}
"""


def adapter_of(run):
    return run.path / "adapters" / run.record.stages[-1].adapter.id


def noisy(example, trajectory):
    """A reward that differs between any rollouts that do."""
    return len(str([step.arguments for step in trajectory.steps])) / 100


@pytest.mark.slow
def test_smollm2_learns_to_call_tools_and_takes_an_rl_step():
    settings = {"distill": {"passes": 2, "learning_rate": 0.001}, "roles": {"student": {}}}
    run = tiny.evolve(
        tiny.people(), downloaded(SMOL), reward=noisy, **settings | {"rl": {"temperature": 9}}
    )
    distilled, reinforced = run.record.stages
    assert distilled.loss[1] < distilled.loss[0] / 2 and reinforced.steps > 0
    assert run.test.after["hit@1"] >= 0.75 > run.test.before["hit@1"]
    reply = ae.load_actor(run).ask("Rosol likes which colour")
    assert (reply.answer, [step.tool for step in reply.steps]) == ("black", ["follow"])
    assert not run.policy[PROGRAM]


@pytest.mark.slow
def test_the_whole_cycle_from_the_command_line(small):
    Path("c.toml").write_text(CONFIG)
    options = ["--student", f"hf:{small}", "--config", "c.toml", "--epochs", 1]
    done = avatar(
        "evolve", tiny.people(), "--actor", "agent", *options, "--log-with", "tensorboard"
    )
    assert re.search(r"distill +\d+ steps .* loss", done.stderr) and "Test hit@1" in done.stdout
    shutil.move("runs/people-1", "moved")
    record = avatar_json("show", "moved")
    assert [(s["epoch"], s["name"]) for s in record["stages"]] == [
        (0, "distill"),
        (0, "rl"),
        (1, "distill"),
    ]
    assert record["comparisons"][0]["verdict"]["accepted"]
    assert list(Path("moved/training/avatar").glob("events.*"))
    assert sql("SELECT DISTINCT split FROM trajectories WHERE operation IS NOT NULL") == [
        ("train",)
    ]

    *_, react, run = ae.bench("people", "moved").systems
    assert run.metrics["hit@1"] == record["test"]["after"]["hit@1"] > react.metrics["hit@1"]
    assert run.behaviour["efficiency"] > react.behaviour["efficiency"]
    queries = ae.load_task("people").test
    merged, adapted = map(ae.load_actor, (ae.export("moved", "whole", merge=True), "moved"))
    assert [t.steps[0].arguments for t in merged.ask_many(queries)] == [
        t.steps[0].arguments for t in adapted.ask_many(queries)
    ]

    assert "--seed" in avatar("distill", "moved", "--export", "data", "--seed", 1, status=2).stderr
    sizes = avatar_json("distill", "moved", "--export", "data")
    chat = json.loads(Path("data/chat.jsonl").read_text().splitlines()[0])["messages"]
    assert sizes["chat"] == 32
    assert [m["content"] for m in chat[2:]] == ['follow("Badan", "likes")', "#1\nred", "Answer: #1"]


@pytest.mark.slow
@pytest.mark.parametrize(("gained", "later"), [(True, ["distill", "rl"]), (False, ["distill"])])
def test_rl_stays_in_the_cycle_only_while_it_gains(small, monkeypatch, gained, later):
    from avatar_engine.optimizer.recorder import RunRecorder

    compared = RunRecorder.compared

    def decided(self, policy, comparison, gate):
        if comparison.origin == "rl":
            verdict = comparison.verdict.model_copy(update={"accepted": gained})
            comparison = comparison.model_copy(update={"verdict": verdict})
        compared(self, policy, comparison, gate)

    monkeypatch.setattr(RunRecorder, "compared", decided)
    run = tiny.evolve(tiny.people(), small, epochs=1, reward=noisy, rl={"temperature": 3})
    assert [stage.name for stage in run.record.stages] == ["distill", "rl", *later]


@pytest.mark.slow
def test_distill_and_rl_each_make_a_run_from_the_last(small):
    program = quick(tiny.people(), priors=False)
    with pytest.raises(ae.InputError, match="no student to train"):
        ae.rl(program)
    distilled = ae.distill(program, **tiny.settings(small, distill={"passes": 12}))
    assert distilled.policy[ADAPTER] and distilled.record.parent == program.record.id
    Path("r.py").write_text(
        "def mine(example, done):\n    return -len(str(done.steps[0].arguments))"
    )
    reinforced = ae.rl(distilled, reward="r.py:mine", rl={"algorithm": "grpo", "temperature": 9})
    [stage] = reinforced.record.stages
    assert stage.start == distilled.policy.id and stage.reward[0] < -10
    assert not tiny.same(distilled, reinforced)
    assert reinforced.test.before == distilled.test.after
    with pytest.raises(ae.InputError, match="has an adapter for"):
        ae.distill(distilled, student="hf:other")


def test_a_students_folder_is_found_from_anywhere(small, monkeypatch):
    Path("model").symlink_to(small)
    run = tiny.evolve(tiny.people(), "model", rl={"rounds": 0}).path.resolve()
    monkeypatch.chdir("people")
    assert ae.load_actor(run).ask("Badan likes which colour").status == "ok"


@pytest.mark.slow
def test_the_flywheel_with_no_teacher(small):
    people = ae.load_task(tiny.people())
    there_and_back = [
        ae.Example(
            f"x{n}", f"partner of partner of {name} likes which colour", [tiny.COLOURS[n % 5]]
        )
        for n, name in enumerate(tiny.NAMES[:16])
    ]
    task = ae.Task(kb=people.kb, train=[*people.train, *there_and_back], val=people.val)
    hops = [{"relation": name} for name in ("partner", "partner", "likes")]
    program = quick(task, epochs=0)
    wordy = {
        "program": [
            {
                "recipe": {"tool": "path", "hops": hops},
                "when": {"test": "says", "value": "partner"},
                "weight": 9,
            }
        ]
    }
    (program.path / "policy.json").write_text(json.dumps(wordy))
    first = ae.distill(
        program, task=task, **tiny.settings(small, max_steps=4, distill={"passes": 8})
    )
    assert "prune" not in first.record.stages[0].notes[0]
    run = ae.distill(first, task=task, store="stores/later.duckdb", distill={"passes": 1})
    Path("stores/later.duckdb").replace("stores/avatar.duckdb")
    made = "SELECT operation, count(*), min(score), avg(tool_calls) FROM trajectories"
    assert sql(f"{made} WHERE operation IS NOT NULL GROUP BY 1 ORDER BY 1") == [
        ("explore", 32, 1, 1),
        ("prune", 16, 1, 1),
        ("route", 16, 1, 3),
    ]
    assert sql(
        "SELECT DISTINCT p.operation FROM trajectories c "
        "JOIN trajectories p ON c.parent_id = p.trajectory_id"
    ) == [("route",)]
    assert run.record.stages[0].rows == 48


@pytest.mark.slow
def test_a_students_misses_are_corrected_and_labelled(small):
    run = tiny.evolve(tiny.people(), small, epochs=1, distill={"passes": 0.01}, rl={"rounds": 0})
    fixed = sql(
        "SELECT c.score, p.score, p.pattern, count(*) FILTER (s.pattern = p.pattern) > 0 "
        "FROM trajectories c "
        "JOIN trajectories p ON c.parent_id = p.trajectory_id "
        "JOIN steps s ON s.trajectory_id = p.trajectory_id "
        "WHERE c.operation = 'correct' GROUP BY ALL"
    )
    assert (1, 0, "erroneous_reasoning", True) in fixed
    assert all(row[0] == 1 and row[3] for row in fixed)
    avatar("distill", run.path, "--export", "data")
    pair = json.loads(Path("data/pairs.jsonl").read_text().splitlines()[0])
    assert pair["prompt"][-1]["role"] == "user" and pair["chosen"] != pair["rejected"]


@pytest.mark.slow
def test_another_runs_successes_are_replayed_but_never_held_out_ones(small, serve, caplog):
    server = serve(lambda asked: f"Answer: w{asked.number}x")
    earlier = with_model(numbered(12, 2), server, epochs=1)
    asked = len(server.requests)
    run = ae.distill(earlier, task=numbered(6, 3, 3), **tiny.settings(small))
    assert "saw 3 test queries, which are left out" in caplog.text
    assert len(server.requests) == asked and len(run.record.drawn_on) == 6
    assert sql(
        "SELECT operation, max(example_id) FROM trajectories WHERE operation IS NOT NULL GROUP BY 1"
    ) == [("replay", "1005")]


def test_the_teacher_stays_the_judge_once_the_student_is_the_actor():
    settings = Settings(student="vllm:small", model="openai:big").graduated()
    found = settings.endpoints("http://127.0.0.1:1/v1", judged=True)
    assert {role: e.model for role, e in found.items()} == {
        "actor": "vllm:small",
        "judge": "openai:big",
    }
    assert found["actor"].extra == {}


@pytest.mark.slow
def test_rows_that_are_too_long(small):
    task = numbered(4, 2)
    long = ae.Example("long", "word " * 80, answer="x")
    mixed = ae.Task(train=[*task.train, long], val=task.val)
    [stage] = tiny.evolve(mixed, small, train={"max_length": 64}, rl={"rounds": 0}).record.stages
    assert (stage.rows, stage.dropped) == (4, 1) and "left out" in stage.notes[-1]
    with pytest.raises(ae.InputError, match="Raise max_length"):
        tiny.evolve(
            ae.Task(train=[long], val=task.val), small, train={"max_length": 64}, out="none"
        )
    assert not Path("none/adapters").exists() and not Path("none/training/log.jsonl").exists()


@pytest.mark.slow
def test_missing_logprobs_are_recomputed(small, monkeypatch):
    task, settings = tiny.people(), {"reward": noisy, "rl": {"temperature": 3}}
    given = tiny.evolve(task, small, **settings)
    written = decoding._Reply.written
    monkeypatch.setattr(decoding._Reply, "written", lambda x: written(x)._replace(logprobs=None))
    lacking = tiny.evolve(task, small, **settings)
    assert lacking.record.stages[1].steps == 2
    assert lacking.record.stages[1].loss == pytest.approx(given.record.stages[1].loss, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("value", "why"), [(None, "no question had two"), (1, "equal rewards")])
def test_rl_says_why_it_learned_nothing(small, value, why):
    run = tiny.evolve(tiny.people(), small, reward=lambda example, done: value)
    assert run.record.stages[1].adapter is None and why in run.record.stages[1].notes[0]


@pytest.mark.slow
def test_arpo_forks_after_a_result_and_fills_each_group(small, monkeypatch):
    from avatar_engine.train.groups import Sampler

    seen, fill = [], Sampler.fill
    monkeypatch.setattr(Sampler, "fill", lambda *given: fill(*given) or seen.extend(given[1]))
    rl = {"group": 8, "temperature": 3, "algorithm": "arpo", "pareto": True}
    tiny.evolve(tiny.people(), small, reward=noisy, rl=rl)
    assert {len(group.trajectories) for group in seen} == {8}
    firsts = [[id(turns[0]) for turns in group.turns] for group in seen]
    assert all(len(set(own[:4])) == 4 for own in firsts) and any(len(set(x)) < 8 for x in firsts)


@pytest.mark.slow
def test_a_question_that_is_always_right_gets_few_rollouts(small):
    rl = {"group": 12, "temperature": 0.01, "pool": 8, "passes": 50}
    run = tiny.evolve(tiny.people(), small, distill={"passes": 12}, rl=rl)
    counts = sql(
        "SELECT min(score), count(*) FROM trajectories WHERE operation = 'rl' GROUP BY query"
    )
    assert (1, 8) in counts and all(count == (8 if right else 12) for right, count in counts)
    assert len(counts) == 4 and not run.record.stages[1].steps


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["distill", "rl"])
def test_a_stage_resumes_to_the_same_weights(small, monkeypatch, stage):
    task, step, steps = tiny.people(), StageTrainer.step, []
    rl = {"pool": 8, "batch": 1, "passes": 2, "updates": 1, "temperature": 3}
    settings = {"reward": noisy, "rl": rl, "train": {"checkpoint_seconds": 0}}
    whole = tiny.evolve(task, small, **settings)

    def interrupted(self, *given):
        if self.name == stage:
            steps.append(self.state.steps)
            if len(steps) == 3:
                raise KeyboardInterrupt
        return step(self, *given)

    monkeypatch.setattr(StageTrainer, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tiny.evolve(task, small, out="cut", **settings)
    with pytest.raises(ae.InputError, match="Pass it again"):
        ae.resume("cut")
    resumed = ae.resume("cut", reward=noisy)
    assert steps[:4] == [0, 1, 2, 2] and tiny.same(whole, resumed)
    assert [c.id for c in resumed.record.comparisons] == ["0.distill", "0.rl"]


@pytest.mark.slow
def test_a_time_limit_is_shared_and_can_be_raised(small):
    endless = {
        "distill": {"passes": 1e6},
        "rl": {"passes": 1000, "temperature": 3},
        "reward": noisy,
    }
    run = tiny.evolve(tiny.people(), small, max_time=0.001, **endless)
    assert "time limit" in run.record.stopped_because and not run.record.stages
    spent = json.loads((run.path / "spending.jsonl").read_text().splitlines()[-1])[-1]
    run = ae.resume(run, max_time=spent + 25, reward=noisy)
    assert run.record.stages[0].steps > 1 and run.record.comparisons[0].origin == "distill"


@pytest.mark.slow
def test_time_is_kept_for_the_test_though_the_untrained_student_is_slow(small, monkeypatch):
    from avatar_engine.optimizer.planner import BudgetPlanner
    from avatar_engine.train.schedule import TrainingSchedule

    def timed(self, policy, run):
        self.seconds[policy.id] = 1 if policy[ADAPTER] else 800 / 8  # for the 8 test queries
        return run()

    given, train = [], TrainingSchedule._train
    monkeypatch.setattr(BudgetPlanner, "timed", timed)
    monkeypatch.setattr(TrainingSchedule, "_train", lambda *a: given.append(a[3]) or train(*a))
    run = tiny.evolve(tiny.people(), small, max_time=2800, rl={"rounds": 0})
    assert run.test and 0 < given[0] < 2800 / 2


@pytest.mark.slow
def test_a_later_flywheel_that_uses_up_the_time_leaves_the_test_its_share(small, monkeypatch):
    from avatar_engine.optimizer.planner import BudgetPlanner
    from avatar_engine.train.flywheel import Flywheel

    def timed(self, policy, run):
        self.seconds[policy.id] = 10
        return run()

    def slow(self, run=Flywheel.run):
        run(self)
        if self._context.recorder.record.stages:
            budget = self._context.models.budget
            budget._started -= budget.seconds_left

    monkeypatch.setattr(BudgetPlanner, "timed", timed)
    monkeypatch.setattr(Flywheel, "run", slow)
    run = tiny.evolve(tiny.people(), small, max_time=10_000, epochs=1, rl={"rounds": 0})
    assert len(run.record.stages) == 1 and "time limit" in run.record.stopped_because and run.test


@pytest.mark.slow
def test_a_call_limit_ends_rl_with_its_verdict_and_test(small):
    rl = {"passes": 1000, "temperature": 3, "pareto": False}
    run = tiny.evolve(tiny.people(), small, max_calls=400, rl=rl, reward=noisy)
    assert "call limit" in run.record.stages[1].notes[0] and run.record.total.calls <= 400
    assert [c.id for c in run.record.comparisons] == ["0.distill", "0.rl"] and run.test


@pytest.mark.slow
def test_two_processes_learn_what_one_does(small):
    task, settings = tiny.people(), {"reward": noisy, "rl": {"temperature": 3}}
    one, two = (tiny.evolve(task, small, train={"processes": n}, **settings) for n in (1, 2))
    for alone, shared in zip(one.record.stages, two.record.stages, strict=True):
        assert shared.steps and shared.loss == pytest.approx(alone.loss, abs=1e-3)
    assert "WORLD_SIZE" not in os.environ


@pytest.mark.slow
def test_under_accelerate_launch(small):
    Path("c.toml").write_text(CONFIG.replace("passes = 12", "passes = 1"))
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
    ]
    launch += ["--main_process_ip=127.0.0.1", "--main_process_port=0", "-m", "avatar_engine"]
    options = ["--student", f"hf:{small}", "--config", "c.toml", "--epochs", "0", "--json"]
    done = subprocess.run(
        [*launch, "evolve", tiny.people(), *options], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["stages"][0]["steps"] and len(list(Path("runs").iterdir())) == 1


@pytest.mark.slow
def test_an_adapter_that_matches_no_module_is_refused(small):
    run = tiny.evolve(tiny.people(), small, distill={"passes": 12}, rl={"rounds": 0})
    file = adapter_of(run) / "adapter_model.safetensors"
    save_file(
        {k.replace("layers", "wrapper.layers"): v.clone() for k, v in load_file(file).items()}, "w"
    )
    shutil.move("w", file)
    assert "has no effect" in avatar("ask", run.path, "Rosol likes which colour", status=2).stderr


@pytest.mark.slow
def test_a_retrained_adapter_in_the_same_folder(small):
    task = tiny.people()
    models = ModelRegistry(
        Settings(model=f"hf:{small}", roles={"actor": {"max_output_tokens": 8}}).endpoints(None)
    )
    models.reply_cache.keep_in(Path("replies"))
    said, names = [], set()
    for seed in (0, 1, 0):
        run = tiny.evolve(task, small, seed=seed, rl={"rounds": 0})
        shutil.copytree(adapter_of(run), "lora", dirs_exist_ok=True)
        said.append(
            models.variant("actor", adapter="lora", cached=len(said) < 2)(Request.of("Hi")).text
        )
        names.add(adapters.version(Path("lora")))
    assert said[0] == said[2] != said[1] and len(names) == 2


@pytest.mark.slow
def test_vllm_gets_each_update_as_a_new_adapter(small, monkeypatch):
    """A stand-in with vLLM's offline signatures. The real one needs a GPU."""
    words, space, used = (
        transformers.AutoTokenizer.from_pretrained(small),
        types.SimpleNamespace,
        {},
    )

    ended = []

    class LLM:
        def __init__(
            self, *, model, max_model_len, dtype, enable_lora, max_lora_rank, gpu_memory_utilization
        ):
            core = space(shutdown=lambda: ended.append(model))
            self.llm_engine = space(model_config=space(max_model_len=999), engine_core=core)

        def get_tokenizer(self):
            return words

        def generate(self, prompts, sampling_params, *, use_tqdm, lora_request):
            if lora_request:
                content = adapters.version(Path(lora_request.lora_path))
                assert used.setdefault(lora_request.lora_int_id, content) == content
            for sampling in sampling_params:
                choices = getattr(sampling, "structured_outputs", space(choice=["x"])).choice
                text = choices[getattr(sampling, "seed", 0) % len(choices)]
                logprobs = [{0: space(logprob=-1 - bool(lora_request))}]
                yield space(
                    outputs=[
                        space(
                            text=text,
                            token_ids=words.encode(text),
                            finish_reason="stop",
                            logprobs=logprobs,
                        )
                    ]
                )

    monkeypatch.setitem(sys.modules, "vllm", space(LLM=LLM, SamplingParams=space))
    monkeypatch.setitem(sys.modules, "vllm.lora.request", space(LoRARequest=space))
    monkeypatch.setitem(sys.modules, "vllm.sampling_params", space(StructuredOutputsParams=space))
    rl = {"pareto": False, "passes": 3, "updates": 1}
    run = tiny.evolve(tiny.people(), small, train={"vllm": True}, rl=rl, reward=noisy)
    assert run.record.stages[1].steps == 3 and len(used) == 4 and len(ended) == 1


def test_a_vllm_student_that_is_its_own_judge_needs_one_engine():
    roles = Settings(student="vllm:base").endpoints(None, judged=True)
    assert roles["judge"].extra == roles["actor"].extra != {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"student": None}, "--student hf:"),
        ({"student": "openai:x"}, "weights must be at hand"),
        ({"actor": "program"}, "is the built-in agent"),
        ({"reward": "nowhere.py"}, "there is no file"),
        ({"rl": {"sigma_cals": 1}}, "sigma_calls"),
        ({"train": {"log_with": ["mlflow"]}}, "tensorboard"),
        ({"lora": {"modules": ["nothing"]}}, "does not fit"),
    ],
)
def test_bad_settings_are_refused_before_a_run_exists(small, options, said):
    with pytest.raises(ae.InputError, match=said):
        ae.evolve(tiny.people(), **tiny.settings(small) | options)
    assert not Path("runs").exists()


def test_a_dry_run_counts_the_teacher_and_loads_nothing():
    guess = avatar_json(
        "evolve", "shop", "--student", "hf:no/such", "--model", "openai:x", "--dry-run"
    )
    assert set(guess["likely"]) == {"teacher", "actor"} and not Path("runs").exists()
