"""Rules about content: from how a failure differs from its twin, and from counting how the calls
that got results differ from those that got none."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from avatar_engine.agents.comparators import content
from avatar_engine.agents.comparators.mistakes import Group, Mistake, Twin
from avatar_engine.core import matching
from avatar_engine.core.playbook import Rule
from avatar_engine.core.trajectory import Case, Step, Trajectory

_LEAST = 2  # failures that a rule must be about
_USUAL = 0.8
_LONGEST_SAMPLE = 60
_KEYED = re.compile(r'"(\w+)": ?"([^"]+)"')


class Lesson(NamedTuple):
    """A rule for the failures with these `ids`. One about a `tool` goes into its description.

    `why` has the counts behind it, and `mended` says how many twins bear it out.
    """

    text: str
    why: str
    ids: tuple[str, ...]
    tool: str = ""
    mended: int = 0

    @property
    def rule(self) -> Rule:
        return Rule.saying(self.text)

    def __str__(self) -> str:
        return f"{self.text} ({self.why})"


class _Use(NamedTuple):
    """An argument of one call. `known` is the query with all that earlier results showed."""

    id: str
    value: str
    step: Step
    known: str


def lessons(
    cases: Sequence[Case],
    groups: Sequence[Group],
    twins: Sequence[Twin],
    descriptions: Mapping[str, str],
) -> list[Lesson]:
    """Those that twins bear out come first, and then those that are about the most failures."""
    failed = {id for group in groups for id in group.ids}
    successes = [trajectory for example, trajectory in cases if example.id not in failed]
    found = [*_from_twins(twins, descriptions), *_about_conduct(groups, twins, successes)]
    shown = _values_shown(cases)
    for (tool, name), uses in _uses(cases, descriptions).items():
        good = [use for use in uses if not content.is_fruitless(use.step)]
        bad = [use for use in uses if use.id in failed]
        found += _about_case(tool, name, good, bad)
        found += _about_shape(tool, name, good, bad, shown[name])
    distinct: dict[str, Lesson] = {}
    for lesson in found:
        first = distinct.get(lesson.text, lesson)
        ids = tuple(dict.fromkeys([*first.ids, *lesson.ids]))
        distinct[lesson.text] = first._replace(ids=ids)
    kept = (lesson for lesson in distinct.values() if len(lesson.ids) >= _LEAST)
    return sorted(kept, key=lambda lesson: (not lesson.mended, -len(lesson.ids)))


# A failure and its twin


def _from_twins(twins: Sequence[Twin], descriptions: Mapping[str, str]) -> Iterator[Lesson]:
    alike = defaultdict[tuple[str, str], list[str]](list)
    for twin in twins:
        for difference in dict.fromkeys(_differences(twin, descriptions)):
            alike[difference].append(twin.mistake.example.id)
    for (tool, advice), ids in alike.items():
        yield Lesson(advice, f"this mended {len(ids)}", tuple(ids), tool, len(ids))


def _differences(twin: Twin, descriptions: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each as a rule, with the tool that it is about."""
    mistake, steps = twin.mistake, [s for s in twin.trajectory.steps if not content.is_fruitless(s)]
    taken = [*_taken(mistake.example.prompt, steps)]
    yield from ((tool, _lookup_rule(name, source)) for tool, name, source in taken)
    before = {step.tool for step in mistake.trajectory.steps} | {source for *_, source in taken}
    for tool in (step.tool for step in steps if step.tool not in before):
        goes_on = any(step.tool == mistake.tool for step in steps)
        yield "", f"Call `{tool}` before " + (f"`{mistake.tool}`." if goes_on else "you answer.")
    right = next((step for step in reversed(steps) if step.tool == mistake.tool), None)
    if right is None:
        return
    wrong, tool = mistake.trajectory.steps[mistake.step - (mistake.kind == "misread")], right.tool
    for name, old in content.texts_in(wrong.arguments).items():
        if name not in right.arguments:
            yield tool, f"Leave out `{name}` unless the query gives it."
        elif isinstance(new := right.arguments[name], str):
            for advice in _edits(name, old, new, descriptions.get(tool, "")):
                yield tool, advice


def _taken(query: str, steps: Sequence[Step]) -> Iterator[tuple[str, str, str]]:
    """Each tool and argument whose value only another tool's result gave, with that other."""
    for place, step in enumerate(steps):
        for name, value in content.texts_in(step.arguments).items():
            source = next((each for each in steps[:place] if value in each.given), None)
            if source and source.tool != step.tool and not matching.contains(query, value):
                yield step.tool, name, source.tool


def _lookup_rule(name: str, source: str) -> str:
    return f"Never make up `{name}`. Take it from a result of `{source}`."


def _edits(name: str, old: str, new: str, description: str) -> Iterator[str]:
    values = content.values(new)
    for case, change in content.CASES.items():
        if any(change(value) != value and change(value) in values for value in content.values(old)):
            yield _case_rule(name, case)
            break
    before, after = ([found[0] for found in content.names(each)] for each in (old, new))
    described = content.NAME.findall(description)
    for kind, a, b, c, d in SequenceMatcher(None, before, after, False).get_opcodes():
        if kind == "replace" and b - a == d - c == 1 and {before[a], after[c]} <= {*described}:
            kept = (
                n for n in content.related_names(new, description) if n in before and n in after
            )
            beside = next((f"With `{n}`, use" for n in kept), "Use")
            yield f"{beside} `{after[c]}` where you would use `{before[a]}`."
    if new.count(",") < old.count(","):
        yield f"Ask in `{name}` for only what the query wants, and nothing beside it."


