"""Each node's name, and its document as the benchmark renders it, without relations."""

from collections.abc import Iterator, Mapping
from typing import Any

Info = Mapping[str, Any]

_ENTRIES = 27
_MOST_WORDS = 50_000
_GENE_KEYS = {
    "name": "gene name",
    "type_of_gene": "gene types",
    "alias": "other gene names",
    "other_names": "extended other gene names",
    "genomic_pos": "genomic position",
    "generif": "PubMed text",
    "interpro": "protein family and classification information",
    "summary": "protein summary text",
}
_PLACES = {
    "OriginalVenue": "venue",
    "JournalDisplayName": "journal",
    "ConferenceSeriesDisplayName": "conference",
    "ConferenceInstancesDisplayName": "conference",
}
_HEADS = {
    "author": ("- author name", "author"),
    "field_of_study": (" - field of study", "field"),
    "institution": (" - institution", "institution"),
}


def prime(kind: str, info: Info) -> tuple[str, str]:
    info = _cleaned(info)
    lines = [f"- {key}: {info.get(key, '')}" for key in ("name", "type", "source")]
    details = [
        f"  - {_gene_detail(key, value) if kind == 'gene/protein' else f'{key}: {value}'}"
        for key, value in info.get("details", {}).items()
        if not key.startswith("_") and "_id" not in key
    ]
    if details:
        lines += ["- details:", *details]
    return str(info.get("name", "")), _text(*lines)


def mag(kind: str, info: Info) -> tuple[str, str]:
    known = {key: value for key, value in info.items() if str(value) != "-1"}
    if kind != "paper":
        head, owner = _HEADS[kind]
        counts = (("paper", "PaperCount"), ("citation", "CitationCount"))
        lines = [f"- {owner} {of} count: {info[k]}" for of, k in counts if info.get(k, -1) != -1]
        document = _text(f"{head}: {info['DisplayName']}", *lines).replace("-1", "Unknown")
        return str(known.get("DisplayName", "")), document
    abstract = str(info["abstract"]).replace("\r", "").rstrip("\n")
    lines = [f" - paper title: {info['title']}", f" - abstract: {abstract}"]
    lines += [f" - publication date: {known['Date']}"] if "Date" in known else []
    lines += [f" - {label}: {known[key]}" for key, label in _PLACES.items() if key in known][:1]
    return str(known.get("title", "")), _text(*lines)


def amazon(kind: str, info: Info) -> tuple[str, str]:
    if kind != "product":
        return str(name := info[f"{kind}_name"]), f"{kind} name: {name}"
    return str(info["title"]), _text(*_product(info))


def _product(info: Info) -> Iterator[str]:
    yield f"- product: {info['title']}"
    if "brand" in info:
        yield f"- brand: {info['brand']}"
    details = info["details"] if isinstance(info.get("details"), dict) else {}
    if len(sizes := str(details.get("product_dimensions")).split(" ; ")) == 2:
        yield from (f"- dimensions: {sizes[0]}", f"- weight: {sizes[1]}")
    if description := " ".join(_listed(info, "description")).strip(" "):
        yield f"- description: {description}"
    if features := _listed(info, "feature"):
        yield "- features: "
        for number, feature in enumerate(features, 1):
            if feature and "asin" not in feature.lower():
                yield f"#{number}: {feature}"
    if reviews := _listed(info, "review"):
        yield "- reviews: "
        for number, each in sorted(enumerate(reviews, 1), key=lambda r: -_votes(r[1]))[:_ENTRIES]:
            yield f'#{number}:\nsummary: {each["summary"]}\ntext: "{each["reviewText"]}"'
    if questions := _listed(info, "qa"):
        yield "- Q&A: "
        for number, each in enumerate(questions[:_ENTRIES], 1):
            yield f'#{number}:\nquestion: "{each["question"]}"\nanswer: "{each["answer"]}"'


def _listed(info: Info, key: str) -> list[Any]:
    value = info.get(key)
    return value if isinstance(value, list) else [value] if isinstance(value, str) else []


def _votes(review: Info) -> int:
    votes = str(review.get("vote")).replace(",", "").removesuffix(".0")
    return int(votes) if votes.isdecimal() else 0


def _gene_detail(key: str, value: Any) -> str:
    if key not in _GENE_KEYS:
        return f"{key}: {value}"
    entries = value if isinstance(value, list) else [value]
    if key == "interpro":
        value = [entry["desc"] for entry in entries]
    elif key == "generif":
        value = " ".join("; ".join(entry["text"] for entry in entries).split(" ")[:_MOST_WORDS])
    elif key == "genomic_pos":
        value = entries[0]
    return f"{key} ({_GENE_KEYS[key]}): {value}"


def _cleaned(info: Info) -> dict[str, Any]:
    return {
        key: _cleaned(value) if isinstance(value, dict) else value
        for key, value in info.items()
        if isinstance(value, dict | list) or str(value) not in ("", "nan")
    }


def _text(*lines: str) -> str:
    return "\n".join(lines) + "\n"
