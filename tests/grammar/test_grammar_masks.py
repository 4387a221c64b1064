"""Grammars on checkpoints as they are published, and with many requests."""

import resource
import shutil

import psutil
import pytest

from tests.scheduler.rig import request
from tests.servers import REAL_MODEL
from treadle.checkpoint.model_files import fetch_metadata
from treadle.errors import RequestError
from treadle.grammar.masks import Grammars
from treadle.messages import Grammar

TOKENS, END_OF_TEXT, END_OF_TURN, A, B = 49152, 0, 2, 81, 82


def started(source, keys="k", vocab_size=TOKENS, eos_token_ids=(END_OF_TURN,)):
    grammars = Grammars(fetch_metadata(REAL_MODEL), vocab_size, eos_token_ids)
    for key in keys:
        grammars.add(request(key, [1], sampling={"grammar": Grammar(source)}))
    return grammars


def allows(grammars, key, token_id):
    return bool(int.from_bytes(grammars.mask(key), "little") >> token_id & 1)


def finishes(grammars, key, token_id):
    grammars.advance({key: [token_id]})
    return grammars.is_finished(key)


def test_a_turn_may_end_with_the_token_that_only_the_tokenizer_names():
    """As in Qwen3.5, whose config has no `<|im_end|>`."""
    grammars = started("start: /a+/", eos_token_ids=[END_OF_TEXT])
    assert not allows(grammars, "k", END_OF_TURN)
    assert not finishes(grammars, "k", A)
    assert allows(grammars, "k", END_OF_TURN) and allows(grammars, "k", END_OF_TEXT)
    assert finishes(grammars, "k", END_OF_TURN)


@pytest.mark.parametrize("vocab_size", [TOKENS - 64, TOKENS - 1, TOKENS + 100])
def test_a_mask_fits_the_model_whatever_the_tokenizer_has(vocab_size):
    """Gemma 3 1B's tokenizer has an image token that its model lacks."""
    grammars = started("start: /a+/", vocab_size=vocab_size, eos_token_ids=[END_OF_TURN, 10**6])
    assert len(grammars.mask("k")) == (vocab_size + 31) // 32 * 4
    assert allows(grammars, "k", A) and not allows(grammars, "k", B)


def test_requests_share_a_compiled_grammar_but_not_their_places_in_it():
    grammars = started('start: "a" /b+/', "xyz")
    assert len(grammars._states) == 1
    grammars.remove("x")
    finishes(grammars, "y", A)
    assert allows(grammars, "y", B) and not allows(grammars, "z", B)
    for key in "yz":
        grammars.remove(key)
    assert not (grammars._names or grammars._users or grammars._states or grammars._requests)


def test_a_token_holds_even_if_nothing_can_follow_it():
    grammars = started(f"start: <[{A}]> NONE\nNONE: /x+/ & /y+/")
    grammars.advance({"k": [A]})
    with pytest.raises(RequestError, match="cannot be followed"):
        grammars.mask("k")
    assert not grammars.is_finished("k")


def test_a_tokenizer_that_could_not_be_read_is_tried_again(tmp_path):
    grammars = Grammars(tmp_path, TOKENS, [END_OF_TURN])
    grammars.add(request("early", [1], sampling={"grammar": Grammar("start: /a+/")}))
    with pytest.raises(RequestError, match=r"has no tokenizer\.json"):
        grammars.mask("early")
    grammars.remove("early")
    shutil.copy(fetch_metadata(REAL_MODEL) / "tokenizer.json", tmp_path)
    grammars.add(request("late", [1], sampling={"grammar": Grammar("start: /a+/")}))
    assert allows(grammars, "late", A)


def add(grammars, key, source, **fields):
    grammars.add(request(key, [1], sampling={"grammar": Grammar(source, **fields)}))


def process_of(grammars):
    return psutil.Process(grammars._stop_process.peek()[2][0].pid)


def test_the_first_mask_is_the_one_after_the_prefill():
    grammars = started("", keys="")
    add(grammars, "k", 'start: "a" /b+/', prefill="a")
    assert allows(grammars, "k", B) and not allows(grammars, "k", A)


def test_a_cheap_grammar_does_not_queue_behind_the_masks_of_a_slow_one():
    grammars, slow = started("start: /a+/"), [f"slow {number}" for number in range(256)]
    for key in slow:
        add(grammars, key, "start: e\ne: e e | /[a-z ]/", prefill="a" * 100)
    grammars.advance({key: [A] for key in slow})
    for _ in range(3):
        assert not finishes(grammars, "k", A)
    assert sum(map(grammars.has_state, slow)) < 128
    grammars._stop_process()


def test_a_new_process_goes_on_where_the_last_one_died():
    grammars = started("start: /a[ac][bc]|ba+/", "xyz")
    grammars.advance({"x": [A], "y": [B]})
    assert allows(grammars, "y", A) and allows(grammars, "x", A)
    process = process_of(grammars)
    process.suspend()
    grammars.advance({"x": [A]})
    process.kill()
    assert allows(grammars, "x", B) and not allows(grammars, "x", A)
    assert not finishes(grammars, "y", A) and allows(grammars, "y", END_OF_TURN)
    assert not finishes(grammars, "z", A) and not allows(grammars, "z", END_OF_TURN)


def test_a_grammar_that_takes_too_much_memory_fails_alone(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import treadle.system\ntreadle.system.available_memory = lambda: 0"
    )
    monkeypatch.syspath_prepend(tmp_path)  # so every grammar process has the least share
    grammars = started('start: "a" /b+/')
    assert not finishes(grammars, "k", A)
    add(grammars, "huge", "start: /((a{1000}){1000}){1000}/")
    with pytest.raises(RequestError, match="out of memory") as failure:
        grammars.mask("huge")
    assert failure.value.status == 503
    assert not finishes(grammars, "k", B) and allows(grammars, "k", END_OF_TURN)


def test_without_file_descriptors_a_grammar_is_refused_for_now():
    grammars, before = started("", keys=""), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, before[1]))
    try:
        with pytest.raises(RequestError, match="Too many open files") as failure:
            add(grammars, "early", "start: /a+/")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert failure.value.status == 503
    add(grammars, "late", "start: /a+/")
    assert allows(grammars, "late", A)
