"""Calls and thinking that a server left in the text, in each model family's own markup."""

import json

import pytest
from conftest import numbered, sql, with_model
from hypothesis import given
from hypothesis import strategies as st

from avatar_engine.models.chat import Reply
from avatar_engine.models.parsing import parse

PROPERTIES = {"code": {"type": "string"}, "count": {"type": "integer"}}
TOOLS = [{"function": {"name": "find", "parameters": {"properties": PROPERTIES}}}]
ARGUMENTS = '{"code": "17", "count": 2}'
CALL = f'{{"name": "find", "arguments": {ARGUMENTS}}}'
LLAMA = CALL.replace("arguments", "parameters")
QWEN = "<function=find>\n<parameter=code>\n17\n</parameter>\n<parameter=count>\n2\n</parameter>\n"
INVOKE = '<invoke name="find"><parameter name="code">17</parameter>'
INVOKE += '<parameter name="count">2</parameter></invoke>'


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "▁")


CALLS = {
    "qwen3-coder": f"<tool_call>\n{QWEN}</function>\n</tool_call>",
    "qwen3-coder-bare": f"{QWEN}</function>",
    "seed": f"<seed:tool_call>{QWEN}</function></seed:tool_call>",
    "glm": "<tool_call>find\n<arg_key>code</arg_key>\n<arg_value>17</arg_value>"
    "<arg_key>count</arg_key><arg_value>2</arg_value>\n</tool_call>",
    "minimax": f"<minimax:tool_call>\n{INVOKE}\n</minimax:tool_call>",
    "llama-json": f"<|python_tag|>{LLAMA}<|eom_id|>",
    "llama-function": f"<function=find>{ARGUMENTS}</function>",
    "llama-built-in": '<|python_tag|>find.call(code="17", count=2)',
    "llama-python": "[find(code='17', count=2)]",
    "lfm": "<|tool_call_start|>[find('17', count=2)]<|tool_call_end|>",
    "mistral-list": f"[TOOL_CALLS] [{CALL}]",
    "mistral": f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}",
    "mistral-stripped": f"find{ARGUMENTS}",
    "granite": f"<|tool_call|>[{CALL}]",
    "gpt-oss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
    f"to=functions.find <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    "gpt-oss-early": f"<|start|>assistant to=functions.find<|channel|>commentary json"
    f"<|message|>{ARGUMENTS}",
    "gpt-oss-stripped": f"analysisHm.assistantcommentary to=functions.find json{ARGUMENTS}",
    "deepseek-v3": deepseek("<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>find\n")
    + deepseek(f"```json\n{ARGUMENTS}\n```<|tool_call_end|><|tool_calls_end|>"),
    "deepseek-v3.1": deepseek(f"<|tool_call_begin|>find<|tool_sep|>{ARGUMENTS}<|tool_call_end|>"),
    "deepseek-dsml": deepseek("<|DSML|")
    + "function_calls>\n"
    + deepseek(INVOKE.replace("<", "<|DSML|").replace("|DSML|/", "/|DSML|")),
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0"
    f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    "gemma-4": '<|tool_call>call:find{code:<|"|>17<|"|>,count:2}<tool_call|>',
    "gemma-3": "```tool_code\nprint(default_api.find(code='17', count=2))\n```",
    "phi": f"functools[{CALL}]",
    "json-after-prose": f"I will look it up.\n```json\n{CALL}\n```",
    "json-in-a-sentence": f"I will look it up: {CALL}",
    "json-wrapped": f'{{"type": "function", "function": {CALL}}}',
    "hermes-fenced": f"<tool_call>\n```json\n{CALL}\n```\n</tool_call>",
}


def is_json(text):
    try:
        json.loads(text, strict=False)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("text", CALLS.values(), ids=CALLS)
def test_a_call_in_a_familys_markup_is_a_call(text):
    reply = parse(Reply(text), TOOLS)
    assert reply.calls == (("find", ARGUMENTS),)
    assert not set(reply.text) & set("<[{`")


@pytest.mark.parametrize("text", CALLS.values(), ids=CALLS)
def test_a_call_that_is_cut_short_never_runs_with_other_arguments(text):
    for end in range(len(text)):
        for made in parse(Reply(text[:end], cut=True), TOOLS).calls:
            assert made == ("find", ARGUMENTS) or not is_json(made.arguments)


@pytest.mark.parametrize(
    "text",
    [
        CALLS["qwen3-coder"] * 2,
        CALLS["mistral"] * 2,
        CALLS["gemma-4"] * 2,
        f"<function_calls>{INVOKE}{INVOKE}</function_calls>",
        f"<|python_tag|>{LLAMA}; {LLAMA}",
        f"{CALL}\n{CALL}",
    ],
)
def test_each_of_several_calls_is_read(text):
    assert parse(Reply(text), TOOLS).calls == (("find", ARGUMENTS),) * 2


