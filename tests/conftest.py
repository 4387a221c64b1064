"""Models and servers that the whole session shares. Leave a shared server as you found it."""

import pytest

from tests.servers import REAL_MODEL, serve


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a 2-layer random Llama with SmolLM2's tokenizer and template."""
    from tests.tiny_model import write_tiny_model

    folder = tmp_path_factory.mktemp("tiny-model")
    write_tiny_model(folder)
    return folder


@pytest.fixture(scope="session")
def real_model():
    return REAL_MODEL


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with serve(tiny_model, "--threads", 1) as server:
        yield server


@pytest.fixture(scope="session")
def real_server(real_model):
    with serve(real_model) as server:
        yield server
