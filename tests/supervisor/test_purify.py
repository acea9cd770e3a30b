"""What the supervisor does with no model, through `Supervisor.watch`."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from supervised import ARTICLE, FACT, FILLER, acts

import avatar_engine as ae


def watch(task="Who built the lighthouse at Orm?", **settings):
    return ae.Supervisor(store=False, **settings).watch(task)


def test_an_ordinary_step_passes_untouched():
    watched = watch()
    assert watched("stock", {"item": "lamp"}, '{"left":   3}') == '{"left":   3}'
    assert acts(watched) == [[]] and watched.steps[0].original is None


def test_a_long_text_keeps_what_bears_on_the_task_and_comes_whole_if_asked_again():
    watched = watch(keep=300)
    shown = watched("read", {"page": "Orm"}, ARTICLE)
    assert FACT in shown and len(shown) < 400 and "shortened" in shown
    assert watched("read", {"page": "Orm"}, ARTICLE) == ARTICLE
    assert watched("open", {}, ARTICLE) == "[Supervisor: the same result as call 2.]"
    assert [each.reads for each in watched.finish().interventions] == [3, 1]


def test_a_sentence_comes_with_the_opening_of_its_paragraph():
    entry = f"[n7] Ilse Varga was an engineer. {' '.join(FILLER[:9])} She built the Orm lighthouse."
    shown = watch(keep=120)("search", {}, "\n".join([*FILLER[20:40], entry]))
    assert "[n7] Ilse Varga was an engineer. … She built the Orm lighthouse." in shown


def test_records_become_a_table():
    rows = [{"flight": f"F{n}", "price": {"low": 1.50, "high": n}, "zip": "007"} for n in range(9)]
    written = json.dumps(rows).replace("1.5", "1.50")
    lines = watch()("flights", {}, written).splitlines()
    assert lines[:3] == ["[", "flight|price.low|price.high|zip", "F0|1.50|0|007"]
    assert watch()("flights", {}, str(rows)).splitlines()[2] == "F0|1.5|0|007"


def test_a_cut_table_keeps_its_head():
    rows = [{"town": f"Town{n}", "keeper": f"Keeper{n}"} for n in range(400)]
    shown = watch("Who is the keeper in Town311?", keep=100)("keepers", {}, rows)
    assert "town|keeper\n" in shown and "Town311|Keeper311" in shown


def test_a_page_loses_its_markup():
    page = (
        f"<html><head><title>Orm</title><style>{'p { margin: 0 }' * 30}</style></head><body>"
        "<script>if (a < b) track()</script><p>Built by <b>Ilse</b> Varga &amp; Sons, "
        '<a href="https://example.org/v">more</a></p><table><tr><td>Height</td><td>31 m</td></tr>'
        '</table><img src="data:image/png;base64,AAAA" alt="The tower"></body></html>'
    )
    assert watch()("visit", {}, page).splitlines()[:-1] == [
        "Orm",
        "Built by Ilse Varga & Sons, more (https://example.org/v)",
        "Height | 31 m",
        "The tower",
    ]


def test_repeats_are_counted_and_code_keeps_its_indentation():
    log = "def f():\n    return 1\n" + "retrying the connection\n" * 40 + "done"
    assert (
        watch()("run", {}, log)
        == "def f():\n    return 1\nretrying the connection [40 times]\ndone"
    )
    watched, passage = watch(), " ".join(FILLER[:4])
    watched("search", {"q": "a"}, f"{passage}\nfirst")
    assert watched("search", {"q": "b"}, f"{passage}\nsecond").endswith("… [as before]\nsecond")


def test_a_loop_is_pointed_out_once_unless_its_results_change():
    stuck, polling = watch(), watch()
    shown = [stuck("search", {"q": "Orm"}, "Nothing found.") for _ in range(5)]
    assert ["3 times in a row" in each for each in shown] == [False, False, True, False, False]
    assert [polling("status", {}, f"{n}% done") for n in range(5)][-1] == "4% done"
    assert acts(polling) == [[]] * 5


def test_a_review_speaks_only_when_little_is_new():
    idle, busy = watch(interval=4), watch(interval=4)
    for n in range(4):
        idle("search", {"q": n}, "Nothing found.")
        busy("search", {"q": n}, f"Entry {n}")
    assert acts(idle)[-1] == [("interval", "provide_guidance")] and acts(busy)[-1] == []


def test_errors_get_a_few_hints_and_a_traceback_keeps_its_cause():
    watched = watch(window=0)
    shown = [watched("pay", {}, "Error: card declined", error=True) for _ in range(3)]
    assert "Find the cause" in shown[0] and "before" in shown[1] and "Supervisor" not in shown[2]
    trace = "Traceback\n" + "\n".join(f"  File m{n}.py, line {n}" for n in range(400))
    shown = watched("run", {}, f"{trace}\nKeyError: 'zip'", error=True)
    assert shown.startswith("Traceback") and shown.endswith("'zip'") and len(shown) < 2500


def test_a_report_keeps_its_findings_and_loses_most_of_its_account():
    shown = watch()(
        "librarian", {}, f"It was Ilse.\n<summary_of_work>\n{ARTICLE}</summary_of_work>"
    )
    assert shown.startswith("It was Ilse.") and FACT in shown and len(shown) < 1000


def test_bad_settings_are_named():
    with pytest.raises(ae.InputError, match="keep"):
        watch(keep=-1)
    with pytest.raises(ae.InputError, match="from 0 to 1"):
        watch().finish("a", 7)


words = st.text("abc|,: \"'{}[]\n1.é", max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | words,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(words, inner, max_size=4),
)


def leaves(value):
    if isinstance(value, dict):
        yield from value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


@pytest.mark.slow
@given(
    st.lists(st.dictionaries(st.sampled_from("abc"), values, min_size=1), min_size=1, max_size=5)
)
def test_no_key_or_value_of_a_record_is_lost(rows):
    shown = watch(long=1, keep=0)("t", {}, json.dumps(rows, ensure_ascii=False, indent=2))
    for leaf in leaves(rows):
        assert json.dumps(leaf, ensure_ascii=False) in shown or leaf in shown


pieces = st.sampled_from(
    ["<p>", "</p>", "<![", "<a href>", "</a>", "{", "]", "|", "\n", ". ", "Orm "]
)


@given(st.lists(pieces | st.text(max_size=30), max_size=60).map("".join), st.integers(1, 300))
def test_any_text_comes_back_within_the_limit_and_no_longer(observation, keep):
    shown = watch(long=1, keep=keep)("t", {}, observation)
    assert shown == observation or len(re.sub(r"\n\[Supervisor.*", "", shown)) <= keep + 4


@pytest.mark.parametrize(
    "text",
    [
        "[" + " ".join(f"'town{n}'" for n in range(60)) + "]",
        "rows = [\n" + "".join(f"    ['name{n}', 'b', None]\n" for n in range(30)) + "]",
        json.dumps({"a": "x" * 200})[:-1] + ', "a": 2}',
    ],
)
def test_what_only_looks_like_a_record_is_left_alone(text):
    assert watch()("run", {}, text) == text


def test_deep_records_open_tags_and_broken_escapes_are_taken_in_stride():
    thread = []
    for n in range(40):
        thread = [{"id": n, "replies": thread}, {"id": -n, "replies": []}]
    watched = ae.Supervisor(keep=0).watch("?")
    assert watched("t", {}, thread).startswith("[\nid|replies\n39|[{id: 38")
    assert watched("t", {}, "<p>a</p>" * 3 + "x<y " * 24_000).count("x<y") == 24_000
    assert "\ud83d" not in watched("t", {}, json.dumps([{"text": "\ud83d"}] * 30))
    watched.finish()
    assert len(ae.open_store().query("FROM steps")) == 3


def test_every_report_of_a_step_keeps_its_answer_and_can_be_had_whole():
    work = f"<summary_of_work>\n{ARTICLE}</summary_of_work>"
    watched, both = watch(), f"First: A.\n{work}\nSecond: B.\n{work}"
    assert "\nSecond: B.\n" in watched("two", {}, both)
    assert FILLER[80] in watched("two", {}, both) and FILLER[80] in watch(keep=0)("two", {}, both)
