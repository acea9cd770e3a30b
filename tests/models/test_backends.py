"""The other back ends, server embeddings, and `doctor`."""

import json
import os
import signal
import subprocess
import sys
import time
import types
import zlib
from pathlib import Path

import pytest
from conftest import (
    AVATAR,
    SMOL,
    avatar,
    avatar_json,
    downloaded,
    hear_ctrl_c,
    learner,
    model_options,
    numbered,
    quick,
    with_model,
)
from scripted import Raw, call, error

import avatar_engine as ae
from avatar_engine.config import Settings
from avatar_engine.core import workers
from avatar_engine.models.chat import ContextError, RefusedError, Request
from avatar_engine.models.endpoint import Endpoint
from avatar_engine.models.registry import ModelRegistry

CAPITALS = {"France": "Paris", "Italy": "Rome", "the large island country of Japan": "Tokyo"}
QUESTIONS = [f"What is the capital of {country}?" for country in CAPITALS]


def model(spec, **role):
    return ModelRegistry(Settings(model=spec, roles={"actor": role}).endpoints(None))["actor"]


@pytest.mark.slow
@pytest.mark.parametrize("extra", [{}, {"num_beams": 1}], ids=["decoder", "generate"])
def test_a_real_local_model_answers_in_one_batch_as_it_does_alone(monkeypatch, extra):
    from avatar_engine.models.local.hf import Transformers

    role = {"max_output_tokens": 14, "window": 200, "dtype": "float32", "extra": extra}
    smol, sizes, write = model(f"hf:{downloaded(SMOL)}", **role), [], Transformers.write

    def counted(self, jobs, *others):
        sizes.append(len(jobs))
        return write(self, jobs, *others)

    monkeypatch.setattr(Transformers, "write", counted)
    together = list(workers.each(smol, [*map(Request.of, QUESTIONS)], 3))
    assert max(sizes) > 1
    assert all(city in reply.text for city, reply in zip(CAPITALS.values(), together, strict=True))
    assert smol(Request.of(QUESTIONS[0])) == together[0]
    assert smol(
        Request.of(QUESTIONS[0], choices=("The Hague", "The capital is Paris"))
    ).text.endswith("Paris")
    short = smol(Request.of(QUESTIONS[0], max_tokens=2))
    assert (short.cut, short.output_tokens, together[0].cut) == (True, 2, False)
    with pytest.raises(ContextError):
        smol(Request.of("word " * 300))


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_ctrl_c_while_a_local_model_is_writing():
    command = [*AVATAR, "optimize", "shop", "--model", f"hf:{downloaded(SMOL)}", "--out", "run"]
    with subprocess.Popen(command, preexec_fn=hear_ctrl_c) as process:
        while not Path("run/spending.jsonl").exists() and process.poll() is None:
            time.sleep(0.05)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
    assert (process.returncode, avatar_json("show", "run")["status"]) == (130, "interrupted")


@pytest.mark.slow
def test_an_adapter_changes_a_local_models_replies():
    import peft
    import torch
    import transformers

    base = downloaded(SMOL)
    torch.manual_seed(0)
    lora = peft.LoraConfig(init_lora_weights=False, lora_alpha=256)
    peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(base), lora
    ).save_pretrained("lora")
    adapted = model(f"hf:{base}", adapter="lora", max_output_tokens=10)
    assert "Paris" not in adapted(Request.of(QUESTIONS[0])).text


def test_a_model_that_is_not_there_and_a_missing_extra(monkeypatch):
    with pytest.raises(ae.InputError, match="cannot load the model no/such"):
        ae.optimize(numbered(), model="hf:no/such")
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ae.InputError, match=r"avatar-engine\[vllm\]"):
        ae.optimize(numbered(), model="vllm:x")
    with pytest.raises(ae.InputError, match="Write openai:NAME"):
        ae.optimize(numbered(), model="gpt-4o")
    monkeypatch.delenv("OPENAI_BASE_URL")
    with pytest.raises(ae.InputError, match="needs a key"):
        model("openai:x")
    assert not Path("runs").exists()


