import pytest

from tests.models.loading.fake_hub import fake_hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with fake_hub(monkeypatch, tmp_path / "cache") as server:
        yield server
