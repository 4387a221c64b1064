import pytest

from tests.chat_samples import HERMES
from tests.server.chat.clients import serve_scripted
from tests.servers import NO_DRAFTS


@pytest.fixture(scope="session")
def scripted_server(tiny_model, tmp_path_factory):
    """Its template has reasoning and Hermes calls. See `scripted.py`."""
    with serve_scripted(
        tiny_model, HERMES, tmp_path_factory.mktemp("template"), *NO_DRAFTS
    ) as server:
        yield server


@pytest.fixture
def fresh_server(tiny_model, tmp_path):
    """For what is logged only once, and only for the first so many fields."""
    with serve_scripted(tiny_model, HERMES, tmp_path) as server:
        yield server
