from tests.reelserve.conftest import cli  # noqa: F401
