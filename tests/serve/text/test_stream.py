import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringmill.serve.decoding.stops import StopStrings
from ringmill.serve.text.detokenizer import Detokenizer

quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)
# The real vocabularies lack some of the bytes that begin characters in the higher planes.
CHARACTERS = st.characters(codec="utf-8", max_codepoint=0x3FFFF, exclude_characters="\ufffd")


class TextStream:
    """The detokeniser and the stop strings, joined as a Choice joins them."""

    def __init__(self, tokenizer, prompt, stop=(), **options):
        self.detokenizer, self.strings = Detokenizer(tokenizer, prompt, **options), StopStrings(stop)

    @property
    def stopped(self):
        return self.strings.stopped

    def push(self, token, may_stop=True):
        return self.strings.push(self.detokenizer.push(token), may_stop=may_stop)

    def flush(self):
        return "" if self.stopped else self.strings.flush() + self.detokenizer.flush()


def chunks_of(stream, ids):
    return [*map(stream.push, ids), stream.flush()]


def byte_ids(tokenizer, data):
    return [tokenizer.token_id(f"<0x{byte:02X}>") for byte in data]


@quick
@given(text=st.text(st.sampled_from("ab \n🙂世界é𝄞\u200d") | CHARACTERS))
def test_chunks_are_whole_characters_and_join_to_the_text(pair, text):
    ours, theirs = pair
    ids = theirs.encode(text)
    chunks = chunks_of(TextStream(ours, []), ids)
    assert "".join(chunks) == theirs.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert "\ufffd" not in "".join(chunks)
    assert chunks[-1] == ""


@quick
@given(ids=st.lists(st.integers(0, 330), max_size=40), skip=st.booleans())
def test_any_ids_stream_to_the_unstreamed_text(pair, ids, skip):
    ours, theirs = pair
    text = "".join(chunks_of(TextStream(ours, [], skip_special=skip), ids))
    assert text == ours.decode(ids, skip_special=skip)
    # With byte fallback the library also replaces the valid characters beside an invalid byte, and we keep them.
    if "\ufffd" not in text or not ours.starts_with_space:
        assert text == theirs.backend_tokenizer.decode(ids, skip_special_tokens=skip)


def test_a_prompt_may_end_at_any_token(pair):
    ours, theirs = pair
    text = "Hello world, 🙂 the 𝄞世界 here"
    ids = theirs.encode(text, add_special_tokens=False)
    for cut in range(1, len(ids)):
        before = b"".join(map(ours.token_bytes, ids[:cut])).decode(errors="ignore").lstrip()
        assert before + "".join(chunks_of(TextStream(ours, ids[:cut]), ids[cut:])) == text


def test_the_first_space_is_dropped_only_at_the_start_of_a_text(load):
    ours = load("llama")[1]
    ids = ours.encode("Hello world")
    assert chunks_of(TextStream(ours, []), ids) == ["", "Hello", " world", ""]
    assert chunks_of(TextStream(ours, ids), ids) == ["", " Hello", " world", ""]


def test_only_the_answers_own_unfinished_character_is_replaced(load):
    ours = load("llama")[1]
    half = byte_ids(ours, "🙂".encode()[:2])
    assert chunks_of(TextStream(ours, half), ours.encode("Hello", special=False) + half) == [" Hello", "", "", "\ufffd"]


def test_special_tokens_are_skipped_unless_kept(load):
    ours = load("llama")[1]
    ids = [1, ours.token_id("a"), 2]
    assert "".join(chunks_of(TextStream(ours, []), ids)) == "a"
    assert "".join(chunks_of(TextStream(ours, [], keep=[2]), ids)) == "a</s>"
    assert "".join(chunks_of(TextStream(ours, [], skip_special=False), ids)) == "<s>a</s>"


@pytest.mark.parametrize("stop", ["lo wor", "ell", "Hello", " world, ", "🙂 t", "𝄞", "here"])
def test_no_part_of_a_stop_string_is_sent(pair, stop):
    ours, theirs = pair
    text = "Hello world, 🙂 the 𝄞世界 here"
    stream = TextStream(ours, [], ["world!", stop])
    assert "".join(chunks_of(stream, theirs.encode(text))) == text[: text.index(stop)]
    assert stream.stopped == stop


@settings(quick, max_examples=400)
@given(
    steps=st.lists(st.tuples(st.sampled_from(["a", "b", "ab", "ba", "aa", "aba", "c"]), st.booleans()), max_size=12),
    stops=st.lists(st.text("ab", max_size=6), max_size=4),
)
def test_stops_agree_with_searching_the_whole_text(load, steps, stops):
    ours = load("smollm")[1]
    stream = TextStream(ours, [], stops)
    text = sent = ""
    for token, may_stop in steps:
        seen, text = len(text), text + token
        sent += stream.push(ours.token_id(token), may_stop=may_stop)
        places = [(start, stop) for start in range(len(text)) for stop in stops if stop]
        ended = [(start, stop) for start, stop in places if text.startswith(stop, start) and start + len(stop) > seen]
        if may_stop and ended:
            assert (sent, stream.stopped) == (text[: min(ended)[0]], min(ended)[1])
            assert chunks_of(stream, [ours.token_id("c")]) == ["", ""]
            return
        begun = [start for start, stop in places if stop.startswith(text[start:]) and stop != text[start:]]
        assert sent == text[: min(begun, default=len(text))]  # nothing is sent early, and nothing is held needlessly
    assert (sent + stream.flush(), stream.stopped) == (text, None)


@pytest.mark.parametrize(
    ("byte", "stops"),
    [(b"a", []), (b"\x80", []), (b"\xf0", []), (b"a", ["a" * 997 + f"{i:02}a" for i in range(64)])],
    ids=["text", "stray continuations", "stray leads", "long stops that nearly match"],
)
def test_a_token_costs_the_same_late_in_a_long_answer(load, byte, stops):
    ours = load("llama")[1]
    [token] = byte_ids(ours, byte)

    def cost(stream, count):
        start = time.thread_time()
        for _ in range(count):
            stream.push(token)
        return (time.thread_time() - start) / count

    early, late = TextStream(ours, [1], stops), TextStream(ours, [token] * 100_000, stops)
    cost(early, 1000)
    cost(late, 50_000)
    assert min(cost(late, 1000) for _ in range(3)) < min(4 * cost(early, 3000), 100e-6)
