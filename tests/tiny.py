"""A real transformer, small enough to train in a second. Its first weights are random.

It has SmolLM2's tokenizer and chat template, and tests machinery, not quality.
"""

import json
from pathlib import Path

import avatar_engine as ae

COLOURS = ["red", "green", "blue", "black", "white"]
TOWNS = ["Aston", "Bexley", "Corby", "Dover", "Epsom"]
NAMES = [
    f"{a}{b}" for a in ("Ba", "Ke", "Lo", "Mi", "Nu", "Ro") for b in ("dan", "lim", "rek", "sol")
]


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
