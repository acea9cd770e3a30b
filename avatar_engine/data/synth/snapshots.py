"""Queries for nodes that have nothing but an image: each is a part of one, to find the whole by."""

import random
from pathlib import Path

from avatar_engine.core import images
from avatar_engine.retrieval.knowledge.nodes import Nodes

_LEAST_SIDE, _MOST_SIDE = 0.4, 0.8


def snapshot_rows(
    nodes: Nodes, folder: Path, shares: dict[str, float], queries: int, seed: int
) -> dict[str, list[dict[str, object]]]:
    """By split. No node has more than one, so none is the answer in two splits."""
    rng = random.Random(seed)
    chosen = rng.sample(nodes.with_images.tolist(), min(queries, len(nodes.with_images)))
    copies: dict[str, list[str]] = {}
    for node in nodes.with_images.tolist():
        copies.setdefault(nodes.image_keys[node], []).append(nodes.ids[node])

    def row(node: int) -> dict[str, object]:
        side = rng.uniform(_LEAST_SIDE, _MOST_SIDE)
        left, top = rng.uniform(0, 1 - side), rng.uniform(0, 1 - side)
        part = images.for_model(nodes.unchanged_image(node), (left, top, left + side, top + side))
        image = images.write_image(part, folder)
        return {"query": "", "image": image, "answer_ids": copies[nodes.image_keys[node]]}

    splits, start, share_so_far = {}, 0, 0.0
    for split, share in shares.items():
        share_so_far += share
        end = round(share_so_far * len(chosen))
        splits[split], start = [*map(row, chosen[start:end])], end
    return splits
