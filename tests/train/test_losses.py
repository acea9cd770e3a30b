"""Tokens, prefix trees and losses, against plain transformers and TRL."""

import pytest
import tiny
import torch
import transformers
from conftest import SMOL, downloaded

from avatar_engine.config import LoraShape, Settings, Train
from avatar_engine.core import workers
from avatar_engine.core.errors import AvatarError
from avatar_engine.models.chat import Request, Sampled
from avatar_engine.models.local import decoding, tree
from avatar_engine.models.local.template import Template
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.train import losses
from avatar_engine.train.chats import Chat
from avatar_engine.train.student import Spec, Student

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Who?"},
    {"role": "assistant", "content": 'find("who")'},
    {"role": "user", "content": "#1\nAda"},
    {"role": "assistant", "content": "Answer: Ada"},
]
TURNS = [
    Sampled([5, 6, 7], [8, 9]),
    Sampled([5, 6, 7], [8, 10, 11]),
    Sampled([5, 6, 7, 8, 9, 12, 13], [14, 15]),
    Sampled(list(range(20, 60)), [61, 62]),
]


def student(folder, **train):
    made = Student(Spec(str(folder), "float32", None, LoraShape(), Train(**train), 0), None)
    torch.manual_seed(0)
    for weight in made.weights:
        weight.data.normal_(std=0.05)
    return made


def plain_logprobs(model, turn):
    ids = torch.tensor([[*turn.prompt, *turn.tokens]])
    found = model(ids).logits[0, len(turn.prompt) - 1 : -1].log_softmax(-1)
    return found[range(len(turn.tokens)), turn.tokens]


def reloaded(made, tmp_path):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(made.spec.name)
    return peft.PeftModel.from_pretrained(base, made.save(tmp_path), is_trainable=True)


def test_training_tokens_are_the_serving_templates():
    words = transformers.AutoTokenizer.from_pretrained(downloaded(SMOL))
    first, second = Chat(CHAT, (), 2).turns(Template(words))
    whole = words.apply_chat_template(CHAT, return_dict=False)
    assert [*second.prompt, *second.tokens, *words.encode("\n")] == whole
    assert second.prompt[: len(first.prompt) + len(first.tokens) + 1] == [
        *first.prompt,
        *first.tokens,
        *words.encode("\n"),
    ]
    assert [words.decode(t.tokens) for t in (first, second)] == [
        'find("who")<|im_end|>',
        "Answer: Ada<|im_end|>",
    ]
    assert Template(words).reply("a<|im_end|>b").count(words.eos_token_id) == 1

    words.chat_template = words.chat_template.replace("assistant\n'", "assistant\n<think></think>'")
    assert all(
        words.decode(t.prompt).endswith("</think>")
        for t in Chat(CHAT, (), 2).turns(Template(words))
    )


@pytest.mark.parametrize(
    ("kind", "changes", "as_tree"),
    [
        ("Llama", {}, True),
        ("Mistral", {"sliding_window": 8}, True),
        ("Qwen3", {}, True),
        ("GPT2", {}, True),
        ("Gemma2", {}, False),
        ("Lfm2", {"full_attn_idxs": [1]}, False),
    ],
)
def test_a_tree_gives_the_loss_and_gradients_of_separate_rows(
    small, tmp_path, kind, changes, as_tree
):
    made = student(
        tiny.make(tmp_path / "m", small, kind, **changes),
        gradient_checkpointing=kind == "Qwen3",
    )
    assert tree.enabled(made.model) == as_tree
    plain = reloaded(made, tmp_path).eval()
    wanted = -torch.cat([plain_logprobs(plain, turn) for turn in TURNS]).mean()
    wanted.backward()
    found = made.backward([*map(losses.Item, TURNS)], losses.Objective(9))
    assert found == pytest.approx(wanted.item(), 1e-5)
    theirs = [weight.grad for weight in plain.parameters() if weight.requires_grad]
    assert all(
        torch.allclose(a.grad, b, atol=1e-4) for a, b in zip(made.weights, theirs, strict=True)
    )


