"""What the usual libraries give on a retrieval task, with the settings best on validation.

pip install scikit-learn lightgbm "sentence-transformers[train]"
python benchmarks/ranking_peers.py TASK... [--peers NAME...]

It prints each peer's Hit@1 on validation and test. Those that favour earlier answers or
well-connected nodes are marked as using priors.
"""

import argparse
import itertools
import tempfile
import time
from functools import cached_property

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

import avatar_engine as ae
from avatar_engine.core import text

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CANDIDATES, PASSES = 40, 5


class Data:
    """A task's queries in one list, with their answers as a matrix."""

    def __init__(self, source):
        self.task = task = ae.load_task(source)
        self.tools, self.nodes = ae.retrieval_tools(task.kb), task.kb.nodes
        self.queries, self.documents = [e.text for e in task.examples], list(self.nodes.column("*"))
        ends = np.cumsum([0, len(task.train), len(task.val), len(task.test)])
        self.train, self.val, self.test = (np.arange(a, b) for a, b in itertools.pairwise(ends))
        self.gold = np.zeros((len(self.queries), len(self.nodes)), bool)
        for row, example in zip(self.gold, task.examples, strict=True):
            row[[self.nodes.position(node) for node in example.answer_ids]] = True

    @cached_property
    def vectors(self):
        return self.tools.get_text_embedding(self.queries)

    def hits(self, scores):
        right = self.gold[np.arange(len(scores)), scores.argmax(axis=1)]
        return right[self.val].mean(), right[self.test].mean()

    def char_tfidf(self, documents, lengths, squashed):
        def plain(each):
            return " ".join("".join(text.words(piece)) for piece in each.split())

        model = TfidfVectorizer(
            analyzer="char_wb",
            ngram_range=lengths,
            sublinear_tf=True,
            preprocessor=plain if squashed else None,
        )
        nodes = model.fit_transform(documents)
        return (model.transform(self.queries) @ nodes.T).toarray().astype(np.float32)


def char_ngrams(data):
    fields = {"names": list(data.nodes.names), "content": data.documents}
    for (field, documents), lengths, squashed in itertools.product(
        fields.items(), [(2, 4), (3, 3), (3, 5)], [False, True]
    ):
        about = f"{field}, {lengths}" + ", no hyphens" * squashed
        yield about, data.hits(data.char_tfidf(documents, lengths, squashed))


def logistic_regression(data):
    from sklearn.linear_model import LogisticRegression

    rows = [(n, answer) for n in data.train for answer in np.flatnonzero(data.gold[n])[:3]]
    queries, answers = np.array(rows).T
    for strength in (10, 30, 100, 300):
        model = LogisticRegression(C=strength, max_iter=300).fit(data.vectors[queries], answers)
        scores = np.full(data.gold.shape, -np.inf)
        scores[:, model.classes_] = model.decision_function(data.vectors)
        yield f"C = {strength}", data.hits(scores)


