"""A comparator of your own: a model rewrites the instructions whole, from the contrast.

avatar optimize trivia --model openai:NAME --comparator-model openai:NAME \\
    --comparator examples/rewriter.py:rewrite --comparator default
"""

from collections.abc import Iterator, Sequence

import avatar_engine as avatar

Case = tuple[avatar.Example, avatar.Trajectory]


def rewrite(epoch: avatar.Epoch) -> Iterator[avatar.Proposal]:
    if not epoch.negatives:
        return
    prompt = "\n\n".join(
        [
            f"An assistant has these instructions:\n{epoch.policy.instructions}",
            f"It succeeded here:\n{shown(epoch.some(epoch.positives, 4))}",
            f"It failed here:\n{shown(epoch.some(epoch.negatives, 4))}",
            *epoch.evidence,
            "Write better instructions, which ask for the same form of answer.",
            "Quote no example, and reply with the instructions alone.",
        ]
    )
    policy = epoch.policy.but(instructions=epoch.ask(prompt))
    yield avatar.Proposal(policy, f"Rewritten from {len(epoch.negatives)} failures.")


def shown(cases: Sequence[Case]) -> str:
    return "\n".join(
        f"- {example.query} It said: {trajectory.answer} Right: {example.answer}"
        for example, trajectory in cases
    )
