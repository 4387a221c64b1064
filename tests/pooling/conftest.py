import pytest

from tests.pooling.samples import EMBEDDER, RERANKER
from tests.servers import serve


@pytest.fixture(scope="session")
def embedder():
    with serve(EMBEDDER, "--enable-metrics", "--log-requests") as server:
        yield server


@pytest.fixture(scope="session")
def reranker():
    with serve(RERANKER, "--threads", 1) as server:
        yield server
