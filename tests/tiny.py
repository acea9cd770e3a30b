"""A real transformer, small enough to train in a second. Its first weights are random.

It has SmolLM2's commonest tokens and chat template, and tests machinery, not quality.
"""

import json
import shutil
from pathlib import Path

import avatar_engine as ae

COLOURS = ["red", "green", "blue", "black", "white"]
TOWNS = ["Aston", "Bexley", "Corby", "Dover", "Epsom"]
NAMES = [
    f"{a}{b}" for a in ("Ba", "Ke", "Lo", "Mi", "Nu", "Ro") for b in ("dan", "lim", "rek", "sol")
]


def commonest_tokens(source, folder, count=6000):
    """Copy a BPE tokenizer without its rarer tokens, on which a tiny model would spend its time."""
    tokenizer = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    bpe = tokenizer["model"]
    bpe["vocab"] = {token: n for token, n in bpe["vocab"].items() if n < count}
    bpe["merges"] = [pair for pair in bpe["merges"] if pair.replace(" ", "") in bpe["vocab"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(source / "tokenizer_config.json", folder)
    return folder


def make(folder, tokenizer, kind="Llama", **changes):
    import torch
    import transformers

    words = transformers.AutoTokenizer.from_pretrained(tokenizer)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=len(words), eos_token_id=words.eos_token_id, pad_token_id=0, **shape | changes
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def bytewise(template=None, special=()):
    """A tokenizer with a token for each byte, whose models are quick to build and to run."""
    import tokenizers
    import transformers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: n for n, token in enumerate(["<pad>", "<|im_end|>", "<s>", *letters])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<|im_end|>", bos_token="<s>"
    )
    words.add_tokens(list(special), special_tokens=True)
    words.chat_template = template
    return words


_SIZES = {
    4: "num_hidden_layers n_layer n_head num_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_value_heads patch_size mm_tokens_per_image",
    2: "num_key_value_heads num_experts_per_tok moe_k max_window_layers sliding_window_pattern "
    "linear_num_key_heads bos_token_id",
    1: "n_group n_groups topk_group first_k_dense_replace eos_token_id",
    0: "pad_token_id",
    8: "head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim floor_scale "
    "linear_value_head_dim mamba_n_heads mamba_d_head mamba_d_state mamba_num_heads "
    "mamba_head_dim ssm_state_size state_size hidden_size_per_layer_input",
    16: "sliding_window attention_chunk_size moe_intermediate_size shared_intermediate_size "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank "
    "q_lora_rank mamba_chunk_size chunk_size image_size",
    32: "hidden_size n_embd mm_embed_dim",
    64: "intermediate_size intermediate_size_mlp mamba_d_ssm",
    400: "vocab_size vocab_size_per_layer_input",
}
_INSIDE = {
    "gemma3": {"text_config": "gemma3_text", "vision_config": "siglip_vision_model"},
    "gemma4": {"text_config": "gemma4_text", "vision_config": "gemma4_vision"},
    "gemma4_unified": {"text_config": "gemma4_unified_text"},
    "mistral3": {"text_config": "ministral3", "vision_config": "pixtral"},
}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 |= {"global_head_dim": 16, "num_kv_shared_layers": 2}
_OWN = {"gemma4_text": _GEMMA4, "gemma4_unified_text": _GEMMA4}
_OWN |= {kind: {"layer_types": ["conv", "full_attention"] * 2} for kind in ("lfm2", "lfm2_moe")}
_OWN |= {kind: {"num_key_value_heads": 4} for kind in ("deepseek_v2", "deepseek_v3")}
_OWN["granitemoehybrid"] = {"layer_types": ["mamba", "attention"] * 2}


def _shrunk(kind, **changes):
    import dataclasses

    import transformers

    made = transformers.CONFIG_MAPPING[kind]
    usual = {name: size for size, names in _SIZES.items() for name in names.split()}
    usual |= {"initializer_range": 0.2, "use_sliding_window": True}
    shape = {f.name: usual[f.name] for f in dataclasses.fields(made) if f.name in usual}
    shape |= {name: _shrunk(inner) for name, inner in _INSIDE.get(kind, {}).items()}
    return made(**shape | _OWN.get(kind, {}) | changes)


def of_type(folder, kind, words=None, **changes):
    """A model of any of transformers' types. Its windows and chunks are of 16 tokens."""
    import torch

    torch.manual_seed(0)
    auto_class(kind).from_config(_shrunk(kind, **changes)).save_pretrained(folder)
    (words or bytewise()).save_pretrained(folder)
    return Path(folder).absolute()


def auto_class(kind):
    import transformers

    if kind == "mistral3":
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def people(folder="people"):
    """A task folder. Each person likes a colour, lives in a town and has a partner."""
    edges, splits = [], {"train": [], "val": [], "test": []}
    for n, name in enumerate(NAMES):
        colour, town = COLOURS[n % 5], TOWNS[n * 2 % 5]
        edges += [
            (name, "likes", colour),
            (name, "lives_in", town),
            (name, "partner", NAMES[n ^ 1]),
        ]
        rows = splits["train" if n < 16 else "val" if n < 20 else "test"]
        rows.append({"query": f"{name} likes which colour", "answer_ids": [colour]})
        rows.append({"query": f"{name} lives in which town", "answer_ids": [town]})
    files = splits | {
        "nodes": [{"id": name, "name": name} for name in (*NAMES, *COLOURS, *TOWNS)],
        "edges": [dict(zip(("source", "relation", "target"), e, strict=True)) for e in edges],
    }
    Path(folder).mkdir()
    for stem, rows in files.items():
        Path(folder, f"{stem}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(folder)


def settings(student, **more):
    small = {
        "student": f"hf:{student}",
        "embedding_model": "none",
        "progress": False,
        "max_steps": 2,
        "roles": {"student": {"dtype": "float32", "max_output_tokens": 12}},
        "distill": {"passes": 1, "learning_rate": 0.01, "batch_tokens": 200},
        "rl": {"rounds": 1, "pool": 4, "batch": 4, "group": 4, "passes": 1},
    }
    return small | {
        k: small[k] | v if isinstance(small.get(k), dict) else v for k, v in more.items()
    }


def evolve(task, student, **more):
    return ae.evolve(task, **{"epochs": 0} | settings(student, **more))


def weights(run):
    from safetensors.torch import load_file

    folder = run.path / "adapters" / run.record.stages[-1].adapter.id
    return load_file(folder / "adapter_model.safetensors")


def same(first, second, tolerance=1e-6):
    a, b = weights(first), weights(second)
    return all((a[name] - b[name]).abs().max() <= tolerance for name in a)


WITH_TOOLS = """\
{%- if tools or messages[0].role == "system" %}<|im_start|>system
{% if messages[0].role == "system" %}{{ messages[0].content }}{% endif %}
{%- for tool in tools or [] %}{{ "\\nTool: " }}{{ tool | tojson }}{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages if message.role != "system" %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] %}{{ "\\n" if message.content or not loop.first }}\
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
"""A chat template with its own form for tools, calls and results."""


def with_template(student, template=WITH_TOOLS, folder="native"):
    shutil.copytree(student, folder)
    Path(folder, "chat_template.jinja").write_text(template)
    return Path(folder).absolute()


def watch_training(monkeypatch):
    """The list of what fine-tuning will read and learn to write, as pairs of texts."""
    from avatar_engine.train.stage import StageTrainer

    seen, step = [], StageTrainer.step

    def watched(self, items, *given):
        decode = self.student.template.tokenizer.decode
        if self.name == "distill":
            seen.extend((decode(x.turn.prompt), decode(x.turn.tokens[:-1])) for x in items)
        return step(self, items, *given)

    monkeypatch.setattr(StageTrainer, "step", watched)
    return seen
