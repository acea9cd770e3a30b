"""Each architecture is served and trained with the logits of transformers' plain forward pass."""

import json
import os
import shutil

import pytest
import tiny
import torch

from avatar_engine.config import LoraShape, Settings, Train
from avatar_engine.core import workers
from avatar_engine.models.chat import Request, Sampled
from avatar_engine.models.local import tree
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.train import losses
from avatar_engine.train.student import Spec, Student

TURNS = [
    Sampled([5, 6, 7], [8, 9]),
    Sampled([5, 6, 7], [8, 10, 11]),
    Sampled([5, 6, 7, 8, 9, 12, 13], [14, 15]),
    Sampled([*range(20, 60)], [61, 62]),
    Sampled([*range(20, 45), *range(90, 130)], [61, 62]),
]
QUERIES = ["How is the road to Dover?", "How is the road to Dover, and to Epsom after it?", "Hi"]
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


def plain_logits(model, turn):
    ids = torch.tensor([[*turn.prompt, *turn.tokens[:-1]]])
    return model(input_ids=ids, use_cache=False).logits[0, len(turn.prompt) - 1 :]


def actor(folder, **role):
    role = {"dtype": "float32", "max_output_tokens": 3} | role
    return ModelRegistry(Settings(model=f"hf:{folder}", roles={"actor": role}).endpoints(None))[
        "actor"
    ]


def check(tmp_path, kind, checkpointing=False, **changes):
    """Returns the student, once its loss, gradients and replies are seen to be the plain ones."""
    import peft

    folder = tiny.of_type(tmp_path / kind, kind, **changes)
    train = Train(gradient_checkpointing=checkpointing)
    student = Student(
        Spec(str(folder), "float32", None, LoraShape(rank=2, alpha=2), train, 0), None
    )
    for weight in student.weights:
        weight.data.normal_(std=0.1)
    adapter = student.save(tmp_path)
    plain = peft.get_peft_model(
        tiny.auto_class(kind).from_pretrained(folder), peft.LoraConfig.from_pretrained(adapter)
    ).eval()
    plain.load_state_dict(student.model.state_dict())
    theirs = [w.requires_grad_() for name, w in plain.named_parameters() if "lora_" in name]
    entropy = torch.nn.CrossEntropyLoss(reduction="sum")
    wanted = sum(entropy(plain_logits(plain, t), torch.tensor(t.tokens)) for t in TURNS) / 11
    wanted.backward()
    found = student.backward([*map(losses.Item, TURNS)], losses.Objective(11))
    assert found == pytest.approx(wanted.item(), 1e-4), kind
    for ours, other in zip(student.weights, theirs, strict=True):
        assert ours.grad.any() and torch.allclose(ours.grad, other.grad, atol=2e-3), kind
    served = actor(folder, adapter=str(adapter))
    for reply in workers.each(served, [*map(Request.of, QUERIES)], len(QUERIES)):
        likeliest = plain_logits(plain, reply.sampled).argmax(-1).tolist()
        assert list(reply.sampled.tokens) == likeliest, kind
    return student


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4_text", "gemma4", "mistral3"])
def test_per_layer_head_sizes_and_models_that_also_read_images(tmp_path, kind):
    assert tree.enabled(check(tmp_path, kind, checkpointing=True).model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama4_text", {}),
        ("llama4_text", {"no_rope_layers": [0] * 4}),  # its queries grow with their place
        ("qwen2_moe", {}),  # only its mask tells of its window
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16}),
    ],
)
def test_attention_that_changes_further_on_stays_out_of_the_tree(tmp_path, kind, changes):
    assert not tree.enabled(check(tmp_path, kind, **changes).model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["phimoe", "laguna", "mamba", "seed_oss"])
def test_routers_mixers_and_dropout_do_not_spoil_an_adapter(tmp_path, kind):
    check(tmp_path, kind, checkpointing=True)


@pytest.mark.skipif("AVATAR_ARCHITECTURES" not in os.environ, reason="set AVATAR_ARCHITECTURES=1")
def test_every_architecture_that_is_named_as_safe_is_so(tmp_path):
    for kind in sorted(tree.PADDED):
        assert tree.enabled(check(tmp_path, kind).model) == (kind in tree.TREE), kind


@pytest.mark.slow
def test_a_models_own_repetition_penalty_is_not_applied(tmp_path):
    folder = tiny.of_type(tmp_path, "gemma2")
    before = actor(folder, max_output_tokens=30)(Request.of("Hi")).sampled.tokens
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 9.0}))
    again = shutil.copytree(folder, "again")
    assert actor(again, max_output_tokens=30)(Request.of("Hi")).sampled.tokens == before


def test_padded_rows_follow_their_seeds_choices_and_openers(tmp_path):
    folder = tiny.of_type(tmp_path, "gemma2")
    served, plain = actor(folder, temperature=1), tiny.auto_class("gemma2").from_pretrained(folder)
    requests = [Request.of(query, sample=n) for n, query in enumerate(QUERIES * 2)]
    replies = list(workers.each(served, requests, len(requests)))
    assert len({reply.sampled.tokens for reply in replies}) > len(QUERIES)
    turn = served(requests[1]).sampled
    wanted = plain_logits(plain, turn).log_softmax(-1)[range(len(turn.tokens)), turn.tokens]
    assert turn.tokens == replies[1].sampled.tokens
    assert turn.logprobs == pytest.approx(wanted.tolist(), abs=1e-3)
    assert served(Request.of("Hi", choices=("red fox", "red hen"))).text in ("red fox", "red hen")
    assert 0 < served(Request.of("Hi", openers=("a", "b"))).confidence < 1
    assert actor(folder, temperature=1, extra={"top_p": 0.9})(requests[0]).output_tokens


def test_padded_rows_count_in_full_against_the_tokens_on_a_device(tmp_path):
    folder = tiny.of_type(tmp_path, "gemma2")
    student = Student(Spec(str(folder), None, None, LoraShape(), Train(device_tokens=100), 0), None)
    sizes = []
    student.model.get_input_embeddings().register_forward_hook(
        lambda module, given, output: sizes.append(given[0].numel())
    )
    items = [losses.Item(Sampled([*range(5, 45), 100 + n], [7])) for n in range(8)]
    student.backward(items, losses.Objective(8))
    assert sizes == [82] * 4
