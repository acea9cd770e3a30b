"""Findings and diagnoses under a metric that never gives a full score."""

import numpy as np
import pytest

from avatar_engine.agents.comparators.diagnosis import Row, diagnose
from avatar_engine.agents.comparators.findings import Findings
from avatar_engine.core.example import Example
from avatar_engine.core.trajectory import Step, Trajectory, transcript

TOOLS = {"archive": "Old records.", "ledger": "Current records."}


def case(number, tool, score, topic="refund", feedback=None):
    query = f"{topic} of item {number}"
    messages = transcript(query, [Step("", tool, {"item": number}, "a record")], "an answer")
    trajectory = Trajectory(query, (), "an answer", messages, score=score, feedback=feedback)
    return Example(str(number), query), trajectory


@pytest.fixture
def cases():
    """Thirty call `ledger` and score about 0.6. Thirty call `archive` and score about 0.2."""
    noise = np.random.default_rng(0).uniform(0, 0.05, 60).tolist()
    return [
        case(n, "ledger", 0.6 - noise[n], feedback="Could cite the date.")
        if n % 2
        else case(n, "archive", 0.2 + noise[n], feedback="The record is years old.")
        for n in range(60)
    ]


def test_the_best_scores_in_hand_are_successes(cases):
    findings = Findings(cases, TOOLS)
    assert findings.summary() == [
        "`archive` was called for 30 queries, 30 of them misses and 0 with errors.",
        "`ledger` was called for 30 queries, 0 of them misses and 0 with errors.",
    ]
    [rule] = findings.best(set(), 5)
    assert rule.text == "Call `ledger`."
    assert rule.evidence.kept_score > 0.55 > 0.25 > rule.evidence.broken_score


def test_a_diagnosis_has_successes_findings_and_only_the_misses_faults(cases):
    result = diagnose([Row(n, str(n), each) for n, each in enumerate(cases)])
    assert result.successes == 30
    assert "ledger" in result.findings[0].text
    [fault] = result.faults
    assert ("years old" in fault.text, fault.misses) == (True, 30)


@pytest.mark.parametrize("score", [0.1, 0.2, 0.3, 0.6, 0.7])
def test_equal_scores_give_no_finding_by_rounding(score):
    cases = [case(n, "ledger" if n % 3 else "archive", score) for n in range(90)]
    assert Findings(cases, TOOLS).claims() == []
