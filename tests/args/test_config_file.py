import pytest

from treadle.args.server_args import ServerArgs

CLEAN = """\
model-path: m
served_model_name: café
max-batch-size: 4
kv-cache-gb: 1e-1
disable-radix-cache: yes
enable-metrics: false
api-key: 0123
quantization: null
allowed-origins: [http://a.b, http://c.d]
"""
EXPECTED = {
    "served_model_name": "café",
    "max_running_requests": 4,
    "kv_cache_gb": 0.1,
    "disable_radix_cache": True,
    "api_key": "0123",
    "allowed_origins": ["http://a.b", "http://c.d"],
}


@pytest.fixture
def load(tmp_path):
    def load(content, *flags):
        path = tmp_path / "flags.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return ServerArgs.from_argv([*flags, "--config", str(path)])

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n\n"),
        CLEAN.replace("max-batch-size: 4", '--Max_Batch_Size: "4"  # few'),
        CLEAN.replace("yes", "TRUE"),
        CLEAN.replace(": ", ":\xa0"),
        f"# ours\n---\n{CLEAN}---\n",
    ],
)
def test_files_as_people_write_them(load, content):
    assert load(content) == ServerArgs("m", **EXPECTED)


def test_the_command_line_wins(load):
    args = load(CLEAN, "other", "--max-running-requests", "2")
    assert (args.model_path, args.max_running_requests, args.kv_cache_gb) == ("other", 2, 0.1)


def test_an_empty_file_sets_nothing(load):
    assert load("# later\n", "m") == ServerArgs("m")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\nprot: 2", "line 2: --prot is not a flag; did you mean --port?"),
        ("page-size: 32", "line 1: --page-size is not supported"),
        ("tp: 1\ntp_size: 2", "line 2: --tp-size is set twice"),
        ("\nthreads: 0", "line 2: --threads must be above 0"),
        ("port: [1]", "--port must be an integer"),
        ("grpc-mode: maybe", "--grpc-mode must be true or false, not 'maybe'"),
        ("allowed-origins: &a [*a]", "nested too deeply"),
        ("- port", "must hold lines like"),
        ("api-key:", "--api-key is empty"),
        ("api-key: [s3cret]", "--api-key must be text"),
        ("api-key: 's3cret", "line 1: not valid YAML"),
        ("api-key: *s3cret", "line 1: not valid YAML"),
        ("port: 1\napi-key: s3cret\x01", "not valid YAML"),
        ("port: 1\nhost: café".encode("cp1252"), "line 2: not UTF-8"),
    ],
)
def test_a_bad_file_gets_one_line_without_its_key(load, capsys, content, message):
    with pytest.raises(SystemExit, match="2"):
        load(content, "m")
    (line,) = capsys.readouterr().err.splitlines()
    assert "flags.yaml" in line and message in line and "s3cret" not in line


def test_a_missing_file(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        ServerArgs.from_argv(["m", "--config", str(tmp_path / "none.yaml")])
    assert "none.yaml: No such file" in capsys.readouterr().err


@pytest.mark.parametrize(
    "written",
    [
        "\n  a: False\n  b: [1e-1, 'no', yes, low]",
        """ {"a": false, "b": [0.1, "no", true, "low"]}""",
        """ '{"a": false, "b": [0.1, "no", true, "low"]}'""",
    ],
)
def test_the_values_in_an_object_have_their_types(load, written):
    args = load(f"default-chat-template-kwargs:{written}", "m")
    assert args.default_chat_template_kwargs == {"a": False, "b": [0.1, "no", True, "low"]}
