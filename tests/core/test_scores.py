"""A score means what it says: only what cannot change an answer's meaning is forgiven."""

import json
import re

import pytest
from conftest import numbered, sql, with_model
from hypothesis import assume, given
from hypothesis import strategies as st

import avatar_engine as ae


def score(metric, right, answer, query="What is it?"):
    example = ae.Example("1", query, answer=right)
    task = ae.Task(train=[], test=[example], metric=metric)
    return task.judge(example, ae.Trajectory(query, (), answer)).score


def labelled(labels, **more):
    rows = [ae.Example(n, f"Row {n}", answer=labels[n % len(labels)]) for n in range(36)]
    return ae.Task(train=rows[:12], val=rows[12:24], test=rows[24:], **more)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["exact_match", "token_f1", "macro_f1"])
@pytest.mark.parametrize(
    "labels",
    [(">50K", "<=50K"), ("AA", "Aa"), ("1.1", "1.10"), ("No", "No."), ("The Who", "WHO")],
    ids=" ".join,
)
def test_two_labels_are_never_merged(serve, labels, metric):
    server = serve(lambda asked: f"Answer: {labels[0]}")
    run = with_model(labelled(labels, metric=metric), server, epochs=0)
    assert run.test.after["exact_match"] == 0.5
    assert run.test.after[metric] == pytest.approx(1 / 3 if metric == "macro_f1" else 0.5)
    assert all(label in server.requests[0].system for label in labels)


def test_a_label_that_is_misspelled_once_is_the_same_label(serve):
    task = labelled(["Yes", "No"] * 17 + ["yes", "No"])
    run = with_model(task, serve(lambda a: "no." if a.number % 2 else "YES"), epochs=0)
    assert run.test.after["exact_match"] == 1


DIFFERENT = [
    ("1/11/2024", "11/1/2024"),
    ("1/2 cup", "12 cup"),
    ("12,5 kg", "125 kg"),
    (".5 mg", "5 mg"),
    ("x < 3", "x > 3"),
    ("$5", "£5"),
    ("-$5 million", "$5 million"),
    ("A, C", "C"),
    ("120/80", "90/60"),
    ("❤️", "☹️"),
    ("5%", "5"),
    ("10²", "102"),
    ("1½", "11/2"),
    ("5 mW", "5 MW"),
    ("2 mM", "2 mm"),
    ("1.500 €", "1.5 €"),
    ("100 Mb", "100 MB"),
    ("Python 3.10", "Python 3.1"),
    ("3:30", "330"),
    ("007", "7"),
    ("C++", "C#"),
    ("A", "the"),
    ("A C", "C"),
    ("vitamin A", "vitamin"),
    ("__init__", "init"),
    ("12345678901234567", "12345678901234568"),
    ("[1, 234]", "[1234]"),
    ('{"a": null}', '{"a": "none"}'),
]


@pytest.mark.parametrize("metric", ["exact_match", "token_f1"])
@pytest.mark.parametrize(("one", "other"), DIFFERENT)
def test_answers_that_mean_different_things_do_not_match(metric, one, other):
    most = 0 if metric == "exact_match" else 0.99
    assert score(metric, one, other) <= most
    assert score(metric, other, one) <= most


@pytest.mark.parametrize(
    ("right", "answer"),
    [
        ("[1, 2]", "[1,2]"),
        ("(1, 2)", "(1,2)"),
        ("-5", "–5"),
        ("42", "答案是42"),
        ("42", "The answer is **42**."),
        ("42", "```text\n42\n```"),
        ("The Beatles", "beatles."),
        ("Paris", "*Paris*"),
        ("x + 1", "$x+1$"),
        ("6,960", "6960"),
        ("147", "\\boxed{147.0}"),
        ("$2.50", "$ 2.5"),
        (".5 mg", "0.5mg"),
        ("5 mL", "5 ml"),
        ("東京", "東京。"),
        ("O'Neill", "o’neill"),
        ("Paris", "Paris\n\nIt has been the capital for long."),
        ('{"sums": [1, 2]}', '{"sums": [1.0, "2"]}'),
    ],
)
def test_what_does_not_change_the_meaning_is_forgiven(right, answer):
    assert score("exact_match", right, answer) == score("token_f1", right, answer) == 1


def test_squads_normalisation_has_a_name_of_its_own():
    assert score("squad_em", "x < 3", "X > 3") == score("squad_em", "U.S.", "the US") == 1
    assert score("squad_f1", "Barack Hussein Obama", "President Obama!") == pytest.approx(0.4)
    assert score("f1", "Barack Hussein Obama", "the President Obama!") == pytest.approx(0.4)
    assert score("f1", "yes", "yes it is") == 0


PARTS = {
    "sign": st.sampled_from(["", "-", "+", "<", ">", "≤", "±", "~"]),
    "symbol": st.sampled_from(["", "$", "£", "€", "#"]),
    "whole": st.integers(1, 10**18).map(str),
    "rest": st.sampled_from(["", ".5", ",5", "/5", ":5", "^5", "e5", " 5", ".05", "²"]),
    "unit": st.sampled_from(["", "%", "°", " kg", " g", " mW", " MW", " m/s", " ms", " million"]),
}


