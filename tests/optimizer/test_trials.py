"""A proposal is tried on a few training queries first, and near misses are combined."""

import random

import pytest
from conftest import learner, numbered, sql, with_model

from avatar_engine.core.policy import Policy, Proposal
from avatar_engine.core.record import Comparison, Trial, Verdict
from avatar_engine.optimizer.combining import combined


def adding(*rules):
    return lambda epoch: map(epoch.policy.with_rule, rules)


def contrary(asked):
    if "Invert" in asked.system:
        return f"w{asked.number}x" if asked.number % 10 >= 5 else "no"
    return learner(asked)


@pytest.mark.parametrize(
    ("rule", "rollouts", "reason"),
    [("Be nice.", 8, "fixed none"), ("Invert.", 48, "no gain")],
)
def test_a_proposal_that_fixes_nothing_is_not_validated(serve, rule, rollouts, reason):
    server = serve(contrary)
    run = with_model(numbered(40, 40), server, epochs=1, comparators=[adding(rule)])
    assert sum(rule in asked.system for asked in server.requests) == rollouts
    assert reason in run.record.comparisons[0].verdict.reason


def test_one_that_breaks_more_than_it_fixes_is_not_validated(serve):
    def script(asked):
        if "Narrow" in asked.system:
            return f"w{asked.number}x" if asked.number == 1005 else "no"
        return learner(asked)

    def aimed(epoch):
        yield Proposal(epoch.policy.with_rule("Narrow."), targets=(("1005",),))

    server = serve(script)
    [comparison] = with_model(
        numbered(40, 40), server, epochs=1, comparators=[aimed]
    ).record.comparisons
    assert str(comparison.trial) == "fixed 1 of 4 failures and broke 4 of 4 successes"
    assert sql("SELECT fixes, breaks, val_examples FROM comparisons") == [(1, 4, 0)]
    assert all(asked.number < 1040 for asked in server.requests if "Narrow" in asked.system)


@pytest.mark.parametrize(("right_at_first", "validated"), [(1, True), (9, False)])
def test_breaks_count_as_much_as_successes_are_common(serve, right_at_first, validated):
    def script(asked):
        right = (asked.number % 10 < right_at_first) != ("Invert" in asked.system)
        return f"w{asked.number}x" if right else "no"

    run = with_model(numbered(40, 20), serve(script), epochs=1, comparators=[adding("Invert.")])
    assert bool(run.record.comparisons[0].verdict.examples) == validated


def test_proposals_that_fix_different_queries_are_combined(serve):
    def script(asked):
        odd, even = "odd" in asked.system, "even" in asked.system
        right = (odd and even) if asked.number >= 1020 else [even, odd][asked.number % 2]
        return f"w{asked.number}x" if right else "no"

    comparators = [adding("Mind odd ones.", "Mind even ones.")]
    run = with_model(numbered(20, 20), serve(script), epochs=1, comparators=comparators)
    assert [each.verdict.accepted for each in run.record.comparisons] == [False, False, True]
    assert (len(run.policy.playbook), run.record.val) == (2, 1)


def merged(old, *changed):
    verdict = Verdict(accepted=False, reason="", before=0, after=0, examples=9)
    about = {"epoch": 1, "incumbent": "", "candidate": "", "positives": 0, "negatives": 0}
    about |= {"diagnosis": "", "added": (), "removed": (), "evidence": None, "verdict": verdict}
    refused = [
        (Proposal(policy), Comparison(id=n, trial=Trial(failures=(n,), fixed=(n,)), **about))
        for n, policy in zip("abc", changed, strict=False)
    ]
    return [proposal.policy for proposal in combined(old, refused)]


def test_changes_to_different_things_are_all_kept_and_to_one_thing_never_mixed():
    rng, old = random.Random(0), Policy(texts={"a": "A.", "b": "B."}, limit=1, words=["x", "y"])
    changes = {
        "texts": lambda policy: policy["texts"] | {"a": policy["texts"]["a"] + " More."},
        "limit": lambda policy: None,
        "words": lambda policy: [*policy["words"][1:], "z"],
        "new": lambda policy: 3,
    }
    for _ in range(20):
        names = rng.sample(sorted(changes), 3)
        [both] = merged(old, *(old.but(**{name: changes[name](old)}) for name in names))
        assert both.same_as(old.but(**{name: changes[name](old) for name in names}))
    [longer] = merged(old, *(old.but(texts={"a": f"A. {n}.", "b": "B."}) for n in (1, 2)))
    assert longer["texts"]["a"] == "A. 1. 2."
    assert not merged(old, old.but(limit=2), old.but(limit=3))
    assert not merged(old, *(old.but(tools=[{"name": "t", "description": d}]) for d in "12"))
