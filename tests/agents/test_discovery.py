"""Editing passages, finding an agent's texts in its requests, and swapping them."""

from dataclasses import replace
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

import avatar_engine as ae
from avatar_engine.agents.own import discovery
from avatar_engine.core import passages
from avatar_engine.gateway.chat_api import Asked


def asked(system, query="Hello"):
    messages = [{"role": "system", "content": system}] if system else []
    return Asked([*messages, {"role": "user", "content": query}])


def discovered(*episodes):
    queries = (ae.Example(n, f"Where is parcel {n}?") for n in range(len(episodes)))
    return discovery.discover(
        [(q, [*map(asked, e)]) for q, e in zip(queries, episodes, strict=True)]
    )


def swapped(sources, prompt, **texts):
    return discovery.swapped(sources, texts, asked(prompt)).messages[0]["content"]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("One. Two. Three.", "One. Three."),
        ("Two. Three.", "Three."),
        ("One. Two.\nThree.", "One.\nThree."),
        ("One.\nTwo.\nThree.\n", "One.\nThree.\n"),
        ("One.\r\nTwo.\r\nThree.", "One.\r\nThree."),
        ("One.\n\nTwo.\n\nThree.", "One.\n\nThree."),
        ("One:\n  1. Two.\n  2. Three.", "One:\n  2. Three."),
        ("One.\n- Two.", "One."),
        ("Two.", ""),
        ("FortyTwo. Two.", "FortyTwo."),
    ],
)
def test_a_deleted_sentence_leaves_no_trace(text, wanted):
    assert passages.replaced(text, "Two.", "") == wanted


def test_sentences_do_not_end_at_abbreviations_or_numbers():
    text = 'Use a tool, e.g. Search. Pay 1.50 to J. Doe! Say "no." 先查。再答。\n- A list'
    wanted = ["Use a tool, e.g. Search.", "Pay 1.50 to J. Doe!", 'Say "no."', "先查。", "再答。"]
    assert passages.sentences(text) == [*wanted, "A list"]


def test_a_wrapped_sentence_is_one_and_a_list_without_full_stops_is_not():
    wrapped = "Be kind. When a customer of ours asks for an\n  amount, give it in cents. Be brief."
    assert passages.replaced(wrapped, passages.sentences(wrapped)[1], "") == "Be kind. Be brief."
    listed = ["# How to act in our shop, at any time", "be kind", "Never refund", "be brief"]
    assert passages.sentences("\n".join(listed)) == listed


def test_a_deleted_sentence_stays_inside_others():
    assert (
        passages.replaced("Refunds\nRefunds need a boss.", "Refunds", "") == "Refunds need a boss."
    )
    assert passages.replaced("用美分。退款时不要用美分。", "用美分。", "") == "退款时不要用美分。"


def test_one_template_is_one_text_however_its_data_recurs():
    ann, bo = (
        f"Отвечай клиентам нашего магазина вежливо. Клиент: {profile}"
        for profile in ("Иванова, дом семь, улица Мира, город Тверь", "Петрова из далёкой Казани")
    )
    [source] = discovered([ann], [bo], [ann], [bo])
    assert source.original == "Отвечай клиентам нашего магазина вежливо. Клиент: {varies}"

    def reading(n):
        return "Answer from these passages alone.\n" + " ".join(f"w{n}x{m}" for m in range(40))

    [source] = discovered(*([reading(2 * n), reading(2 * n + 1)] for n in range(3)))
    assert source.original == "Answer from these passages alone.\n{varies}"


@pytest.mark.parametrize("form", ["%A, %B %d, %Y", "%d.%m.%Y %H:%M", "%d %b %Y", "day %j of %Y"])
def test_an_edit_is_still_made_on_another_day(form):
    sources = discovered([f"Today is {datetime.now():{form}}. Use cents."])
    edited, later = sources[0].original.replace("cents", "dollars"), datetime(2041, 2, 3)
    sent = swapped(sources, f"Today is {later:{form}}. Use cents.", system=edited)
    assert sent == f"Today is {later:{form}}. Use dollars."


def test_a_text_is_swapped_once_and_only_where_it_was_found():
    sources, longer = discovered(["Be kind."]), "Be kind.\nBe brief."
    assert swapped(sources, longer, system=longer) == longer
    request = discovery.swapped(sources, {"system": longer}, asked("Be kind.", "Be kind."))
    assert [message["content"] for message in request.messages] == [longer, "Be kind."]

    handoff = {"function": {"name": "transfer", "description": "To one told: Be kind."}}
    assert discovery.located(sources[0], [replace(asked("Be kind."), tools=[handoff])]).tool is None


