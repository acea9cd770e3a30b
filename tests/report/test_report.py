import shutil
from contextlib import contextmanager
from datetime import date
from pathlib import Path

import duckdb
import pytest
import tiny
from conftest import avatar, learner, missing, numbered, with_model, write_jsonl
from scripted import advice

import avatar_engine as ae
from avatar_engine.core.messages import Message, ToolCall, ToolResult

pytestmark = pytest.mark.xdist_group("browser")
MARKUP = '</script><img src=x onerror="document.title=1"><b>{{ 7*7 }}</b>'


@pytest.fixture(scope="module")
def opened():
    """Open a page offline. It may log no error, and load nothing but itself."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        missing("Chromium is not installed")

    @contextmanager
    def page(path, width=1200):
        problems, address = [], Path(path).resolve().as_uri()
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=program)
            tab = browser.new_page(offline=True, viewport={"width": width, "height": 900})
            tab.set_default_timeout(10_000)
            tab.on("console", lambda message: problems.append(message.text))
            tab.on("pageerror", lambda error: problems.append(error.message))
            tab.on("request", lambda r: r.url == address or problems.append(r.url))
            tab.goto(address)
            yield tab
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert problems == []

    return page


@pytest.mark.slow
@pytest.mark.parametrize("width", [1200, 360])
def test_every_run_ends_with_a_report_to_browse(learned, opened, width):
    with opened(learned.path / "report.html", width) as page:
        before, after = (100 * side["hit@1"] for side in (learned.test.before, learned.test.after))
        assert page.inner_text("#headline") == f"{before:.1f} → {after:.1f}"
        text = page.text_content("body")
        assert all(
            rule.text.replace("`", "") in text and str(rule.evidence or "") in text
            for rule in learned.policy.playbook
        )
        accepted = [c for c in learned.record.comparisons if c.verdict.accepted]
        assert page.locator("circle.kept").count() == 1 + len(accepted)

        page.select_option("#split", "test")
        net = page.locator("#cases .fixed").count() - page.locator("#cases .broken").count()
        assert net == round(learned.test.gain.mean * learned.record.task.examples["test"])
        page.select_option("#outcome", "fixed")
        page.fill("#words", "amos WRITTEN")
        assert page.locator("#cases button").count() < net
        page.locator("#cases button", has_text="Amos Reed written").click()
        good, bad = (page.locator(f"#sides .{side}") for side in ("positive", "negative"))
        assert all("What has Amos Reed written?" in side.inner_text() for side in (good, bad))
        assert "the final policy" in good.inner_text()
        assert "bm25" in bad.inner_text()
        assert (good.bounding_box()["y"] == bad.bounding_box()["y"]) == (width > 1000)


@pytest.mark.slow
def test_markup_stays_text_everywhere(serve, opened):
    rule = advice(f"This helps {MARKUP}", diagnosis=MARKUP)
    server = serve(lambda asked: rule if asked["model"] == "critic" else learner(asked))
    plain = numbered(10, 10)
    train = [ae.Example(e.id, f"{e.query} {MARKUP}", answer=e.answer) for e in plain.train]
    task = ae.Task(train=train, val=plain.val, name=MARKUP, description=MARKUP, instructions=MARKUP)
    run = with_model(task, server, comparator_model="openai:critic", epochs=1)
    with opened(run.path / "report.html") as page:
        page.fill("#words", "onerror")
        assert MARKUP in page.inner_text("#sides")
        assert page.inner_text("h1") == MARKUP
        assert page.title().startswith(MARKUP)
        assert page.locator("img").count() == 0
        assert "claims no gain" in page.inner_text(".cards")


@pytest.mark.slow
def test_a_huge_run_makes_a_small_page_that_keeps_the_rare_cases(learned, opened):
    shutil.copy(learned.record.store, "big.duckdb")
    with duckdb.connect("big.duckdb") as db:
        db.execute(
            "INSERT INTO _trajectories SELECT t.*"
            " REPLACE (1000 + n AS trajectory_id, n AS example_id)"
            " FROM (FROM _trajectories WHERE score = 1 AND split = 'train' LIMIT 1) t,"
            " range(100000) r(n)"
        )
    path = ae.write_report(learned.record.id, store="big.duckdb")
    assert path.stat().st_size < 1_000_000
    with opened(path) as page:
        assert "a sample of 400 from 100," in page.inner_text("#count")
        page.select_option("#split", "test")
        assert page.inner_text("#count") == "27 of 27 queries"


@pytest.mark.slow
def test_training_curves_and_imported_logs_are_drawn(small, opened):
    run = tiny.evolve(tiny.people(), small)
    with opened(run.path / "report.html") as page:
        assert "Loss in fine-tuning" in page.locator("figcaption").all_inner_texts()
    rows = [{"messages": [{"role": "user", "content": "Hi"}], "reward": x} for x in (0, 1)]
    write_jsonl(Path("log.jsonl"), rows)
    [log] = ae.import_logs("log.jsonl")
    with opened(ae.write_report(log["run_id"])) as page:
        assert page.inner_text("#cases").split() == ["mixed", "live", "Hi"]


@pytest.mark.slow
def test_a_report_needs_no_store_and_overwrites_only_pages(learned):
    bundle = ae.export(learned, "bundle")
    assert "no trajectories" in avatar("report", bundle, "--out", "a.html").stderr
    assert learned.record.id in Path("a.html").read_text()
    assert ".html" in avatar("report", bundle, "--out", bundle / "run.json", status=2).stderr


class Guesser(ae.Actor):
    def initial_policy(self, task):
        return ae.Policy(threshold=0.25, greeting=MARKUP, words=["a", "b"])

    def run(self, policy, example):
        call = ToolCall("calendar", {"day": date(2020, 1, 2)})
        messages = [Message("assistant", call), Message("tool", ToolResult("free"))]
        return ae.Trajectory(example.query, answer="no idea", messages=messages)


def test_an_outside_actors_components_and_calls_are_shown():
    run = ae.optimize(numbered(2, 2), actor=Guesser, epochs=0)
    shown = avatar("show", run.path).stdout
    assert f"Policy {run.policy.id}\n" in shown
    assert "threshold: 0.25" in shown
    assert 'words: ["a", "b"]' in shown
    page = (run.path / "report.html").read_text()
    assert "<code>threshold</code>: 0.25" in page
    assert "<code>greeting</code>: &lt;/script&gt;" in page
    assert "2020-01-02" in page
