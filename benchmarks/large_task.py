"""Generated retrieval tasks in the shape of STaRK's Prime and MAG. They measure cost, not quality.

python benchmarks/large_task.py prime|mag FOLDER [--share 0.1]

Degrees and word frequencies follow power laws, and text lengths a log-normal law. Edges are
distinct and one-way. A node's vector is the mean of the real embedding model's vectors for the
words of its topics, so that queries' vectors, which are computed, bear on them.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from avatar_engine.models.cache import cached_array
from avatar_engine.models.embedding import DEFAULT_MODEL, OnnxEmbedder, unit

QUERIES = {"train": 1000, "val": 300, "test": 300}
VOCABULARY, TOPICS, TOPIC_WORDS, KEY_WORDS, BLOCK = 600_000, 2000, 24, 10, 20_000
SYLLABLES = [a + b for a in "bdfghklmnprstvz" for b in ("a", "e", "i", "o", "u", "an", "or")]


class Shape(NamedTuple):
    """A type has a count, a name's words and a text's mean words. A relation has its types."""

    types: dict[str, tuple[int, int, int]]
    relations: dict[str, tuple[str, str, int]]
    candidates: tuple[str, ...] = ()


SHAPES = {
    "prime": Shape(
        {
            "disease": (17_000, 3, 400),
            "gene": (27_600, 2, 300),
            "drug": (8_000, 2, 300),
            "pathway": (2_500, 4, 250),
            "phenotype": (15_300, 3, 12),
            "anatomy": (14_000, 3, 12),
            "process": (28_600, 4, 12),
            "function": (11_200, 4, 12),
            "component": (4_200, 3, 12),
            "exposure": (900, 2, 12),
        },
        {
            "expressed in": ("gene", "anatomy", 3_036_000),
            "synergistic with": ("drug", "drug", 2_672_000),
            "interacting with": ("gene", "gene", 642_000),
            "involved in": ("gene", "process", 290_000),
            "presenting": ("disease", "phenotype", 300_000),
            "associated with": ("gene", "disease", 168_000),
            "located in": ("gene", "component", 167_000),
            "performing": ("gene", "function", 139_000),
            "causing": ("drug", "phenotype", 130_000),
            "parent of": ("process", "process", 106_000),
            "member of": ("gene", "pathway", 85_000),
            "subtype of": ("disease", "disease", 150_000),
            "contraindicated in": ("drug", "disease", 61_000),
            "absent from": ("gene", "anatomy", 40_000),
            "targeting": ("drug", "gene", 51_000),
            "indicated for": ("drug", "disease", 24_000),
            "linked to": ("exposure", "disease", 9_000),
            "part of": ("anatomy", "anatomy", 30_000),
        },
    ),
    "mag": Shape(
        {
            "author": (1_130_000, 2, 8),
            "institution": (8_700, 3, 8),
            "field": (60_000, 2, 8),
            "paper": (701_300, 9, 180),
        },
        {
            "affiliated with": ("author", "institution", 2_000_000),
            "citing": ("paper", "paper", 10_000_000),
            "about": ("paper", "field", 14_400_000),
            "written by": ("paper", "author", 13_600_000),
        },
        ("paper",),
    ),
}


def made_up(numbers):
    parts, base = pa.array(SYLLABLES), len(SYLLABLES)
    return pc.binary_join_element_wise(
        *(parts.take(numbers // base**n % base) for n in range(3)), ""
    )


def skewed(rng, size, count, power):
    """Ranks below `size`, whose frequency falls as rank ** -power."""
    low, high = 1.0, (size + 1.0) ** (1 - power)
    return np.minimum(
        rng.uniform(*sorted([low, high]), count) ** (1 / (1 - power)) - 1, size - 1
    ).astype(np.int64)


def joined(vocabulary, words, sizes):
    lists = pa.LargeListArray.from_arrays(np.append(0, sizes.cumsum()), vocabulary.take(words))
    return pc.binary_join(lists, " ")


class Language:
    """Real words, commonest first, and then made-up ones. Topics are sets of the real ones."""

    def __init__(self, rng, most):
        model = OnnxEmbedder(DEFAULT_MODEL)
        known = json.loads(model.files["tokenizer.json"].read_bytes())["model"]["vocab"]
        real = [w for w in sorted(known, key=known.get) if w.isascii() and w.isalpha() and w[1:]]
        real = real[:most]
        vectors = cached_array("benchmark", f"{model.key}{most or ''}", lambda: model.embed(real))
        self.vectors, self.rng = unit(vectors - vectors.mean(axis=0)), rng
        self.words = pa.concat_arrays([pa.array(real), made_up(np.arange(VOCABULARY - len(real)))])
        centres = self.vectors[rng.choice(np.arange(500, len(real)), TOPICS, replace=False)]
        self.topics = np.argsort(-centres @ self.vectors.T, axis=1)[:, :TOPIC_WORDS]

    def keys(self, count):
        """For each node, words of its main topic, and fewer of another."""
        topics = skewed(self.rng, TOPICS, (count, 2), 0.5)[
            :, (np.arange(KEY_WORDS) > 6).astype(int)
        ]
        return self.topics[topics, self.rng.integers(TOPIC_WORDS, size=topics.shape)]

    def texts(self, keys, mean):
        sizes = (self.rng.lognormal(-0.18, 0.6, len(keys)) * mean).astype(np.int64) + 4
        words = skewed(self.rng, VOCABULARY, sizes.sum(), 1.1)
        topical = np.flatnonzero(self.rng.random(len(words)) < 0.2)
        owners = np.repeat(np.arange(len(keys)), sizes)[topical]
        words[topical] = keys[owners, self.rng.integers(KEY_WORDS, size=len(owners))]
        return joined(self.words, words, sizes)

    def names(self, count, length):
        words = self.rng.integers(
            2000, VOCABULARY // (10 if length > 2 else 1), size=count * length
        )
        return pc.utf8_title(joined(self.words, words, np.full(count, length)))


def write_nodes(path, shape, share, language):
    """Returns each type's range of ids, and the nodes' names and key words."""
    ranges, names, keys, writer, start = {}, [], [], None, 0
    for kind, (count, name_words, text_words) in shape.types.items():
        ranges[kind] = range(start, start := start + round(count * share))
        for first in ranges[kind][::BLOCK]:
            ids = np.arange(first, min(first + BLOCK, start))
            keys.append(language.keys(len(ids)))
            names.append(language.names(len(ids), name_words))
            vectors = unit(sum(language.vectors[column] for column in keys[-1].T))
            columns = {"id": ids, "type": pa.repeat(kind, len(ids)), "name": names[-1]}
            columns["text"] = language.texts(keys[-1], text_words)
            columns["vector"] = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            table = pa.table(columns)
            writer = writer or pq.ParquetWriter(path, table.schema, use_dictionary=["type"])
            writer.write_table(table)
    writer.close()
    return ranges, pa.concat_arrays(names), np.concatenate(keys)


def write_edges(path, shape, share, ranges, rng):
    """Returns each relation's sources, in order, and targets."""
    found, popular = {}, {kind: rng.permutation(len(ids)) + ids[0] for kind, ids in ranges.items()}
    schema = pa.schema({"source": pa.int32(), "relation": pa.string(), "target": pa.int32()})
    with pq.ParquetWriter(path, schema) as writer:
        for relation, (*kinds, count) in shape.relations.items():
            sides, keys = [popular[kind] for kind in kinds], np.empty(0, np.int64)
            count = min(round(count * share), len(sides[0]) * len(sides[1]) // 2)
            while (lacking := count - len(keys)) > 0:
                source, target = (
                    side[skewed(rng, len(side), lacking + count // 20, power)]
                    for side, power in zip(sides, (0.4, 0.7), strict=True)
                )
                keys = np.sort(np.append(keys, source << 32 | target))
                keys = keys[np.append(True, keys[1:] != keys[:-1])]
            keys = np.delete(keys, rng.choice(len(keys), len(keys) - count, replace=False))
            source, target = found[relation] = np.array([keys >> 32, keys & 0xFFFFFFFF], np.int32)
            writer.write_table(
                pa.table([source, pa.repeat(relation, count), target], schema=schema)
            )
    return found


def queries(shape, ranges, names, keys, edges, language):
    """Up to two relations of one or two hops, filler, and too few key words to do without those."""
    rng, kinds = language.rng, shape.candidates or list(shape.types)[:3]

    def step(node):
        relations = [name for name, (kind, *_) in shape.relations.items() if node in ranges[kind]]
        for relation in rng.permutation(relations).tolist():
            first, last = edges[relation][0].searchsorted(np.int32([node, node + 1]))
            if last > first:
                return relation, int(edges[relation][1][rng.integers(first, last)])
        return None

    while True:
        kind = kinds[rng.integers(len(kinds))]
        answer, parts = ranges[kind][rng.integers(len(ranges[kind]))], []
        for relation, other in filter(
            None, (step(answer) for _ in range(rng.choice([0, 1, 1, 2, 2])))
        ):
            if rng.random() < 0.25 and (further := step(other)):
                relation, other = f"{relation} something {further[0]}", further[1]
            parts.append(f"is {relation} {names[other]}")
        told = rng.choice(keys[answer], 2 if parts else 5, replace=False)
        said = [*told, *skewed(rng, 2000, 10, 1.1)]
        parts.append("deals with " + " ".join(language.words.take(said).to_pylist()))
        yield {"query": f"Which {kind} {' and '.join(parts)}?", "answer_ids": [answer]}


def generate(name, folder, share=1.0):
    shape, rng = SHAPES[name], np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    language = Language(rng, 3000 if share < 0.01 else None)  # embedding them all takes a minute
    ranges, names, keys = write_nodes(folder / "nodes.parquet", shape, share, language)
    edges = write_edges(folder / "edges.parquet", shape, share, ranges, rng)
    made = queries(shape, ranges, names, keys, edges, language)
    for split, count in QUERIES.items():
        lines = (json.dumps(next(made)) + "\n" for _ in range(count))
        (folder / f"{split}.jsonl").write_text("".join(lines))
    candidates = json.dumps(shape.candidates)
    (folder / "task.toml").write_text(f"synthetic = true\ncandidates = {candidates}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=list(SHAPES))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--share", type=float, default=1.0, help="of the nodes and edges")
    given = parser.parse_args()
    generate(given.shape, given.folder, given.share)
