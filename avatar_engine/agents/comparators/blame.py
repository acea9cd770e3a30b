"""Which of an agent's named texts each step of a trajectory read, and so may be to blame for it."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from avatar_engine.core import passages
from avatar_engine.core.playbook import Rule
from avatar_engine.core.policy import SOURCES, TEXTS, Policy
from avatar_engine.core.trajectory import Trajectory
from avatar_engine.optimizer.comparator import Epoch


def read_by_steps(policy: Policy, trajectory: Trajectory) -> list[list[str]]:
    """The names of the texts behind each step, and then of those behind the last reply.

    They are the prompts that the model was under, and the description of the tool that it called.
    """
    describing = {source.tool: source.name for source in policy[SOURCES]}
    by_step, current, is_answered = list[list[str]](), list[str](), False
    for message in trajectory.messages:
        if message.role == "assistant":
            for call in message.calls:
                by_step.append([*current, *filter(None, [describing.get(call.name)])])
            is_answered = True
            continue
        found = _found_in(message.text, policy)
        if is_answered and (message.role == "system" or (message.role == "user" and found)):
            current, is_answered = [], False  # another prompt takes over
        current += [name for name in found if name not in current]
    return [*by_step, current]


def read_by(policy: Policy, trajectory: Trajectory) -> set[str]:
    """The texts that an episode may have read: all of them, if it has no transcript."""
    if not trajectory.messages:
        return set(policy[TEXTS])
    sent = (message.text for message in trajectory.messages if message.role != "assistant")
    return _tools(policy).union(*(_found_in(text, policy) for text in sent))


def blamed(policy: Policy, trajectory: Trajectory) -> list[str]:
    """The texts behind a failure's first faulty step; or else all that its steps and reply read."""
    by_step = read_by_steps(policy, trajectory)
    for step, names in zip(trajectory.steps, by_step, strict=False):
        if step.error:
            return names
    last_first = (name for names in reversed(by_step) for name in names)
    return list(dict.fromkeys([*last_first, *sorted(read_by(policy, trajectory) - _tools(policy))]))


def text_for(rule: Rule, epoch: Epoch, locked: Collection[str]) -> str:
    """Where a new rule belongs: in the prompt under which the tool that it names is called, or
    else in the one that is most to blame for the failures."""
    policy, named, votes = epoch.policy, re.findall(r"`([^`]+)`", rule.text), Counter[str]()
    for _, trajectory in epoch.cases:
        for step, names in zip(trajectory.steps, read_by_steps(policy, trajectory), strict=False):
            votes.update(names if step.tool in named else ())
    failures = Counter(name for _, each in epoch.negatives for name in blamed(policy, each))
    successes = Counter(name for _, each in epoch.positives for name in read_by(policy, each))
    order = [*failures, *policy[TEXTS]]
    return max(
        dict.fromkeys(order),
        key=lambda name: (
            name not in locked,
            name not in _tools(policy),
            votes[name] > 0,
            failures[name],
            -successes[name],
        ),
    )


def summary(epoch: Epoch) -> Iterator[str]:
    if not epoch.policy[SOURCES]:
        return
    failures = Counter(name for _, each in epoch.negatives for name in blamed(epoch.policy, each))
    for name in epoch.policy[TEXTS]:
        yield f"The text `{name}` was read by the failing step of {failures[name]} misses."


def tools_called(epoch: Epoch) -> dict[str, str]:
    """The agent's tools, as far as they are known, each with its description."""
    called = sorted({step.tool for _, trajectory in epoch.cases for step in trajectory.steps})
    described = {source.tool: source.original for source in epoch.policy[SOURCES] if source.tool}
    return dict.fromkeys(filter(None, called), "") | described


def _tools(policy: Policy) -> set[str]:
    return {source.name for source in policy[SOURCES] if source.tool}


def _found_in(message: str, policy: Policy) -> list[str]:
    """Of two texts that are much alike, the one that is there whole hides the other."""
    prompts = {s.name: policy[TEXTS].get(s.name, "") for s in policy[SOURCES] if s.tool is None}
    found = {name: at for name, text in prompts.items() if (at := passages.find(text, message))}
    whole = [name for name, at in found.items() if at.share == 1]
    return whole or list(found)
