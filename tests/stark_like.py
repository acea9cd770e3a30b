"""Small made-up knowledge bases in the files that STaRK publishes."""

import csv
import pickle
import shutil
from pathlib import Path

import numpy as np
import torch

NAN = float("nan")
WORDS = "amber birch cedar delta ember fjord grove heath inlet jade knoll larch".split()  # noqa: SIM905
GRAPH = {"amazon": "processed/cache/brand-category-color"}


def prime(n):
    details = {"_score": 1.5, "mondo_id": 7, "empty": "", "gone": NAN, "size": np.float64(2.5)}
    details |= {
        "summary": f"It binds {WORDS[n % 12]}.",
        "alias": ["A1", "B2"],
        "other": np.int64(3),
    }
    details |= {"generif": [{"text": "First."}, {"text": "Second."}], "interpro": {"desc": "Fold"}}
    details |= {
        "genomic_pos": [{"chr": "1", "lost": NAN}, {"chr": "2"}],
        "more": {"a": NAN, "b": 1},
    }
    own = {"id": n, "type": "gene/protein" if n % 2 else "drug", "name": f"G{n}", "source": "NCBI"}
    return own | ({"details": details} if n % 5 else {})


def mag(n):
    places = ["OriginalVenue", "JournalDisplayName", "ConferenceSeriesDisplayName"]
    places.append("ConferenceInstancesDisplayName")
    paper = {"type": "paper", "title": f"On G{n}", "abstract": f"It binds {WORDS[n % 12]}.\r\n"}
    paper |= {"Date": "2019-01-01" if n % 3 else -1}
    return paper | {place: "Nature" if k >= n % 5 else -1 for k, place in enumerate(places)}


def amazon(n):
    votes = [NAN, "1,204", *map(str, range(1, 30))]
    reviews = [{"vote": v, "summary": f"s{k}", "reviewText": "Good"} for k, v in enumerate(votes)]
    own = {"title": f"G{n}", "description": [f"It binds {WORDS[n % 12]}.", ""] * (n % 7 > 0)}
    own |= {"feature": ["Light", "", "ASIN: B0"] * (n % 2), "review": reviews[: n % 40]}
    own |= {"qa": [{"question": f"q{k}", "answer": "No"} for k in range(n % 31)]}
    return own | (
        {"brand": "Acme", "details": {"product_dimensions": "1 x 2 ; 3 g"}} if n % 3 else {}
    )


def hub(name, n):
    """The nodes that queries name, and their types."""
    if name == "prime":
        return {"id": n, "type": "disease", "name": f"Hub {WORDS[n]}son", "source": "MONDO"}, 2
    if name == "amazon":
        kind = n % 3 + 1
        return {
            f"{['brand', 'category', 'color'][kind - 1]}_name": np.str_(f"Hub {WORDS[n]}son")
        }, kind
    own = {
        "type": ["author", "institution", "field_of_study"][n % 3],
        "PaperCount": np.int64(n - 1),
    }
    return own | {"DisplayName": f"Hub {WORDS[n]}son", "CitationCount": 40.0}, n % 3


def parts(name):
    """Ten hubs, then 120 nodes, each with one hub and one word."""
    info, kinds = map(list, zip(*(hub(name, n) for n in range(10)), strict=True))
    info += [globals()[name](n) for n in range(120)]
    kinds += [{"prime": n % 2, "mag": 3, "amazon": 0}[name] for n in range(120)]
    files = {
        "node_info": dict(enumerate(info)),
        "node_types": torch.tensor(kinds),
        "edge_index": torch.tensor([(10 + n, n // 12) for n in range(120)]).t(),
        "edge_types": torch.full((120,), 1 if name == "prime" else 2),
    }
    if name != "mag":
        types = {"prime": ["drug", "gene/protein", "disease"]}
        types["amazon"] = ["product", "brand", "category", "color"]
        files["node_type_dict"] = dict(enumerate(types[name]))
        files["edge_type_dict"] = dict(enumerate(["also_buy", "also_view", "has_brand"]))
    return files


def write(root, name, zipped=True, **changes):
    root = Path(root)
    skb, qa = root / "skb" / name, root / "qa" / name
    folder = skb / GRAPH.get(name, "processed")
    for each in (folder, qa / "split", qa / "stark_qa"):
        each.mkdir(parents=True, exist_ok=True)
    for stem, value in (parts(name) | changes).items():
        if isinstance(value, dict):
            (folder / f"{stem}.pkl").write_bytes(pickle.dumps(value))
        else:
            torch.save(value, folder / f"{stem}.pt")
    if zipped:
        shutil.make_archive(skb / "processed", "zip", skb, "processed")
        shutil.rmtree(skb / "processed")
    asked = [(f"Hub {WORDS[n // 12]}son", WORDS[n % 12], [10 + n]) for n in range(120)]
    rows = [(500 - n, f"What of {a} binds {b}?", ids) for n, (a, b, ids) in enumerate(asked)]
    human = [(n, f"{b}, from {a}", ids, ids) for n, (a, b, ids) in enumerate(asked[::30])]
    tables = {"stark_qa": [("id", "query", "answer_ids"), *rows]}
    tables["stark_qa_human_generated_eval"] = [
        (*tables["stark_qa"][0], "answer_ids_source"),
        *human,
    ]
    for stem, table in tables.items():
        with (qa / "stark_qa" / f"{stem}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(table)
    ids = np.random.default_rng(0).permutation([row[0] for row in rows])
    splits = {"train": ids[:60], "val": ids[60:90], "test": ids[90:], "test-0.1": ids[90:93]}
    for split, some in splits.items():
        (qa / "split" / f"{split}.index").write_text("\n".join(map(str, some)))
    return f"stark:{name}:{root}"