@pytest.mark.slow
def test_the_rl_loss_is_trls_on_a_fixed_batch(small, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    made, gains = student(small), [1.3, -0.7, -1.1, 0.5]
    options = {
        "loss_type": "bnpo",
        "delta": 3.0,
        "temperature": 0.8,
        "use_cpu": True,
        "bf16": False,
    }
    trainer = GRPOTrainer(
        reloaded(made, tmp_path),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=GRPOConfig("trl", gradient_checkpointing=False, **options),
        train_dataset=Dataset.from_list([{"prompt": "x"}] * 8),
        processing_class=transformers.AutoTokenizer.from_pretrained(small),
    )
    shifts = iter([0.1, -0.5, 0.4, -1.5, 0.0, -0.4, 0.6, 0.3, -0.1])  # inside and beyond each clip
    turns = [
        t._replace(logprobs=[x + next(shifts) for x in t.logprobs])
        for t in made.logprobs(TURNS, 0.8)
    ]

    def padded(rows, side="right"):
        return torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, 0, side)

    prompts, replies = padded([t.prompt for t in turns], "left"), padded([t.tokens for t in turns])
    batch = {"prompt_ids": prompts, "prompt_mask": (prompts > 0).long(), "completion_ids": replies}
    batch |= {"completion_mask": (replies > 0).long(), "advantages": torch.tensor(gains)}
    batch |= {"old_per_token_logps": padded([t.logprobs for t in turns])}
    trainer.current_gradient_accumulation_steps = 1
    wanted = trainer._compute_loss(trainer.model, batch)
    wanted.backward()
    found = made.backward([*map(losses.Item, turns, gains)], losses.Objective(9, 0.2, 0.8))
    assert found == pytest.approx(wanted.item(), abs=1e-5)
    theirs = [weight.grad for weight in trainer.model.parameters() if weight.requires_grad]
    assert all(
        torch.allclose(a.grad, b, atol=1e-4) for a, b in zip(made.weights, theirs, strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("choices", [(), ("red fox", "red hen", "blue whale")])
def test_sampled_logprobs_are_the_trainers_even_when_the_cache_overflows(
    small, tmp_path, monkeypatch, choices
):
    monkeypatch.setattr(decoding, "_CPU_CACHE_BYTES", 1)
    made = student(small)
    role = {
        "dtype": "float32",
        "temperature": 0.9,
        "max_output_tokens": 9,
        "adapter": str(made.save(tmp_path)),
    }
    model = ModelRegistry(Settings(model=f"hf:{small}", roles={"actor": role}).endpoints(None))[
        "actor"
    ]
    requests = [Request.of(f"say {'so ' * (n % 5)}", sample=n, choices=choices) for n in range(12)]
    replies = list(workers.each(model, requests, 12))
    assert (
        {r.text for r in replies} <= set(choices) if choices else len({r.text for r in replies}) > 6
    )
    for reply, again in zip(replies, made.logprobs([r.sampled for r in replies], 0.9), strict=True):
        assert reply.sampled.logprobs == pytest.approx(again.logprobs, abs=1e-3)
    assert model(requests[3]).text == replies[3].text


def test_a_later_turn_reads_only_what_is_new(small, monkeypatch):
    model = ModelRegistry(Settings(model=f"hf:{small}").endpoints(None))["actor"]
    read, logits = [], tree.logits
    monkeypatch.setattr(
        tree, "logits", lambda *given: read.append(sum(r.new for r in given[2])) or logits(*given)
    )
    first, second = (model(Request(CHAT[:n], max_tokens=1)) for n in (2, 4))
    assert read == [first.prompt_tokens, second.prompt_tokens - first.prompt_tokens]


def test_out_of_memory_has_a_way_out(small, monkeypatch, caplog):
    made, items, loss = student(small), [*map(losses.Item, TURNS)], losses.loss
    wanted, room = made.backward(items, losses.Objective(9)), 3

    def cramped(model, part, objective):
        if len(part) > room:
            raise torch.OutOfMemoryError
        return loss(model, part, objective)

    monkeypatch.setattr(losses, "loss", cramped)
    assert made.backward(items, losses.Objective(9)) == pytest.approx(wanted)
    room = 0
    with pytest.raises(AvatarError, match="lower max_length"):
        made.backward(items, losses.Objective(9))
    assert "gradient checkpointing" in caplog.text
