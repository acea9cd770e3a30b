"""Writing a Llama model as GGUF, where Ollama's own converter would misread its tokenizer.

That converter knows how a tokenizer splits words only from a pattern in its file. For one that has
none, such as SmolLM2's, it guesses, and the model then reads tokens that it was never trained on.
"""

import json
from pathlib import Path
from typing import Any

import gguf
import safetensors.torch

from avatar_engine.models.local.template import Template

_SPLITTERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}
_ARCHITECTURE = gguf.MODEL_ARCH.LLAMA


def is_needed(folder: Path, config: dict[str, Any]) -> bool:
    is_plain = config["model_type"] == "llama" and not config.get("rope_scaling")
    return is_plain and _splitter(folder) is not None


def write(folder: Path, config: dict[str, Any], template: Template, path: Path) -> None:
    """In 16 bits, from the checkpoint in `folder`."""
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURE])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    _describe_layers(writer, config)
    _describe_tokens(writer, folder, template, config["vocab_size"])
    names = gguf.get_tensor_name_map(_ARCHITECTURE, config["num_hidden_layers"])
    for file in sorted(folder.glob("*.safetensors")):
        for name, tensor in safetensors.torch.load_file(file).items():
            if ".q_proj." in name or ".k_proj." in name:  # llama.cpp rotates neighbouring rows
                halves = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2))
                tensor = halves.transpose(1, 2).flatten(0, 2)
            values = tensor.half() if tensor.ndim > 1 else tensor.float()
            writer.add_tensor(names.get_name(name, (".weight", ".bias")) or name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _splitter(folder: Path) -> str | None:
    given = json.loads((folder / "tokenizer.json").read_bytes())["pre_tokenizer"] or {}
    return _SPLITTERS.get(tuple(step.get("type") for step in given.get("pretokenizers", [given])))


def _describe_layers(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    for key, add in {
        "num_hidden_layers": writer.add_block_count,
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rope_theta": writer.add_rope_freq_base,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
    }.items():
        add(config[key])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(config["head_dim"])


def _describe_tokens(writer: gguf.GGUFWriter, folder: Path, template: Template, count: int) -> None:
    """The model may have rows for more tokens than there are."""
    tokenizer = template.tokenizer
    types = [gguf.TokenType.NORMAL] * len(tokenizer)
    for number, token in tokenizer.added_tokens_decoder.items():
        types[number] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    spare = [f"[PAD{number}]" for number in range(len(tokenizer), count)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitter(folder) or "")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))) + spare)
    writer.add_token_types([*map(int, types + [gguf.TokenType.UNUSED] * len(spare))])
    special = gguf.SpecialVocab(folder, load_merges=True)
    special.add_special_token["bos"] = template.adds_bos
    special.add_to_gguf(writer, quiet=True)
