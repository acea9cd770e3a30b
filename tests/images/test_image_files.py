"""Images in a task's files, as people really save them."""

import io
import json
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import append, avatar, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from pictures import tile, tiles
from PIL import Image

import avatar_engine as ae
from avatar_engine.core import images
from avatar_engine.retrieval.parsing.english import phrases

UPRIGHT = tile(1, (64, 32))
GREY = UPRIGHT.convert("L")


def turned(path):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "a camera"
    UPRIGHT.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def saved(image, **options):
    return lambda path: image.save(path, **options)


@pytest.mark.parametrize(
    ("name", "write", "expected"),
    [
        ("a.JPG", saved(UPRIGHT), UPRIGHT),
        ("progressive.jpeg", saved(UPRIGHT, progressive=True), UPRIGHT),
        ("a.webp", saved(UPRIGHT), UPRIGHT),
        ("really-a-png.jpg", saved(UPRIGHT, format="PNG"), UPRIGHT),
        ("cmyk.jpg", saved(UPRIGHT.convert("CMYK")), UPRIGHT),
        ("palette.png", saved(UPRIGHT.quantize()), UPRIGHT),
        ("grey.jpg", saved(GREY), GREY),
        ("grey16.png", saved(Image.fromarray(np.array(GREY, np.uint16) * 257)), GREY),
        ("clear.png", saved(Image.new("RGBA", (64, 32))), Image.new("L", (64, 32), 255)),
        (
            "clear.gif",
            saved(Image.new("P", (64, 32)), transparency=0),
            Image.new("L", (64, 32), 255),
        ),
        ("turned.jpg", turned, UPRIGHT),
        ("turned.png", turned, UPRIGHT),
        ("turned.webp", turned, UPRIGHT),
    ],
)
def test_any_ordinary_file_gives_what_its_owner_sees(name, write, expected):
    write(name)
    sent = images.for_model(source := ae.Node("n", image=name).image)
    assert b"a camera" not in images.content_of(sent)
    assert images.for_model(sent) == sent
    for seen in (images.decode(source, 64), Image.open(io.BytesIO(images.content_of(sent)))):
        assert (seen.mode, seen.size, images.size_of(source)) == ("RGB", (64, 32), (64, 32))
        assert np.abs(np.array(seen, float) - np.array(expected.convert("RGB"))).mean() < 6


def test_a_large_photograph_is_sent_small():
    Image.effect_noise((4000, 3000), 60).save("large.png")
    sent = images.for_model(str(Path("large.png").absolute()))
    assert images.size_of(sent) == (1568, 1176)
    assert len(sent) < 4_000_000


