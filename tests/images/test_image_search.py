"""Searching images: the encoder, its cache, programs, and what people and bundles get."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import append, avatar, avatar_json, downloaded, quick, write_jsonl
from pictures import tile, tiles, tiny_encoder
from PIL import Image

import avatar_engine as ae
from avatar_engine.core import images
from avatar_engine.models.image_encoder import DEFAULT_IMAGE_MODEL, ImageEncoder
from avatar_engine.models.registry import ModelRegistry
from avatar_engine.retrieval.encoders import Encoders
from avatar_engine.retrieval.tools import toolbox

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("images")]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    return lambda kind="siglip": tiny_encoder(folder, kind)


@pytest.fixture
def embedded(monkeypatch):
    """The images and the texts that an encoder is given, with an empty cache."""
    monkeypatch.setenv("AVATAR_CACHE", str(Path("cache").absolute()))
    given = []

    def noting(method):
        def call(self, items):
            if len(given) >= call.limit:
                raise KeyboardInterrupt
            given.extend(items)
            return method(self, items)

        call.limit = float("inf")
        return call

    for name in ("embed", "embed_images"):
        monkeypatch.setattr(ImageEncoder, name, noting(getattr(ImageEncoder, name)))
    return given


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_vectors_are_those_of_the_models_own_code(kind, encoders):
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(name := encoders(kind)).requires_grad_(False)
    shown = [tile(n, (40, 30)) for n in range(3)]
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(shown, return_tensors="pt")
    output = model.get_image_features(**pixels)
    whole, regions = ImageEncoder(name, False).embed_images([*map(images.source_of, shown)])
    assert (
        np.vecdot(whole, torch.nn.functional.normalize(output.pooler_output).numpy()).min() > 0.995
    )
    assert regions.shape == (3, 49, whole.shape[1])
    if kind == "siglip":  # the top right corner
        corner = model.vision_model.head(output.last_hidden_state[:, [12, 13, 26, 27]])
        assert np.vecdot(regions[:, 6], torch.nn.functional.normalize(corner).numpy()).min() > 0.995


@pytest.mark.parametrize("name", ["nobody/nothing", "not a name", "."])
def test_a_wrong_model_is_a_clear_error(name):
    done = avatar("optimize", tiles("task", text=False), "--image-model", name, status=1)
    assert "--image-model takes a CLIP or SigLIP model" in " ".join(done.stderr.split())


def test_an_interrupted_run_keeps_its_vectors_and_a_second_embeds_nothing(encoders, embedded):
    ImageEncoder.embed_images.limit = 8
    append(tiles("task") / "train.jsonl", json.dumps({"query": "a red mug", "answer_ids": ["t1"]}))
    ae.estimate("task", image_model=encoders())
    assert not embedded
    with pytest.raises(KeyboardInterrupt):
        quick("task", image_model=encoders())
    ImageEncoder.embed_images.limit = float("inf")
    first = quick("task", image_model=encoders())
    assert len(embedded) == len(set(embedded)) > 48
    embedded.clear()
    Path("task").rename("moved")
    assert quick("moved", image_model=encoders()).policy == first.policy
    assert not embedded


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_people_see_images_and_a_moved_bundle_has_them(kind, encoders, serving, monkeypatch):
    shutil.copytree(encoders(kind), "encoder")
    run = quick(tiles("task", text=False), image_model="encoder")
    assert run.test.after["hit@1"] == 1
    assert "Prefer nodes whose image looks like the query's image" in rules(run)
    assert "task/images/5.png" in avatar("ask", run.path, "--image", "task/asked/5.jpg").stdout
    page = ae.write_report(run).read_text()
    data = json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page, re.S)[1])
    shown = next(iter(data["trajectories"].values()))
    assert images.size_of(data["images"][shown["answerImages"][0]]) == (32, 32)
    assert shown["queryImages"] != shown["answerImages"] == shown["rightImages"]

    ae.export(run, "bundle")
    assert not [p for p in Path("bundle").rglob("*.*") if bytes(Path.cwd()) in p.read_bytes()]
    for folder in ("task", "runs", "encoder"):
        shutil.rmtree(folder)
    Path("bundle").rename("moved")
    monkeypatch.setenv("AVATAR_CACHE", "new-cache")
    tile(5).save("mine.webp")
    Path("asked.csv").write_text("query,image\n,mine.webp\na red mug,\n")
    by_image, by_text = map(
        json.loads, avatar("ask", "moved", "--input", "asked.csv").stdout.splitlines()
    )
    assert by_image["ids"][0] == "t5" and len(by_text["ids"]) == 20
    assert Path(by_image["images"][0]).parent == Path("moved/images").resolve()

    server, url = serving("moved"), images.source_of(tile(7))
    reply = server.post("ask", image=url, explain=True)
    assert reply["ids"][0] == "t7" and "looks like" in reply["results"][0]["why"][0]["rule"]
    assert server.post("ask", image=images.source_of(tile(8)))["ids"][0] == "t8"
    fetched = images.source_of(server.http.get(reply["results"][0]["image"]).content)
    assert images.decode(fetched, 32).tobytes() == tile(7).tobytes()
    assert server.http.get("/v1/images/..%2Frun.json").status_code == 404
    for wrong in (
        str(Path("mine.webp").absolute()),
        f"{server.url}/health",
        "data:image/png;base64,AA",
    ):
        server.post("ask", 400, query="a mug", image=wrong)
        content = [{"type": "image_url", "image_url": {"url": wrong}}]
        server.post("chat/completions", 400, messages=[{"role": "user", "content": content}])
    content = [{"type": "image_url", "image_url": {"url": url}}]
    said = server.post("chat/completions", messages=[{"role": "user", "content": content}])
    assert said["choices"][0]["message"]["content"].startswith("1. t7")
    server.stop()


def rules(run):
    return [rule.text for rule in run.policy.playbook]


def test_a_program_with_no_images_refuses_one(learned):
    with pytest.raises(ae.InputError, match="reads only text"):
        ae.load_actor(learned).ask("a book", image=tile(1))


def test_update_embeds_only_new_images_even_with_no_cache(encoders, embedded, monkeypatch):
    ae.export(quick(tiles("task", text=False), image_model=encoders()), "bundle")
    monkeypatch.setenv("AVATAR_CACHE", "new-cache")
    for name, number in (("images/3.png", 50), ("images/new.png", 51)):
        tile(number).save(f"task/{name}")
    rows = [{"id": f"t{n}", "image": f"images/{n}.png"} for n in (2, 3, "new")]
    write_jsonl(Path("task/changes.jsonl"), rows)
    embedded.clear()
    update = ae.update("bundle", nodes="task/changes.jsonl", out="new")
    assert (update.added, update.changed, update.unchanged) == (1, 1, 23)
    assert sorted(Path(each).name for each in embedded if "/" in each) == ["3.png", "new.png"]
    actor = ae.load_actor("new")
    assert [actor.ask(image=tile(n)).ids[0] for n in (50, 51, 9)] == ["t3", "tnew", "t9"]


def test_a_bundle_does_not_tell_where_its_photographs_were_taken(encoders):
    task, exif = tiles("task", text=False), Image.Exif()
    exif[0x010E] = "at the SECRET house"
    tile(3).save("task/images/3.png", exif=exif)
    tile(4).save("task/images/4.png", "JPEG", comment="SECRET", quality=100)
    first = ae.export(quick(task, image_model=encoders()), "first")
    shutil.rmtree("task")
    bundle = ae.export(first, "second")
    files = [path for folder in (first, bundle) for path in (folder / "images").iterdir()]
    assert len(files) == 48 and not any(b"SECRET" in path.read_bytes() for path in files)
    assert [ae.load_actor(bundle).ask(image=tile(n)).ids[0] for n in (3, 4)] == ["t3", "t4"]


def test_a_changed_image_is_never_taken_for_the_one_that_was_measured(encoders):
    run = quick(tiles("task", text=False), image_model=encoders())
    tile(60).save("task/images/3.png")
    with pytest.raises(ae.InputError, match=r"3\.png is gone, or has changed since the run"):
        ae.export(run, "bundle")
    assert not Path("bundle").exists()


def test_a_run_outlives_its_tasks_folder(encoders, monkeypatch):
    run = quick(tiles("task", text=False), image_model=encoders())
    shutil.rmtree("task")
    monkeypatch.setenv("AVATAR_CACHE", "new-cache")
    tile(3).save("mine.png")
    reply = avatar_json("ask", run.path, "--image", "mine.png")
    assert Path(reply["images"][0]).read_bytes() == Path("mine.png").read_bytes()
    assert ae.load_actor(ae.export(run, "bundle")).ask(image="mine.png").ids[0] == "t3"
    assert "put --image before it" in avatar("ask", run.path, "mine.png", status=2).stderr


def test_updating_from_a_folder_keeps_the_nodes_that_have_its_images(encoders):
    append(tiles("task") / "nodes.jsonl", json.dumps({"id": "glue", "text": "It has no image"}))
    run = quick("task", image_model=encoders())
    tile(70).save("task/images/4.png")
    tile(71).save("task/images/new.png")
    update = ae.update(run, "task/images", out="new")
    assert (update.added, update.changed, update.removed, update.unchanged) == (1, 1, 0, 24)
    Path("prices.csv").write_text("id,price\nt4,3\n")
    actor = ae.load_actor(ae.update("new", "prices.csv", out="priced"))
    assert actor.ask(image=tile(70), where={"price": 3}).ids == ("t4",)
    assert actor.kb.nodes[actor.kb.nodes.position("t4")].text == "tile number4"


def test_a_folder_of_photographs_needs_no_labels(encoders):
    Path("photos").mkdir()
    for n in range(30):
        tile(n).save(f"photos/IMG_{n}.jpg")
    avatar("synth", "photos", "--out", "task")
    avatar("optimize", "task", "--image-model", encoders(), "--out", "run", "--epochs", 1)
    assert avatar_json("ask", "run", "--image", "photos/IMG_4.jpg")["ids"][0] == "IMG_4.jpg"
    tile(44).save("photos/IMG_44.jpg")
    avatar("update", "run", "--nodes", "photos", "--out", "new")
    assert avatar_json("ask", "new", "--image", "photos/IMG_44.jpg")["ids"][0] == "IMG_44.jpg"


def test_the_learned_map_links_images_to_classes_that_the_encoder_cannot(encoders):
    rng, nodes = np.random.default_rng(0), [ae.Node(str(n), image=tile(n + 100)) for n in range(4)]

    def photo(n):
        noise = rng.integers(-12, 12, (32, 32, 3))
        return Image.fromarray((np.array(tile(n)) + noise).clip(0, 255).astype("u1"))

    rows = [ae.Example(str(n), "", (str(n % 4),), image=photo(n % 4)) for n in range(200)]
    splits = {"train": rows[:120], "val": rows[120:160], "test": rows[160:]}
    run = quick(ae.Task(kb=ae.KnowledgeBase(nodes), **splits), image_model=encoders())
    assert "Prefer nodes that the learned image encoder links to the query" in rules(run)
    assert run.test.after["hit@1"] > 0.9 > 0.6 > run.test.before["hit@1"]
    assert ae.load_actor(run).ask(image=photo(2)).ids[0] == "2"


def test_code_gets_avatars_tools_for_images(encoders):
    folder = tiles("task")
    row = {"id": "9", "node_id": "t0", "phrases": ["a dog"], "box": [0, 0, 16, 16]}
    write_jsonl(folder / "regions.jsonl", [row])
    models = ModelRegistry({})
    kb = Encoders(ae.load_task(folder).kb, models, "none", None, encoders()).kb(None)
    tools = toolbox.for_code(kb, models, None)
    assert tools["get_bag_of_phrases"](["t0", "t1"]) == [["a dog"], []]
    assert tools["get_patch_id_to_phrase_dict"](["t0"]) == [{"9": ["a dog"]}]
    names = ["t0", "t0#9", "t1#left"]
    [text], shown = (
        tools["get_clip_text_embedding"](["a mug"]),
        tools["get_clip_image_embedding"](names),
    )
    patch = kb.image_vectors.of_images([images.source_of(tile(0).crop((0, 0, 16, 16)))])[0]
    assert np.array(shown[1]) == pytest.approx(patch, abs=1e-3)
    expected = pytest.approx(np.array(shown) @ text, abs=1e-2)
    assert tools["compute_query_image_similarity"]("a mug", names) == expected
    with pytest.raises(ae.InputError, match=r"no patch '4'\. It has: 9, left"):
        tools["get_clip_image_embedding"](["t0#4"])


def test_the_real_encoder_reads_the_ready_example():
    downloaded(DEFAULT_IMAGE_MODEL)
    avatar("init", "task", "--example", "crockery")
    task = ae.load_task("task")
    mugs = [task.kb.nodes[n] for n in range(18)]
    assert {node.name.split()[1] for node in mugs} == {"mug"}
    ids = {node.id for node in mugs}
    own = [e for e in task.examples if ids.issuperset(e.answer_ids)]
    small = ae.Task(kb=ae.KnowledgeBase(mugs), train=own[::2], val=own[1::2])
    run = quick(small, epochs=1)
    assert run.record.baselines["image"] > run.record.baselines["bm25"] + 0.3
    actor = ae.load_actor(run)
    assert actor.ask("a blue mug with white stripes").ids[0] == "p105"
    assert actor.ask("a striped mug that is not red").ids[0] in [
        f"p{n}" for n in range(105, 119, 3)
    ]
    program = [{"recipe": {"tool": "image", "query": "phrases", "node": "regions"}}]
    assert ae.load_actor(run, program=program).ask("a green mug").ids[0] in ("p107", "p108", "p109")
