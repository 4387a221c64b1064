import pytest

from tests.chat_samples import write_tokenizer_with_markers
from tests.grammar.following import Follower


@pytest.fixture(scope="session")
def follower(tmp_path_factory, real_model):
    folder = tmp_path_factory.mktemp("markers")
    write_tokenizer_with_markers(folder)
    return Follower(folder)
