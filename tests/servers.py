"""A new database or bucket on the servers that `.ci/services` starts."""

import os
import secrets

import fsspec
import pytest
import sqlalchemy as sa

DATABASE, S3 = os.environ.get("REELSERVE_TEST_DATABASE"), os.environ.get("REELSERVE_TEST_S3")
S3_OPTIONS = {"endpoint_url": S3, "key": "tests", "secret": "tests"}

needs_postgres = pytest.mark.skipif(not DATABASE, reason="needs PostgreSQL: run `.ci/services make test`")
needs_s3 = pytest.mark.skipif(not S3, reason="needs an S3 server: run `.ci/services make test`")


def new_database():
    name = f"test_{secrets.token_hex(6)}"
    engine = sa.create_engine(DATABASE, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    engine.dispose()
    return sa.make_url(DATABASE).set(database=name).render_as_string(hide_password=False)


def s3():
    return fsspec.filesystem("s3", use_listings_cache=False, **S3_OPTIONS)


def new_storage():
    """The `storage` keys of a config."""
    if not s3().exists("reelserve"):
        s3().mkdir("reelserve")
    return {"storage": f"s3://reelserve/{secrets.token_hex(6)}", "storage_options": S3_OPTIONS}