@pytest.mark.parametrize("field", ["$shop", "{now:%d %B}", '{{"answer": 1}}', "{user[name]}"])
def test_placeholders_are_known_in_their_usual_forms(field):
    assert passages.find(f"Work for {field} with care.", "Work for us with care.").share == 1


def test_what_varies_cannot_be_moved():
    rest = "Be kind to all.\nBe brief.\nBe fair.\nBe quick."
    original = f"It is {{varies}}.\n{rest}"
    assert passages.moves_what_varies(original, f"{rest}\nIt is {{varies}}.")
    assert not passages.moves_what_varies(original, "Today is {varies}.\nBe brief.")


def test_what_differs_between_episodes_is_left_alone():
    def prompt(name, notes, now=None):
        now = now or datetime.now().isoformat()
        opening = f"You help {name}, a customer. It is {now}."
        return f"{opening}\nNever refund.\nNotes:\n{notes}\nBe very brief."

    long = " ".join(f"word{n}" for n in range(200))
    seen = [
        prompt("Ann Lee", long),
        prompt("Bo", "Is a gold member. Pays late."),
        prompt("Cy", "None"),
    ]
    [source] = sources = discovered(*([each] for each in seen))
    assert source.original == prompt("{varies}", "{varies}", "{varies}")
    new = passages.appended(source.original.replace("Never refund.", "Refund if asked."), "Smile.")
    later = prompt("Di. Ek", "Never mind. Be quick.", "2031-01-01")
    wanted = later.replace("Never refund.", "Refund if asked.") + "\nSmile."
    assert swapped(sources, later, system=new) == wanted
    assert swapped(sources, "Some other prompt.", system=new) == "Some other prompt."


def test_the_prompts_of_several_agents_are_kept_apart():
    router, billing, shipping = (
        f"You are a helpful assistant of our shop. {job}"
        for job in (
            "Route each query to a desk.",
            "Explain all bills kindly.",
            "Track lost parcels now.",
        )
    )
    sources = discovered([router, billing], [router, shipping], [router, billing])
    assert [source.original for source in sources] == [router, billing, shipping]
    texts = {"system_2": billing.replace("helpful", "dull")}
    assert [swapped(sources, each, **texts) for each in (router, billing, shipping)] == [
        router, texts["system_2"], shipping
    ]  # fmt: skip


def test_instructions_around_the_query_are_found_without_a_system_prompt():
    examples = [ae.Example(n, f"Where is parcel {n}?") for n in range(3)]
    episodes = [(e, [asked(None, f"Answer this: {e.query}\nUse French.")]) for e in examples]
    [source] = discovery.discover(episodes)
    assert discovery.located(source, episodes[0][1]).role == "user"
    assert source.original == "Answer this: {varies}\nUse French."
    with pytest.raises(ae.InputError, match="no text to optimize"):
        discovery.discover([(e, [asked(None, e.query)]) for e in examples])


WORDS = st.lists(st.sampled_from(["check", "the", "order", "first", "été"]), min_size=1, max_size=5)
SPACE = st.sampled_from([" ", "\n", "\n\n", "\n- "])


@given(st.lists(st.tuples(WORDS, SPACE), min_size=2, max_size=6), st.data())
def test_an_edit_is_the_same_before_and_after_a_placeholder_is_filled_in(parts, data):
    sentences = [f"Rule{n} {' '.join(words)}." for n, (words, _) in enumerate(parts)]
    sentences.insert(data.draw(st.integers(0, len(parts))), "The user is {name} today.")
    spaces = [*(space for _, space in parts), ""]
    original = "".join(map("".join, zip(sentences, spaces, strict=True)))
    old = data.draw(st.sampled_from([each for each in sentences if "{" not in each]))
    edited = passages.replaced(original, old, data.draw(st.sampled_from(["", "Do so. And more."])))
    edited = passages.appended(edited, "Last.") if data.draw(st.booleans()) else edited
    sources = [discovery.Source(name="system", original=original)]
    sent = swapped(sources, original.format(name="Ann. Lee"), system=edited)
    assert passages.sentences(sent) == passages.sentences(edited.format(name="Ann. Lee"))
