import difflib
import re

import pytest

from tests.public_surface import LISTING, STABLE_METHODS, listing
from tests.servers import ROOT


def test_the_public_surface_is_the_listed_one():
    listed, actual = LISTING.read_text().splitlines(), listing().splitlines()
    changes = "\n".join(difflib.unified_diff(listed, actual, "listed", "actual", n=1, lineterm=""))
    assert not changes, (
        f"{changes}\n\nA line that is gone breaks a promise, and a new one makes one. "
        "If you mean it, run `python -m tests.public_surface`."
    )


@pytest.mark.parametrize("name", ["TokenizerManager", "Scheduler", "DetokenizerManager"])
def test_the_listed_methods_are_the_documented_ones(name):
    manual = (ROOT / "docs/customizing.md").read_text()
    section = manual.split(f"### `{name}`")[1].split("\n#")[0]
    documented = set(re.findall(r"`(?:async |self\.)?(\w+)\(", section))
    assert documented == set(STABLE_METHODS[name].split())


def test_a_server_has_the_listed_routes_and_the_docs_name_them(tiny_server):
    listed = set(re.findall(r"^/\S*", LISTING.read_text(), re.M))
    served = set(tiny_server.get("/openapi.json").json()["paths"]) | {"/", "/openapi.json"}
    assert {path.replace(":path", "") for path in listed} == served
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert {path for path in served if path.partition("/{")[0] not in docs} == set()
