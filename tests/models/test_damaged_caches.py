"""What is kept on disk is checked before it is used: rebuilt if it can be, and else named."""

import json
import os
import random
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from conftest import avatar_json, quick
from scripted import Raw

import avatar_engine as ae

QUERIES = ["Who wrote The Salt Road?", "a cook starts an eatery", "Where is Mara Voss from?"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AVATAR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("avatar_engine.models.cache._shipped", set())
    return tmp_path / "cache"


@pytest.fixture
def embeddings(serve):
    """A server whose vectors count a text's words in 32 bins."""

    def vector(text):
        bins = [zlib.crc32(word.encode()) % 32 for word in text.lower().split()]
        return (np.bincount(bins, minlength=32) + 0.1).tolist()

    def script(asked):
        rows = [{"index": n, "embedding": vector(text)} for n, text in enumerate(asked["input"])]
        return Raw(200, {"data": rows})

    return serve(script)


def overwrite(file, change):
    """In place and with its time kept, as a failing disk would. An array's header is spared."""
    before, content = file.stat(), file.read_bytes()
    start = 128 if file.suffix == ".npy" else 0
    with file.open("r+b") as opened:
        opened.write(content[:start] + change(content[start:]))
        opened.truncate()
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def zeros(data):
    return bytes(len(data))


def flipped(data):
    half = len(data) // 2
    return data[:half] + bytes(byte ^ 0x55 for byte in data[half : half + 64]) + data[half + 64 :]


def halved(data):
    return data[: len(data) // 2]


def files(folder, pattern="*"):
    found = sorted(path for path in Path(folder).rglob(pattern) if path.is_file())
    assert found
    return found


def unseal(folder):
    """As version 0.1.0 wrote it."""
    for file in Path(folder).rglob("CHECKSUMS"):
        file.unlink()
    if (listing := Path(folder, "bundle.json")).exists():
        about = json.loads(listing.read_text())
        about["files"] = [name for name in about["files"] if "CHECKSUMS" not in name]
        listing.write_text(json.dumps(about))


def answers(run, **settings):
    done = ae.load_actor(run, **settings).ask_many(QUERIES)
    return [(one.ids, [step.contribution for step in one.steps]) for one in done]


def by_vector(server):
    signal = {"recipe": {"tool": "match", "method": "vector"}, "weight": 1}
    return {"program": [signal], "base_url": server.url}


@pytest.mark.parametrize("pattern", ["*.npy", "*"])
@pytest.mark.parametrize("damage", [zeros, flipped, halved])
def test_a_damaged_cache_gives_the_same_answers(learned, cache, damage, pattern):
    expected = answers(learned)
    for file in files(cache, pattern):
        overwrite(file, damage)
    assert answers(learned) == expected


@pytest.mark.slow
def test_optimizing_on_a_cache_of_zeros_learns_the_same_policy(cache):
    first = quick("starter", epochs=1)
    for file in files(cache, "*.npy"):
        overwrite(file, zeros)
    assert quick("starter", epochs=1).policy == first.policy


@pytest.mark.parametrize("swapped", ["weights.npy", ""])
def test_a_file_or_an_entry_in_anothers_place_is_not_used(cache, swapped):
    def found(*texts):
        kb = ae.KnowledgeBase(ae.Node(n, text=text) for n, text in enumerate(texts))
        return ae.retrieval_tools(kb, "none").search("pear")

    texts = [("pear pear fig", "fig pear"), ("fig pear", "pear pear pear fig")]
    expected = [found(*each) for each in texts]
    first, second = (file.parent / swapped for file in files(cache, "weights.npy"))
    first.rename("spare"), second.rename(first), Path("spare").rename(second)
    assert [found(*each) for each in texts] == expected


@pytest.mark.slow
def test_any_damage_to_stored_vectors_is_mended(cache, embeddings):
    run = ae.optimize("starter", epochs=0, embedding_model="openai:e", base_url=embeddings.url)
    expected, rng = answers(run, **by_vector(embeddings)), random.Random(0)
    [file] = files(cache, "*.sqlite")
    sound = file.read_bytes()
    starts = [0, 16, 100, *(rng.randrange(len(sound)) for _ in range(15))]
    for start, size in zip(starts, [len(sound), *[8, 400] * 9], strict=False):
        junk = rng.randbytes(size) if start % 3 else bytes(size)
        file.write_bytes((sound[:start] + junk + sound[start + size :])[: len(sound)])
        shutil.rmtree(cache / "vectors")
        assert answers(run, **by_vector(embeddings)) == expected


def test_vectors_stored_without_checksums_are_paid_for_again_only_if_damaged(cache, embeddings):
    run = ae.optimize("starter", epochs=0, embedding_model="openai:e", base_url=embeddings.url)
    expected = answers(run, **by_vector(embeddings))
    with closing(sqlite3.connect(*files(cache, "*.sqlite"))) as db, db:
        db.execute("DROP TABLE IF EXISTS checksums")
        db.execute("UPDATE vectors SET vector = zeroblob(128) WHERE rowid = 1")
    shutil.rmtree(cache / "vectors")
    embeddings.requests.clear()
    assert answers(run, **by_vector(embeddings)) == expected
    assert [len(asked["input"]) for asked in embeddings.requests] == [1]


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize("cache_is", ["empty", "unusable"])
def test_a_bundles_damaged_indexes_are_built_elsewhere(learned, cache, sealed, cache_is):
    expected, bundle = answers(learned), ae.export(learned, "bundle")
    shutil.rmtree(cache)
    if cache_is == "unusable":
        cache.touch()
    if not sealed:
        unseal(bundle)
    for file in files(bundle / "indexes", "*.npy"):
        overwrite(file, zeros)
    before = [file.read_bytes() for file in files(bundle)]
    assert answers(bundle) == expected
    assert [file.read_bytes() for file in files(bundle)] == before


def test_a_bundle_without_checksums_embeds_its_nodes_only_if_they_are_damaged(cache, embeddings):
    run = ae.optimize("starter", epochs=0, embedding_model="openai:e", base_url=embeddings.url)
    expected, bundle = answers(run, **by_vector(embeddings)), ae.export(run, "bundle")
    shutil.copytree(cache / "vectors", bundle / "indexes" / "vectors", dirs_exist_ok=True)
    unseal(bundle)

    def embedded():
        shutil.rmtree(cache)
        embeddings.requests.clear()
        assert answers(bundle, **by_vector(embeddings)) == expected
        return {text for asked in embeddings.requests for text in asked["input"]}

    assert embedded() == set(QUERIES)
    for file in files(bundle / "indexes" / "vectors"):
        overwrite(file, flipped)
    assert embedded() > set(QUERIES)


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize("name", ["nodes.arrow", "edges.npy"])
@pytest.mark.parametrize("damage", [zeros, flipped])
def test_a_runs_damaged_knowledge_base_is_refused(learned, sealed, name, damage):
    run = Path(shutil.copytree(learned.path, "run"))
    if not sealed:
        unseal(run)
    assert answers(run) == answers(learned)
    overwrite(run / "knowledge" / name, damage)
    with pytest.raises(ae.InputError, match="knowledge is missing or damaged"):
        ae.load_actor(run)


def test_rebuilding_an_entry_leaves_the_runs_that_link_to_it(cache, task, monkeypatch):
    monkeypatch.setattr("avatar_engine.data.knowledge_files._WORTH_KEEPING", 0)
    monkeypatch.setattr("avatar_engine.retrieval.knowledge.saved._WORTH_LINKING", 2000)
    run = quick(task, epochs=0)
    expected, nodes = answers(run), run.path / "knowledge" / "nodes.arrow"
    assert nodes.stat().st_nlink == 2
    overwrite(*files(cache, "edges.npy"), zeros)
    assert list(ae.load_task(task).kb.edges()) == list(ae.load_task("starter").kb.edges())
    assert nodes.stat().st_nlink == 1
    assert answers(run) == expected


def test_a_large_file_is_read_whole_only_after_it_changes(cache, monkeypatch):
    from avatar_engine.models.cache import cached_array
    from avatar_engine.retrieval.knowledge.saved import share

    array, read, crc32 = np.arange(2_500_000), [], zlib.crc32
    cached_array("vectors", "large", lambda: array)
    monkeypatch.setattr(zlib, "crc32", lambda data: read.append(len(data)) or crc32(data))
    [file] = files(cache, "array.npy")
    share(file, "linked.npy")
    assert (cached_array("vectors", "large", pytest.fail) == array).all()
    assert 0 < sum(read) < array.nbytes / 10
    overwrite(file, flipped)
    assert (cached_array("vectors", "large", lambda: array) == array).all()

    monkeypatch.setattr("avatar_engine.models.checksums._state", lambda path: "never changes")
    cached_array("vectors", "large", pytest.fail)
    overwrite(file, zeros)
    assert (cached_array("vectors", "large", lambda: array) == array).all()


def test_a_damaged_entry_from_another_machine_is_built_here(cache, tmp_path):
    from avatar_engine.models.cache import cached_array, supplied_by

    def fetch(name, folder):
        return shutil.copytree(tmp_path / "theirs" / name, folder, dirs_exist_ok=True)

    cached_array("text", "key", lambda: np.ones(9))
    cache.rename("theirs")
    with supplied_by(fetch):
        assert cached_array("text", "key", pytest.fail).all()
        shutil.rmtree(cache)
        overwrite(*files("theirs", "array.npy"), zeros)
        assert cached_array("text", "key", lambda: np.ones(9)).all()


def test_a_damaged_download_of_the_embedding_model_is_not_used(model, tmp_path, monkeypatch):
    home = model.parent.parent
    shutil.copytree(home, tmp_path / "hub" / home.name, symlinks=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    kb = ae.KnowledgeBase([ae.Node("a", text="pear")])
    ae.retrieval_tools(kb)
    overwrite(*files("hub", "model_quantized.onnx"), flipped)
    with pytest.raises(ae.AvatarError, match="cannot get"):
        ae.retrieval_tools(kb)


def test_the_cache_drops_its_oldest_entries_but_none_in_use(cache, monkeypatch):
    def index(word):
        before = set(cache.glob("text/[!.]*"))
        ae.KnowledgeBase([ae.Node("a", text=word)]).index()
        [entry] = set(cache.glob("text/[!.]*")) - before
        return entry

    in_use = index("first")
    os.utime(in_use, (1, 1))
    others = [cache / "text" / name for name in ("a" * 32, "b" * 32, "c" * 32, "my-notes")]
    for age, entry in zip((30, 20, 40, 10), others, strict=True):
        entry.mkdir()
        (entry / "array.npy").write_bytes(bytes(20_000))
        os.utime(entry, (age, age))
    monkeypatch.setenv("AVATAR_CACHE_GB", "0.00005")
    index("second")
    assert [entry.exists() for entry in others] == [True, False, True, True]

    monkeypatch.setenv("AVATAR_CACHE_GB", "0")
    done = avatar_json("optimize", "starter", "--epochs", 0, "--embedding-model", "none")
    assert done["status"] == "finished"
    assert [entry.exists() for entry in (in_use, *others)] == [True, False, False, False, True]
    assert files(cache / "graph")
    index("third")
    assert not list(cache.glob("graph/[!.]*"))

    monkeypatch.setenv("AVATAR_CACHE_GB", "lots")
    with pytest.raises(ae.InputError, match="AVATAR_CACHE_GB"):
        index("fourth")


@pytest.mark.slow
def test_a_bundles_damaged_embedding_model_is_refused(model):
    kb = ae.KnowledgeBase(ae.Node(word, text=word) for word in ("dog", "violin", "rain"))
    asked = {"puppy": "dog", "fiddle": "violin", "drizzle": "rain", "storm": "rain"}
    examples = [ae.Example(query, query, node) for query, node in asked.items()]
    run = ae.optimize(ae.Task(kb=kb, train=examples[:1], val=examples[1:]), epochs=0)
    overwrite(ae.export(run, "bundle") / "embedding" / "model.onnx", flipped)
    with pytest.raises(ae.InputError, match="embedding is damaged"):
        ae.load_actor("bundle")
