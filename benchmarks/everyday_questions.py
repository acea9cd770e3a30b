"""Hit@1 of a run on hpo, on model-written questions of the kinds that people type.

python benchmarks/everyday_questions.py RUN [--split heldout]

`dev` was used to develop the engine, and `heldout` only reports. The ids are those of the Human
Phenotype Ontology and its annotations.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import avatar_engine as avatar

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--split", choices=["dev", "heldout"], default="heldout")
    given = parser.parse_args()
    lines = (Path(__file__).parent / f"everyday/{given.split}.jsonl").read_text().splitlines()
    actor, hits = avatar.load_actor(given.run), defaultdict(list)
    for row in map(json.loads, lines):
        is_right = not set(actor.ask(row["query"]).ids[:1]).isdisjoint(row["answer_ids"])
        for kind in (row["kind"], "all"):
            hits[kind].append(is_right)
    for kind, each in hits.items():
        print(f"{kind}: {sum(each)} of {len(each)}, {fmean(each):.1%}")