@pytest.mark.parametrize(
    "text",
    [
        "<function=find><parameter=code>17",
        "<function=find><parameter=code>17<parameter=count>2</parameter></function>",
        '[TOOL_CALLS]find[ARGS]{"code": ',
        "[TOOL_CALLS]",
        "<|python_tag|>import os; os.getcwd()",
        "<|python_tag|>find(code=open('x').read())",
        '<tool_call>{"name": "find", "code": "17"}</tool_call>',
        '{"name": "find", "arguments": {"code": 17,}}',
        "{'name': 'find', 'arguments': {'code': '17'}}",
        'Let me look.\n{"name": "lookup", "arguments": {"code": "1',
    ],
)
def test_a_broken_call_is_malformed_and_no_answer(text):
    [made] = parse(Reply(text), TOOLS).calls
    assert not is_json(made.arguments)


def test_a_bare_call_of_a_tool_that_does_not_exist_is_a_call():
    assert parse(Reply(CALL.replace("find", "lookup")), TOOLS).calls == (("lookup", ARGUMENTS),)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "age": 36}',
        '{"name": "find"}',
        "{'name': 'Ada', 'age': 36}",
        '[{"name": "find", "kind": "verb"}, 3]',
        '{"name": "ResNet", "parameters": {"layers": 50}}',
        '{"name": "Socrates", "arguments": ["virtue is knowledge"]}',
        '{"name": "grep", "arguments": {"i": true}, "about": "a command"}',
        f"I called {CALL} and it gave 17.",
        f"I called\n{CALL}\nAnswer: 17",
        f"Answer: {CALL}",
        "[max(1, 2)]",
        "Qwen writes `<function=name>` for a call.",
        "analysis of variance",
        "analysisResult",
        "The <thought> element holds it.",
        "<response>17</response>",
    ],
)
def test_an_answer_that_resembles_markup_stays_an_answer(text):
    assert parse(Reply(text), TOOLS) == Reply(text)


@pytest.mark.parametrize(
    "text",
    [
        "[THINK]Hm.[/THINK]17",
        "◁think▷Hm.◁/think▷17",
        "<seed:think>Hm.</seed:think>17",
        "<thinking>Hm.</thinking>\n17",
        "<thought>Hm.</thought>17",
        "<|channel>thought\nHm.<channel|>17",
        "<think>Hm.</think><response>17</response>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>17",
        "analysisHm.assistantfinal17",
        "Hm.[/THINK]17",
        "Hm.</think>17<think>",
        "<think>Hm.</think>17</think>",
        "<think></think>Hm.</think>17",
    ],
)
def test_thinking_in_a_familys_markup_is_no_part_of_the_answer(text):
    assert parse(Reply(text), ()) == Reply("17", reasoning="Hm.")


@pytest.mark.parametrize(
    "opening", ["<think>", "[THINK]", "<thinking>", "<|channel|>analysis<|message|>", "analysis"]
)
def test_thinking_that_never_closes_is_all_thinking(opening):
    thought = f"Perhaps {CALL}"
    assert parse(Reply(opening + thought, cut=True), TOOLS) == Reply("", (), thought, cut=True)


def test_an_agent_runs_a_call_that_its_server_left_in_the_text(serve):
    def find(item: int) -> str:
        """Look an item up."""
        return f"w{item}x"

    def script(asked):
        if asked.results:
            return f"[THINK]So.[/THINK]{asked.results[0]}"
        return f"<function=find><parameter=item>{asked.number}</parameter></function>"

    assert with_model(numbered(2, 2, tools=[find]), serve(script), epochs=0).record.val == 1
    assert sql("SELECT DISTINCT tool, error FROM steps") == [("find", None)]


@pytest.mark.slow
@given(st.text(), st.integers())
def test_any_text_is_an_argument_in_each_notation(code, count):
    code = code.replace("<", "").replace("`", "")
    given = {"code": code, "count": count}
    for text in (
        f"<function=find><parameter=code>\n{code}\n</parameter>"
        f"<parameter=count>{count}</parameter></function>",
        f'<|tool_call>call:find{{code:<|"|>{code}<|"|>,count:{count}}}<tool_call|>',
        f"[TOOL_CALLS]find[ARGS]{json.dumps(given)}",
        f"[find(code={code!r}, count={count})]",
    ):
        assert [json.loads(made.arguments) for made in parse(Reply(text), TOOLS).calls] == [given]


PIECES = sorted({text[n : n + 24] for text in CALLS.values() for n in range(0, len(text), 12)})


@given(st.lists(st.sampled_from([*PIECES, *CALLS.values(), "<think>", "</think>", "\x00", "\n"])))
def test_no_mixture_of_markup_leaves_a_mark_in_the_answer(parts):
    reply = parse(Reply("".join(parts).replace("`", "")), TOOLS)
    assert not any(mark in reply.text for mark in ("think>", "<function=", "[TOOL_CALLS]"))
