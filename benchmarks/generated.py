"""Generated tasks for what the real ones do not cover. Their queries are synthetic.

python benchmarks/generated.py FOLDER
"""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path

Edges = dict[str, dict[str, list[str]]]
Row = tuple[str, str, list[str]]  # the anchor that decides the split, the query, the answers

NOUNS = """
album anthem architect army artist author award band bank battle birthplace book border brand
bridge builder campus capital captain carrier castle champion channel chef church city climate
coach colour company composer country creator crew currency designer dialect director district
doctor editor emblem employer engine factory festival flag forest founder genre governor guide
harbour heir host inventor island judge label lake language lawyer leader league library mascot
mayor mentor mountain museum narrator neighbour network opponent owner painter partner patron
pilot planet producer publisher region religion rival river school sculptor ship singer sponsor
stadium station student studio successor supplier teacher temple theatre translator village
""".split()  # noqa: SIM905
MODIFIERS = ["first", "former", "main", "official"]


def names(rng: random.Random, count: int) -> list[str]:
    def word() -> str:
        return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3))

    return list(dict.fromkeys(f"{word()} {word()}".title() for _ in range(count)))


def graph(rng: random.Random, entities: list[str], relations: list[str], degree: int) -> Edges:
    """Relations and targets both have skewed frequencies, so there are hubs and a long tail."""
    edges: Edges = defaultdict(lambda: defaultdict(list))
    count = degree * len(entities)
    kinds = rng.choices(relations, [1 / (n + 10) for n in range(len(relations))], k=count)
    targets = rng.choices(entities, [(n + 3) ** -0.8 for n in range(len(entities))], k=count)
    for relation, target in zip(kinds, targets, strict=True):
        edges[rng.choice(entities)][relation].append(target)
    return edges


def many_relations(rng: random.Random) -> tuple[list[str], Edges, list[Row]]:
    """One to three hops over 400 relations; 20 common ones are asked for by an unrelated word."""
    relations = rng.sample([f"{m}_{n}" for m in MODIFIERS for n in NOUNS], 400)
    jargon = {r: names(rng, 1)[0].split()[0].lower() for r in relations[:100:5]}
    entities = names(rng, 5000)
    edges, rows = graph(rng, entities, relations, 6), []
    while len(rows) < 3000:
        anchor = rng.choice(entities)
        phrase, reached = anchor, [anchor]
        for _ in range(rng.choice((1, 2, 2, 3))):
            if not (ways := list(edges[rng.choice(reached)])):
                break
            relation = rng.choice(ways)
            reached = sorted({end for node in reached for end in edges[node].get(relation, ())})
            said = jargon.get(relation, relation.replace("_", " "))
            simple = not phrase.startswith("the ") and rng.random() < 0.5
            phrase = f"{phrase}'s {said}" if simple else f"the {said} of {phrase}"
        if phrase != anchor:
            frame = rng.choice(("What is {}?", "Tell me {}.", "{}?"))
            rows.append((anchor, frame.format(phrase), reached))
    return entities, edges, rows


def two_conditions(rng: random.Random) -> tuple[list[str], Edges, list[Row]]:
    """Two named values of one pool, so only the words tell which relation each belongs to."""
    relations = rng.sample(NOUNS, 12)
    entities = names(rng, 3100)
    values, items = entities[:100], entities[100:]
    edges: Edges = {i: {r: [rng.choice(values)] for r in rng.sample(relations, 5)} for i in items}
    frames = ("Which one has the {} {} and the {} {}?", "Find what has {} {}, with {} {} too.")
    rows = []
    for item in rng.sample(items, 2000):
        (first, (a,)), (second, (b,)) = rng.sample(list(edges[item].items()), 2)
        both = [i for i in items if edges[i].get(first) == [a] and edges[i].get(second) == [b]]
        rows.append((item, rng.choice(frames).format(first, a, second, b), both))
    return entities, edges, rows


def nothing_to_learn(rng: random.Random) -> tuple[list[str], Edges, list[Row]]:
    """Half of the queries name their answer, which BM25 finds; the other answers are random."""
    entities = names(rng, 2000)
    rows = []
    for named in rng.sample(entities, 1500):
        answer = named if rng.random() < 0.5 else rng.choice(entities)
        rows.append((named, f"{' '.join(rng.sample(NOUNS, 5))} {named}", [answer]))
    return entities, graph(rng, entities, NOUNS[:10], 3), rows


TASKS = {
    "many-relations": many_relations,
    "two-conditions": two_conditions,
    "nothing-to-learn": nothing_to_learn,
}


def write(name: str, folder: Path) -> Path:
    rng = random.Random(0)
    entities, edges, rows = TASKS[name](rng)
    split_of = {e: rng.choices(("train", "val", "test"), (3, 1, 1))[0] for e in entities}
    ids = {entity: str(n) for n, entity in enumerate(rng.sample(entities, len(entities)))}
    files: dict[str, list[dict[str, object]]] = defaultdict(list)
    files["nodes"] = [{"id": ids[entity], "name": entity} for entity in entities]
    files["edges"] = [
        {"source": ids[source], "relation": relation, "target": ids[target]}
        for source, ways in edges.items()
        for relation, targets in ways.items()
        for target in targets
    ]
    for anchor, query, answers in {row[1]: row for row in rows}.values():
        files[split_of[anchor]].append({"query": query, "answer_ids": [ids[a] for a in answers]})
    folder.mkdir(parents=True, exist_ok=True)
    for stem, records in files.items():
        (folder / f"{stem}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    (folder / "task.toml").write_text("synthetic = true\n")
    return folder


if __name__ == "__main__":
    for task in TASKS:
        print(write(task, Path(sys.argv[1], task)))
