"""`treadle embed`."""

import base64
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.pooling.samples import EMBEDDER, LONG, TEXTS
from treadle.checkpoint.model_files import fetch_weights
from treadle.cli.main import main


def records_in(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def test_texts_as_arguments_get_the_servers_vectors(embedder, capsys):
    flags = ["--dimensions", "8", "--truncate", "--encoding-format", "base64"]
    assert main(["embed", EMBEDDER, TEXTS[0], LONG, *flags]) == 0
    records = list(map(json.loads, capsys.readouterr().out.splitlines()))
    found = [np.frombuffer(base64.b64decode(it["embedding"]), "<f4").tolist() for it in records]
    body = {"inputs": [TEXTS[0], LONG], "dimensions": 8, "truncate": True}
    assert found == embedder.post("/embed", body).json()
    assert [(it["line"], it["version"], it["tokens"]) for it in records] == [(1, 1, 9), (2, 1, 256)]


def test_a_bad_line_spoils_only_itself_and_resume_runs_only_what_is_missing(tmp_path, capsys):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [json.dumps({"id": n, "text": f"Número {n}\u2028"}) for n in range(300)]
    bad = ["{", json.dumps(LONG), '{"text": 5}', '{"input_ids": [101, 99999]}', '{"messages": []}']
    source.write_bytes("\r\n".join([*lines[:5], *bad, *lines[5:]]).encode("utf-8-sig"))
    command = ["embed", EMBEDDER, "--input", str(source), "--output", str(output)]
    assert main(command) == 1
    first, errors = records_in(output), capsys.readouterr().err
    assert [it["line"] for it in first] == list(range(1, 306))
    assert [it["line"] for it in first if "error" in it] == [6, 7, 8, 9, 10]
    assert "line 7: the text is too long: it has 802 tokens" in errors
    assert "5 of 305 texts failed" in errors

    output.write_text("\n".join(output.read_text().split("\n")[:201])[:-50])  # as if it was killed
    source.write_text("\n".join(reversed(lines[1:])))
    assert main([*command, "--resume"]) == 0
    assert "194 of 299 texts were done already" in capsys.readouterr().err
    good = [it for it in first if "error" not in it]
    assert records_in(output) == [it | {"line": n} for n, it in enumerate(good[:0:-1], 1)]
    assert records_in(tmp_path / "out.jsonl.1")[0] == first[0]  # its line has left the input

    before = output.read_text()
    assert main([*command, "--resume", "--dimensions", "8"]) == 2
    assert "other settings" in capsys.readouterr().err
    assert output.read_text() == before
    output.write_text('{"line": 1, "version": 2}\n')
    assert main([*command, "--resume"]) == 2
    assert "has format 2" in capsys.readouterr().err
    output.write_text("my notes")
    assert (main([*command, "--resume"]), output.read_text()) == (2, "my notes")


def test_resume_notices_other_weights_at_the_same_path(tmp_path, capsys):
    folder = shutil.copytree(fetch_weights(EMBEDDER)[0].parent, tmp_path / "model")
    command = ["embed", str(folder), "a cat", "--output", str(tmp_path / "out.jsonl"), "--resume"]
    assert main(command) == 0
    tensors = load_file(folder / "model.safetensors")
    save_file({name: it * 2 for name, it in tensors.items()}, folder / "model.safetensors")
    assert main(command) == 2 and "other settings" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["embed", "TINY", "a"], "cannot embed texts: it can generate text"),
        (["generate", EMBEDDER, "a"], "treadle embed"),
        (["chat", EMBEDDER], "treadle embed"),
        (["embed", EMBEDDER, "a", "--prompt-name", "b"], "--prompt-name is 'b', but"),
    ],
)
def test_what_cannot_work_is_refused_once(tiny_model, capsys, command, cause):
    assert main([str(tiny_model) if word == "TINY" else word for word in command]) == 2
    assert cause in capsys.readouterr().err