def fine_tuned(data):
    """MultipleNegativesRankingLoss, with batches in which no text comes twice."""
    import torch
    from datasets import Dataset
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from transformers import TrainerCallback

    model, found = SentenceTransformer(ENCODER), []
    pairs = [(n, answer) for n in data.train for answer in np.flatnonzero(data.gold[n])[:2]]
    rows = Dataset.from_list(
        [{"query": data.queries[n], "node": data.documents[a]} for n, a in pairs]
    )

    class Measure(TrainerCallback):
        def on_epoch_end(self, args, state, control, **more):
            if round(state.epoch) % 2:
                with torch.autocast("cpu", torch.bfloat16):
                    queries, nodes = (
                        model.encode(texts, normalize_embeddings=True)
                        for texts in (data.queries, data.documents)
                    )
                found.append((f"pass {round(state.epoch)}", data.hits(queries @ nodes.T)))
                model.train()

    with tempfile.TemporaryDirectory() as folder:
        arguments = Arguments(
            folder,
            num_train_epochs=PASSES,
            per_device_train_batch_size=32,
            learning_rate=1e-4,
            warmup_steps=0.1,
            batch_sampler="no_duplicates",
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        loss = MultipleNegativesRankingLoss(model)
        SentenceTransformerTrainer(model, arguments, rows, loss=loss, callbacks=[Measure()]).train()
    return found


def usual_features(data, priors):
    """Each is a matrix of queries by nodes."""
    tools, kb, shape = data.tools, data.task.kb, data.gold.shape
    for method, field in itertools.product(("bm25", "tokens", "covered", "vector"), ("*", "name")):
        values = tools.match(data.queries, method, field)
        yield (
            values / np.maximum(values.max(axis=1, keepdims=True), 1e-9)
            if method == "bm25"
            else values
        )
    yield tools.match(data.queries, "phrase")
    yield tools.match(data.queries, "chunks")
    yield data.char_tfidf(list(data.nodes.names), (3, 3), True)
    reached = np.zeros(shape, np.float32)
    for row, query in zip(reached, data.queries, strict=True):
        row[[data.nodes.position(node) for node in tools.link_entities(query)]] = 1
    yield reached
    if kb.edge_count:
        ends = kb.edge_list.ends
        links = sparse.csr_array((np.ones(kb.edge_count, np.float32), ends), (shape[1], shape[1]))
        for _ in range(2):
            yield (reached := reached @ (links + links.T))
    if len(data.nodes.type_names) > 1:
        yield answer_types(data)
    if priors:
        nearness = data.vectors @ data.vectors[data.train].T
        nearness[data.train, data.train] = 0
        cutoff = np.sort(nearness, axis=1)[:, [-10]]
        answers = data.gold[data.train].astype(np.float32)
        yield np.where(nearness >= cutoff, nearness, 0) ** 3 @ answers
        own = np.vstack([answers, np.zeros((shape[0] - len(answers), shape[1]), np.float32)])
        yield np.log1p(answers.sum(axis=0) - own) // 1  # finer counts would give the answer away
        yield np.broadcast_to(kb.graph.prominence, shape)


def answer_types(data):
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    words = TfidfVectorizer(ngram_range=(1, 2)).fit_transform(data.queries)
    types, model = data.nodes.types[data.gold.argmax(axis=1)][data.train], LogisticRegression(C=30)
    chances = np.zeros((len(data.queries), len(data.nodes.type_names)), np.float32)
    chances[:, np.unique(types)] = model.fit(words[data.train], types).predict_proba(words)
    out_of_fold = cross_val_predict(model, words[data.train], types, method="predict_proba")
    chances[data.train[:, None], np.unique(types)] = out_of_fold
    return chances[:, data.nodes.types]


def lightgbm(data, priors=True):
    from lightgbm import LGBMRanker, early_stopping

    features = list(usual_features(data, priors))
    lead = sum(each / np.maximum(each.max(axis=1, keepdims=True), 1e-9) for each in features)
    best = [np.argsort(-each, axis=1)[:, :5] for each in features]
    pools = np.hstack([np.argsort(-lead, axis=1)[:, : 2 * CANDIDATES], *best])
    query, node = np.array([(n, node) for n, pool in enumerate(pools) for node in set(pool)]).T
    numbers = [data.task.kb.measures.percentiles(name) for name in data.task.kb.measures.fields]
    columns = [each[query, node] for each in features]
    columns += [each[query, node] - each.max(axis=1)[query] for each in features]
    columns += [each[node] for each in (data.nodes.types, *numbers)]
    words = TfidfVectorizer(max_features=50, use_idf=False).fit_transform(data.queries).toarray()
    rows, labels = np.column_stack([*columns, words[query]]), data.gold[query, node]
    train, val = (np.isin(query, split) for split in (data.train, data.val))
    for leaves, smallest in ((7, 50), (31, 20), (63, 100)):
        model = LGBMRanker(
            n_estimators=500, learning_rate=0.05, num_leaves=leaves, min_child_samples=smallest,
            colsample_bytree=0.7, reg_lambda=1, verbose=-1,
        )  # fmt: skip
        model.fit(
            rows[train], labels[train], group=np.bincount(query)[data.train],
            eval_set=[(rows[val], labels[val])], eval_group=[np.bincount(query)[data.val]],
            eval_at=[3], callbacks=[early_stopping(60, verbose=False)],
        )  # fmt: skip
        scores = np.full(data.gold.shape, -np.inf)
        scores[query, node] = model.predict(rows)
        yield f"{leaves} leaves", data.hits(scores)


PEERS = {
    "tfidf": char_ngrams,
    "logistic-priors": logistic_regression,
    "lightgbm": lambda data: lightgbm(data, priors=False),
    "lightgbm-priors": lightgbm,
    "fine-tuned": fine_tuned,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    given = parser.parse_args()
    print("| task | peer | settings | val | test | seconds |\n" + "|---" * 6 + "|")
    for data in map(Data, given.tasks):
        for name in given.peers:
            started = time.perf_counter()
            about, (val, test) = max(PEERS[name](data), key=lambda found: found[1][0])
            cells = [data.task.name, name, about, f"{100 * val:.1f}", f"{100 * test:.1f}"]
            print("|", " | ".join(cells), f"| {time.perf_counter() - started:.0f} |", flush=True)
