"""Many more damaged files than CI has time for."""

from tests.backends.cpu.test_kernel_builds import SANITIZERS, run_kernel_test
from tests.models.gguf.test_converted import converted, damage_headers  # noqa: F401


def test_arbitrary_blocks_under_the_sanitizers(monkeypatch):
    monkeypatch.setenv("FUZZ_ROUNDS", "100")
    assert run_kernel_test("sanitized", f"-O0 {SANITIZERS}")


def test_damaged_headers(converted, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    for path, _ in converted.values():
        assert damage_headers(path, tmp_path / "damaged.gguf", 300) > 50
