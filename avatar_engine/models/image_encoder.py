"""A CLIP or SigLIP checkpoint: vectors for texts, for images, and for regions of images."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from avatar_engine.core import images, workers
from avatar_engine.core.data import Array, digest, encodable
from avatar_engine.core.errors import InputError, missing_extra
from avatar_engine.core.failures import is_outage
from avatar_engine.models.embedding import ModelUnavailableError, file_hash, unit

DEFAULT_IMAGE_MODEL = "google/siglip-base-patch16-224"
GRID = 7
"""An image has so many regions across, and so many down."""

_VERSION = "2"  # raise when images are embedded in another way
_PACKAGES = ("torch", "transformers", "PIL")
_INDEX = "model.safetensors.index.json"
_SETTINGS = (
    "config.json", "preprocessor_config.json", "processor_config.json", _INDEX,
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "spiece.model", "tokenizer.model", "vocab.json", "merges.txt",
)  # fmt: skip
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_DECODED_SIDE = 768
_LONGEST_ASPECT = 16  # CLIP scales up the shorter side, which would make a thin image enormous
_TEXT_BATCH, _MAX_CHARACTERS = 16, 2000


class ImageEncoder:
    """A model on the Hugging Face hub, or a folder. Its weights are loaded when first needed.

    It is an `Embedder` of texts. If `paid`, their vectors are kept on disk, as each takes as long
    as a call to a server. `files` are what another folder needs to be this model.
    """

    def __init__(self, name: str, paid: bool) -> None:
        for package in (each for each in _PACKAGES if find_spec(each) is None):
            raise missing_extra("searching images", "images", ModuleNotFoundError(name=package))
        self.name, self.paid, self.files = name, paid, _files(name)
        self.key = digest([_VERSION, *map(file_hash, self.files)])
        self._lock = threading.Lock()

    def warm(self) -> None:
        with self._lock:
            _ = self._parts

    def embed(self, texts: Sequence[str]) -> Array:
        cut = [encodable(text[:_MAX_CHARACTERS]).lower() for text in texts]
        batches = (cut[start : start + _TEXT_BATCH] for start in range(0, len(cut), _TEXT_BATCH))
        return unit(np.concatenate([*map(self._embed_texts, batches)]))

    def _embed_texts(self, texts: list[str]) -> Array:
        """SigLIP was trained on texts that are padded to their full length, with no mask."""
        with self._lock:
            tokenizer, _, model = self._parts
            is_padded = model.config.model_type.startswith("siglip")
            tokens = tokenizer(
                texts,
                padding="max_length" if is_padded else True,
                max_length=model.config.text_config.max_position_embeddings,
                truncation=True,
                return_attention_mask=not is_padded,
                return_tensors="pt",
            )
            return _array(model.get_text_features(**tokens.to(model.device)).pooler_output)

    def embed_images(
        self, sources: Sequence[str], box: images.Box | None = None
    ) -> tuple[Array, Array]:
        """A unit vector for each image, and one for each of its regions, from the same pass."""
        decoded = list(workers.each(partial(_decoded, box=box), sources, workers.cores()))
        with self._lock:
            _, processor, model = self._parts
            pixels = processor(images=decoded, return_tensors="pt").to(model.device, model.dtype)
            passes = {"siglip": _siglip_pass, "clip": _clip_pass}
            whole, regions = passes.get(model.config.model_type, _plain_pass)(model, pixels)
            return _array(whole), _array(regions)

    @cached_property
    def _parts(self) -> tuple[Any, Any, Any]:
        """The tokenizer, the image processor and the model."""
        from avatar_engine.models.local.hf import load

        folder = str(self.files[0].parent)
        try:
            tokenizer, model = load(folder, "ZeroShotImageClassification", None, None)
            import transformers

            return tokenizer, transformers.AutoImageProcessor.from_pretrained(folder), model
        except (InputError, OSError, ValueError) as error:
            cause = str(error).splitlines()[0].replace(folder, self.name)
            raise _unavailable(self.name, cause) from None


def _decoded(source: str, box: images.Box | None) -> Any:
    image = images.decode(source, _DECODED_SIDE, box)
    longest = _LONGEST_ASPECT * min(image.size)
    return image.resize([min(side, longest) for side in image.size])


# A region's vector is the model's own pooling, over the patches of that region alone.


def _siglip_pass(model: Any, pixels: Any) -> tuple[Any, Any]:
    """Its head is written out, so that the image and its regions share the keys and values."""
    import torch
    from torch.nn.functional import linear

    vision = model.vision_model
    states = vision.encoder(inputs_embeds=vision.embeddings(pixels["pixel_values"]))
    patches, head = vision.post_layernorm(states.last_hidden_state), vision.head
    weights, biases = head.attention.in_proj_weight.chunk(3), head.attention.in_proj_bias.chunk(3)
    heads = (head.attention.num_heads, head.attention.head_dim)
    probe = linear(head.probe[0, 0], weights[0], biases[0]).unflatten(0, heads)
    by_head = (probe[:, :, None] * weights[1].unflatten(0, heads)).sum(dim=1)
    logits = linear(patches, by_head) / heads[1] ** 0.5
    values = linear(patches, weights[2], biases[2]).unflatten(2, heads)
    groups = ((logits[:, None], values[:, None]), (_windows(logits), _windows(values)))
    attended = [(own.softmax(dim=2)[..., None] * theirs).sum(dim=2) for own, theirs in groups]
    pooled = head.attention.out_proj(torch.cat(attended, dim=1).flatten(2))
    pooled = pooled + head.mlp(head.layernorm(pooled))
    return pooled[:, 0], pooled[:, 1:]


def _clip_pass(model: Any, pixels: Any) -> tuple[Any, Any]:
    """Its last layer pools into the first token."""
    import torch

    vision, output = (
        model.vision_model,
        model.get_image_features(**pixels, output_hidden_states=True),
    )
    states = output.hidden_states[-2]
    first = states[:, None, :1].expand(-1, GRID**2, -1, -1)
    tokens = torch.cat([first, _windows(states[:, 1:])], dim=2).flatten(0, 1)
    pooled = vision.post_layernorm(vision.encoder.layers[-1](tokens, None)[:, 0])
    return output.pooler_output, model.visual_projection(pooled).unflatten(0, (-1, GRID**2))


def _plain_pass(model: Any, pixels: Any) -> tuple[Any, Any]:
    """For a model whose patches lie on no fixed grid, each region is the whole."""
    whole = model.get_image_features(**pixels).pooler_output
    return whole, whole[:, None].expand(-1, GRID**2, -1)


def _windows(patches: Any) -> Any:
    """From the shape (images, patches, ...) to (images, regions, patches, ...)."""
    side = round(patches.shape[1] ** 0.5)
    width = -(-side // GRID)
    lines = np.linspace(0, side - width, GRID).round().astype(int)[:, None] + np.arange(width)
    places = side * lines[:, None, :, None] + lines[None, :, None, :]
    return patches[:, places.reshape(GRID**2, -1)]


def _array(vectors: Any) -> Array:
    return unit(vectors.float().cpu().numpy())


def _files(name: str) -> list[Path]:
    """The network is used only if the model is not on disk."""
    if Path(name).is_dir():
        files = _in_folder(Path(name))
    else:
        from huggingface_hub import try_to_load_from_cache

        config = None
        with suppress(ValueError):  # it is no model's name, which the download will say
            config = try_to_load_from_cache(name, "config.json")
        files = _in_folder(Path(config).parent) if isinstance(config, str) else []
        files = files or _in_folder(_downloaded(name))
    if not files:
        raise _unavailable(name, "it lacks weights, config.json or an image processor's settings")
    return files


def _downloaded(name: str) -> Path:
    """File by file, since not every mirror lists them. The weights come last, so that a download
    which has them is whole."""
    from huggingface_hub import hf_hub_download

    def get(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file))
        except Exception as error:  # noqa: BLE001 - the hub lets its client's errors through
            if file == "config.json" or is_outage(error):
                raise _unavailable(name, f"cannot get {file}: {type(error).__name__}") from None
        return None

    config, *_ = [get(file) for file in _SETTINGS]
    assert config is not None
    if _has_settings(config.parent):
        shards = _shards(config.parent)
        for file in shards or _WEIGHTS:
            if get(file) and not shards:
                break
    return config.parent


def _in_folder(folder: Path) -> list[Path]:
    """None of them, unless it has a whole model."""
    weights = _shards(folder) or [name for name in _WEIGHTS if (folder / name).is_file()][:1]
    if not (weights and all((folder / name).is_file() for name in weights)):
        return []
    files = (folder / name for name in (*weights, *_SETTINGS))
    return [path for path in files if path.is_file()] if _has_settings(folder) else []


def _has_settings(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("*processor_config.json"))


def _shards(folder: Path) -> list[str]:
    """The files of a model whose weights are in several."""
    with suppress(OSError, ValueError, KeyError):
        listed = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        return sorted({Path(name).name for name in listed})
    return []


def _unavailable(name: str, cause: str) -> ModelUnavailableError:
    return ModelUnavailableError(
        f"cannot use the image model {name} ({cause}). --image-model takes a CLIP or SigLIP model "
        "on Hugging Face, or a folder that holds one. To go without images, put images = false in "
        "task.toml."
    )
