"""Embedding a folder of images, beside a plain batched transformers loop.

python benchmarks/image_embedding.py FOLDER [--images 96]

The loop runs as its documentation shows it, in float32, and then at its best batch size and number
type. The engine's time includes checking the files, embedding regions, and saving the vectors.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from PIL import Image
from ratios import record, seconds

import avatar_engine as ae
from avatar_engine.data.image_files import images_in
from avatar_engine.models.image_encoder import DEFAULT_IMAGE_MODEL, ImageEncoder
from avatar_engine.retrieval.knowledge.image_vectors import ImageVectors


@torch.inference_mode()
def plain_loop(model, processor, paths, batch):
    for start in range(0, len(paths), batch):
        images = [Image.open(path).convert("RGB") for path in paths[start : start + batch]]
        pixels = processor(images=images, return_tensors="pt").to(model.device, model.dtype)
        model.get_image_features(**pixels).pooler_output.cpu()


def engine(encoder, paths):
    kb = ae.KnowledgeBase(ae.Node(str(n), image=path) for n, path in enumerate(paths))
    ImageVectors(kb.nodes, kb.edge_list, lambda: encoder).of_nodes()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=96)
    given = parser.parse_args()
    paths = images_in(given.folder)[: given.images]
    encoder = ImageEncoder(DEFAULT_IMAGE_MODEL, paid=False)
    encoder.embed_images([str(paths[0])])
    processor = transformers.AutoImageProcessor.from_pretrained(DEFAULT_IMAGE_MODEL)
    device, loops = "cuda" if torch.cuda.is_available() else "cpu", {}
    for dtype in ("float32", "bfloat16"):
        model = transformers.AutoModel.from_pretrained(DEFAULT_IMAGE_MODEL, dtype=dtype).to(device)
        plain_loop(model, processor, paths[:1], 1)
        for batch in (16,) if dtype == "float32" else (4, 8, 32):
            loops[dtype, batch] = partial(plain_loop, model, processor, paths, batch)

    times = {name: [] for name in ("first", "second", *loops)}
    for _ in range(3):  # in turns, as the machine's speed drifts
        with tempfile.TemporaryDirectory() as os.environ["AVATAR_CACHE"]:
            times["first"].append(seconds(engine, encoder, paths))
            times["second"].append(seconds(engine, encoder, paths))
        for name, loop in loops.items():
            times[name].append(seconds(loop))
    each = {name: 1000 * min(own) / len(paths) for name, own in times.items()}
    best = min(loops, key=each.get)
    record("An image", each["first"], "ms", "a loop in float32", each["float32", 16])
    record("An image", each["first"], "ms", "a loop in {}, batch {}".format(*best), each[best])
    record("An image, the second time", each["second"], "ms", "the first time", each["first"])
