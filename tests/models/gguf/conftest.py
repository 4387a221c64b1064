import pytest


@pytest.fixture(autouse=True)
def assets(tmp_path, monkeypatch):
    """Where derived folders go. Servers that a test starts inherit it."""
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"
