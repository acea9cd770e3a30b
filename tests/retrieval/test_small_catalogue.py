"""A catalogue so easy that nothing is learned, as a new user's often is."""

from pathlib import Path

import pytest
from conftest import avatar, quick

import avatar_engine as ae

THINGS = {"kettle": 10, "lamp": 30, "blender": 50, "speaker": 70}
COLOURS = ("red", "blue", "green", "white", "black", "grey")


@pytest.fixture
def run():
    products = [(t, c, price + n) for t, price in THINGS.items() for n, c in enumerate(COLOURS)]
    rows = (f"{n:03},{c} {t},{price},K{n}\n" for n, (t, c, price) in enumerate(products))
    Path("nodes.csv").write_text("id,name,price,code\n" + "".join(rows))
    asked = (f"a {c} {t} please,{n:03}\n" for n, (t, c, _) in enumerate(products))
    Path("queries.csv").write_text("query,answer_ids\n" + "".join(asked))
    run = quick("queries.csv")
    assert not run.record.comparisons
    return run


def test_constraints_keep_to_what_was_asked_for(run):
    actor = ae.load_actor(run)
    assert actor.ask("cheapest lamp").answer == "red lamp"
    assert actor.ask("most expensive lamp").answer == "grey lamp"
    assert actor.ask("lamp under 31").answer == "red lamp"
    assert actor.ask("lamp under 20").ids == ()
    assert actor.ask("anything under 11").answer == "red kettle"


def test_a_guess_gets_less_confidence_than_a_match(run):
    actor = ae.load_actor(run)
    assert actor.ask("a red lamp please").confidence > 0.9
    assert actor.ask("I need a red lamp").confidence > 0.5
    for nothing_fits in ("a pink lamp", "blue lamp under 31"):
        assert actor.ask(nothing_fits).confidence < 0.25


def test_update_keeps_what_a_file_has_no_column_for(run):
    Path("prices.csv").write_text("id,price\n" + "".join(f"{n},{99 - n}\n" for n in range(14)))
    said = avatar("update", run.path, "--nodes", "prices.csv", "--out", "fewer").stdout
    assert "14 changed, 10 removed" in said and "--add" in said
    update = ae.update(run, "prices.csv", out="new", replace=False)
    assert (update.added, update.changed, update.unchanged) == (0, 14, 10)
    actor = ae.load_actor(update)
    assert actor.kb.nodes[7] == ae.Node("007", name="blue lamp", fields={"price": 92, "code": "K7"})
    assert actor.ask("cheapest lamp").answer == "grey lamp"


def test_update_clears_a_blank_cell_and_names_a_new_column(run):
    Path("new.csv").write_text("id,code,prices\n007,,5\n")
    said = avatar("update", run.path, "--nodes", "new.csv", "--out", "new").stderr
    assert "no column 'prices', so no rule reads it. Did you mean 'price'?" in " ".join(
        said.split()
    )
    assert ae.load_actor("new").kb.nodes[7].fields == {"price": "31", "prices": "5"}
