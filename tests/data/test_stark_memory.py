"""STaRK's large knowledge bases: what reading one takes, and the check before its download."""

import os
import pickle
import random
import tracemalloc
from pathlib import Path

import pytest

import avatar_engine as ae

stark_like = pytest.importorskip("stark_like")


@pytest.mark.skipif(os.name == "nt", reason="memory is not checked on Windows")
def test_too_little_memory_is_found_before_the_download(monkeypatch):
    real = os.sysconf
    pages = 8_000_000_000 // real("SC_PAGE_SIZE")
    monkeypatch.setattr(
        os, "sysconf", lambda name: pages if name == "SC_PHYS_PAGES" else real(name)
    )
    with pytest.raises(ae.InputError, match=r"needs about 14 GB of memory .* not downloaded"):
        ae.load_task("stark:amazon")
    assert len(ae.load_task(stark_like.write("copy", "amazon")).kb.nodes) == 130


@pytest.mark.slow
def test_reviews_that_no_document_shows_are_never_all_in_memory():
    import torch

    count, size = 6000, 5000
    info = {n: {"title": f"G{n}", "unshown": f"{n:{size}}"} for n in range(count)}
    spec = stark_like.write("copy", "amazon", node_info=info, node_types=torch.zeros(count).long())
    ae.load_task(stark_like.write("warm", "amazon"))  # so that imports are not counted
    tracemalloc.start()
    try:
        nodes = ae.load_task(spec).kb.nodes
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert nodes[count - 1].name == "G5999" and peak < count * size / 2


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_pickle_is_converted_as_it_would_be_loaded(monkeypatch, protocol):
    from avatar_engine.data.stark import pickles

    monkeypatch.setattr(pickles, "_CHUNK", 997)
    rng, shared = random.Random(protocol), ["jjjjj"]

    def value(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice(shared) if rng.random() < 0.5 else f"j{rng.random()}"
        parts = [value(depth - 1) for _ in range(rng.randrange(4))]
        shared.append(parts if rng.random() < 0.5 else dict(enumerate(parts)))
        return shared[-1]

    given = {n: value(2) for n in range(2001)}
    Path("x.pkl").write_bytes(pickle.dumps(given, protocol))
    assert pickles.read_converted(Path("x.pkl"), lambda key, found: found) == given
