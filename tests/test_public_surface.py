import difflib
import inspect
import re
from typing import get_type_hints

import pytest

import treadle
from tests.public_surface import (
    LISTING,
    MANUAL,
    RECEIVED,
    STABLE_METHODS,
    fields_in_manual,
    listing,
    section_of,
)
from tests.servers import ROOT

HOOKS = ["TokenizerManager", "Scheduler", "DetokenizerManager"]


def test_the_public_surface_is_the_listed_one():
    listed, actual = LISTING.read_text().splitlines(), listing().splitlines()
    changes = "\n".join(difflib.unified_diff(listed, actual, "listed", "actual", n=1, lineterm=""))
    assert not changes, (
        f"{changes}\n\nA line that is gone breaks a promise, and a new one makes one. "
        "If you mean it, run `python -m tests.public_surface`."
    )


def spelled(annotation):
    """As the manual writes types: without modules, and with `|` for every union."""
    text = annotation.__name__ if inspect.isclass(annotation) else repr(annotation)
    return re.sub(r"^Optional\[(.*)\]$", r"\1 | None", re.sub(r"(\w+\.)+", "", text))


@pytest.mark.parametrize("name", HOOKS)
def test_the_listed_methods_are_the_documented_ones(name):
    section = section_of(name)
    documented = set(re.findall(r"`(?:async |self\.)?(\w+)\(", section))
    assert documented == set(STABLE_METHODS[name].split())


@pytest.mark.parametrize("name", HOOKS)
def test_hooks_take_the_documented_types(name):
    for method, documented in re.findall(
        r"^\| `(?:async )?(\w+)\((.*?)\)`", section_of(name), re.M
    ):
        hints = get_type_hints(getattr(getattr(treadle, name), method))
        if method == "add_routes":  # its module may not import the server's
            hints["routes"] = treadle.Routes
        del hints["return"]
        assert documented == ", ".join(f"{key}: {spelled(hint)}" for key, hint in hints.items())
        for kind in re.findall(r"[A-Z]\w+", documented):
            assert f"### `{kind}`" in MANUAL


@pytest.mark.parametrize("name", RECEIVED)
def test_what_hooks_receive_has_the_documented_fields(name):
    cls = getattr(treadle, name)
    hints = get_type_hints(cls)
    for key, member in inspect.getmembers(cls, lambda member: isinstance(member, property)):
        hints[key] = get_type_hints(member.fget)["return"]
    assert fields_in_manual(name)
    for key, documented in fields_in_manual(name).items():
        assert (key, spelled(hints[key])) == (key, documented)


def test_a_server_has_the_listed_routes_and_the_docs_name_them(tiny_server):
    listed = set(re.findall(r"^/\S*", LISTING.read_text(), re.M))
    served = set(tiny_server.get("/openapi.json").json()["paths"]) | {"/", "/openapi.json"}
    assert {path.replace(":path", "") for path in listed} == served
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert {path for path in served if path.partition("/{")[0] not in docs} == set()
