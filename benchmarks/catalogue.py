"""A generated shop whose queries have limits, superlatives and negations. They are synthetic.

python benchmarks/catalogue.py FOLDER

Some wordings are plain English, and some only this task's queries can explain, such as "flagship".
"""

import json
import random
import sys
from pathlib import Path

KINDS = ["laptop", "desk lamp", "backpack", "kettle", "camera", "tent", "keyboard", "blender"]
BRANDS = ["Norvik", "Altura", "Kestrel", "Brimley", "Oxbow", "Tamura"]
COLOURS = ["red", "black", "silver", "green", "white"]
EXTRAS = ["bluetooth", "a warranty", "a carry case", "a timer"]
ENDS = {
    "cheapest {}": ("price", min),
    "most expensive {}": ("price", max),
    "lightest {}": ("weight", min),
    "{} with the lowest weight": ("weight", min),
    "newest {}": ("year", max),
    "best rated {}": ("rating", max),
    "flagship {}": ("price", max),
}


def products(rng):
    for number in range(1500):
        kind, brand, colour = map(rng.choice, (KINDS, BRANDS, COLOURS))
        extras = rng.sample(EXTRAS, 2)
        yield {
            "id": f"p{number}",
            "name": f"{brand} {rng.choice('KMTX')}{rng.choice('DRZ')}-{100 + number} {kind}",
            "text": f"A {colour} {kind} by {brand}, with {' and '.join(extras)}.",
            "price": rng.randrange(1000, 90_000) / 100,
            "weight": rng.randrange(100, 5000) / 1000,
            "year": rng.randrange(2012, 2026),
            "rating": rng.randrange(200, 500) / 100,
            "about": {"kind": kind, "brand": brand, "colour": colour, "extras": extras},
        }


def condition(rng):
    """Its words, and a test of a product."""
    price, grams, year = (
        rng.randrange(1, 9) * 100,
        rng.randrange(1, 9) * 500,
        rng.randrange(2014, 2024),
    )
    brand, extra = rng.choice(BRANDS), rng.choice(EXTRAS)
    return rng.choice(
        [
            (f"under ${price}", lambda p: p["price"] < price),
            (f"for more than {price} dollars", lambda p: p["price"] > price),
            (f"between ${price} and ${price + 100}", lambda p: price <= p["price"] <= price + 100),
            (f"that weighs less than {grams} g", lambda p: p["weight"] * 1000 < grams),
            (f"heavier than {grams / 1000:g}kg", lambda p: p["weight"] * 1000 > grams),
            (f"from {year} or later", lambda p: p["year"] >= year),
            (f"made before {year}", lambda p: p["year"] < year),
            ("rated at least 4.5", lambda p: p["rating"] >= 4.5),
            (f"on a budget of {price}", lambda p: p["price"] <= price),
            (f"without {extra}", lambda p: extra not in p["about"]["extras"]),
            (f"not made by {brand}", lambda p: p["about"]["brand"] != brand),
        ]
    )


def queries(rng, shop):
    while True:
        about = rng.choice(shop)["about"]
        told = [*rng.choice([["brand"], ["colour"], ["colour", "brand"]]), "kind"]
        query = " ".join(about[key] for key in told)
        meets = [p for p in shop if all(p["about"][key] == about[key] for key in told)]
        wording = rng.choice([*ENDS, *[None] * len(ENDS)])
        query = wording.format(query) if wording else query
        for words, holds in (
            condition(rng) for _ in range(rng.choice([0, 1] if wording else [1, 2]))
        ):
            query, meets = f"{query} {words}", list(filter(holds, meets))
        if wording and meets:
            field, end = ENDS[wording]
            meets = [p for p in meets if p[field] == end(each[field] for each in meets)]
        if meets:
            yield query, [p["id"] for p in meets]


def write(folder):
    rng = random.Random(0)
    shop = list(products(rng))
    made = queries(rng, shop)
    rows = [
        {"query": q, "answer_ids": ids} for q, ids in dict(next(made) for _ in range(700)).items()
    ]
    nodes = [
        {key: value for key, value in p.items() if key != "about"}
        | {"price": f"${p['price']:.2f}", "weight": f"{p['weight']} kg"}
        for p in shop
    ]
    folder.mkdir(parents=True, exist_ok=True)
    files = {"nodes": nodes, "train": rows[:300], "val": rows[300:420], "test": rows[420:]}
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    (folder / "task.toml").write_text("synthetic = true\n")
    return folder


if __name__ == "__main__":
    print(write(Path(sys.argv[1])))
