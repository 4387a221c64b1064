import argparse
import enum
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import cloudpickle
import numpy as np
import pytest

from treadle.args.command_line import Parser
from treadle.args.flags import flags_of
from treadle.args.server_args import ServerArgs
from treadle.errors import ConfigError


def parse(*words, cls=ServerArgs):
    parser = Parser()
    cls.add_cli_args(parser)
    return cls.from_cli_args(parser.parse(words))


@pytest.mark.parametrize(
    "words", ["m", "--model m", "--model-path=m", "--model_path m", "--port 30000 m", "m --model m"]
)
def test_ways_to_name_the_model(words):
    assert parse(*words.split()) == ServerArgs("m") == ServerArgs(model_path="m")


@pytest.mark.parametrize(
    ("words", "fields"),
    [
        ("--max_tokens 8 --max_batch_size 4", {"max_tokens": 8, "max_running_requests": 4}),
        ("--max-num-batched-tokens=8", {"max_tokens": 8}),
        ("--tp 2 --pp 3 --dp 4", {"tp_size": 2, "pp_size": 3, "dp_size": 4}),
        ("--served-model-name 👩\u200d🔬", {"served_model_name": "👩\u200d🔬"}),
        ("--disable_radix_cache", {"disable_radix_cache": True}),
        ("--speculative-algorithm ngram", {"speculative_algorithm": "NGRAM"}),
        ("--log-level INFO --kv-cache-gb 2", {"log_level": "info", "kv_cache_gb": 2.0}),
        (
            "--allowed-origins HTTP://a.b/ --allowed_origins *",
            {"allowed_origins": ["http://a.b", "*"]},
        ),
    ],
)
def test_spellings(words, fields):
    args = parse("m", *words.split())
    assert {name: getattr(args, name) for name in fields} == fields