def _case_rule(name: str, case: str) -> str:
    return f"Write names and values in `{name}` {case}."


# What the agent did with its results


def _about_conduct(
    groups: Sequence[Group], twins: Sequence[Twin], successes: Sequence[Trajectory]
) -> Iterator[Lesson]:
    """Giving up is no fault if successes do it even half as often: nothing may be the answer."""
    failures = sum(len(group.mistakes) for group in groups)

    def lesson(advice: str, why: str, mistakes: Sequence[Mistake], mended: int = 0) -> Lesson:
        ids = tuple(mistake.example.id for mistake in mistakes)
        return Lesson(advice, f"{len(ids)} {why}", ids, mended=mended)

    for group in groups:
        if group.kind == "misread":
            advice = "When a result has the answer, reply with just the values that were asked for."
            mended = sum(twin.mistake.kind == "misread" for twin in twins)
            yield lesson(advice, "had the answer in a result", group.mistakes, mended)
        elif group.kind in ("empty", "error"):
            what = "finds nothing" if group.kind == "empty" else "gives an error"
            advice = f"If `{group.tool}` {what}, change the call and try once more."
            gave_up = [m for m in group.mistakes if m.step == len(m.trajectory.steps) - 1]
            last = [step for each in successes for step in each.steps[-1:]]
            too = sum(step.tool == group.tool and content.is_fruitless(step) for step in last)
            if 2 * too * failures < len(gave_up) * max(len(successes), 1):
                yield lesson(advice, "gave up at once", gave_up)


# Arguments that got results, and those that did not


def _uses(cases: Sequence[Case], tools: Mapping[str, str]) -> dict[tuple[str, str], list[_Use]]:
    uses = defaultdict[tuple[str, str], list[_Use]](list)
    for example, trajectory in cases:
        known = " ".join(
            [example.prompt, *(m.text for m in trajectory.messages if m.role == "user")]
        )
        for step in (step for step in trajectory.steps if step.tool in tools):
            for name, argument in content.texts_in(step.arguments).items():
                found = (_Use(example.id, v, step, known) for v in content.values(argument))
                uses[step.tool, name] += found
            known += "" if step.error else f" {step.observation}"
    return uses


def _about_case(
    tool: str, name: str, good: Sequence[_Use], bad: Sequence[_Use]
) -> Iterator[Lesson]:
    """The right case is that of the values that got results; with none, that of the queries."""
    empty = [use for use in bad if content.is_empty(use.step)]
    spelled = (re.search(re.escape(use.value), use.known, re.IGNORECASE) for use in empty)
    found = [use.value for use in good if use.value.lower() in use.step.observation.lower()]
    models = [use.value for use in good] if found else [each[0] for each in spelled if each]
    models = [value for value in models if value.lower() != value.upper()]
    for case, change in content.CASES.items() if models else ():
        if sum(change(value) == value for value in models) >= _USUAL * len(models):
            ids = tuple(dict.fromkeys(use.id for use in empty if change(use.value) != use.value))
            why = f"{len(ids)} that wrote a value otherwise found nothing"
            yield Lesson(_case_rule(name, case), why, ids, tool)
            return


def _values_shown(cases: Sequence[Case]) -> defaultdict[str, list[tuple[str, str]]]:
    """Under each key of a JSON result: its values, each with the tool that gave it."""
    shown = defaultdict[str, list[tuple[str, str]]](list)
    for step in (step for _, trajectory in cases for step in trajectory.steps if not step.error):
        for key, value in _KEYED.findall(step.given):
            shown[key].append((value, step.tool))
    return shown


def _about_shape(
    tool: str,
    name: str,
    good: Sequence[_Use],
    bad: Sequence[_Use],
    shown: Sequence[tuple[str, str]],
) -> Iterator[Lesson]:
    """For values with a form of their own, as ids, dates and addresses have."""
    models = [value for value, _ in shown] or [use.value for use in good]
    shapes = Counter(map(_shape, models))
    for shape, count in shapes.most_common(1):
        sample = next(value for value in models if _shape(value) == shape)
        if (
            count < max(_LEAST, _USUAL * len(models))
            or shape == "a"
            or len(sample) > _LONGEST_SAMPLE
        ):
            return
        odd = tuple(dict.fromkeys(use.id for use in bad if _shape(use.value) != shape))
        why = f"{len(odd)} failures wrote it otherwise than {count} values that are known"
        yield Lesson(
            f"Write `{name}` like {json.dumps(sample, ensure_ascii=False)}.", why, odd, tool
        )
        failed = (use for use in bad if content.is_fruitless(use.step))
        guessed = tuple(dict.fromkeys(use.id for use in failed if use.value not in use.known))
        for source in {source for _, source in shown[:1]} - {tool}:
            advice = _lookup_rule(name, source)
            yield Lesson(advice, f"{len(guessed)} made one up, and the call failed", guessed, tool)


def _shape(value: str) -> str:
    """Words become one "a", and each digit a 9."""
    return re.sub(r"\d", "9", re.sub(r"[^\W\d_]+(?: [^\W\d_]+)*", "a", value))
