"""Which trajectories training learns from, and their rows, as the export shows them."""

import json
from pathlib import Path

import pytest
from conftest import avatar, model_options, numbered_folder
from scripted import advice, call


def exported(server, task, *options):
    """The rows of chat.jsonl, after one epoch on the task."""
    more = ["--comparator-model", "openai:coach", "--epochs", 1, "--out", "run", *options]
    avatar("optimize", task, *model_options(server, *more))
    avatar("distill", "run", "--export", "data")
    return [json.loads(line) for line in Path("data/chat.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("protocol", "roles"),
    [
        ("native", ["assistant", "tool", "tool", "assistant"]),
        ("compact", ["assistant", "user", "assistant", "user", "assistant"]),
    ],
)
def test_parallel_calls_stay_one_turn_where_the_model_can_make_them(serve, protocol, roles):
    def script(asked):
        if asked["model"] == "coach":
            return advice()
        if len(asked["messages"]) > 2:
            return f"Answer: w{asked.number}x" if asked.number % 2 else "Answer: no idea"
        calls = [call("find", item=item)["tool_calls"][0] for item in (1, 2)]
        return {"content": "Both.", "tool_calls": calls}

    task = numbered_folder(2, 2)
    (task / "tools.py").write_text('def find(item: int):\n    """Find."""\n    return item\n')
    Path("config.toml").write_text(f'[roles.actor]\ntool_protocol = "{protocol}"')
    [chat] = exported(serve(script), task, "--config", "config.toml")
    assert [message["role"] for message in chat["messages"][2:]] == roles
    assert chat["messages"][2]["content"].startswith("Both.")


@pytest.mark.slow
@pytest.mark.parametrize(("scores", "lessons"), [((0.1, 0.6), 2), ((0.85, 1.0), 4)])
def test_successes_follow_the_range_of_a_continuous_metric(serve, scores, lessons):
    server = serve(lambda asked: advice() if asked["model"] == "coach" else "Answer: something")
    task = numbered_folder(4, 2)
    metric = f"def metric(example, answer):\n    return {scores}[int(example.id) % 2]\n"
    (task / "tools.py").write_text(metric)
    assert len(exported(server, task)) == lessons