def test_vllm_is_called_by_its_documented_contract(monkeypatch):
    """A stand-in with vLLM's offline signatures. The real one needs a GPU."""
    from transformers import AutoTokenizer

    tokenizer, seen, space = (
        AutoTokenizer.from_pretrained(downloaded(SMOL)),
        [],
        types.SimpleNamespace,
    )

    class LLM:
        def __init__(self, *, model, max_model_len, enable_lora, max_lora_rank):
            assert (model, max_model_len, enable_lora, max_lora_rank) == ("base", -1, True, 32)
            self.llm_engine = space(model_config=space(max_model_len=100))

        def get_tokenizer(self):
            return tokenizer

        def generate(self, prompts, sampling_params, *, use_tqdm, lora_request):
            if lora_request:
                seen.append((len(prompts), lora_request.lora_int_id, lora_request.lora_name))
            for prompt, sampling in zip(prompts, sampling_params, strict=True):
                assert len(prompt["prompt_token_ids"]) + sampling.max_tokens <= 100
                text = tokenizer.decode(prompt["prompt_token_ids"])
                logprobs = [{0: space(logprob=-1 - (bool(lora_request) and effective))}]
                best = space(token_ids=prompt["prompt_token_ids"], logprobs=logprobs)
                yield space(outputs=[space(text=text, finish_reason="stop", **vars(best))])

    monkeypatch.setitem(sys.modules, "vllm", space(LLM=LLM, SamplingParams=space))
    monkeypatch.setitem(sys.modules, "vllm.lora.request", space(LoRARequest=space))
    monkeypatch.setitem(sys.modules, "vllm.sampling_params", space(StructuredOutputsParams=space))
    effective = True
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text('{"r": 24}')
    for weights in ("first", "retrained"):
        Path("lora/adapter_model.safetensors").write_text(weights)
        engine = model("vllm:base", adapter="lora")
        replies = workers.each(engine, [*map(Request.of, QUESTIONS)], 3)
        assert all(q in reply.text for q, reply in zip(QUESTIONS, replies, strict=True))
    assert max(size for size, _, _ in seen) > 1
    assert len({number for _, number, _ in seen}) == len({name for _, _, name in seen}) == 2
    with pytest.raises(ContextError):
        engine(Request.of("word " * 300))
    effective = False
    with pytest.raises(ae.InputError, match="has no effect"):
        model("vllm:base", adapter="lora")(Request.of("Hi"))


def test_dspy_is_under_the_same_budget_and_retries(serve, no_waits, monkeypatch):
    def find(item: int) -> str:
        """Look an item up."""
        return f"w{item}x"

    def script(asked):
        if len(server.requests) == 1:
            return error(503)
        if "<tool_response>" in asked.text:
            return learner(asked)
        return f'<tool_call>{{"name": "find", "arguments": {{"item": {asked.number}}}}}</tool_call>'

    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-123")
    server, task = serve(script), numbered(tools=[find])
    run = with_model(task, server, model="dspy:openai/actor", epochs=0, concurrency=1)
    assert (run.record.val, run.record.total.calls, len(server.requests)) == (0.5, 21, 21)
    assert run.record.total.tokens == sum(server.billed)
    server.script, server.requests = lambda asked: error(429, code="insufficient_quota"), []
    with pytest.raises(ae.AvatarError):
        with_model(task, server, model="dspy:openai/actor", concurrency=1)
    assert len(server.requests) == 1


def embeddings(asked, drop=0):
    def vector(text):
        return [
            sum(zlib.crc32(word.encode()) % 64 == n for word in text.split()) for n in range(64)
        ]

    assert asked.path == "/v1/embeddings"
    assert all(asked["input"])
    rows = [{"index": n, "embedding": vector(text)} for n, text in enumerate(asked["input"])]
    return Raw(200, {"data": rows[drop:][::-1], "usage": {"prompt_tokens": 7}})


