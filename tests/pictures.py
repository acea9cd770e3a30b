"""Small images, and image encoders with random weights. They test plumbing, and never quality."""

import random
from functools import cache
from pathlib import Path

from conftest import write_jsonl
from PIL import Image

WORDS = ["[pad]", "[unk]", "a", "red", "blue", "mug", "tile", "number"]


def tile(number, size=(32, 32)):
    """Four blocks of colours that the number decides."""
    blocks = Image.frombytes("RGB", (2, 2), random.Random(number).randbytes(12))
    return blocks.resize(size, Image.Resampling.NEAREST)


def tiles(folder, count=24, text=True):
    """A task whose queries are noisy copies of its nodes' images, and a few in words."""
    folder = Path(folder)
    for name in ("images", "asked"):
        (folder / name).mkdir(parents=True)
    nodes, rows = [], []
    for n in range(count):
        tile(n).save(folder / f"images/{n}.png")
        tile(n).save(folder / f"asked/{n}.jpg", quality=95)
        nodes.append({"id": f"t{n}", "text": f"tile number{n}" * text, "image": f"images/{n}.png"})
        rows.append({"image": f"asked/{n}.jpg", "answer_ids": [f"t{n}"]})
    write_jsonl(folder / "nodes.jsonl", nodes)
    for split, own in (("train", rows[::3]), ("val", rows[1::3]), ("test", rows[2::3])):
        write_jsonl(folder / f"{split}.jsonl", own)
    return folder


@cache
def tiny_encoder(folder, kind):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 2
    ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    text = sizes | ends | {"vocab_size": len(WORDS), "max_position_embeddings": 8}
    vision = sizes | {"image_size": 28, "patch_size": 2}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    transformers.AutoModel.from_config(config).save_pretrained(path := Path(folder, kind))
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[unk]")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[pad]")
    fast.save_pretrained(path)
    square = {"height": 28, "width": 28}
    if kind == "clip":
        processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=square)
    else:
        processor = transformers.SiglipImageProcessorPil(size=square)
    processor.save_pretrained(path)
    return str(path)
