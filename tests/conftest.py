"""Models and servers that the whole session shares. Leave a shared server as you found it."""

import logging
import os
import shutil
import signal

import pytest

# The suite is the same on any machine. It sees a GPU only with this variable; see docs/gpu.md.
if not os.environ.get("TREADLE_TEST_GPU"):
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def default_log_level():
    """An `Engine` in an earlier test has set it for the whole process."""
    logging.getLogger("treadle").setLevel(logging.NOTSET)


@pytest.fixture(scope="session", autouse=True)
def own_weight_cache(tmp_path_factory):
    """The tests' models stay out of the user's cache."""
    folder = tmp_path_factory.mktemp("weight-cache")
    os.environ["TREADLE_WEIGHT_CACHE_DIR"] = str(folder)
    yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a 2-layer random Llama with SmolLM2's tokenizer and template."""
    from tests.tiny_model import write_tiny_model

    folder = tmp_path_factory.mktemp("tiny-model")
    write_tiny_model(folder)
    return folder


@pytest.fixture(scope="session")
def real_model():
    from tests.servers import REAL_MODEL

    return REAL_MODEL


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    from tests.servers import NO_DRAFTS, serve  # a GPU host may lack its HTTP client

    with serve(tiny_model, "--threads", 1, *NO_DRAFTS) as server:
        yield server


@pytest.fixture(scope="session")
def real_server(real_model):
    from tests.servers import NO_DRAFTS, serve

    with serve(real_model, *NO_DRAFTS) as server:
        yield server
