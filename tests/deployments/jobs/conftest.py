import pytest

from deployments.jobs.database import open_database
from deployments.jobs.table import JobTable
from tests.servers import needs_postgres, new_database


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=needs_postgres)])
def connect(request, tmp_path):
    url, engines = new_database() if request.param == "postgres" else None, []
    yield lambda: engines.append(engine := open_database(url, str(tmp_path))) or engine
    for engine in engines:
        engine.dispose()


@pytest.fixture
def table(connect):
    return JobTable(connect())
