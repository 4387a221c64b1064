"""The examples in the README and the docs work, and their links lead somewhere.

They run as written, but for this: port 30000 is that of a real server with SmolLM2-135M, a model
that an example loads itself is a tiny one, and a server that it starts takes a free port and is
stopped once it is ready.
"""

import importlib
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from urllib.parse import unquote, urlsplit

import pytest

from tests.doc_examples import PAGES, anchors_of, examples_of, links_of
from tests.servers import PATIENCE, READY_LINE, ROOT, wait_until
from treadle.cli.main import COMMANDS

EXAMPLES = [example for page in PAGES for example in examples_of(page)]
MODEL_NAME = re.compile(
    r"""(?<![^\s"'=])(MODEL|[A-Za-z][\w-]*/[A-Za-z][\w.-]*\d[\w.-]*)(?![^\s"'])"""
)
DEFAULT_SERVER = re.compile(r"(127\.0\.0\.1|localhost):30000")
STARTS_A_SERVER = re.compile(r"treadle serve|treadle\.launch_server|python3? examples/")
PRELUDE = f"""
set -eo pipefail
trap : TERM  # to wait for the server to stop
python() {{ {shlex.quote(sys.executable)} "$@"; }}
python3() {{ python "$@"; }}
treadle() {{ python -c 'import sys; from treadle.cli.main import main; sys.exit(main())' "$@"; }}
curl() {{ command curl --silent --show-error --fail-with-body --noproxy '*' "$@"; }}
"""


def localized(code, server, model):
    code = MODEL_NAME.sub(lambda name: name[0] if (ROOT / name[0]).exists() else model, code)
    code = DEFAULT_SERVER.sub(f"127.0.0.1:{server.port}", code)
    is_aimed_elsewhere = set(re.findall(r"\w+://[^/\s\"']+", code)) - {server.url} or (
        "treadle bench" in code and server.url not in code
    )
    assert not is_aimed_elsewhere, "name http://127.0.0.1:30000, or mark the block `not run`"
    return code


def command_for(example, server, model):
    code = localized(example.code, server, model)
    if example.is_python:
        return [sys.executable, "-c", code, model, "--port", "0"]
    code = re.sub(r"\S*/bin/(?=treadle |python3? )", "", code).removesuffix("&")
    return ["bash", "-c", PRELUDE + code + " --port 0" * bool(STARTS_A_SERVER.search(code))]


@pytest.mark.parametrize("example", [example for example in EXAMPLES if example.is_run], ids=str)
def test_an_example_runs(example, real_server, tiny_model, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "prompts.jsonl").write_text(example.data or '{"prompt": "Hello"}')
    log = tmp_path / "log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command_for(example, real_server, str(tiny_model)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=tmp_path,
            start_new_session=True,
        )
    try:
        wait_until(lambda: process.poll() is not None or READY_LINE.encode() in log.read_bytes())
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait(PATIENCE)
    assert process.returncode == 0, f"{example.code}\n{log.read_text()}"


@pytest.mark.parametrize("example", [each for each in EXAMPLES if not each.is_run], ids=str)
def test_an_example_that_cannot_run_here_is_well_formed(example):
    if example.is_python:
        compile(example.code, str(example), "exec")
        return
    subprocess.run(["bash", "-n", "-c", example.code], check=True)
    if found := re.search(rf"\btreadle ({'|'.join(COMMANDS)}) ([^|&>;]*)", example.code):
        parser = importlib.import_module(f"treadle.cli.{found[1]}").build_parser()
        parser.parse(shlex.split(found[2]))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for link in map(urlsplit, links_of(page)):
        if link.scheme:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        has_anchor = target.suffix == ".md" and link.fragment
        if not target.exists() or (has_anchor and link.fragment not in anchors_of(target)):
            broken.append(link.geturl())
    assert not broken


def test_nothing_says_to_install_by_a_name_that_is_not_ours():
    by_name = re.compile(r"treadle\[|install ['\"]?treadle\b")
    files = [*PAGES, *ROOT.glob("src/**/*.py"), *ROOT.glob("examples/*.py")]
    assert [file.name for file in files if by_name.search(file.read_text())] == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links_of(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) <= linked


def test_blocks_are_split_into_commands_and_marks_are_read(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```sh\npip install .\n# why\ncurl a \\\n -d '{\n\"#\": 1}'\ntreadle b  # it's c\n```\n"
        "<!-- not run: needs a GPU -->\n```console\n$ d\noutput\n```\n"
        "```python\ne\n```\n\n<!-- continues -->\n\n```python\nf\n```\n"
    )
    assert [(each.line, each.code.split(), each.is_run) for each in examples_of(page)] == [
        (4, ["curl", "a", "-d", "'{", '"#":', "1}'"], True),
        (7, ["treadle", "b"], True),
        (11, ["d"], False),
        (14, ["e"], True),
        (20, ["e", "f"], True),
    ]
