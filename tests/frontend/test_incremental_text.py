"""Detokenizing gives the reference decoder's text, however the tokens are grouped."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.servers import REAL_MODEL
from tests.text.sentencepiece import write_sentencepiece_tokenizer
from treadle.checkpoint.model_files import fetch_metadata
from treadle.frontend.detokenizer_manager import IncrementalText
from treadle.messages import Finish, Opened, Output, TextOptions, TokenLogprob
from treadle.text.partial_match import start_of_partial
from treadle.text.stop_patterns import PatternBudget, compile_stop_regex
from treadle.text.stops import Stops, StopScanner
from treadle.text.tokenizer import Tokenizer
from treadle.text.vocabulary import Vocabulary

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
texts = st.lists(
    st.sampled_from(["the", " cat", " sat", " ", "a", "b", "ab", "\n", "é", "日本", "🦙", "👩‍👧"]),
    min_size=1,
    max_size=12,
).map("".join)
group_sizes = st.lists(st.integers(1, 4), min_size=1, max_size=4)
LENGTH = Finish("length")


class Style:
    def __init__(self, folder):
        self.tokenizer, self.vocabulary = Tokenizer(folder), Vocabulary(folder)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def run(self, ids, sizes=(1,), *, prompt=(), finish=LENGTH, min_new_tokens=0, **options):
        """The outputs, for tokens that arrive in groups of these sizes in turn."""
        options = TextOptions(**options)
        opened = Opened("k", "r", "", len(prompt), list(prompt[-8:]), options, min_new_tokens)
        text, outputs = (
            IncrementalText(self.vocabulary, opened, Stops(options, PatternBudget())),
            [],
        )
        while not (outputs and outputs[-1].finish):
            size = sizes[len(outputs) % len(sizes)]
            group, ids = ids[:size], ids[size:]
            logprobs = [TokenLogprob(token_id, -1.0) for token_id in group]
            output = Output(key="k", token_ids=group, logprobs=logprobs)
            output.finish = None if ids else finish
            text.add_text(output)
            outputs.append(output)
        return outputs


def joined(outputs):
    return "".join(output.text for output in outputs)


def summary(outputs):
    ids = [token_id for output in outputs for token_id in output.token_ids]
    assert ids == [entry.token_id for output in outputs for entry in output.logprobs]
    return joined(outputs), ids, outputs[-1].finish


@pytest.fixture(scope="module")
def byte_level():
    return Style(fetch_metadata(REAL_MODEL))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Style(write_sentencepiece_tokenizer(tmp_path_factory.mktemp("sentencepiece")))


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def style(request):
    return request.getfixturevalue(request.param)


@quick
@given(st.lists(st.integers(0, 300) | st.integers(0, 49151)), group_sizes, st.booleans())
def test_any_ids_decode_as_in_the_reference(byte_level, ids, sizes, skip):
    outputs = byte_level.run(ids, sizes, skip_special_tokens=skip)
    assert joined(outputs) == byte_level.tokenizer.decode(ids, skip_special_tokens=skip)


def test_every_token_has_the_reference_text(byte_level):
    tokenizer = byte_level.tokenizer
    expected = tokenizer.backend.decode_batch([[i] for i in range(49152)], False)
    assert [tokenizer.token_text(i) for i in range(49152)] == expected
    assert tokenizer.token_bytes(49152) == b""


@quick
@given(texts, group_sizes)
def test_a_chat_reply_has_whole_characters_and_no_stray_space(style, text, sizes):
    outputs = style.run(style.ids(text), sizes, prompt=style.ids("cat"), continues_prompt=False)
    assert joined(outputs) == text


@quick
@given(texts, group_sizes, st.data())
def test_a_completion_continues_its_prompt(style, text, sizes, data):
    ids = style.tokenizer.encode(text)
    cut = data.draw(st.integers(1, len(ids)))
    prompt_text = style.tokenizer.decode(ids[:cut])
    reply = joined(style.run(ids[cut:], sizes, prompt=ids[:cut]))
    if "�" in prompt_text:  # the prompt ends inside a character, which the reply completes
        assert reply and text.endswith(reply)
    else:
        assert prompt_text + reply == text


@quick
@given(texts, st.lists(texts.map(lambda t: t[:4]), min_size=1, max_size=3), group_sizes)
def test_stop_strings_never_leak_and_ignore_grouping(style, text, stops, sizes):
    ids, options = style.ids(text), {"stop": stops, "continues_prompt": False}
    reply, kept, finish = summary(style.run(ids, sizes, **options))
    assert (reply, kept, finish) == summary(style.run(ids, [len(ids)], **options))

    def decoded(count):
        return joined(style.run(ids[:count], continues_prompt=False)).rstrip("�")

    counts = [n for n in range(len(ids) + 1) if any(stop in decoded(n) for stop in stops)]
    if not counts:
        assert (reply, kept, finish) == (text, ids, LENGTH)
        return
    seen = decoded(counts[0])
    assert kept == ids[: counts[0]]
    assert reply == seen[: min(seen.find(stop) for stop in stops if stop in seen)]
    assert text.startswith(reply + finish.matched)


@quick
@given(texts, st.sampled_from([r"a\s+b", r"(?<=cat) s", r"ab|é日", r"^the", r"\n.\n"]), group_sizes)
def test_a_stop_regex_cuts_where_it_matches(byte_level, text, pattern, sizes):
    reply, _, finish = summary(byte_level.run(byte_level.ids(text), sizes, stop_regex=[pattern]))
    match = re.search(pattern, text)
    assert reply == (text[: match.start()] if match else text)
    assert finish == (Finish("stop", matched=pattern) if match else LENGTH)


@quick
@given(st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=8), st.data())
def test_overlapping_stops_hold_and_match_as_a_search_of_the_whole_text_does(stops, data):
    scanner, text, passed = StopScanner(Stops(TextOptions(stop=stops), PatternBudget())), "", ""
    for piece in data.draw(st.lists(st.text("abc", max_size=3), max_size=20)):
        new, stop = scanner.feed(piece)
        text, passed = text + piece, passed + new
        if found := [(text.find(it), len(it), it) for it in stops if it in text]:
            assert (passed, stop) == (text[: min(found)[0]], min(found)[2])
            return
        assert (passed, stop) == (text[: start_of_partial(text, 0, stops)], None)


THINK, CHANNEL = ("<think>", "</think>"), ("<|channel>", "<channel|>")


@pytest.mark.parametrize(
    ("tags", "is_open", "stop", "kept", "rest"),
    [
        (THINK, False, ".", "<think>a. b.</think>c", ". d."),
        (THINK, True, ".", "a. b.</think>c", ". d."),
        (THINK, False, "\n", "<think>\na\n</think>\n\nc", "\nd"),
        (THINK, False, "think", "<think>I think</think>I ", "think"),
        (THINK, False, "<", "<think>a</think><think>b < c</think>d ", "< e"),
        (THINK, False, ".", "Write <think> first", ". Then"),
        (THINK, False, "<", "", "<th"),
        (THINK, False, "<", "", "<this"),
        (THINK, False, "\n", "", "\n\n\n"),
        (THINK, False, ".", "<think>a. b.", ""),
        (CHANNEL, False, ".", "<|channel>a.<channel|>b<|channel>c.<channel|>d", ". e"),
    ],
)
@pytest.mark.parametrize("kind", ["stop", "stop_regex"])
def test_stops_apply_to_the_answer_only(kind, tags, is_open, stop, kept, rest):
    pieces = re.findall(r"(?s)<\|?channel\|?>|.", kept + rest)  # a control token comes whole
    stop = stop if kind == "stop" else re.escape(stop)
    options = TextOptions(**{kind: [stop]}, reasoning_tags=tags, starts_in_reasoning=is_open)
    for size in (1, 2, 3, 5) if tags is THINK else (1,):
        scanner, passed, found = StopScanner(Stops(options, PatternBudget())), "", None
        for at in range(0, len(pieces) + size, size):
            piece = "".join(pieces[at : at + size])
            new, found = scanner.feed(piece) if piece else scanner.finish()
            passed += new
            if found:
                break
        assert (passed, found) == (kept, stop if rest else None)


def test_only_text_that_may_begin_a_stop_is_held(byte_level):
    outputs = byte_level.run(byte_level.ids("one two three four"), stop=["two!"])
    assert [output.text for output in outputs] == ["one", " ", "two three", " four"]


def test_stops_are_trimmed_unless_the_request_keeps_them(byte_level):
    ids = byte_level.ids("one two three")
    by_id = Finish("stop", matched=ids[-1])
    assert summary(byte_level.run(ids, finish=by_id)) == ("one two", ids, by_id)
    assert joined(byte_level.run(ids, finish=by_id, no_stop_trim=True)) == "one two three"
    assert joined(byte_level.run(ids, stop=["e tw"], no_stop_trim=True)) == "one tw"


def test_stop_strings_wait_for_min_new_tokens(byte_level):
    ids = byte_level.ids("a. b. c. d.")
    assert joined(byte_level.run(ids, stop=["."], min_new_tokens=5)) == "a. b. c"
    assert joined(byte_level.run(ids, stop_regex=[r"\."], min_new_tokens=5)) == "a. b. c"


@pytest.mark.parametrize(
    "pattern",
    ["(", "a*", "(a{1000}){1000}", r"\p{Nope}", "a|(?R)", "(?x)a", f"({'a' * 900}){{900}}"],
)
def test_a_useless_stop_regex_is_refused(pattern):
    with pytest.raises(ValueError):
        compile_stop_regex(pattern)


def test_bos_is_added_once(sentencepiece):
    tokenizer = sentencepiece.tokenizer
    assert tokenizer.encode("the cat")[0] == 1
    assert tokenizer.encode("<s>the cat") == tokenizer.encode("the cat")
    assert tokenizer.special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