def test_every_flag_also_takes_underscores():
    parser = Parser()
    ServerArgs.add_cli_args(parser)
    for flag in flags_of(ServerArgs):
        for name in flag.names:
            words = ["--" + name[2:].replace("-", "_"), *([] if flag.type is bool else ["1"])]
            assert hasattr(parser.parse(words), flag.field)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "--model-path is required"),
        ("a --model b", "two models are named"),
        ("a b", "unexpected argument 'b'"),
        ("m --context 5", "--context is not a flag; did you mean --context-length"),
        ("m --max-tokenz 5", "did you mean --max-tokens"),
        ("m --zzzzzzzzzzz", "--zzzzzzzzzzz is not a flag; --help"),
        (
            "--gpu-memory-utilization 0.8 m",
            "--gpu-memory-utilization is not supported: use --mem-fraction-static",
        ),
        ("m --trust_remote_code", "--trust-remote-code is not supported: drop it"),
        ("m --skip-tokenizer-init", "--skip-tokenizer-init is not supported"),
        ("m --port", "--port: expected one argument"),
        ("m --port 65536", "--port must be at most 65535, not 65536"),
        ("m --max-tokens 1.5", "--max-tokens must be an integer, not '1.5'"),
        ("m --kv-cache-gb nan", "--kv-cache-gb must be a finite number"),
        ("m --quantization fp8", "--quantization must be one of int8, int4, not 'fp8'"),
        ("m --metrics-prefix sglang", "does nothing without --enable-metrics"),
        ("m --enable-metrics --metrics-prefix a-b", "--metrics-prefix takes letters"),
        ("m --schedule-policy lpm --disable-radix-cache", "lpm needs the cache"),
        ("m --allowed-origins example.com", "origins like http://"),
        ("m --grpc-mode --force-stream-usage", "does nothing with --grpc-mode"),
        ("m --dp 2 --dist-timeout 5", "--dist-timeout does nothing without --tp-size"),
        ("m --health-timeout 600", "exceeds --watchdog-timeout 300"),
        ("m --host=", "--host must be printable and not empty"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(ConfigError, match=message):
        parse(*words.split())


@pytest.mark.parametrize(
    "flag", [f for f in flags_of(ServerArgs) if f.type in (int, float)], ids=lambda f: f.field
)
def test_no_number_may_be_negative_huge_or_of_another_type(flag):
    for value in (-1, 10**400, float("inf"), True, "1", *([0] if flag.positive else [])):
        with pytest.raises(ConfigError, match=f"{flag.name} must be"):
            ServerArgs("m", **{flag.field: value})


def test_python_callers_may_pass_paths_and_numpy_numbers():
    args = ServerArgs(Path("a/b"), max_tokens=np.int64(5), kv_cache_gb=np.float32(0.5))
    assert args == ServerArgs("a/b", max_tokens=5, kv_cache_gb=0.5)
    assert type(args.max_tokens) is int


@pytest.mark.parametrize(
    ("keyword", "message"),
    [
        ("kv_cache_memory_bytes", "is not supported: use --kv-cache-gb"),
        ("max_token", "did you mean --max-tokens"),
    ],
)
def test_unknown_keywords_are_refused_like_flags(keyword, message):
    with pytest.raises(ConfigError, match=message):
        ServerArgs.from_keywords(model_path="m", **{keyword: 1})


def test_aliases_are_keywords_too():
    given = ServerArgs.from_keywords(model="m", tp=2, max_batch_size=4)
    assert given == ServerArgs("m", tp_size=2, max_running_requests=4)
    with pytest.raises(ConfigError, match="--tp-size is set twice"):
        ServerArgs.from_keywords(model="m", tp=2, tp_size=4)


def test_keys_come_from_the_environment_and_are_never_shown(monkeypatch):
    monkeypatch.setenv("TREADLE_API_KEY", "s3cret-a\n")
    monkeypatch.setenv("TREADLE_ADMIN_API_KEY", "s3cret-b")
    args = parse("m", "--admin-api-key", "s3cret-c")
    assert (args.api_key, args.admin_api_key) == ("s3cret-a", "s3cret-c")
    assert "s3cret" not in repr(args) + json.dumps(args.info())


@pytest.mark.parametrize(
    "words",
    [["--apikey=s3cret"], ["--apikey", "s3cret"], ["--api-key", "s3creté"], ["--api-key", ""]],
)
def test_a_refusal_does_not_repeat_a_key(words):
    with pytest.raises(ConfigError, match="--api-key") as refusal:
        parse("m", *words)
    assert "s3cret" not in str(refusal.value)


def test_an_empty_key_variable_does_not_leave_the_server_open(monkeypatch):
    monkeypatch.setenv("TREADLE_API_KEY", "")
    with pytest.raises(ConfigError, match="TREADLE_API_KEY"):
        ServerArgs("m")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Custom(ServerArgs):
    share: float = field(default=1.0, metadata={"help": "in %", "minimum": 0})
    late: "int | None" = None
    mode: Literal["a", "b"] = "a"
    colour: Colour = Colour.RED
    redact: bool = True
    sizes: tuple[int, ...] = ()
    weights: dict[str, float] = field(default_factory=dict)
    rules: Path | None = None
    hook: Callable[[str], str] | None = None
    token: str = field(default="", repr=False)
    api_key: str | None = None
    max_tokens: int = 64


def test_a_subclass_field_becomes_a_typed_flag():
    words = 'm --share 2 --late 3 --mode B --colour blue --no-redact --sizes 1 2 --weights {"a":2}'
    expected = {"share": 2.0, "late": 3, "mode": "b", "colour": Colour.BLUE, "redact": False}
    expected |= {"sizes": (1, 2), "weights": {"a": 2.0}, "rules": Path("r")}
    args = parse(*words.split(), "--rules", "r", cls=Custom)
    assert {name: getattr(args, name) for name in expected} == expected
    assert json.loads(json.dumps(args.info()))["weights"] == {"a": 2.0}
    assert Custom("m", hook=str.upper).hook is str.upper
    with pytest.raises(ConfigError, match="--share must be at least 0"):
        Custom("m", share=-1)


def test_a_redeclared_field_keeps_its_aliases_checks_and_secrecy():
    args = parse("m", "--api-key", "s3cret", "--token", "s3cret", cls=Custom)
    assert args.max_tokens == 64
    assert "s3cret" not in repr(args) + json.dumps(args.info())
    with pytest.raises(ConfigError, match="--max-tokens must be above 0"):
        parse("m", "--max-num-batched-tokens", "0", cls=Custom)


def test_a_notebooks_subclass_works_in_a_process_that_cannot_import_it():
    @dataclass
    class Local(ServerArgs):
        late: "OnlyHere | None" = None  # noqa: F821
        names: list[str] = field(default_factory=list)
        share: int = 1

    Local.__module__ = "__main__"
    program = (
        "import pickle, sys; args = pickle.load(sys.stdin.buffer); args.check();"
        "print(args.info()['share'], 's3cret' in repr(args)); args.from_argv(['--help'])"
    )
    sent = cloudpickle.dumps(Local("m", share=3, api_key="s3cret"))
    out = subprocess.check_output([sys.executable, "-c", program], input=sent)
    assert out.startswith(b"3 False") and b"MISSING" not in out


def test_a_subclass_that_forgot_the_decorator_is_told():
    class Plain(ServerArgs):
        share: int = 1

    with pytest.raises(ConfigError, match="Plain needs @dataclass"):
        Plain("m")


def test_it_works_with_the_users_own_parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--mine")
    Custom.add_cli_args(parser)
    args = Custom.from_cli_args(parser.parse_args(["--model_path", "m", "--mine", "x", "--late=1"]))
    assert args == Custom("m", late=1)
    assert "in % (default: 1.0)" in parser.format_help()


def test_from_argv_exits_with_one_line(capsys):
    with pytest.raises(SystemExit) as stop:
        Custom.from_argv(["m", "--late", "x"])
    assert stop.value.code == 2
    assert capsys.readouterr().err == "error: --late must be an integer, not 'x'\n"
