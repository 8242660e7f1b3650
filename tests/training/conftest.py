import pytest

from tests.models.isolation import isolated


@pytest.fixture(autouse=True)
def isolation():
    with isolated():
        yield
