"""The supervisor never makes a call that may have effects, nor advises repeating one."""

import asyncio
import json
import re

import pytest
from conftest import numbered, with_model
from scripted import call

import avatar_engine as ae

RECEIPT = " ".join(f"Line {n} of the receipt is here." for n in range(300))
ADVICE = re.compile(r"repeat|again|less at a time|change the call", re.I)


@pytest.mark.slow
@pytest.mark.parametrize("outcome", ["long", "error", "timeout"])
def test_an_agent_is_not_told_to_pay_twice(serve, outcome):
    async def pay(number: int) -> str:
        """Pay for an item."""
        if outcome == "error":
            raise ValueError("paid, but the receipt could not be printed")
        return RECEIPT if outcome == "long" else await asyncio.Event().wait()

    server = serve(lambda asked: "done" if asked.results else call("pay", number=asked.number))
    limit = {"tool_timeout": 0.01} if outcome == "timeout" else {}
    with_model(numbered(1, 1, tools=[pay]), server, supervise=True, epochs=0, **limit)
    [shown] = server.requests[-1].results
    assert "Supervisor" in shown
    assert not ADVICE.search(shown)


def test_a_supervisors_model_is_told_of_effects_and_its_cut_advises_nothing(serve):
    server = serve(lambda asked: "Paid.")
    watch = ae.Supervisor(model="openai:m", base_url=server.url, store=False).watch("Pay.")
    assert watch("pay", {"bill": 1}, RECEIPT) == "Paid.\n[Supervisor: shortened.]"
    watch("pay", {"bill": 2}, "Error: no receipt", error=True)
    assert "Never advise making it a second time" in server.requests[-1].text


def test_a_built_in_tool_that_only_reads_may_be_asked_for_more(serve):
    code = f"print({RECEIPT!r})"
    server = serve(lambda asked: "done" if asked.results else call("python", code=code))
    with_model(numbered(1, 1, tools=["python"]), server, supervise=True, epochs=0)
    assert "Repeat the call for more" in server.requests[-1].results[0]


@pytest.mark.slow
@pytest.mark.parametrize("harmless", [[], ["python"], ["status"]])
def test_the_verifier_gets_only_tools_without_effects(serve, harmless):
    cancelled = []

    def cancel(order: int) -> str:
        """Cancel an order."""
        cancelled.append(order)
        return "Cancelled."

    def status(order: int) -> str:
        """An order's status."""
        return "Open."

    def script(asked):
        if "You supervise" in asked.text:
            return json.dumps({"action": "run_verification", "task": "Can it be cancelled?"})
        if asked.results:
            return "done"
        return call("cancel", order=7 if asked["model"] == "boss" else "seven")

    status.read_only = True
    tools = [cancel, "ask_user", *(status if name == "status" else name for name in harmless)]
    server, roles = serve(script), {"supervisor_model": "openai:boss", "user_model": "openai:user"}
    with_model(numbered(1, 1, tools=tools), server, epochs=0, **roles)
    review, *checks = server.to("boss")
    assert not cancelled
    assert ("run_verification" in review.text) == bool(checks) == bool(harmless)
    assert all([tool["function"]["name"] for tool in each["tools"]] == harmless for each in checks)
