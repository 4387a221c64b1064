from functools import cache

import pytest


@pytest.fixture(scope="session")
def tiny_family(tmp_path_factory):
    """Gives a family's tiny model: its folder, and the logprobs that transformers computes."""
    from tests.models.families import CONFIGS, write_model

    @cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, write_model(folder, CONFIGS[name])

    return build
