"""Priors: what the training queries say about answers. A query never draws on its own."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from math import log1p

import numpy as np
from scipy import linalg, sparse
from scipy.special import softmax

from avatar_engine.core.data import Array, digest
from avatar_engine.models.cache import cached_array, cached_arrays
from avatar_engine.retrieval import signals as s
from avatar_engine.retrieval.components import Answered
from avatar_engine.retrieval.knowledge.base import KnowledgeBase
from avatar_engine.retrieval.knowledge.sparse import above_cutoff, product
from avatar_engine.retrieval.knowledge.text_index import TextIndex
from avatar_engine.retrieval.knowledge.vectors import Vectors
from avatar_engine.retrieval.parsing.query import ParsedQuery
from avatar_engine.retrieval.tools.kb_tools import RetrievalTools

_VERSION = "1"  # raise when the classifier is fitted in another way
_MAX_SIMILAR = 10
_MAX_CLASSES = 4096
_BY_LETTERS, _SHARPNESS, _RIDGE = 0.25, 1.5, 0.05
_TEMPERATURE = 0.05  # the usual one for the cosines of sentence encoders
_RIVALS = 20
_OPEN_SET = 0.05


def is_closed_set(answered: Sequence[Answered]) -> bool:
    """Whether nearly every query has an answer that another has too.

    If so, fitting never sees a node win without a prior, and would leave a new node no chance.
    """
    counts = Counter(node for each in answered for node in each.answer_ids)
    alone = sum(all(counts[node] == 1 for node in each.answer_ids) for each in answered)
    return alone < _OPEN_SET * len(answered)


class Priors:
    def __init__(self, kb: KnowledgeBase, answered: Sequence[Answered]) -> None:
        self._kb, self.answered = kb, answered
        self._queries = [each.query for each in answered]
        self._is_closed_set = is_closed_set(answered)
        self._own: dict[str, list[int]] = {}
        for number, query in enumerate(self._queries):
            self._own.setdefault(query, []).append(number)

    def values(self, prior: s.Prior, parsed: Sequence[ParsedQuery]) -> Array | sparse.csr_array:
        if prior.of == "degree":
            return self._kb.graph.prominence
        if not self.answered:
            return np.zeros((1, len(self._kb.nodes)), np.float32)
        queries, own = [q.query for q in parsed], [self._own.get(q.typed, []) for q in parsed]
        if prior.of == "classifier":
            values = self._classified(queries, own)
            return values + self._unasked(queries, own) if self._is_closed_set else values
        others = np.ones((len(queries), len(self.answered)), np.float32)
        for row, numbers in enumerate(own):
            others[row, numbers] = 0
        if prior.of == "past_answers":
            counts = product(sparse.csr_array(others), self._answers)
            return counts.log1p() / log1p(len(self.answered))
        if prior.of == "similar_words":
            index = self._words
            similarity = np.sqrt(index.query_share(queries) * index.document_share(queries))
        else:
            similarity = np.maximum(self._encoder.of_texts(queries) @ self._vectors.T, 0)
        similarity *= others
        rows, near, _ = above_cutoff(similarity, _MAX_SIMILAR)
        votes = sparse.csr_array((similarity[rows, near] ** 3, (rows, near)), similarity.shape)
        return product(votes, self._answers).log1p()

    def _classified(self, queries: list[str], own: list[list[int]]) -> sparse.csr_array:
        """Kernel ridge regression from queries to answers, whose value is about a probability.

        For a training query it is that of the same regression without it, which has a closed form.
        """
        classes, coefficients, precisions = self._regression
        values = self._kernel(queries, self._encoder.of_texts(queries)) @ coefficients
        for row, numbers in enumerate(own):
            for first in numbers[:1]:
                answers = self._answers[[first]][:, classes].toarray()[0]
                values[row] = answers - coefficients[first] / precisions[first]
        rows, columns, _ = above_cutoff(values, min(len(classes), 5 * _RIVALS))
        parts = (values[rows, columns], (rows, classes[columns]))
        return sparse.csr_array(parts, (len(queries), len(self._kb.nodes)))

    @cached_property
    def _regression(self) -> list[Array]:
        """The answers' positions, their coefficients, and the inverse kernel's diagonal."""

        def fit() -> list[Array]:
            counts = self._answers.sum(axis=0)
            classes = np.argsort(-counts, kind="stable")[: min(_MAX_CLASSES, np.sum(counts > 0))]
            firsts = np.array([numbers[0] for numbers in self._own.values()])
            kernel = self._kernel(list(self._own), self._vectors[firsts])[:, firsts]
            kernel[np.diag_indices(len(firsts))] += _RIDGE
            inverse = linalg.inv(kernel, overwrite_a=True, assume_a="pos")
            coefficients = np.zeros((len(self._queries), len(classes)), np.float32)
            coefficients[firsts] = inverse @ self._answers[firsts][:, classes]
            precisions = np.ones(len(self._queries), np.float32)
            precisions[firsts] = np.diag(inverse)
            return [classes, coefficients, precisions]

        answers = ("\n".join(each.answer_ids) for each in self.answered)
        key = digest([_VERSION, self._key, self._kb.nodes.ids.key, *answers])
        return cached_arrays("priors", key, ["classes", "coefficients", "precisions"], fit)

    def _kernel(self, queries: list[str], vectors: Array) -> Array:
        similarity = (1 - _BY_LETTERS) * (vectors @ self._vectors.T)
        similarity += _BY_LETTERS * self._letters.cosine(queries)
        return np.exp(_SHARPNESS * (similarity - 1))

    def _unasked(self, queries: list[str], own: list[list[int]]) -> sparse.csr_array:
        """For the nodes that answer no training query, their chance by plain vectors."""
        nodes, cosines = self._encoder.of_nodes().nearest(self._encoder.of_texts(queries), _RIVALS)
        asked = self._counts[nodes]
        for row, numbers in enumerate(own):
            if numbers:
                asked[row] -= self._answers[numbers][:, nodes[row]].sum(axis=0)
        rows, columns = np.nonzero(asked == 0)
        chances = softmax(cosines / _TEMPERATURE, axis=1)[rows, columns]
        shape = (len(queries), len(self._kb.nodes))
        return sparse.csr_array((chances, (rows, nodes[rows, columns])), shape)

    @property
    def _encoder(self) -> Vectors:
        return RetrievalTools(self._kb).vectors

    @cached_property
    def _key(self) -> str:
        return digest([self._encoder.embedder.key, *self._queries])

    @cached_property
    def _words(self) -> TextIndex:
        return TextIndex(self._queries)

    @cached_property
    def _letters(self) -> TextIndex:
        return TextIndex(self._queries, "letters")

    @cached_property
    def _vectors(self) -> Array:
        return cached_array("vectors", self._key, lambda: self._encoder.of_texts(self._queries))

    @cached_property
    def _counts(self) -> Array:
        return self._answers.sum(axis=0)

    @cached_property
    def _answers(self) -> sparse.csr_array:
        nodes = self._kb.nodes
        rows = [
            [nodes.position(i) for i in each.answer_ids if i in nodes] for each in self.answered
        ]
        columns, starts = [n for row in rows for n in row], np.cumsum([0, *map(len, rows)])
        parts = (np.ones(len(columns), np.float32), columns, starts)
        return sparse.csr_array(parts, (len(rows), len(nodes)))