@pytest.mark.slow
def test_embeddings_from_a_server_are_ordered_charged_and_kept(serve):
    server = serve(embeddings)
    settings = {"embedding_model": "openai:vectors", "base_url": server.url}
    run = quick("starter", **settings)
    calls = len(server.requests)
    assert run.record.spent == {"embedding": {"calls": calls, "tokens": 7 * calls, "cost": 0}}
    assert (quick("starter", **settings).policy, len(server.requests)) == (run.policy, calls)
    ae.load_actor(run).ask("Who is the writer of Low Tide?")

    kb = ae.KnowledgeBase([ae.Node(n, text=f"word{n}") for n in range(5)])
    task = ae.Task(kb=kb, train=[ae.Example(n, f"word{n}", n) for n in range(5)])
    assert quick(task, **settings).record.baselines["vector"] == 1
    with pytest.raises(ae.AvatarError, match="expected"):
        quick("starter", **settings | {"base_url": serve(lambda asked: embeddings(asked, 1)).url})


@pytest.mark.parametrize("status", [400, 413, 422])
def test_a_batch_that_is_too_large_is_halved_and_only_a_long_text_is_cut(serve, status):
    def script(asked):
        if len(asked["input"]) > 3:
            return Raw(status, {"message": "batch size 9 > maximum allowed batch size 3"})
        if max(map(len, asked["input"])) > 500:
            return Raw(400, {"message": "This model's maximum context length is 128 tokens"})
        return Raw(200, {"data": [{"embedding": [len(text), 100]} for text in asked["input"]]})

    endpoint = Endpoint(model="openai:vectors", base_url=serve(script).url)
    sizes = [400, 401, 800, 402, 403, 404, 405, 406]
    vectors = (
        ModelRegistry({"embedding": endpoint}).embedder().embed(["x" * size for size in sizes])
    )
    assert 100 * vectors[:, 0] / vectors[:, 1] == pytest.approx([400, 401, 400, *sizes[3:]])


def checks(*options):
    found = avatar_json("doctor", *options)["checks"]
    return {check["name"]: check for check in found if check["subject"] != "install"}


def test_doctor_on_a_good_server(serve):
    server = serve(
        lambda asked: call("get_weather", city="Oslo") if "tools" in asked else '{"sum": 5}'
    )
    found = checks(*model_options(server))
    assert [(name, check["status"]) for name, check in found.items()] == [
        (name, "ok") for name in ("output cap", "tool calls", "JSON", "window")
    ]
    assert "sandbox" in avatar("doctor").stdout


def test_doctor_says_what_to_change(serve):
    def script(asked):
        if "tools" in asked:
            return error(400, '"auto" tool choice requires --enable-auto-tool-choice')
        if "Oslo" in asked.text:
            return json.dumps({"name": "get_weather", "arguments": {"city": "Oslo"}})
        usage = {"prompt_tokens": min(2050, len(asked.text) // 4), "completion_tokens": 400}
        return {"content": '{"sum": 5}' if "response_format" in asked else "five", "usage": usage}

    found = checks(*model_options(serve(script)))
    assert "ignores the cap" in found["output cap"]["advice"]
    assert 'tool_protocol = "text"' in found["tool calls"]["advice"]
    assert "json_schema = true" in found["JSON"]["advice"]
    assert "OLLAMA_CONTEXT_LENGTH" in found["window"]["advice"]
    refusing = serve(lambda asked: error(401))
    assert "Check the key" in avatar("doctor", *model_options(refusing), status=1).stdout


def test_dspy_sends_extra_options_and_follows_the_table_of_failures(serve, no_waits, monkeypatch):
    replies = [error(400, "temperature is not supported"), Raw(200, "<html>"), "Hi"]
    server = serve(lambda asked: replies.pop(0))
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-123")
    chat = model("dspy:openai/actor", base_url=server.url, extra={"top_p": 0.5})
    assert chat(Request.of("Hello")).text == "Hi"
    sent = [(asked["top_p"], "temperature" in asked) for asked in server.requests]
    assert sent == [(0.5, True), (0.5, False), (0.5, False)]
    replies += [{"content": None, "finish": "content_filter"}]
    with pytest.raises(RefusedError, match="content_filter"):
        chat(Request.of("Again"))
    replies += [error(400, "Your credit balance is too low")]
    with pytest.raises(ae.AvatarError, match="add credit"):
        chat(Request.of("Once more"))


def test_doctor_tries_a_local_embedding_model():
    assert "embeddings" in avatar("doctor", "--embedding-model", Path.cwd(), status=1).stderr
