import pytest

from treadle.cli.prompt_files import iter_jobs

TEXT = "one é\n  two\u2028three\n"
JSONL = '{"prompt": "one é"}\n{"prompt": "  two\u2028three"}\n'


@pytest.fixture
def read(tmp_path):
    def read(content, name="prompts", file_format=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(iter_jobs(str(tmp_path / name), file_format))

    return read


@pytest.mark.parametrize("clean", [TEXT, JSONL])
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        str.rstrip,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", " \t\n \n"),
        lambda text: text.replace("\n", "\n\ufeff"),
    ],
)
def test_files_as_people_save_them(read, clean, save):
    assert [job.fields["prompt"] for job in read(save(clean))] == ["one é", "  two\u2028three"]


@pytest.mark.parametrize(
    "content",
    [
        '[\n  {"prompt": "a"},\n  "b"\n]',
        '{"Prompt": "a", "text": null},\n{"prompt": "b", "messages": NaN}',
    ],
)
def test_other_shapes_of_json(read, content):
    assert [job.fields for job in read(content, "p.JSON")] == [{"prompt": "a"}, {"prompt": "b"}]


@pytest.mark.parametrize(
    "content",
    [
        '{ "prompt": "a" }',
        '{\n  "prompt": "a"\n}',
        '[\n  {"prompt": "a"}\n]',
        '```json\n{"prompt": "a"}\n```',
        '// mine\n{"prompt": "a"}',
    ],
)
def test_json_without_its_suffix_is_not_taken_for_text(read, content):
    assert [job.fields for job in read(content) if not job.error] == [{"prompt": "a"}]


@pytest.mark.parametrize("line", ["[INST] Hi", "{name} is", "// a comment", '["a"] means'])
def test_text_may_start_like_json(read, line):
    assert [job.fields for job in read(line)] == [{"prompt": line}]


def test_numbers_that_json_lacks_spoil_no_line(read):
    (job,) = read('{"prompt": "a", "x": [NaN, -Infinity, 1e999, 0.5]}')
    assert job.record["x"] == [None, "-Infinity", "1e999", 0.5]


def test_a_format_overrides_the_guess(read):
    assert read('{"a": 1}', file_format="text")[0].fields == {"prompt": '{"a": 1}'}


def test_each_bad_line_keeps_its_number(read):
    lines = [
        b'{"prompt": "a"',
        b"",
        b"7",
        b'{"question": "a"}',
        b'"caf\xe9"',
        b"[" * 10**5,
        b'"ok"',
    ]
    *bad, good = read(b"\n".join(lines), "p.jsonl")
    reasons = {1: "not valid JSON", 3: "JSON object", 4: "one of prompt", 5: "UTF-8", 6: "deeply"}
    assert [job.line for job in bad] == list(reasons)
    assert all(reasons[job.line] in job.error for job in bad)
    assert (good.line, good.error) == (7, None)
