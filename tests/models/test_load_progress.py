import logging
import re
import sys

import pytest

from tests.models.scoring import load
from treadle.runner import load_progress


@pytest.fixture
def slow(monkeypatch, caplog):
    """Every load counts as slow."""
    for name in ("SECONDS_TO_BAR", "SECONDS_TO_LINE", "_SECONDS_TO_REDRAW"):
        monkeypatch.setattr(load_progress, name, 0)
    caplog.set_level(logging.ERROR, "treadle")  # as under an `Engine`
    caplog.handler.setLevel(logging.INFO)


def shares(text):
    return [int(share) for share in re.findall(r"Loading weights.*?(\d+)%", text)]


@pytest.mark.parametrize(
    ("family", "options"), [("gpt2", {}), ("qwen3_moe", {}), ("llama", {"load_format": "dummy"})]
)
def test_log_lines_rise_to_the_end(tiny_family, slow, caplog, family, options):
    load(tiny_family(family)[0], **options)
    found = shares(caplog.text)
    assert found == sorted(found) and len(set(found)) > 5 and found[-4] < found[-1] >= 95


def test_a_terminal_gets_a_bar_that_is_wiped(tiny_family, slow, caplog, capsys, monkeypatch):
    folder = tiny_family("llama")[0]
    capsys.readouterr()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    load(folder)
    *_, last, wipe, rest = capsys.readouterr().err.split("\r")
    assert shares(last)[0] >= 95 and (wipe, rest) == (" " * len(last), "")
    assert not shares(caplog.text)


def test_a_quick_load_says_nothing(tiny_family, caplog):
    caplog.set_level(logging.INFO)
    load(tiny_family("llama")[0])
    assert not shares(caplog.text)
