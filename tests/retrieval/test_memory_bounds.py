"""What a process remembers does not grow with the length of its clients' texts."""

import gc
import random
import tracemalloc
from contextlib import contextmanager

import duckdb
import numpy as np
import pytest

import avatar_engine as ae
from avatar_engine.retrieval.components import PROGRAM


@contextmanager
def keeping_at_most(size):
    tracemalloc.start()
    try:
        yield
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < size
    finally:
        tracemalloc.stop()


class Lengths:
    key, paid = "lengths", False

    def embed(self, texts):
        angles = np.array([*map(len, texts)], np.float32)
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("pool", [0, 5])
def test_long_queries_are_not_kept(learned, pool):
    from avatar_engine.retrieval.program.ranker import Ranker

    recipes = [{"tool": "match", "method": method} for method in ("bm25", "phrase", "vector")]
    recipes.append({"tool": "code", "summary": "s", "source": "def score(q, c): return {}"})
    signals = [{"recipe": recipe, "weight": 1} for recipe in recipes]
    policy = ae.Policy(program=signals, shortlist=learned.policy[PROGRAM], shortlist_size=5)
    actor = Ranker(ae.load_task("starter").kb.embedded_by(Lengths()), pool=pool)
    rng = random.Random(pool)

    def ask():
        word = rng.randbytes(100_000).hex()
        [done] = actor(policy, [ae.Example("", f"Who wrote Low Tide {word}")])
        assert done.ids

    ask()
    with keeping_at_most(500_000):
        for _ in range(10):
            ask()


def test_a_cache_drops_what_was_used_longest_ago_and_still_answers_a_whole_batch():
    from avatar_engine.core.memo import ByteCache

    cache, computed = ByteCache(35_000, len), []

    def values(keys):
        computed.extend(keys)
        return [key * 10_000 for key in keys]

    for keys in ("aba", "c", "a", "d", "acd", "b", "efghij"):
        assert cache.many(keys, values) == [key * 10_000 for key in keys]
    assert "".join(computed) == "abcdbefghij"
    cache.put("large", "x" * 40_000)
    assert cache.get("large") is None
    assert cache.get("j")


def test_many_short_words_stay_within_their_bytes(monkeypatch):
    from avatar_engine.core import memo

    monkeypatch.setattr(memo, "MB", 4000)
    upper = memo.per_word(str.upper)
    with keeping_at_most(70 * 4000):
        assert all(upper(f"w{n}") == f"W{n}" for n in range(10_000))


@pytest.mark.slow
def test_storing_long_requests_does_not_rewrite_those_before(learned, serving):
    server, rng = serving(learned.path, "--store", "served.duckdb"), random.Random(0)
    queries = [rng.randbytes(400_000).hex() for _ in range(9)]
    for query in queries:
        server.post("ask", query=query)
    server.stop()
    with duckdb.connect("served.duckdb") as db:
        assert sorted(db.sql("SELECT query FROM trajectories").fetchall()) == sorted(zip(queries))
        layout = db.sql("SELECT max(row_group_id) FROM pragma_storage_info('_trajectories')")
        assert layout.fetchall()[0][0] > 0