def with_size(width, height):
    """A PNG's header alone, so that decoding it would fail in another way."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    start = b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header))
    return start + b"\0\0\0\x10IDAT"


@pytest.mark.parametrize("table", ["nodes", "train"])
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (Path.unlink, "is missing"),
        (lambda path: path.write_bytes(b""), "is damaged, or is no JPEG"),
        (lambda path: path.write_text("<html>Not found</html>"), "is damaged, or is no JPEG"),
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "is damaged"),
        (lambda path: path.write_bytes(with_size(10_000, 9_000)), "more than 80,000,000 pixels"),
        (lambda path: path.write_bytes(with_size(60_000, 60_000)), "more than 80,000,000 pixels"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "is missing"),
    ],
)
def test_a_bad_image_is_named_with_its_row(table, change, problem):
    ae.load_task(folder := tiles("task"))
    name, line = ("images/3.png", 4) if table == "nodes" else ("asked/3.jpg", 2)
    change(folder / name)
    with pytest.raises(ae.InputError, match=f"{table}.jsonl, line {line}: .*{name} .*{problem}"):
        ae.load_task(folder)


@pytest.mark.parametrize("cell", ["../private/me.png", "{private}/me.png", "images/link.png"])
@pytest.mark.parametrize("table", ["nodes", "train"])
def test_a_path_leaves_the_folder_only_if_that_is_allowed(cell, table, monkeypatch):
    (private := Path("private").absolute()).mkdir()
    tile(99).save(private / "me.png")
    (tiles("task") / "images/link.png").symlink_to(private / "me.png")
    row = {"id": "x", "image": cell.format(private=private)}
    append(Path(f"task/{table}.jsonl"), json.dumps(row | {"answer_ids": ["t0"]}))
    with pytest.raises(ae.InputError, match=rf"{table}.jsonl, line \d+: .* outside .*_FOLDERS="):
        ae.load_task("task")
    monkeypatch.setenv("AVATAR_IMAGE_FOLDERS", str(private))
    task = ae.load_task("task")
    found = [task.kb.nodes.image(len(task.kb.nodes) - 1), *(e.image for e in task.train)]
    assert str(private / "me.png") in found


def test_an_address_or_other_words_stay_text_and_nothing_is_fetched(serve, caplog):
    server = serve(lambda asked: "no")
    write_jsonl(
        Path("nodes.jsonl"),
        [{"id": "a", "image": f"{server.url}/a.png"}, {"id": "b", "image": "nginx:1.27"}],
    )
    write_jsonl(Path("test.jsonl"), [{"query": "nginx", "answer_ids": ["b"]}])
    nodes = ae.load_task(".").kb.nodes
    assert [nodes[n].fields["image"] for n in (0, 1)] == [f"{server.url}/a.png", "nginx:1.27"]
    assert not (nodes.has_images or server.requests)
    assert "line 1: image is an address, and none is fetched" in caplog.text
    with pytest.raises(ae.InputError, match="none is fetched"):
        ae.Example("1", "what?", image=f"{server.url}/a.png")


def test_images_can_be_turned_off_or_have_another_column():
    Path("nodes.csv").write_text("id,image,Photo\na,gone.png,pics\\a\n")
    Path("test.csv").write_text("query,answer_ids\nwhich,a\n")
    Path("task.toml").write_text("images = false\n")
    assert ae.load_task(".").kb.nodes[0].fields["image"] == "gone.png"
    Path("pics").mkdir()
    tile(1).save("pics/a", "PNG")
    Path("task.toml").write_text('[columns]\nimage = "Photo"\n')
    assert ae.load_task(".").kb.nodes[0].image == str(Path("pics/a").resolve())


def test_a_path_may_be_spelled_as_windows_and_macos_allow(caplog):
    Path("Pics").mkdir()
    tile(1).save("Pics/Cafe\u0301.JPG")
    Path("test.csv").write_text("query,answer_ids\nwhich,a\n")
    Path("nodes.csv").write_text("id,image\na,pics\\caf\u00e9.jpg\n")
    assert ae.load_task(".").kb.nodes[0].image == str(Path("Pics/Cafe\u0301.JPG").resolve())
    Path("nodes.csv").write_text("id,image\na,front.jpg|back.jpg\n")
    with pytest.raises(ae.InputError, match="line 2: a row can have one image"):
        ae.load_task(".")
    Path("nodes.csv").write_text("id,photo\na,pics/caf\u00e9.jpg\n")
    assert not ae.load_task(".").kb.nodes.has_images
    assert 'put image = "photo" under [columns]' in caplog.text
    Path("task.toml").write_text('[columns]\nimage = "Foto"')
    with pytest.raises(ae.InputError, match="no table has an image in a column 'Foto'"):
        ae.load_task(".")


def test_the_same_words_with_another_image_are_another_query():
    folder = tiles("task")
    rows = [{"query": "Which?", "image": f"asked/{n}.jpg", "answer": "x"} for n in range(20)]
    (folder / "copy.jpg").write_bytes((folder / "asked/0.jpg").read_bytes())
    write_jsonl(folder / "train.jsonl", [*rows[:10], {**rows[0], "image": "copy.jpg"}])
    write_jsonl(folder / "val.jsonl", rows[10:15])
    write_jsonl(folder / "test.jsonl", [*rows[15:], rows[0]])
    task = ae.load_task(folder)
    assert [len(split) for split in (task.train, task.val, task.test)] == [9, 5, 6]
    before = task.fingerprint
    tile(77).save(folder / "asked/1.jpg")
    assert ae.load_task(folder).fingerprint != before


def test_a_hugging_face_table_holds_its_images():
    def cell(number):
        tile(number).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    pq.write_table(pa.table({"id": ["a", "b"], "image": [cell(1), cell(2)]}), "nodes.parquet")
    pq.write_table(pa.table({"image": [cell(2)], "answer_ids": [["b"]]}), "test.parquet")
    task = ae.load_task(".")
    assert task.test[0].image_key == task.kb.nodes.image_keys[1] != task.kb.nodes.image_keys[0]
    assert not task.kb.nodes.has_text


def test_a_graph_has_images_too():
    import networkx

    tile(1).save("a.png")
    (graph := networkx.Graph()).add_node("a", image="a.png")
    kb = ae.KnowledgeBase.from_networkx(graph)
    assert (
        kb.to_networkx().nodes["a"]["image"] == kb.nodes[0].image == str(Path("a.png").absolute())
    )
    Path("task").mkdir()
    Path("task/test.csv").write_text("query,answer_ids\nwhich,a\n")
    graph.add_node("a", image="../a.png")
    networkx.write_graphml(graph, "task/graph.graphml")
    with pytest.raises(ae.InputError, match=r"node a: .* outside"):
        ae.load_task("task")


def test_a_bare_folder_is_a_knowledge_base_without_its_queries_images():
    for n, name in enumerate(["chairs/red, armchair.jpg", "chairs/IMG_0412.png", "lamp.webp"]):
        (path := Path("task/photos", name)).parent.mkdir(parents=True, exist_ok=True)
        tile(n).save(path)
    tile(8).save("task/asked.png")
    Path("task/photos/._lamp.webp").write_text("macOS leaves these")
    Path("task/test.csv").write_text(
        'query,image,answer_ids\nred,,"red, armchair.jpg"\n'
        ",asked.png,photos/lamp.webp\nx,,IMG_0412\n"
    )
    task = ae.load_task("task")
    assert dict(zip(task.kb.nodes.ids, task.kb.nodes.texts, strict=True)) == {
        "photos/chairs/IMG_0412.png": "chairs",
        "photos/chairs/red, armchair.jpg": "chairs red armchair",
        "photos/lamp.webp": "lamp",
    }
    assert {e.answer_ids[0] for e in task.test} == set(task.kb.nodes.ids)


def test_regions_give_phrases_and_boxes_unless_a_box_cannot_fit(caplog):
    folder = tiles("task")
    rows = [
        {"node_id": "t0", "phrases": ["a dog", "a puppy"], "box": [0, 8, 16, 16]},
        {"node_id": "t1", "phrases": ["a hat"], "box": [0, 0, 500, 100], "size": [500, 400]},
    ]
    write_jsonl(folder / "regions.jsonl", rows)
    first, second = map(ae.load_task(folder).kb.nodes.__getitem__, (0, 1))
    assert first.fields == {"phrases": "a dog / a puppy"}
    assert (first.regions[0].box, second.regions[0].box) == ((0, 0.25, 0.5, 0.75), (0, 0, 1, 0.25))
    del rows[1]["size"]
    write_jsonl(folder / "regions.jsonl", rows)
    assert ae.load_task(folder).kb.nodes[0].regions == (("1", ("a dog", "a puppy"), None),)
    assert "regions.jsonl, line 2: the box does not fit" in caplog.text


SENTENCES = """[/EN#1/people A pilot] waves [/EN#2/other a flag] .
[/EN#1/people The woman] holds [/EN#2/other/clothing a Red banner] for [/EN#0/notvisual fun] .
[/EN#1/people Someone] stands in [/EN#3/scene a field] .
"""
BOX = "<bndbox><xmin>{}</xmin><ymin>1</ymin><xmax>{}</xmax><ymax>17</ymax></bndbox>"
ANNOTATION = f"""<annotation><size><width>32</width><height>32</height><depth>3</depth></size>
<object><name>1</name><name>2</name>{BOX.format(1, 9)}</object>
<object><name>2</name>{BOX.format(17, 33)}</object>
<object><name>3</name><nobndbox>0</nobndbox><scene>1</scene></object></annotation>"""


@pytest.mark.parametrize("is_avatars", [False, True])
def test_flickr30k_entities_never_has_the_querys_own_phrases(is_avatars):
    raw = Path("task", "raw" if is_avatars else "")
    for folder in (
        *(raw / n for n in ("Sentences", "Annotations", "flickr30k-images")),
        "task/split",
    ):
        Path(folder).mkdir(parents=True)
    for n, split in enumerate(("train", "val", "test"), 7):
        (raw / f"Sentences/{n}.txt").write_text(SENTENCES.replace(" .", f" {n} ."))
        (raw / f"Annotations/{n}.xml").write_text(ANNOTATION)
        tile(n).save(raw / f"flickr30k-images/{n}.jpg")
        Path(f"task/split/{split}.index" if is_avatars else f"task/{split}.txt").write_text(
            f"{n}\n"
        )
    if is_avatars:
        rows = (f"{n},Someone stands in a field {n} .,[{n}]\n" for n in (7, 8, 9))
        Path("task/qa.csv").write_text("id,query,answer_ids\n" + "".join(rows))
    task = ae.load_task("task")
    [example], node = task.test, task.kb.nodes[2]
    assert (example.query, example.answer_ids, node.fields["phrases"]) == (
        ("Someone stands in a field 9 .", ("9",), "a pilot / the woman, a flag / a red banner")
        if is_avatars
        else ("A pilot waves a flag 9 .", ("9",), "the woman / someone, a red banner, a field")
    )
    assert [region.box for region in node.regions[:2]] == [(0, 0, 0.25, 0.5), (0, 0, 1, 0.5)]


@pytest.mark.parametrize("package", ["PIL", "torch"])
def test_without_the_extra_the_message_names_it(package):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(f"import sys\nsys.modules[{package!r}] = None\n")
    env = {"PYTHONPATH": "site", "AVATAR_CACHE": "cache"}
    done = avatar("optimize", tiles("task", text=False), status=2, env=env)
    assert 'pip install "avatar-engine[images]"' in done.stderr
    assert not Path("runs").exists()


@given(st.text())
def test_any_query_has_a_few_phrases(query):
    assert 1 <= len(phrases(query)) == len(set(phrases(query))) <= 8


def test_phrases_are_split_at_function_words():
    found = phrases("A man in a red T-shirt, with two dogs.")
    assert found == ["a man", "a red t-shirt", "two dogs"]