@given(st.fixed_dictionaries(PARTS), st.sampled_from(list(PARTS)), st.data())
def test_texts_that_differ_in_a_digit_sign_unit_or_symbol_never_match(parts, changed, data):
    other = parts | {changed: data.draw(PARTS[changed])}
    assume(other != parts)
    right, answer = ("".join(each[name] for name in PARTS) for each in (parts, other))
    assert (score("exact_match", right, answer), score("exact_match", right, right)) == (0, 1)
    assert score("token_f1", right, answer) < 1


@given(st.text(min_size=1).filter(str.strip), st.text())
def test_metrics_are_bounded_and_f1_is_at_least_exact_match(right, answer):
    assert score("exact_match", right, right) == 1
    assert 0 <= score("exact_match", right, answer) <= score("token_f1", right, answer) <= 1
    assert {score("numeric", "1", answer), score("choice", "A", answer, OPTIONS)} <= {0, 1}


@pytest.mark.parametrize(
    ("right", "answer", "expected"),
    [
        ("1 000", "2 000", 0),
        ("1 1/2", "3 1/2", 0),
        ("5 million", "5 billion", 0),
        ("1000000001", "1000000002", 0),
        ("5", "99,5", 0),
        ("5", "2^5", 0),
        ("105", "10⁵", 0),
        ("10", "10⁵", 0),
        ("5", "5 million", 0),
        ("5", "5 millions", 0),
        ("5", "5K", 0),
        ("5", "minus 5", 0),
        ("30", "3:30", 0),
        ("$5", "£5", 0),
        ("-3", "3", 0),
        ("0", "1/0", 0),
        ("0", "none", 0),
        ("42", "答案是42", 1),
        ("-5", "–5", 1),
        ("-5", "-\\$5", 1),
        ("1.5", "1½", 1),
        ("0.5", "\\frac{1}{2}", 1),
        ("0.3", "0.30000000000000004", 1),
        ("5000000", "about 5 million", 1),
        ("1000", "\\boxed{1{,}000}", 1),
        ("1200", "3 times 400 is $1,200.00.", 1),
        ("3", "10-3", 1),
    ],
)
def test_a_number_is_read_whole_or_not_at_all(right, answer, expected):
    assert score("numeric", right, answer) == expected


@pytest.mark.parametrize("right", ["12,5", "5 kg", "1/11/2024", "3 to 5"])
def test_numeric_refuses_a_right_answer_that_is_no_plain_number(right):
    with pytest.raises(ae.InputError, match="not a plain number"):
        score("numeric", right, "5")


@given(st.integers(-(10**18), 10**18), st.sampled_from(["So it is {:,}.", "{}.0", "${:,}"]))
def test_a_number_is_read_however_it_is_grouped(value, form):
    assert score("numeric", str(value), form.format(value)) == 1
    assert score("numeric", str(value + 1), form.format(value)) == 0


OPTIONS = "Which?\nA) a rise\nB) a fall\nC) 4\nD) No change\nE) C. difficile\nF) x < 3\nG) x > 3"


@pytest.mark.parametrize(
    ("answer", "picked"),
    [
        ("x > 3.", "G"),
        ("X<3", "F"),
        ("b", "B"),
        ("(B) a fall", "B"),
        ("A fall", "B"),
        ("I think the answer is B.", "B"),
        ("**D**", "D"),
        ("4", "C"),
        ("B\n\nBecause it drops.", "B"),
        ("B - a fall", "B"),
        ("B, because", "B"),
        ("B, I think", "B"),
        ("The answer is B because it drops", "B"),
        ("C. difficile", "E"),
        ("A, C", ""),
        ("(A) or (C)", ""),
    ],
)
def test_a_reply_picks_one_option_or_none(answer, picked):
    assert "".join(x for x in "ABCDEFG" if score("choice", x, answer, OPTIONS)) == picked


LETTER = "Dear Bob,\n\nYour refund is approved."


def test_the_answer_is_found_in_a_reply_and_kept_whole(serve):
    replies = {
        "x": "x",
        "Answer: y\nNo, wait.\n**Final Answer:** x": "x",
        "So it is. Answer: x\n": "x",
        "<answer>x</answer> ok": "x",
        "**Answer: x**": "x",
        "Let me see.\n\n### Final Answer\nx": "x",
        "Answer:\n```text\nx\n```": "x",
        "```text\nAnswer: x\n```": "x",
        "答案：x": "x",
        f"Answer: {LETTER}": LETTER,
    }
    server = serve(lambda asked: "no")
    actor = ae.load_actor(with_model(numbered(1, 1), server, epochs=0))
    server.script = lambda asked: json.loads(asked.query)
    assert {reply: actor.ask(json.dumps(reply)).answer for reply in replies} == replies


@pytest.mark.parametrize(
    ("instructions", "got"), [("", "Hm. Answer: x"), ('End with "Answer:" and a word.', "x")]
)
def test_a_users_metric_gets_the_whole_reply_unless_a_mark_was_asked_for(serve, instructions, got):
    task = numbered(1, 1, metric=lambda e, answer: (1, answer), instructions=instructions)
    with_model(task, serve(lambda asked: "Hm. Answer: x"), epochs=0)
    assert sql("SELECT feedback FROM trajectories") == [(got,)]


def test_a_judge_is_asked_where_case_tells_two_labels_apart(serve):
    def script(asked):
        return '{"correct": false}' if re.search("<reference>", asked.text) else "CO"

    task = labelled(["Co", "CO"], metric="judge")
    assert with_model(task, serve(script), epochs=0).record.val == 0.5
