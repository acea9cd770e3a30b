"""Thinking, chat templates' variables and `extra`, for models that run in this process.

The templates are real ones, from TRL's package. vLLM is a stand-in with its offline signatures.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace as Space

import pytest
import tiny
import torch
from conftest import numbered

import avatar_engine as ae
from avatar_engine.config import Settings
from avatar_engine.models.chat import Request
from avatar_engine.models.local.template import Template
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.runs.actors import ActorSource
from avatar_engine.train.chats import Chat

OFF = {"enable_thinking": False}
CHAT = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Answer: Ada"}]
SPECIAL = {
    "gemma4": ["<turn|>", "<|channel>", "<channel|>"],
    "gptoss": ["<|return|>", "<|channel|>", "<|message|>", "<|end|>", "<|start|>"],
    "qwen3_5_think": ["<think>", "</think>"],
}


def words(name):
    folder = Path(find_spec("trl").origin).with_name("chat_templates")
    return tiny.bytewise((folder / f"{name}.jinja").read_text("utf-8"), SPECIAL.get(name, ()))


def models(**settings):
    return ModelRegistry(Settings(**settings).endpoints(None))


@pytest.fixture
def vllm(monkeypatch):
    """It writes `says`, and notes how it was started and what it was asked."""
    seen = Space(words=words("qwen3"), says="Answer: Ada", started=[], prompts=[], sampling=[])

    class LLM:
        def __init__(self, model, **options):
            seen.started.append(options)
            core = Space(shutdown=lambda: None)
            self.llm_engine = Space(model_config=Space(max_model_len=4000), engine_core=core)

        def get_tokenizer(self):
            return seen.words

        def generate(self, prompts, sampling_params, *, use_tqdm, lora_request):
            seen.sampling += sampling_params
            seen.prompts += [seen.words.decode(each["prompt_token_ids"]) for each in prompts]
            best = Space(text=seen.says, token_ids=seen.words.encode(seen.says))
            best.finish_reason, best.logprobs = "stop", [{0: Space(logprob=-bool(lora_request))}]
            return [Space(outputs=[best]) for _ in prompts]

    package = Space(LLM=LLM, SamplingParams=Space, __spec__=ModuleSpec("vllm", None))
    monkeypatch.setitem(sys.modules, "vllm", package)
    monkeypatch.setitem(sys.modules, "vllm.lora.request", Space(LoRARequest=Space))
    monkeypatch.setitem(sys.modules, "vllm.sampling_params", Space(StructuredOutputsParams=Space))
    return seen


@pytest.mark.parametrize(
    "role",
    [{"chat_template_kwargs": OFF}, {"extra": {"chat_template_kwargs": OFF}}, {"extra": OFF}],
)
def test_thinking_is_turned_off_from_any_of_the_usual_places(vllm, role):
    folder = tiny.of_type("model", "qwen3", vllm.words)
    for kind in ("hf", "vllm"):
        actor = models(model=f"{kind}:{folder}", roles={"actor": role})["actor"]
        prompt = actor(Request.of("Who?", max_tokens=1)).sampled.prompt
        assert vllm.words.decode(prompt).endswith("assistant\n<think>\n\n</think>\n\n")
    assert vllm.started == [{"max_model_len": -1}]


def test_roles_with_their_own_variables_share_one_engine(vllm):
    roles = {"actor": {"chat_template_kwargs": OFF}}
    both = models(model="vllm:base", comparator_model="vllm:base", roles=roles)
    for role in ("actor", "comparator"):
        both[role](Request.of("Who?"))
    assert ["</think>" in prompt for prompt in vllm.prompts] == [True, False]
    assert len(vllm.started) == 1


@pytest.mark.parametrize(
    ("template", "says", "text"),
    [
        ("qwen3_thinking_2507", "Maybe Bo", ""),
        ("deepseek_r1_distill", "Maybe Bo", ""),
        ("qwen3_5_think", "Maybe Bo", ""),
        ("qwen3_5_think", "Maybe Bo\n</think>\n\nAda<|im_end|>", "Ada"),
        ("gemma4", "<|channel>thought\nMaybe Bo", ""),
        ("gemma4", "<|channel>thought\nMaybe Bo<channel|>Ada<turn|>", "Ada"),
        ("gptoss", "<|channel|>analysis<|message|>Maybe Bo", ""),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Maybe Bo<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Ada<|return|>",
            "Ada",
        ),
    ],
)
def test_thinking_is_never_the_answer(vllm, template, says, text):
    vllm.words, vllm.says = words(template), says
    reply = models(model="vllm:base")["actor"](Request.of("Who?"))
    assert (reply.text, reply.reasoning) == (text, "Maybe Bo")


def test_a_cut_off_thought_of_a_transformers_model_is_no_answer():
    folder = tiny.of_type("model", "qwen3", words("qwen3_thinking_2507"))
    actor = models(model=f"hf:{folder}")["actor"]
    reply = actor(Request.of("Who?", max_tokens=8))
    assert (reply.text, reply.cut) == ("", True) and reply.reasoning
    assert actor(Request.of("Who?", choices=("Ada", "Bo"))).text in ("Ada", "Bo")


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("qwen3_thinking_2507", "<think>\n</think>\n\nAnswer: Ada<|im_end|>"),
        ("qwen3_5_think", "<think>\n</think>\n\nAnswer: Ada<|im_end|>"),
        ("glm5_3", "<think></think>Answer: Ada<|im_end|>"),
        ("gptoss", "assistant<|channel|>final<|message|>Answer: Ada<|return|>"),
    ],
)
def test_a_reply_is_trained_after_the_block_where_serving_without_thinking_puts_it(
    vllm, template, ending
):
    vllm.words = words(template)
    [turn] = Chat(CHAT, (), 1).turns(Template(vllm.words))
    trained = vllm.words.decode([*turn.prompt, *turn.tokens])
    assert trained.endswith(ending)
    models(model="vllm:base")["actor"](Request(CHAT[:1], choices=("Answer: Ada",)))
    assert trained.startswith(f"{vllm.prompts[0]}Answer: Ada")


@pytest.mark.slow
def test_a_student_with_a_thinking_template_learns_under_default_settings():
    template = "qwen3_thinking_2507"  # it opens the block whatever it is told
    folder = tiny.of_type("model", "qwen3", words(template), num_hidden_layers=1)
    examples = [ae.Example(n, f"Is {n} a number?", answer="yes") for n in range(16)]
    task = ae.Task(train=examples[:4], val=examples[4:10], test=examples[10:])
    fast = {"distill": {"passes": 40, "learning_rate": 0.02, "batch_tokens": 20}}
    run = tiny.evolve(task, folder, rl={"rounds": 0}, **fast)
    assert ae.load_actor(run).ask("Is 3 a number?").answer == "yes"
    actor = ModelRegistry(Settings(**run.record.settings).endpoints(None))["actor"]
    prompt = actor(Request.of("Who?")).sampled.prompt
    assert words(template).decode(prompt).endswith("</think>\n\n")


def student_role(**role):
    from avatar_engine.runs.students import for_student

    settings = for_student(
        numbered(),
        Settings(student="hf:base", roles={"student": role}),
        "rl",
        ActorSource.of("agent"),
    )
    return ModelRegistry(settings.endpoints(None))


def test_vllm_gets_its_arguments_and_the_dtype(vllm, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    role = {"dtype": "float16", "extra": {"gpu_memory_utilization": 0.3, "top_p": 0.9}}
    student_role(**role)["actor"](Request.of("Who?"))
    [started], [sampling] = vllm.started, vllm.sampling
    assert (started["gpu_memory_utilization"], started["dtype"]) == (0.3, "float16")
    assert (sampling.top_p, "top_p" in started) == (0.9, False)
    assert student_role(extra={"num_beams": 2}).endpoints["actor"].kind == "hf"


def test_a_student_thinks_only_if_told_to_and_then_gets_room_for_it():
    assert student_role().endpoints["actor"].chat_template_kwargs == OFF
    endpoint = student_role(extra={"enable_thinking": True}).endpoints["actor"]
    assert (endpoint.max_output_tokens, endpoint.extra) == (1024, {})


@pytest.mark.slow
def test_without_vllm_a_student_leaves_its_arguments_out(caplog):
    role = {"max_output_tokens": 2, "extra": {"gpu_memory_utilization": 0.3}}
    folder = tiny.of_type("model", "llama")
    run = tiny.evolve(numbered(2, 2), folder, roles={"student": role}, rl={"rounds": 0})
    assert run.record.stages[0].steps and "not used: gpu_memory_utilization" in caplog.text


@pytest.mark.parametrize(
    ("extra", "said"),
    [
        ({"gpu_memory_utilization": 0.3}, "use a vllm: model"),
        ({"enable_thinking": "false"}, "with no quotes"),
        ({"chat_template_kwargs": "off"}, "as a table"),
        ({"chat_template_kwargs": {"tokenize": True}}, "chat template fails with"),
        ({"repetition_penalty": -1}, "Check its extra"),
    ],
)
def test_a_bad_extra_gets_a_clear_error(extra, said):
    folder = tiny.of_type("model", "llama", words("qwen3"))
    with pytest.raises(ae.AvatarError, match=said):
        models(model=f"hf:{folder}", roles={"actor": {"extra": extra}})["actor"](Request.of("Hi"))
